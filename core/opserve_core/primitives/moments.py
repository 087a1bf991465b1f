"""Variance, standard deviation and standardization over the whole range of float32 and float64.

Squares leave the range long before these results do. The fast path computes the moments of each
row (the elements that one reduction combines) without scaling. Only rows whose mean square
overflowed or underflowed are recomputed, after a multiplication by a fixed power of two. The
derivative rules use the standardized values, so they contain no square.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import TensorType
from opserve_core.primitives.annotations import Materialize, NanFallback, stop_gradient
from opserve_core.primitives.broadcast import (
    broadcast_in_dim,
    broadcast_over_axes,
    reduce_sum,
)
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import (
    absolute,
    add,
    bitwise_and,
    contractible_multiply,
    divide,
    equal,
    invert,
    is_finite,
    is_nan,
    less,
    multiply,
    negate,
    sqrt,
    subtract,
    where,
)
from opserve_core.primitives.summation import (
    compute_mean,
    count_elements,
    has_narrow_range,
    sum_rows,
)
from opserve_core.primitives.views import Slice

# If a row's first element has at least this magnitude, any other value differs from it by too much
# for the variance to underflow. A variance of 0 is then exact, and stays on the fast path.
_MIN_EXACT_MAGNITUDE = 2.0**-16


@dataclass(frozen=True)
class Moment(Primitive):
    """Base class of functions of `sum(deviations ** 2) / (count - correction) + eps` over `axes`.

    The deviations are from the mean if `is_centered`, and otherwise from 0. The operand is not
    empty, and the divisor is positive.
    """

    axes: tuple[int, ...]
    correction: float = 0.0
    eps: float = 0.0
    is_centered: bool = True

    def infer_type(self, *operands: Node) -> TensorType:
        (x,) = operands
        return TensorType(x.dtype, _get_result_shape(x, self.axes))

    def batch(self, size: int) -> Self:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    def get_divisor(self, x: Node) -> float:
        return count_elements(x, self.axes) - self.correction

    def can_underflow(self, x: Node) -> bool:
        """Return whether `eps` allows a moment below the smallest normal number of `x.dtype`."""
        return self.eps < float(np.finfo(x.dtype.numpy).tiny)

    def compute_scale(self, x: Node) -> Node:
        return RowScale(self.axes, self.correction, self.eps, self.is_centered)(x)

    def average_products(self, a: Node, b: Node) -> Node:
        """Return the sum of `a * b` over the axes, divided by the count minus the correction."""
        return _divide_by(reduce_sum(contractible_multiply(a, b), self.axes), self.get_divisor(a))


@dataclass(frozen=True)
class Variance(Moment):
    """The variance."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (x,) = node.operands
        # The difference of two halves cannot overflow.
        first = multiply(stop_gradient(_get_first(x, self.axes)), 0.5)
        halves = subtract(
            contractible_multiply(x, 0.5), broadcast_over_axes(first, self.axes, x.shape)
        )
        mean = broadcast_over_axes(compute_mean(halves, self.axes), self.axes, x.shape)
        gradient = multiply(subtract(halves, mean), full_like(x, 4 / self.get_divisor(x)))
        return reduce_sum(contractible_multiply(tangent, gradient), self.axes)

    def decompose(self, node: Node) -> Node:
        # Where the squares underflow, so does the variance.
        rows = _ScaledRows(self, *node.operands, detects_underflow=False)
        return rows.compute_result(lambda variance: variance, degree=2)


@dataclass(frozen=True)
class StandardDeviation(Moment):
    """The square root of the moment. Its derivative is 0 where the deviations are all 0."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        standardize = Standardize(self.axes, self.correction, self.eps, self.is_centered, 0.0)
        return self.average_products(tangent, standardize(*node.operands))

    def decompose(self, node: Node) -> Node:
        return _ScaledRows(self, *node.operands).compute_result(sqrt, degree=1)


@dataclass(frozen=True)
class RowScale(Moment):
    """The power of two that moves each row's squares into range. It is 1 on the fast path."""

    def jvp(self, node: Node, index: int, tangent: Node) -> None:
        return None

    def decompose(self, node: Node) -> Node:
        return _ScaledRows(self, *node.operands).scale or full_like(node, 1)


@dataclass(frozen=True)
class ScaledReciprocal(Moment):
    """`1 / (StandardDeviation * RowScale)`, or `zero_reciprocal` where the deviation is 0."""

    zero_reciprocal: float = math.inf

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (x,) = node.operands
        deviation_tangent = self.average_products(tangent, Standardize(*astuple(self))(x))
        reciprocal = multiply(node, self.compute_scale(x))
        return multiply(multiply(deviation_tangent, reciprocal), negate(node))

    def decompose(self, node: Node) -> Node:
        return _ScaledRows(self, *node.operands).compute_scaled_statistics(self.zero_reciprocal)[1]


@dataclass(frozen=True)
class Standardize(Moment):
    """The deviations, divided by `StandardDeviation`, or times `zero_reciprocal` if that is 0."""

    zero_reciprocal: float = math.inf

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, operands[0].shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (x,) = node.operands

        def broadcast_rows(values: Node) -> Node:
            return broadcast_over_axes(values, self.axes, x.shape)

        factors = [self.compute_scale(x), ScaledReciprocal(*astuple(self))(x)]
        if not self.can_underflow(x):  # Otherwise the product of the factors could overflow.
            factors = [multiply(*factors)]
        tangent = reduce(multiply, map(broadcast_rows, factors), tangent)
        result = subtract(
            tangent, multiply(node, broadcast_rows(self.average_products(tangent, node)))
        )
        if not self.is_centered:
            return result
        mean = _divide_by(reduce_sum(tangent, self.axes), count_elements(x, self.axes))
        return subtract(result, broadcast_rows(mean))

    def decompose(self, node: Node) -> Node:
        # Only the statistics have fallbacks, so this loop can be fused into its consumers.
        rows = _ScaledRows(self, *node.operands)
        mean, reciprocal = rows.compute_scaled_statistics(self.zero_reciprocal)
        return multiply(
            rows.compute_deviations(rows.scale, mean),
            broadcast_over_axes(reciprocal, self.axes, node.shape),
        )


class _ScaledRows:
    """Builds the fast path and the fallback path of `moment` for the rows of `x`.

    Without `detects_underflow`, only rows that overflow take the fallback path.
    """

    def __init__(self, moment: Moment, x: Node, *, detects_underflow: bool = True) -> None:
        self._moment, self._x, self._axes = moment, x, moment.axes
        self._first = _get_first(x, self._axes)
        self._fast_mean = self._compute_mean(None)
        variance = self._compute_variance(None, self._fast_mean)
        self._fast_moment = self._add_eps(variance, full_like(variance, moment.eps))

        # These scales move every affected row well inside the range, for up to 2 ** 40 elements.
        info = np.finfo(x.dtype.numpy)
        down_scale, up_scale = 2.0 ** (-info.maxexp * 2 // 3), 2.0 ** (-info.minexp * 5 // 6)
        # Each scale, with the rows that need it.
        self._cases = [(down_scale, invert(is_finite(self._fast_moment)))]
        if detects_underflow and moment.can_underflow(x):
            has_underflow = less(self._fast_moment, float(info.tiny))
            is_small = less(absolute(self._first), _MIN_EXACT_MAGNITUDE)
            self._cases.append((up_scale, bitwise_and(has_underflow, is_small)))
        # The scale of each row, or None if no row can need one.
        self.scale: Node | None = None
        if not has_narrow_range(x):
            self.scale = Materialize()(self._select_by_scale(lambda scale: scale))

    def compute_result(self, function: Callable[[Node], Node], degree: int) -> Node:
        """Return `function(moment)`, which is homogeneous of `degree` in `x`."""

        def build_fallback(predicate: Node) -> Node:
            assert self.scale
            mean = self._compute_mean(self.scale, predicate)
            result = function(self._compute_scaled_moment(mean, predicate))
            for _ in range(degree):
                result = divide(result, self.scale)
            return result

        return self._attach_fallback(function(self._fast_moment), build_fallback)

    def compute_scaled_statistics(self, zero_reciprocal: float) -> tuple[Node | None, Node]:
        """Return the mean for `compute_deviations`, and the reciprocal standard deviation.

        Both are of `x * scale`. `zero_reciprocal` replaces the reciprocal of 0.
        """

        def invert_root(moment: Node) -> Node:
            return where(equal(moment, 0), zero_reciprocal, divide(1, sqrt(moment)))

        mean = self._fast_mean and self._attach_fallback(
            self._fast_mean, lambda predicate: self._compute_row_mean(self.scale, predicate)
        )
        return mean, self._attach_fallback(
            invert_root(self._fast_moment),
            lambda predicate: invert_root(self._compute_scaled_moment(mean, predicate)),
        )

    def _attach_fallback(self, unscaled: Node, build_fallback: Callable[[Node], Node]) -> Node:
        """Return `unscaled`, or `build_fallback(predicate)` for the rows that need a scale."""
        if not self.scale:
            return unscaled
        fast_result = unscaled
        for _, is_affected in self._cases:
            fast_result = where(is_affected, math.nan, fast_result)
        return NanFallback()(fast_result, build_fallback(is_nan(fast_result)))

    def _select_by_scale(self, compute_value: Callable[[float], float]) -> Node:
        """Return `compute_value(scale)` for the scale of each row."""
        values = full_like(self._fast_moment, compute_value(1.0))
        for scale, is_affected in self._cases:
            values = where(is_affected, full_like(values, compute_value(scale)), values)
        return values

    def _compute_scaled_moment(self, mean: Node | None, predicate: Node) -> Node:
        eps = self._select_by_scale(lambda scale: self._moment.eps * scale * scale)
        return self._add_eps(self._compute_variance(self.scale, mean, predicate), eps)

    def _add_eps(self, variance: Node, eps: Node) -> Node:
        return add(variance, eps) if self._moment.eps else variance

    def compute_deviations(self, scale: Node | None, mean: Node | None) -> Node:
        """Return `x * scale`, minus its first element and `mean` if the moment is centered.

        Subtracting the first element keeps the mean's rounding error small relative to the
        deviations.
        """
        x, first = self._x, self._first
        if scale:
            x, first = contractible_multiply(x, self._broadcast(scale)), multiply(first, scale)
        if self._moment.is_centered:
            x = subtract(x, self._broadcast(first))
        return subtract(x, self._broadcast(mean)) if mean else x

    def _compute_mean(self, scale: Node | None, *predicate: Node) -> Node | None:
        return self._compute_row_mean(scale, *predicate) if self._moment.is_centered else None

    def _compute_row_mean(self, scale: Node | None, *predicate: Node) -> Node:
        total = sum_rows(self.compute_deviations(scale, None), self._axes, *predicate)
        return _divide_by(total, count_elements(self._x, self._axes))

    def _compute_variance(self, scale: Node | None, mean: Node | None, *predicate: Node) -> Node:
        deviations = self.compute_deviations(scale, mean)
        total = sum_rows(contractible_multiply(deviations, deviations), self._axes, *predicate)
        return _divide_by(total, self._moment.get_divisor(self._x))

    def _broadcast(self, values: Node) -> Node:
        return broadcast_over_axes(values, self._axes, self._x.shape)


def _get_result_shape(x: Node, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(x.shape) if axis not in axes)


def _get_first(x: Node, axes: Sequence[int]) -> Node:
    """Return the first element of `x` along `axes`, which the result omits."""
    first = Slice(tuple(range(1 if axis in axes else n) for axis, n in enumerate(x.shape)))(x)
    result_axes = [axis for axis in range(x.ndim) if axis not in axes]
    return broadcast_in_dim(first, _get_result_shape(x, axes), result_axes)


def _divide_by(x: Node, divisor: float) -> Node:
    return divide(x, full_like(x, divisor))
