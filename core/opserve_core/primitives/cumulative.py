"""Prefix scans along one axis, and differences, which invert the prefix sum."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opserve_core.dtypes import DType
from opserve_core.ir.multi_result import MultiResultPrimitive, TupleNode
from opserve_core.ir.node import LinearPrimitive, Node, Primitive
from opserve_core.ir.types import TensorType
from opserve_core.primitives import elementwise
from opserve_core.primitives.indexing import Gather
from opserve_core.primitives.overflow import guard_linear_overflow
from opserve_core.primitives.type_rules import TypePreservingPrimitive, replace_axis_length
from opserve_core.primitives.views import flip_axes, pad_zeros, shift_axis, slice_axis

# How many times the smallest subnormal number an underflow may cost a fast path's result. A lower
# limit sends more results that underflow harmlessly to the fallback path.
MAX_UNDERFLOW_ERROR = 16


@dataclass(frozen=True)
class PrefixScan(TypePreservingPrimitive):
    """Combines each element with all earlier elements along `axis`."""

    axis: int

    def batch(self, size: int) -> Primitive:
        return replace(self, axis=self.axis + 1)


class Extremum(enum.Enum):
    MIN = enum.auto()
    MAX = enum.auto()


@dataclass(frozen=True)
class CumulativeExtremum(MultiResultPrimitive, PrefixScan):
    """Has two results: the cumulative minimum or maximum, and its int64 index along `axis`."""

    extremum: Extremum

    def infer_result_types(self, *operands: Node) -> tuple[TensorType, ...]:
        (x,) = operands
        return TensorType(x.dtype, x.shape), TensorType(DType.INT64, x.shape)

    def jvp_results(
        self, node: TupleNode, tangents: Sequence[Node | None]
    ) -> Sequence[Node | None]:
        (tangent,), (_, indices) = tangents, node.unpack_results()
        return tangent and Gather(self.axis)(tangent, indices), None


@dataclass(frozen=True)
class CumulativeSum(PrefixScan):
    """The prefix sum of integers, float32 or float64. As accurate as pairwise summation."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return self(tangent)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return flip_axes(self(flip_axes(cotangent, [self.axis])), [self.axis])

    def simplify(self, node: Node) -> Node:
        """Guard float64 against overflow. float32 accumulates in float64, so it needs no guard."""
        if node.dtype is not DType.FLOAT64:
            return node
        return guard_linear_overflow(self, node.operands, node.shape[self.axis].bit_length())


@dataclass(frozen=True)
class LinearRecurrence(PrefixScan):
    """`y[i] = terms[i] + factors[i] * y[i - 1]` with `y[0] = terms[0]`, of those two operands.

    Its derivatives are recurrences without a division, so they are correct at zeros. They set
    `zero_absorbs`, with which zero times an overflowed factor is zero instead of NaN.

    Fast paths set `checks_range`. A result is then NaN if the float64 accumulator is not finite, or
    if later factors have amplified an underflow beyond both rounding and `MAX_UNDERFLOW_ERROR`.
    """

    zero_absorbs: bool = False
    checks_range: bool = False

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        terms = (
            elementwise.multiply_no_nan(tangent, shift_axis(node, self.axis)) if index else tangent
        )
        return LinearRecurrence(self.axis, zero_absorbs=True)(terms, node.operands[1])

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self.apply_transpose(cotangent, node.operands[1])

    def apply_transpose(self, terms: Node, factors: Node) -> Node:
        """Return `y` with `y[i] = terms[i] + factors[i + 1] * y[i + 1]`."""
        return flip_axes(self(*self.reverse_operands(terms, factors)), [self.axis])

    def reverse_operands(self, terms: Node, factors: Node) -> tuple[Node, Node]:
        """Return the operands whose result is that of `apply_transpose`, in reverse order."""
        return flip_axes(terms, [self.axis]), shift_axis(flip_axes(factors, [self.axis]), self.axis)


@dataclass(frozen=True)
class MaxPlusRecurrence(PrefixScan):
    """`y[i] = max(terms[i], addends[i] + y[i - 1])` with `y[0] = terms[0]`, in float64.

    Only fallback paths create it, so it needs no derivative.
    """


@dataclass(frozen=True)
class Difference(LinearPrimitive):
    """The difference of `order` along `axis`, of floats. `order` is less than the axis's length."""

    axis: int
    order: int

    def infer_type(self, *operands: Node) -> TensorType:
        (x,) = operands
        length = x.shape[self.axis] - self.order
        return TensorType(x.dtype, replace_axis_length(x.shape, self.axis, length))

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        pad_widths = [(self.order * (axis == self.axis),) * 2 for axis in range(node.ndim)]
        signed = elementwise.negate(cotangent) if self.order % 2 else cotangent
        return self(pad_zeros(signed, pad_widths))

    def batch(self, size: int) -> Primitive:
        return replace(self, axis=self.axis + 1)

    def simplify(self, node: Node) -> Node:
        def build_differences(x: Node) -> Node:
            return apply_to_neighbors(elementwise.subtract, x, self.axis, self.order)

        return guard_linear_overflow(build_differences, node.operands, self.order)


def apply_to_neighbors(
    function: Callable[[Node, Node], Node], x: Node, axis: int, count: int
) -> Node:
    """Replace `x` by `function(element, predecessor)` along `axis`, `count` times."""
    for _ in range(count):
        x = function(slice_axis(x, axis, slice(1, None)), slice_axis(x, axis, slice(-1)))
    return x
