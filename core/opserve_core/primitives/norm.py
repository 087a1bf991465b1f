"""The p-norm and its gradient, from which distances and their derivatives are built.

Powers overflow long before the norm does. So each result is first computed by the unscaled formula
(the fast path) and set to NaN if it left the range where that is accurate. Only those results are
recomputed with scaling in float64 (the fallback path).
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import NanFallback
from opserve_core.primitives.broadcast import (
    Reduce,
    Sum,
    SupportsSumRewrite,
    apply_before_broadcast,
    broadcast_in_dim,
    broadcast_to,
    get_broadcast_axes,
    reduce_sum,
    unbroadcast_axes,
)
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import (
    MAX_UNROLLED_EXPONENT,
    ConstantPower,
    absolute,
    bitwise_and,
    bitwise_or,
    contractible_multiply,
    convert,
    divide,
    equal,
    expand_power,
    flip_sign,
    is_finite,
    is_nan,
    less,
    less_equal,
    multiply,
    negate,
    not_equal,
    sqrt,
    subtract,
    where,
)
from opserve_core.primitives.reductions import Max, reduce_any

# A sum of powers this many times the smallest normal number is unaffected by subnormal terms.
_UNDERFLOW_HEADROOM = 2.0**40
# The range of p that has a fast path. Outside it, powers usually overflow float32, or the root
# amplifies their rounding errors.
_FAST_PATH_P_RANGE = (0.25, 32)
# With this many pairs per row, the cost of one more pass over the rows is negligible.
_MIN_PAIRS_FOR_EQUAL_ROW_TEST = 128


def compute_norm(x: Node, axes: tuple[int, ...], p: float) -> Node:
    """Return the `p`-norm of `x` (float32 or float64) over `axes`. `p` = 0 counts nonzeros."""
    if p == 0:
        nonzero = convert(not_equal(x, 0), x.dtype)
        return reduce_sum(where(is_nan(x), math.nan, nonzero), axes)
    if p == 1 or x.size == 0:
        return reduce_sum(absolute(x), axes)
    return Max(axes)(absolute(x)) if p == math.inf else Norm(axes, p)(x)


@dataclass(frozen=True)
class Norm(Reduce):
    """The p-norm over `axes`, for a finite, positive `p`."""

    p: float

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (x,) = node.operands
        return reduce_sum(
            NormGradient(self.p, self.axes)(tangent, x, self.broadcast_result(node, x)), self.axes
        )

    def decompose(self, node: Node) -> Node:
        (x,) = node.operands
        if not _has_fast_path(self.p):
            return self._build_fallback(x)
        power_sum = Sum(self.axes)(self._compute_power(x))
        is_accurate = _is_in_safe_range(power_sum, _UNDERFLOW_HEADROOM)
        if x.primitive == subtract and all(map(_has_many_pairs, x.operands)):
            # Equal rows are common among this many pairs, and a cheap test keeps their zero
            # distance on the fast path.
            is_exact = bitwise_and(*(self._has_no_tiny_elements(operand) for operand in x.operands))
            is_accurate = bitwise_or(is_accurate, bitwise_and(equal(power_sum, 0), is_exact))
        fast_result = where(is_accurate, self._compute_root(power_sum), math.nan)
        return NanFallback()(fast_result, self._build_fallback(x, is_nan(fast_result)))

    def _has_no_tiny_elements(self, x: Node) -> Node:
        """Return where no element of `x` is so small that a difference's power could round to 0."""
        info = np.finfo(x.dtype.numpy)
        min_magnitude = 4 * float(info.smallest_subnormal) ** (1 / max(self.p, 1)) / float(info.eps)
        result_axes = [axis for axis in range(x.ndim) if axis not in self.axes]
        magnitude = absolute(unbroadcast_axes(x, get_broadcast_axes(x)))
        largest_tiny = Max(self.axes)(
            where(less(magnitude, full_like(magnitude, min_magnitude)), magnitude, 0)
        )
        return broadcast_in_dim(
            equal(largest_tiny, 0), [x.shape[axis] for axis in result_axes], range(len(result_axes))
        )

    def _build_fallback(self, x: Node, *predicate: Node) -> Node:
        """Return the norm of `x`, scaled by its largest magnitude so that the largest power is 1.

        `predicate`, if given, selects the results to compute.
        """
        largest = Max(self.axes)(absolute(x), *predicate)
        is_finite_nonzero = bitwise_and(less(0, largest), less(largest, math.inf))
        predicate = tuple(bitwise_and(flag, is_finite_nonzero) for flag in predicate)
        power_sum = self.sum_scaled_powers(x, largest, *predicate)
        result = multiply(self._compute_root(power_sum), _to_float64(largest))
        return where(is_finite_nonzero, convert(result, x.dtype), largest)

    def sum_scaled_powers(self, x: Node, largest: Node, *predicate: Node) -> Node:
        """Return the sum of `(|x| / largest) ** p` in float64, where `predicate` is true."""
        # With p < 1 the powers cannot overflow, but the ratios could underflow.
        if self.p < 1:
            power_sum = Sum(self.axes)(self._compute_power(_to_float64(x)), *predicate)
            return divide(power_sum, self._compute_power(_to_float64(largest)))
        ratio = divide(_to_float64(x), _to_float64(self.broadcast_result(largest, x)))
        return Sum(self.axes)(self._compute_power(ratio), *predicate)

    def _compute_power(self, x: Node) -> Node:
        is_unrolled_even_power = self.p in range(0, MAX_UNROLLED_EXPONENT + 1, 2)
        return expand_power(x if is_unrolled_even_power else absolute(x), self.p)

    def _compute_root(self, power_sum: Node) -> Node:
        return expand_power(power_sum, 1 / Fraction(self.p))


@dataclass(frozen=True)
class NormGradient(SupportsSumRewrite):
    """For operands (weight, x, norm): `weight * sign(x) * (|x| / norm) ** (p - 1)`.

    The result is 0 where x or norm is 0. Nonempty `axes` declare that norm is the p-norm of x over
    those axes. The fallback path then ignores the norm operand, because it may have overflowed and
    p amplifies its rounding error.
    """

    p: float
    axes: tuple[int, ...] = ()

    def batch(self, size: int) -> "NormGradient":
        return NormGradient(self.p, tuple(axis + 1 for axis in self.axes))

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        weight, x, norm = node.operands
        if index == 0:
            return self(tangent, x, norm)

        def divide_by_norm(weight: Node, norm: Node) -> Node:
            scaled = multiply(weight, full_like(weight, self.p - 1))
            return where(equal(norm, 0), 0, divide(scaled, _replace_zero_with_one(norm)))

        factor = apply_before_broadcast(divide_by_norm, weight, norm)
        # With the factors in this order, the transpose is also a `NormGradient`, with a fast sum.
        if index == 2:
            return multiply(self(tangent, x, norm), negate(factor))
        if self.p != 2:
            ratio = divide(absolute(x), _replace_zero_with_one(norm))
            factor = multiply(factor, ConstantPower(self.p - 2)(ratio))
        return multiply(tangent, factor)

    def decompose(self, node: Node) -> Node:
        gradient, is_in_range, extended = self._build_formulas(*node.operands)
        x = node.operands[1]
        # A `NanFallback` is stored, which a tensor of pairwise differences must not be.
        is_pairwise = x.primitive == subtract and all(map(get_broadcast_axes, x.operands))
        if node.dtype is not DType.FLOAT64 or is_pairwise:
            return convert(gradient, node.dtype)
        return NanFallback()(where(is_in_range, gradient, math.nan), extended)

    def _build_fallback(self, weight: Node, x: Node, norm: Node, *nan_mask: Node) -> Node:
        """Return the gradient in float64, by a formula that avoids overflow.

        `nan_mask`, if given, marks the results that the fast path failed to compute.
        """
        gradient, is_in_range, extended = self._build_formulas(weight, x, norm, *nan_mask)
        return where(is_in_range, gradient, extended) if x.dtype is DType.FLOAT64 else gradient

    def _build_formulas(
        self, weight: Node, x: Node, norm: Node, *nan_mask: Node
    ) -> tuple[Node, Node, Node]:
        """Return the float64 gradient, where it is accurate, and a formula for other elements.

        For float64 operands, `|x| / norm` or its power can leave the range where the result does
        not. The second formula uses their fourth roots, which is slower and less accurate.
        """
        is_zero = bitwise_or(equal(x, 0), equal(norm, 0))
        if x.primitive == subtract:
            # A difference may have overflowed, but the gradient depends only on ratios.
            scale = where(equal(norm if self.axes else absolute(x), math.inf), 0.5, full_like(x, 1))
            x = subtract(*(multiply(operand, scale) for operand in x.operands))
            norm = multiply(norm, scale)
        weight = _to_float64(weight)
        if self.axes:
            reduction = Norm(self.axes, self.p)
            norm_shape = reduction.infer_type(x).shape
            predicate = [
                broadcast_to(reduce_any(mask, range(mask.ndim)), norm_shape) for mask in nan_mask
            ]
            largest = Max(self.axes)(absolute(x), *predicate)
            power_sum = reduction.sum_scaled_powers(x, largest, *predicate)
            correction = expand_power(power_sum, 1 / Fraction(self.p) - 1)
            weight, norm = (
                multiply(weight, reduction.broadcast_result(correction, x)),
                reduction.broadcast_result(largest, x),
            )
        magnitude, norm = _to_float64(absolute(x)), _to_float64(norm)

        def apply_sign(gradient: Node) -> Node:
            return where(is_zero, 0, flip_sign(gradient, _to_float64(x)))

        slope = self._compute_slope(magnitude, norm)
        root = self._compute_slope(sqrt(sqrt(magnitude)), sqrt(sqrt(norm)))
        most_extreme = divide(magnitude, norm) if 1 < self.p < 2 else slope
        return (
            apply_sign(multiply(weight, slope)),
            bitwise_or(is_zero, _is_in_safe_range(most_extreme, 1)),
            apply_sign(reduce(multiply, [root] * 4, weight)),
        )

    def _compute_slope(self, magnitude: Node, norm: Node) -> Node:
        """Return `(magnitude / norm) ** (p - 1)`."""
        if self.p < 1:
            return divide(expand_power(norm, 1 - self.p), expand_power(magnitude, 1 - self.p))
        return expand_power(divide(magnitude, norm), self.p - 1)

    def rewrite_sum(self, node: Node, reduction: Sum) -> Node:
        """Divide once per norm, which leaves one multiply-add per element of the sum."""
        if not _has_fast_path(self.p):
            return reduction(node)
        weight, x, norm = node.operands
        if get_broadcast_axes(weight) & get_broadcast_axes(norm):
            scale = apply_before_broadcast(self._compute_scale, weight, norm)
            terms = contractible_multiply(scale, self._compute_signed_power(x))
        else:
            scale = apply_before_broadcast(self._compute_scale, full_like(weight, 1), norm)
            terms = contractible_multiply(weight, multiply(scale, self._compute_signed_power(x)))
        unscaled_sum = reduction(terms)
        fast_result = where(is_finite(unscaled_sum), unscaled_sum, math.nan)
        fallback_result = reduction(
            self._build_fallback(weight, x, norm, is_nan(fast_result)), is_nan(fast_result)
        )
        return NanFallback()(fast_result, convert(fallback_result, node.dtype))

    def _compute_scale(self, weight: Node, norm: Node) -> Node:
        """Return `weight / norm ** (p - 1)`, or NaN where that would be inaccurate."""
        divisor = expand_power(norm, self.p - 1)
        scale = divide(weight, divisor)
        is_scale_accurate = bitwise_or(_is_in_safe_range(scale, 1), equal(weight, 0))
        is_accurate = bitwise_and(
            is_scale_accurate, _is_in_safe_range(divisor, _UNDERFLOW_HEADROOM**2)
        )
        # A subnormal norm has already lost precision.
        if self.axes and self.p < 2:
            is_accurate = bitwise_and(is_accurate, _is_in_safe_range(norm, 1))
        return where(equal(norm, 0), 0, where(is_accurate, scale, math.nan))

    def _compute_signed_power(self, x: Node) -> Node:
        """Return `sign(x) * |x| ** (p - 1)`."""
        if self.p in range(2, MAX_UNROLLED_EXPONENT + 1):
            odd_power = expand_power(x, self.p - 1 - self.p % 2)
            return multiply(odd_power, absolute(x)) if self.p % 2 else odd_power
        return flip_sign(expand_power(absolute(x), self.p - 1), x)


def _has_fast_path(p: float) -> bool:
    return _FAST_PATH_P_RANGE[0] <= p <= _FAST_PATH_P_RANGE[1]


def _has_many_pairs(x: Node) -> bool:
    return (
        math.prod(x.shape[axis] for axis in get_broadcast_axes(x)) >= _MIN_PAIRS_FOR_EQUAL_ROW_TEST
    )


def _is_in_safe_range(x: Node, headroom: float) -> Node:
    """Return where `|x|` is finite and at least `headroom` times the smallest normal number."""
    min_magnitude = float(np.finfo(x.dtype.numpy).tiny) * headroom
    magnitude = absolute(x)
    return bitwise_and(less_equal(min_magnitude, magnitude), less(magnitude, math.inf))


def _replace_zero_with_one(divisor: Node) -> Node:
    return where(equal(divisor, 0), 1, divisor)


def _to_float64(x: Node) -> Node:
    return convert(x, DType.FLOAT64)
