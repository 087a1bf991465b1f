"""Infers the output types of an op locally, by running the op's function on placeholders."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.errors import error_context
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import Op
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.json_values import check_shape


def infer_output_types(
    op: Op, operands: Sequence[Node], attrs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    """Return the output types of `op` on `operands` and `attrs`.

    An invalid call raises the same error as it would in the service.
    """
    return _infer_from_signature(op, _CallSignature(operands, attrs))


class _CallSignature:
    """A hashable key of all that determines an op's output types.

    That is its attrs, the values of its weak integers and bools, and the types of other operands.
    """

    def __init__(self, operands: Sequence[Node], attrs: Mapping[str, Any]) -> None:
        self.attrs = attrs
        self.operands = tuple(
            x.primitive.value
            if isinstance(x.primitive, WeakScalar) and not x.dtype.is_float
            else x.type
            for x in operands
        )
        # The Python types distinguish True from 1.
        self._key = repr(attrs), self.operands, tuple(map(type, self.operands))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallSignature) and self._key == other._key


@functools.lru_cache(4096)
def _infer_from_signature(op: Op, signature: _CallSignature) -> tuple[TensorType, ...]:
    inputs = [
        make_placeholder(x) if isinstance(x, TensorType) else WeakScalar(x)()
        for x in signature.operands
    ]
    outputs = op.apply(inputs, signature.attrs)
    with error_context(op.name):
        for output in outputs:
            check_shape(output.shape)
    return tuple(output.type for output in outputs)
