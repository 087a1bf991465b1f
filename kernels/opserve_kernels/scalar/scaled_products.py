"""Products of a tangent and a derivative that may itself be out of the range of its dtype.

Each function multiplies directly, and detects the elements whose derivative overflowed or
underflowed. Its fallback recomputes those with the mantissas and exponents kept apart.
"""

import functools
import math
import operator
from collections.abc import Sequence

from opserve_kernels.scalar.approximation import (
    clamp,
    exponent_bias,
    ldexp,
    round_product,
    split_exponent,
)
from opserve_kernels.scalar.transcendental import exp, float_power
from opserve_kernels.scalar.value import V


def _get_smallest_normal(x: V) -> float:
    return 2.0 ** (1 - exponent_bias(x))


def _is_normal(x: V) -> V:
    return (x.abs() >= _get_smallest_normal(x)) & (x.abs() < math.inf)


def _split_signed(x: V) -> tuple[V, V]:
    """Return the exponent and the signed mantissa of `x`. 0, infinity and NaN are mantissas."""
    exponent, mantissa = split_exponent(x.abs())
    is_regular = (x.abs() > 0) & (x.abs() < math.inf)
    return is_regular.select(exponent, 0), is_regular.select(mantissa.call("copysign", x), x)


def _compute_scaled_product(factors: Sequence[V], divisors: Sequence[V] = ()) -> V:
    """Return the product of `factors` over that of `divisors`, with no intermediate overflow."""
    exponents, mantissas = zip(*map(_split_signed, factors), strict=True)
    exponent = functools.reduce(operator.add, exponents)
    mantissa = functools.reduce(operator.mul, mantissas)
    for divisor_exponent, divisor_mantissa in map(_split_signed, divisors):
        exponent, mantissa = exponent - divisor_exponent, mantissa / divisor_mantissa
    limit = 2 * exponent_bias(mantissa) - 2
    result: V = ldexp(mantissa, round_product(clamp(exponent, -limit, limit), 1)[1])
    return result


def multiply_by_ratio(x: V, numerator: V, first_divisor: V, second_divisor: V) -> V:
    """Return `x * numerator / (first_divisor * second_divisor)`."""
    divisor = first_divisor * second_divisor
    ratio = numerator / divisor
    is_in_range = (_is_normal(ratio) | numerator.equals(0)) & (
        divisor.abs() >= _get_smallest_normal(x)
    )
    return (x * ratio).select_unlikely(
        ~is_in_range,
        lambda: _compute_scaled_product([x, numerator], [first_divisor, second_divisor]),
    )


def multiply_by_exponential(x: V, value: V, coefficient: V, exponent: V) -> V:
    """Return `x * value`.

    Where `exp(exponent)` is out of the normal range, `value` stands for
    `coefficient * exp(exponent)`.
    """

    def multiply_by_roots() -> V:
        root = exp(exponent * 0.25)
        return _compute_scaled_product([x, coefficient, root, root, root, root])

    normal_limit = -math.log(_get_smallest_normal(x))
    # Beyond three times the limit, no `x` brings the product back into range.
    is_recoverable = (exponent.abs() > normal_limit) & (exponent.abs() < 3 * normal_limit)
    return (x * value).select_unlikely(is_recoverable, multiply_by_roots)


def multiply_by_power(x: V, coefficient: V, power: V, base: V, exponent: V) -> V:
    """Return `x * coefficient * power`, where `power` is the rounded `base ** exponent`."""

    def multiply_by_roots() -> V:
        root = power.is_nan().select(power, float_power(base.abs(), exponent * 0.25))
        # The true root is finite, so a zero `x` or `coefficient` must not produce NaN.
        is_finite_power = (base.abs() < math.inf) & (exponent.abs() < math.inf)
        root = (root.equals(math.inf) & is_finite_power).select(2.0 ** exponent_bias(x), root)
        signed_root = root.call("copysign", power)
        return _compute_scaled_product([x, coefficient, signed_root, root, root, root])

    derivative = coefficient * power
    is_in_range = (_is_normal(derivative) & _is_normal(power)) | base.equals(0)
    return (x * derivative).select_unlikely(~is_in_range, multiply_by_roots)
