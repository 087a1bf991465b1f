"""Concatenation along one axis."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import TensorType
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.type_rules import replace_axis_length
from opserve_core.primitives.views import slice_axis


@dataclass(frozen=True)
class Concat(Primitive):
    """Writes operand i to `offsets[i]:offsets[i + 1]` on `axis`. Each operand gets its own loop."""

    axis: int
    offsets: tuple[int, ...]

    def infer_type(self, *operands: Node) -> TensorType:
        x = operands[0]
        return TensorType(x.dtype, replace_axis_length(x.shape, self.axis, self.offsets[-1]))

    def build_jvp_terms(
        self, node: Node, operand_tangents: Sequence[Node | None]
    ) -> Iterable[Node]:
        return [
            self(
                *(
                    tangent or zeros_like(x)
                    for tangent, x in zip(operand_tangents, node.operands, strict=True)
                )
            )
        ]

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return slice_axis(cotangent, self.axis, slice(*self.offsets[index : index + 2]))

    def batch(self, size: int) -> Primitive:
        return Concat(self.axis + 1, self.offsets)


def concat(operands: Sequence[Node], axis: int) -> Node:
    """Concatenate `operands` along `axis`, omitting those that are empty on it."""
    operands = [x for x in operands if x.shape[axis]] or operands[:1]
    offsets = (0, *itertools.accumulate(x.shape[axis] for x in operands))
    return Concat(axis, offsets)(*operands) if len(operands) > 1 else operands[0]
