"""Immutable graph nodes, and the base classes of the primitives that create them."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opserve_core.dtypes import DType
from opserve_core.ir.budget import current_budget
from opserve_core.ir.types import Shape, TensorType


class Primitive:
    """An operation and its transformation rules. Calling it on operands creates a node.

    Equal primitives on the same operands must produce equal values, so that they can be merged.
    """

    def __call__(self, *operands: "Node") -> "Node":
        node = Node(self, operands, self.infer_type(*operands))
        if budget := current_budget.get():
            budget.add_node(node, len(node.type.shape), len(operands))
        return node

    def __str__(self) -> str:
        """Return the name and the attributes, as the graph printer shows them."""
        items = vars(self).items()
        attributes = ", ".join(f"{name}={_format_attribute(value)}" for name, value in items)
        return f"{type(self).__name__}({attributes})" if attributes else type(self).__name__

    def infer_type(self, *operands: "Node") -> TensorType:
        """Return the type of the result for `operands`."""
        raise NotImplementedError

    def accepts_operands(self, *operands: "Node") -> bool:
        """Return whether `operands` meet the primitive's preconditions, for the verifier."""
        return True

    def jvp(self, node: "Node", index: int, tangent: "Node") -> "Node | None":
        """Return the term that `tangent`, of operand `index`, adds to the tangent of `node`.

        None represents zero, here and in the other derivative rules.
        """
        raise NotImplementedError

    def build_jvp_terms(
        self, node: "Node", tangents: Sequence["Node | None"]
    ) -> Iterable["Node | None"]:
        """Return the terms whose sum is the tangent of `node`, from its operands' `tangents`."""
        return (self.jvp(node, index, tangent) for index, tangent in enumerate(tangents) if tangent)

    def transpose(self, node: "Node", index: int, cotangent: "Node") -> "Node | None":
        """Return the cotangent of operand `index`, in which `node` is linear, from `cotangent`."""
        raise NotImplementedError

    def batch(self, size: int) -> "Primitive":
        """Return the primitive for operands that have a leading batch axis of length `size`."""
        raise NotImplementedError

    def simplify(self, node: "Node") -> "Node":
        """Return a cheaper equivalent of `node`. This rule runs after all transforms."""
        return node

    def decompose(self, node: "Node") -> "Node":
        """Return `node` in terms of primitives that the compiler can lower."""
        return node


def _format_attribute(value: object) -> str:
    return value.name.lower() if isinstance(value, enum.Enum) else repr(value)


class LinearPrimitive(Primitive):
    """A primitive that is linear in its first operand, and has no derivative in the others."""

    def jvp(self, node: "Node", index: int, tangent: "Node") -> "Node | None":
        return self(tangent, *node.operands[1:])


# Each call returns a number greater than the sequence number of every existing node.
allocate_sequence_number = itertools.count().__next__


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One tensor in a graph: the result of `primitive` on `operands`.

    `sequence_number` increases in order of creation, so it is a topological order.
    """

    primitive: Primitive
    operands: tuple["Node", ...]
    type: TensorType
    sequence_number: int = field(default_factory=allocate_sequence_number)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.type}>"


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    """A tensor whose value is supplied at run time."""

    type: TensorType

    def infer_type(self, *operands: Node) -> TensorType:
        return self.type


def make_placeholder(tensor_type: TensorType) -> Node:
    """Return a new `Input` node of `tensor_type`."""
    return Input(tensor_type)()
