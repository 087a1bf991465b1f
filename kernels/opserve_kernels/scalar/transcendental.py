"""Transcendental functions in float32 and float64, accurate to 4 ulps, without lookup tables.

Each function reduces its argument to a small interval and evaluates a polynomial there. The code
is branch-free, so that it vectorizes, apart from a fallback for very large angles. A pair of names
such as `square` and `square_low` is one double-word number: a rounded value and its error term.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from opserve_kernels.scalar.approximation import (
    HALF_PI,
    LN2,
    LN10,
    PI,
    Polynomial,
    clamp,
    exp2_integer,
    exponent_bias,
    ldexp,
    make_taylor_series,
    mantissa_bits,
    round_product,
    split_constant,
    split_exponent,
    two_product,
    two_sum,
)
from opserve_kernels.scalar.value import V

# Each polynomial approximates the remainder of its function's series after the leading terms.
_EXP = Polynomial(
    make_taylor_series(lambda k: Decimal(1) / math.factorial(k + 2)), -0.347, 0.347, (5, 10)
)
# One more term makes integer powers exact when they are representable.
_PRECISE_EXP = replace(_EXP, term_counts=(6, 11))
_LOG = Polynomial(make_taylor_series(lambda k: Decimal(2) / (2 * k + 3)), 0, 0.0295, (3, 7))
_LOG_TAIL = Polynomial(make_taylor_series(lambda k: Decimal(2) / (2 * k + 5)), 0, 0.0295, (3, 7))
_SIN = Polynomial(
    make_taylor_series(lambda k: Decimal(-((-1) ** k)) / math.factorial(2 * k + 3)), 0, 0.63, (3, 6)
)
_COS = Polynomial(
    make_taylor_series(lambda k: Decimal(-((-1) ** k)) / math.factorial(2 * k + 2)), 0, 0.63, (4, 7)
)
_SINH = Polynomial(
    make_taylor_series(lambda k: Decimal(1) / math.factorial(2 * k + 3)), 0, 1, (3, 6)
)
_ATAN = Polynomial(
    make_taylor_series(lambda k: Decimal(-((-1) ** k)) / (2 * k + 3)), 0, 0.25, (5, 12)
)
_erf_series = make_taylor_series(
    lambda k: Decimal(2 * (-1) ** k) / (math.factorial(k) * (2 * k + 1)) / PI.sqrt()
)
_ERF = Polynomial(_erf_series, 0, 1, (6, 12))
_LOG_ERFC = Polynomial(lambda t: (1 - (t + 1) * _erf_series((t + 1) ** 2)).ln(), 0, 5, (10, 24))


def _clamp_magnitude(x: V, limit: float) -> V:
    """Return `min(abs(x), limit)`. NaN propagates."""
    return (x.abs() > limit).select(limit, x.abs())


def _decompose_exp(x: V, x_low: V | None = None) -> tuple[V, V]:
    """Return `fraction` and `exponent` with `exp(x + x_low) == (1 + fraction) * 2 ** exponent`."""
    multiple, exponent = round_product(x, 1 / math.log(2))
    ln2, ln2_low = split_constant(LN2, x.dtype)
    x = multiple.call("fma", -ln2, x)
    if x_low:
        x, polynomial = x + multiple.call("fmuladd", -ln2_low, x_low), _PRECISE_EXP
    else:
        x, polynomial = multiple.call("fmuladd", -ln2_low, x), _EXP
    return (x * x).call("fmuladd", polynomial(x), x), exponent


def _scaled_exp(x: V, factor: V | float = 1, x_low: V | None = None) -> V:
    """Return `factor * exp(x + x_low)`.

    `factor` is applied before the power of two, so a representable result neither overflows nor
    underflows on the way.
    """
    # Beyond this limit the result is 0 or infinity. Within it, the exponent is valid for `ldexp`.
    limit = 1.3 * exponent_bias(x)
    fraction, exponent = _decompose_exp(clamp(x, -limit, limit), x_low)
    return ldexp(fraction.call("fmuladd", factor, factor), exponent)


def exp(x: V) -> V:
    return _scaled_exp(x)


def expm1(x: V) -> V:
    limit = (exponent_bias(x) + 1.2) * math.log(2)
    fraction, exponent = _decompose_exp(clamp(x, -mantissa_bits(x), limit))
    half = exp2_integer(exponent - 1, x)
    result = exponent.equals(0).select(fraction, fraction.call("fmuladd", half, half - 0.5) * 2)
    return result.call("copysign", x)


def _decompose_log(x: V) -> tuple[V, V, V]:
    """Return `exponent`, `linear` and `tail` with `log(x) == exponent * log(2) + linear + tail`.

    `linear` is exact, and `tail` is small.
    """
    exponent, mantissa = split_exponent(x)
    linear = mantissa - 1
    ratio = linear / (mantissa + 1)
    square = ratio * ratio
    return exponent, linear, ratio * square.call("fmuladd", _LOG(square), -linear)


def _select_log_special_cases(x: V, result: V) -> V:
    """Return `result` where `x` is positive and finite, and IEEE 754's `log(x)` elsewhere."""
    special = x.equals(0).select(-math.inf, (x > 0).select(x, math.nan))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: V, correction: V | None = None) -> V:
    """Return `log(x) + correction`, where `correction` is small."""
    exponent, linear, tail = _decompose_log(x)
    ln2, ln2_low = split_constant(LN2, x.dtype)
    tail = exponent.call("fmuladd", ln2_low, tail + correction if correction else tail)
    return _select_log_special_cases(x, exponent.call("fma", ln2, linear + tail))


def _log_to_base(x: V, log_of_base: Decimal) -> V:
    """Return `log(x) / log_of_base`, which is exact for integer powers of the base."""
    exponent, linear, tail = _decompose_log(x)
    scale, scale_low = split_constant(1 / log_of_base, x.dtype)
    log_two, log_two_low = split_constant(LN2 / log_of_base, x.dtype)
    low = tail.call("fmuladd", scale, linear.call("fmuladd", scale_low, exponent * log_two_low))
    result = exponent.call("fma", log_two, linear.call("fma", scale, low))
    return _select_log_special_cases(x, result)


def log2(x: V) -> V:
    return _log_to_base(x, LN2)


def log10(x: V) -> V:
    return _log_to_base(x, LN10)


def log1p(x: V) -> V:
    rounded = x + 1
    return x.equals(0).select(x, log(rounded, (x - (rounded - 1)) / rounded))


def _double_word_log(x: V) -> tuple[V, V]:
    """Return `log(x)` as a double-word number, because a power's exponent amplifies its error.

    The logarithm of the mantissa is the series of `2 * atanh((mantissa - 1) / (mantissa + 1))`.
    """
    exponent, mantissa = split_exponent(x)
    dividend = mantissa - 1
    divisor, divisor_low = two_sum(mantissa, x.constant_like(1))
    inverse = x.constant_like(1) / divisor
    ratio = dividend * inverse
    ratio_low = (-ratio).call("fma", divisor_low, (-ratio).call("fma", divisor, dividend)) * inverse
    square, square_low = two_product(ratio, ratio)
    cube, cube_low = two_product(square, ratio)
    two_thirds, two_thirds_low = split_constant(Decimal(2) / 3, x.dtype)
    tail, tail_low = two_product(cube, two_thirds)
    tail_low += square_low.call("fmuladd", ratio, cube_low) * two_thirds
    tail_low += cube * square.call("fmuladd", _LOG_TAIL(square), two_thirds_low)
    ln2, ln2_low = split_constant(LN2, x.dtype)
    exponent_term, exponent_term_low = two_product(exponent, ln2)
    total, first_error = two_sum(exponent_term, ratio * 2)
    total, second_error = two_sum(total, tail)
    derivative = square.call("fmuladd", square.call("fmuladd", 2, 2), 2)
    total_low = first_error + second_error + exponent.call("fmuladd", ln2_low, exponent_term_low)
    return two_sum(total, total_low + ratio_low.call("fmuladd", derivative, tail_low))


def float_power(x: V, y: V) -> V:
    """Return `x ** y`, with the special cases of C's `pow`."""
    magnitude, is_finite_nonzero = x.abs(), (x.abs() > 0) & (x.abs() < math.inf)
    logarithm, logarithm_low = _double_word_log(magnitude)
    product, product_low = two_product(_select_log_special_cases(magnitude, logarithm), y)
    is_in_range = is_finite_nonzero & (product.abs() < 2 * exponent_bias(x))
    product_low = is_in_range.select(logarithm_low.call("fmuladd", y, product_low), 0)
    result = magnitude.equals(1).select(1, _scaled_exp(product, x_low=product_low))
    is_integer, half = y.call("floor").equals(y), y * 0.5
    is_odd = is_integer & half.call("floor").not_equal(half)
    result = is_odd.select(result.call("copysign", x), result)
    result = ((x < 0) & is_finite_nonzero & ~is_integer).select(math.nan, result)
    return y.equals(0).select(1, result)


def _evaluate_trigonometric(
    x: V, fallback: Callable[[], V], reconstruct: Callable[[V, V, V], V]
) -> V:
    """Reduce `x` modulo pi / 2, and return `reconstruct(sine, cosine, quadrant)`.

    `sine` and `cosine` are those of the reduced angle. The Cody-Waite reduction loses accuracy for
    a large `x`, which uses `fallback()` instead.
    """
    multiple, quadrant = round_product(x, 2 / math.pi)
    angle = x
    for term in split_constant(HALF_PI, x.dtype, 3):
        angle = multiple.call("fma", -term, angle)
    square = angle * angle
    sine = angle.equals(0).select(x, (angle * square).call("fmuladd", _SIN(square), angle))
    result = reconstruct(sine, square.call("fmuladd", _COS(square), 1), quadrant)
    return result.select_unlikely(x.abs() > 2.0 ** (mantissa_bits(x) * 3 // 5), fallback)


def _reconstruct_sin(sine: V, cosine: V, quadrant: V) -> V:
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _reconstruct_cos(sine: V, cosine: V, quadrant: V) -> V:
    return _reconstruct_sin(sine, cosine, quadrant + 1)


def _reconstruct_tan(sine: V, cosine: V, quadrant: V) -> V:
    is_even = (quadrant & 1).equals(0)
    return is_even.select(sine, -cosine) / is_even.select(cosine, sine)


def sin(x: V) -> V:
    return _evaluate_trigonometric(x, lambda: x.call("sin"), _reconstruct_sin)


def cos(x: V) -> V:
    return _evaluate_trigonometric(x, lambda: x.call("cos"), _reconstruct_cos)


def tan(x: V) -> V:
    return _evaluate_trigonometric(x, lambda: x.call("tan"), _reconstruct_tan)


def atan2(y: V, x: V) -> V:
    """Return the angle of the point (`x`, `y`).

    Reflections map the angle into the first octant. If its tangent exceeds 1 / 2, pi / 4 is then
    subtracted, so that the polynomial only needs to cover tangents up to 1 / 2.
    """
    is_steep = y.abs() > x.abs()
    smaller, larger = is_steep.select(x.abs(), y.abs()), is_steep.select(y.abs(), x.abs())
    is_rotated = (smaller + smaller > larger) | smaller.equals(math.inf)
    scale = (larger > 1).select(x.constant_like(0.5), 1)  # keeps `smaller + larger` finite
    numerator = is_rotated.select((smaller - larger) * scale, smaller)
    ratio = numerator / is_rotated.select(smaller.call("fmuladd", scale, larger * scale), larger)
    ratio = smaller.equals(larger).select(0, ratio)
    square = ratio * ratio
    angle = (ratio * square).call("fmuladd", _ATAN(square), ratio)
    octants = is_rotated.select(x.constant_like(1), 0)
    for is_reflected, pivot in ((is_steep, 2), (x.to_bits() < 0, 4)):
        angle = is_reflected.select(-angle, angle)
        octants = is_reflected.select(x.constant_like(pivot) - octants, octants)
    high, low = split_constant(PI / 4, x.dtype)
    return octants.call("fma", high, octants.call("fmuladd", low, angle)).call("copysign", y)


def _sqrt_one_minus_square(x: V) -> V:
    return (-x).call("fma", x, 1).call("sqrt")


def atan(x: V) -> V:
    return atan2(x, x.constant_like(1))


def asin(x: V) -> V:
    return atan2(x, _sqrt_one_minus_square(x))


def acos(x: V) -> V:
    return atan2(_sqrt_one_minus_square(x), x)


def hypot(a: V, b: V) -> V:
    """Return `sqrt(a * a + b * b)`, scaled by a power of two if a square would be out of range."""
    estimate, threshold = a.abs() + b.abs(), 2.0 ** (exponent_bias(a) // 3)

    def compute_unscaled(x: V, y: V) -> V:
        return x.call("fmuladd", x, y * y).call("sqrt")

    def compute_scaled() -> V:
        scale, inverse_scale = (
            (estimate > 1).select(a.constant_like(1 / factor), factor)
            for factor in (threshold**2, threshold**-2)
        )
        result = compute_unscaled(a * scale, b * scale) * inverse_scale
        return (a.abs().equals(math.inf) | b.abs().equals(math.inf)).select(math.inf, result)

    is_in_range = (estimate <= threshold) & ((estimate >= 1 / threshold) | estimate.equals(0))
    return compute_unscaled(a, b).select_unlikely(~is_in_range, compute_scaled)


def sinh(x: V) -> V:
    half_exp, square = _scaled_exp(x.abs(), 0.5), x * x
    near_zero = (x * square).call("fmuladd", _SINH(square), x)
    result = (square < 1).select(near_zero, half_exp - x.constant_like(0.25) / half_exp)
    return result.call("copysign", x)


def cosh(x: V) -> V:
    half_exp = _scaled_exp(x.abs(), 0.5)
    return half_exp + x.constant_like(0.25) / half_exp


def tanh(x: V) -> V:
    numerator = expm1(_clamp_magnitude(x, 20) * 2)
    return (numerator / (numerator + 2)).call("copysign", x)


def _evaluate_inverse_hyperbolic(x: V, argument: V) -> V:
    """Return `log1p(argument)`, or the asymptote `log(2 * x)` where `x * x` could overflow."""
    is_large = x > 2.0 ** (mantissa_bits(x) + 4)
    return log1p(is_large.select(x, argument)) + is_large.select(x.constant_like(math.log(2)), 0)


def asinh(x: V) -> V:
    magnitude, square = x.abs(), x * x
    argument = magnitude + square / ((square + 1).call("sqrt") + 1)
    return _evaluate_inverse_hyperbolic(magnitude, argument).call("copysign", x)


def acosh(x: V) -> V:
    offset = (x < 1).select(math.nan, x - 1)
    argument = offset + offset.call("fmuladd", offset, offset * 2).call("sqrt")
    return _evaluate_inverse_hyperbolic(x, argument)


def atanh(x: V) -> V:
    return (log1p(x.abs() * 2 / (x.constant_like(1) - x.abs())) * 0.5).call("copysign", x)


def sigmoid(x: V) -> V:
    exponential = exp(-x.abs())
    return (x < 0).select(exponential, 1) / (exponential + 1)


def sigmoid_derivative(x: V) -> V:
    exponential = exp(-x.abs())
    return exponential / exponential.call("fmuladd", exponential + 2, 1)


def softplus(x: V) -> V:
    return (x < 0).select(0, x) + log1p(exp(-x.abs()))


def logaddexp(a: V, b: V) -> V:
    """Return `log(exp(a) + exp(b))`.

    The difference of `a` and `b` is a double-word number, because `exp` amplifies its error.
    """
    larger, smaller = (a < b).select(b, a), (a < b).select(a, b)
    difference, difference_low = two_sum(smaller, -larger)
    difference = a.equals(b).select(0, difference)  # equal infinities would give NaN
    difference_low = (difference_low.abs() < 2.0**-10).select(difference_low, 0)
    return larger + log1p(_scaled_exp(difference, x_low=difference_low))


def _multiply_by_sigmoid(x: V, magnitude: V, argument: V, argument_low: V | None = None) -> V:
    """Return `x * sigmoid(u)`, where `u` has the sign of `x`.

    `argument + argument_low` is `-abs(u)`. `magnitude` is `abs(x)`, clamped so that the exponent
    is valid for `ldexp`.
    """
    fraction, exponent = _decompose_exp(argument, argument_low)
    numerator = (x < 0).select(-ldexp(fraction.call("fmuladd", magnitude, magnitude), exponent), x)
    return numerator / (ldexp(fraction + 1, exponent) + 1)


def silu(x: V) -> V:
    magnitude = _clamp_magnitude(x, 1.3 * exponent_bias(x))
    return _multiply_by_sigmoid(x, magnitude, -magnitude)


def tanh_gelu(x: V) -> V:
    """Return the tanh approximation of GELU, as `x` times the sigmoid of a cubic in `x`.

    The cubic is a double-word number, because `exp` amplifies its error by its magnitude.
    """
    linear = -(8 / PI).sqrt()
    cubic, cubic_low = split_constant(linear * Decimal("0.044715"), x.dtype)
    linear_high = round(linear * 2**18) / 2**18  # few bits, so `linear_high - factor` is exact
    magnitude = _clamp_magnitude(x, math.cbrt(1.1 * exponent_bias(x) / -cubic))
    square, square_low = two_product(magnitude, magnitude)
    factor = square.call("fmuladd", cubic, linear_high)
    factor_low = square.call("fmuladd", cubic_low, float(linear - Decimal(linear_high)))
    factor_low = square_low.call("fmuladd", cubic, factor_low)
    factor_low += square.call("fma", cubic, -factor + linear_high)
    argument, argument_low = two_product(factor, magnitude)
    argument_low = factor_low.call("fmuladd", magnitude, argument_low)
    return _multiply_by_sigmoid(x, magnitude, argument, argument_low)


# The normal tail is fitted in t = (x - c) / (x + c), which maps [0, inf] to [-1, 1]. This is c.
_TAIL_CENTER = 3


def _compute_scaled_tail(t: Decimal) -> Decimal:
    """Return the normal tail probability at x, times `exp(x * x / 2) * (x + _TAIL_CENTER)`.

    As a function of `t`, this is smooth up to t = 1, where x is infinite.
    """
    x = _TAIL_CENTER * (1 + t) / (1 - t)
    if x < 6:
        z = x / Decimal(2).sqrt()
        return (1 - z * _erf_series(z * z)) / 2 * (x * x / 2).exp() * (x + _TAIL_CENTER)
    fraction = x
    for depth in range(100, 0, -1):  # Laplace's continued fraction
        fraction = x + depth / fraction
    return (x + _TAIL_CENTER) / fraction / (2 * PI).sqrt()


_SCALED_TAIL = Polynomial(_compute_scaled_tail, -1, 0.87, (11, 25))


def _normal_tail(x: V, *, times_x: bool) -> V:
    """Return the standard normal probability above `x`, multiplied by `x` if `times_x`.

    `x` must be between 0 and 40. `scaled_tail` decreases as `ratio` increases, so the rounding
    error of `ratio` partly cancels in their product.
    """
    argument, argument_low = two_product(x * -0.5, x)
    ratio = x / (x + _TAIL_CENTER)
    scaled_tail = _SCALED_TAIL(ratio.call("fmuladd", 2, -1))
    factor = scaled_tail * ratio if times_x else scaled_tail / (x + _TAIL_CENTER)
    return _scaled_exp(argument, factor, argument_low)


def normal_cdf(x: V) -> V:
    tail = _normal_tail(_clamp_magnitude(x, 40), times_x=False)
    return (x < 0).select(tail, x.constant_like(1) - tail)


def gelu(x: V) -> V:
    tail = _normal_tail(_clamp_magnitude(x, 40), times_x=True)
    return ((x < 0).select(0, x) - tail).call("copysign", x)


def erf(x: V) -> V:
    """Return `erf(x)`, from its series for `abs(x) < 1` and from a fit of `log(erfc)` beyond."""
    fraction, exponent = _decompose_exp(_LOG_ERFC(_clamp_magnitude(x, 6) - 1))
    square = x * x
    from_erfc = (fraction + 1).call("fmuladd", -exp2_integer(exponent, x), 1)
    return (square < 1).select(x * _ERF(square), from_erfc.call("copysign", x))


# The function that emits each opcode.
TRANSCENDENTAL_OPS: dict[str, Callable[..., Any]] = {
    "acos": acos,
    "acosh": acosh,
    "asin": asin,
    "asinh": asinh,
    "atan": atan,
    "atan2": atan2,
    "atanh": atanh,
    "cos": cos,
    "cosh": cosh,
    "erf": erf,
    "exp": exp,
    "expm1": expm1,
    "gelu": gelu,
    "hypot": hypot,
    "log": log,
    "log10": log10,
    "log1p": log1p,
    "log2": log2,
    "logaddexp": logaddexp,
    "normal_cdf": normal_cdf,
    "sigmoid": sigmoid,
    "sigmoid_derivative": sigmoid_derivative,
    "silu": silu,
    "sin": sin,
    "sinh": sinh,
    "softplus": softplus,
    "tan": tan,
    "tanh": tanh,
    "tanh_gelu": tanh_gelu,
}
