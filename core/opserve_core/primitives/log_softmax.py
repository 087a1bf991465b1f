"""`logsumexp` and `log_softmax` of rows whose maximum has been subtracted.

The largest term of such a row is `exp(0)`. If the other terms are small, adding them to it rounds
them away, although they are the whole logarithm. Those rows are recomputed as the `log1p` of the
other terms.
"""

import math
from dataclasses import dataclass

from opserve_core.ir.node import Node
from opserve_core.ir.types import TensorType
from opserve_core.primitives.annotations import NanFallback, with_derivative_of
from opserve_core.primitives.broadcast import Reduce, broadcast_over_axes, reduce_sum
from opserve_core.primitives.elementwise import (
    add,
    bitwise_and,
    divide,
    equal,
    is_nan,
    less,
    multiply,
    subtract,
    where,
)
from opserve_core.primitives.summation import sum_rows
from opserve_core.primitives.transcendental import exp, log1p

# The logarithm of this total amplifies its rounding error by 4.5. A higher limit sends more rows
# to the fallback path, and from 2 on their maximum would not be unique.
_MIN_FAST_PATH_TOTAL = 1.25


@dataclass(frozen=True)
class _OtherTermsSum(Reduce):
    """`sum(exp(x)) - 1` over `axes`, accurate even if small. It is not differentiated."""

    def jvp(self, node: Node, index: int, tangent: Node) -> None:
        return None

    def decompose(self, node: Node) -> Node:
        (x,) = node.operands
        total = sum_rows(exp(x), self.axes)
        is_near_one = bitwise_and(less(0, total), less(total, _MIN_FAST_PATH_TOTAL))
        fast_result = where(is_near_one, math.nan, subtract(total, 1))
        other_terms = where(equal(x, 0), 0, exp(x))
        return NanFallback()(fast_result, sum_rows(other_terms, self.axes, is_nan(fast_result)))


@dataclass(frozen=True)
class ShiftedLogSumExp(Reduce):
    """`log(sum(exp(x)))` over `axes`, where the maximum of each row is 0 or not finite.

    A row of negative infinities has a derivative of 0.
    """

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        terms = exp(*node.operands)
        total = reduce_sum(terms, self.axes)
        weighted_total = reduce_sum(multiply(tangent, terms), self.axes)
        is_masked = equal(total, 0)
        return where(is_masked, 0, divide(weighted_total, where(is_masked, 1, total)))

    def decompose(self, node: Node) -> Node:
        reduction = _OtherTermsSum(self.axes)
        return log1p(reduction.decompose(reduction(*node.operands)))


@dataclass(frozen=True)
class ShiftedLogSoftmax(Reduce):
    """`x - log(sum(exp(x)))` over `axes`, where the maximum of each row is 0 or NaN."""

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, operands[0].shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        """Separate the Jacobian's diagonal, `1 - p`, which cancels where `p` is near 1."""
        (x,) = node.operands
        probabilities = normalize_exponentials(x, self.axes)
        other_terms = _OtherTermsSum(self.axes)(x)
        smallest_complement = divide(other_terms, add(other_terms, 1))
        rounded = subtract(1, probabilities)
        complements = where(equal(x, 0), self.broadcast_result(smallest_complement, x), rounded)
        weighted = multiply(tangent, probabilities)
        others = subtract(self.broadcast_result(reduce_sum(weighted, self.axes), x), weighted)
        return subtract(multiply(tangent, with_derivative_of(complements, rounded)), others)

    def decompose(self, node: Node) -> Node:
        (x,) = node.operands
        reduction = ShiftedLogSumExp(self.axes)
        return subtract(x, self.broadcast_result(reduction.decompose(reduction(x)), x))


def normalize_exponentials(x: Node, axes: tuple[int, ...]) -> Node:
    """Return `exp(x)`, divided by its sum over `axes`."""
    terms = exp(x)
    return multiply(terms, broadcast_over_axes(divide(1, reduce_sum(terms, axes)), axes, x.shape))
