"""Primitives that annotate a value for a transform or a compiler pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from opserve_core.ir.node import Node
from opserve_core.ir.types import TensorType
from opserve_core.primitives.constants import Constant
from opserve_core.primitives.elementwise import Elementwise


@dataclass(frozen=True)
class CustomJvp(Elementwise):
    """Returns the first operand, with the derivatives in `partials` for the other operands.

    Each rule is called as `rule(tangent, result, *other_operands)`. The first operand has no
    derivative.
    """

    partials: tuple[Callable[..., Node], ...] = ()

    def jvp(self, node: Node, index: int, tangent: Node) -> Node | None:
        return self.partials[index - 1](tangent, node, *node.operands[1:]) if index else None

    def simplify(self, node: Node) -> Node:
        return node.operands[0]


stop_gradient = CustomJvp()
# For operands (value, formula): `value`, with the derivatives of `formula`.
with_derivative_of = CustomJvp((lambda tangent, result, formula: tangent,))


@dataclass(frozen=True)
class Materialize(Elementwise):
    """Forces the operand into memory. No loop is fused across it or across its derivatives."""

    def infer_type(self, *operands: Node) -> TensorType:
        return operands[0].type

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return self(tangent)

    def simplify(self, node: Node) -> Node:
        (x,) = node.operands
        return x if isinstance(x.primitive, Constant) else node


@dataclass(frozen=True)
class NanFallback(Elementwise):
    """For operands (fast path, fallback): the fast path, with its NaNs taken from the fallback.

    The fallback is neither computed nor compiled unless the fast path produces a NaN. Only
    `simplify` and `decompose` rules create this primitive, so it needs no derivative.
    """


@dataclass(frozen=True)
class Alias(Elementwise):
    """Returns the operand as a new node, which a transform can distinguish from its other uses.

    `weak` sets whether the result has a weak type.
    """

    weak: bool = False

    def infer_type(self, *operands: Node) -> TensorType:
        return replace(operands[0].type, weak=self.weak)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return tangent

    def simplify(self, node: Node) -> Node:
        return node.operands[0]
