"""The elementwise opcodes and half-precision storage, for both backends.

float16 and bfloat16 values are held in float32 registers, and are rounded to their own precision
after each instruction.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opserve_core.dtypes import DType
from opserve_kernels.scalar.approximation import (
    LN2,
    Polynomial,
    clamp,
    exponent_bias,
    ldexp,
    make_taylor_series,
    mantissa_bits,
    round_product,
    split_exponent,
)
from opserve_kernels.scalar.scaled_products import (
    multiply_by_exponential,
    multiply_by_power,
    multiply_by_ratio,
)
from opserve_kernels.scalar.transcendental import TRANSCENDENTAL_OPS, float_power
from opserve_kernels.scalar.value import V


def get_storage_dtype(dtype: DType) -> DType:
    """Return the dtype as which elements of `dtype` are loaded and stored."""
    if dtype is DType.BOOL:
        return DType.UINT8
    return dtype if dtype.compute_dtype is dtype else DType.UINT16


def from_storage(raw: V, dtype: DType) -> V:
    """Convert `raw`, a loaded element of `dtype`, to its compute dtype."""
    if dtype is DType.BFLOAT16:
        return (raw.to(DType.UINT32) << 16).reinterpret(DType.FLOAT32)
    if dtype is DType.FLOAT16:
        return _decode_float16(raw)
    return raw.to(dtype)


def to_storage(value: V, dtype: DType) -> V:
    """Convert `value`, which must already be rounded to `dtype`, to its storage dtype."""
    if dtype is DType.BFLOAT16:
        return (value.to_bits() >> 16).to(DType.UINT16)
    if dtype is DType.FLOAT16:
        return _encode_float16(value)
    return value.to(get_storage_dtype(dtype))


def _decode_float16(raw: V) -> V:
    """Convert the float16 bits in `raw` to float32."""
    if raw.has_float16_conversion:
        return raw.reinterpret(DType.FLOAT16).to(DType.FLOAT32)
    bits = raw.to(DType.INT32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.reinterpret(DType.FLOAT32) * 2.0**112).to_bits()
    magnitude = (magnitude < 0x7C00 << 13).select(finite, magnitude | 0x7F800000)
    return (magnitude | ((bits & 0x8000) << 16)).reinterpret(DType.FLOAT32)


def _encode_float16(x: V) -> V:
    """Round the float32 `x` to the nearest float16, ties to even, and return its bits."""
    if x.has_float16_conversion:
        return x.to(DType.FLOAT16).reinterpret(DType.UINT16)
    magnitude = x.abs()
    normal = (magnitude.to_bits() + ((magnitude.to_bits() >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    # Just above 0.5, float32 values have the spacing of float16 subnormals.
    subnormal = (magnitude + 0.5).to_bits() & 0x7FF
    bits = x.is_nan().select(0x7E00, (magnitude < 2.0**-14).select(subnormal, normal.min(0x7C00)))
    return (bits | ((x.to_bits() >> 16) & 0x8000)).to(DType.UINT16)


def apply_opcode(opcode: str, dtype: DType, operands: Sequence[V]) -> V:
    """Emit the elementwise `opcode` on `operands`, and return its result rounded to `dtype`."""
    if opcode == "convert":
        return _convert_dtype(operands[0], dtype)
    result: V = (_EXACT_OPS.get(opcode) or _ROUNDED_OPS[opcode])(*operands)
    return result if opcode in _EXACT_OPS else _round_to_dtype(result, dtype)


def _round_to_dtype(x: V, dtype: DType) -> V:
    """Round `x` to the precision of `dtype` if that is a half type. The result stays float32."""
    if dtype is DType.FLOAT16:
        return _decode_float16(_encode_float16(x))
    if dtype is DType.BFLOAT16:
        bits = x.to_bits()
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000
        return x.is_nan().select(math.nan, rounded.reinterpret(DType.FLOAT32))
    return x


def _convert_dtype(x: V, dtype: DType) -> V:
    """Convert `x` to `dtype`.

    For a half type, each intermediate narrowing rounds to odd, which avoids double rounding.
    """
    if dtype.compute_dtype is dtype:
        return x.to(dtype)
    if x.dtype in (DType.INT64, DType.UINT64):
        rounded_to_odd = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
        x = (x.to(DType.FLOAT64).abs() < 2.0**53).select(x, rounded_to_odd)
    if x.dtype.itemsize <= 2 or x.dtype is DType.FLOAT32:
        return _round_to_dtype(x.to(DType.FLOAT32), dtype)
    exact = x.to(DType.FLOAT64)
    rounded = exact.to(DType.FLOAT32)
    round_trip = rounded.to(DType.FLOAT64)
    truncated = rounded.to_bits() - (round_trip.abs() > exact.abs()).to(DType.INT32)
    sticky_bit = round_trip.not_equal(exact).to(DType.INT32)
    return _round_to_dtype((truncated | sticky_bit).reinterpret(DType.FLOAT32), dtype)


def _flip_sign(x: V, sign: V) -> V:
    """Negate `x` where the sign bit of `sign` is set."""
    return (x.to_bits() ^ (sign.to_bits() & -(1 << 8 * x.dtype.itemsize - 1))).reinterpret(x.dtype)


def _divmod(a: V, b: V) -> tuple[V, V]:
    """Return the floored quotient of `a` and `b`, and the remainder, which has the sign of `b`."""
    if a.dtype.is_float:
        quotient = (a / b).call("floor")
        remainder = (-quotient).call("fma", b, a)
        is_exact = quotient.abs() < 2.0 ** (mantissa_bits(a) + 1)
        is_rounded_up = _has_opposite_sign(remainder, b) & is_exact & ~remainder.is_nan()
        remainder = remainder.select_unlikely(~is_exact | remainder.is_nan(), lambda: a % b)
        remainder = _has_opposite_sign(remainder, b).select(remainder + b, remainder)
        return is_rounded_up.select(quotient - 1, quotient), remainder.call("copysign", b)
    # There is no SIMD integer division, but integers below 2 ** 52 divide exactly as float64.
    b = b.equals(0).select(1, b)
    x, y = a.to(DType.FLOAT64), b.to(DType.FLOAT64)
    is_large = (x.abs() >= 2.0**52) | (y.abs() >= 2.0**52)
    quotient = is_large.select(0, (x / y).call("floor")).truncate(DType.INT64).to(a.dtype)
    if a.dtype.itemsize == 8:
        quotient = quotient.select_unlikely(is_large, lambda: _floor_divide_integers(a, b))
    return quotient, a - quotient * b


def _has_opposite_sign(remainder: V, divisor: V) -> V:
    """Return whether `remainder` is nonzero and differs in sign from `divisor`."""
    return remainder.not_equal(0) & (remainder < 0).not_equal(divisor < 0)


def _floor_divide_integers(a: V, b: V) -> V:
    """Return the floored quotient of `a` and the nonzero `b`, by integer division."""
    if not a.dtype.is_signed:
        return a // b
    divisor = b.equals(-1).select(1, b)  # dividing the minimum integer by -1 would trap
    is_rounded_up = (a % divisor).not_equal(0) & (a < 0).not_equal(b < 0)
    return b.equals(-1).select(-a, a // divisor - is_rounded_up.to(a.dtype))


def _integer_power(base: V, exponent: V) -> V:
    """Return `base ** exponent` by repeated squaring, with a fast path for `exponent <= 7`."""

    def square_and_multiply(bit_count: int) -> V:
        result, square = base.constant_like(1), base
        for bit in range(bit_count):
            result = ((exponent >> bit) & 1).equals(0).select(result, result * square)
            square = square * square
        return result

    return square_and_multiply(3).select_unlikely(
        exponent > 7, lambda: square_and_multiply(8 * base.dtype.itemsize)
    )


def _shift_bits(x: V, count: V, symbol: str) -> V:
    """Apply the shift operator `symbol`. An out-of-range `count` shifts out every bit of `x`."""
    width = 8 * x.dtype.itemsize
    shifted_out = x >> width - 1 if symbol == ">>" and x.dtype.is_signed else 0
    is_in_range = (count & -width).equals(0)
    return is_in_range.select(x.apply_operator(symbol, count & width - 1), shifted_out)


_FAST_LOG2 = Polynomial(make_taylor_series(lambda k: 2 / LN2 / (2 * k + 1)), 0, 0.0295, (4, 8))
_FAST_EXP2 = Polynomial(
    make_taylor_series(lambda k: LN2**k / math.factorial(k)), -0.5, 0.5, (7, 12)
)


def _general_power(x: V, y_high: V, y_low: V, negative_factor: V) -> V:
    """Return `abs(x) ** y` for `y = y_high + y_low`, times `negative_factor` where `x < 0`.

    p-norms use it. It computes `2 ** (y * log2(abs(x)))`, which is twice as fast as `pow`, with an
    error of a few ulps more than `y`. The large, exact term of the product is kept separate.
    """
    magnitude, bias = x.abs(), exponent_bias(x)
    exponent, mantissa = split_exponent(magnitude)
    ratio = (mantissa - 1) / (mantissa + 1)
    mantissa_log2 = ratio * _FAST_LOG2(ratio * ratio)
    exact_term = y_high * exponent
    small_term = (y_high + y_low).call("fmuladd", mantissa_log2, y_low * exponent)
    rounded, scale = round_product(clamp(exact_term + small_term, 2 - 2 * bias, 2 * bias - 2), 1)
    result = ldexp(_FAST_EXP2(clamp(exact_term - rounded + small_term, -1, 1)), scale)
    special = (magnitude.equals(math.inf) & (y_high < 0)).select(0, magnitude)
    result = ((magnitude > 0) & (magnitude < math.inf)).select(result, special)
    return (x < 0).select(result * negative_factor, result)


# Opcodes whose result is representable in the operands' dtype, and so needs no rounding.
_EXACT_OPS: dict[str, Callable[..., Any]] = {
    "absolute": lambda x: x.abs(),
    "and": operator.and_,
    "equal": lambda a, b: a.equals(b),
    "flip_sign": _flip_sign,
    "less": operator.lt,
    "less_equal": operator.le,
    "maximum": lambda a, b: a.max(b),
    "minimum": lambda a, b: a.min(b),
    "negate": operator.neg,
    "not_equal": lambda a, b: a.not_equal(b),
    "or": operator.or_,
    "shift_left": lambda x, count: _shift_bits(x, count, "<<"),
    "shift_right": lambda x, count: _shift_bits(x, count, ">>"),
    "xor": operator.xor,
    **{name: operator.methodcaller("call", name) for name in ("ceil", "floor", "rint", "trunc")},
    "where": lambda condition, a, b: condition.select(a, b),
}
_ROUNDED_OPS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a | b if a.dtype is DType.BOOL else a + b,
    "multiply_no_nan": lambda a, b: (a.equals(0) | b.equals(0)).select(0, a * b),
    "divide": operator.truediv,
    "multiply": operator.mul,
    "multiply_by_exponential": multiply_by_exponential,
    "multiply_by_power": multiply_by_power,
    "multiply_by_ratio": multiply_by_ratio,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "pow": lambda a, b: (float_power if a.dtype.is_float else _integer_power)(a, b),
    "general_power": _general_power,
    "remainder": lambda a, b: _divmod(a, b)[1],
    **TRANSCENDENTAL_OPS,
    "contractible_multiply": operator.mul,
    "sqrt": lambda x: x.call("sqrt"),
    "subtract": operator.sub,
}
