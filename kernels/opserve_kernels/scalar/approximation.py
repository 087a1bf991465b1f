"""Building blocks of the transcendental functions.

These are polynomial fits, error-free transformations and operations on a float's exponent.
"""

import decimal
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

import numpy as np

from opserve_core.dtypes import DType
from opserve_kernels.scalar.value import V

_HIGH_PRECISION = decimal.Context(prec=90)
PI = Decimal(
    "3.14159265358979323846264338327950288419716939937510582097494459230781640628620899863"
)
# The default context keeps 28 digits, which is too few for argument reduction.
HALF_PI = _HIGH_PRECISION.divide(PI, 2)
LN2, LN10 = _HIGH_PRECISION.ln(Decimal(2)), _HIGH_PRECISION.ln(Decimal(10))


@dataclass(frozen=True)
class Polynomial:
    """A polynomial approximation of `function` on the interval from `low` to `high`.

    `term_counts` holds the number of coefficients for float32 and for float64.
    """

    function: Callable[[Decimal], Decimal]
    low: float
    high: float
    term_counts: tuple[int, int]

    def __call__(self, x: V) -> V:
        term_count = self.term_counts[x.dtype is DType.FLOAT64]
        return evaluate_polynomial(x, _fit_coefficients(self, term_count))


@cache
def _fit_coefficients(polynomial: Polynomial, term_count: int) -> list[float]:
    """Return `term_count` coefficients for `polynomial`, lowest degree first.

    They interpolate at the Chebyshev nodes, which is within a small factor of the minimax error.
    """
    center, radius = (polynomial.high + polynomial.low) / 2, (polynomial.high - polynomial.low) / 2
    angles = (math.pi * (i + 0.5) / term_count for i in range(term_count))
    nodes = [Decimal(center + radius * math.cos(angle)) for angle in angles]
    with decimal.localcontext(_HIGH_PRECISION):
        # Compute Newton's divided differences, then expand them in the monomial basis.
        differences = [polynomial.function(node) for node in nodes]
        for order in range(1, term_count):
            for i in range(term_count - 1, order - 1, -1):
                spacing = nodes[i] - nodes[i - order]
                differences[i] = (differences[i] - differences[i - 1]) / spacing
        coefficients: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [a - node * b for a, b in pairs]
    return [float(coefficient) for coefficient in coefficients]


def make_taylor_series(coefficient: Callable[[int], Decimal]) -> Callable[[Decimal], Decimal]:
    """Return the function that sums `coefficient(k) * x**k` until the terms are negligible."""

    def sum_series(x: Decimal) -> Decimal:
        terms = (coefficient(k) * (x**k if k else 1) for k in itertools.count())
        return sum(itertools.takewhile(lambda term: abs(term) > 1e-45, terms), Decimal(0))

    return sum_series


def evaluate_polynomial(x: V, coefficients: Sequence[float]) -> V:
    """Evaluate `coefficients`, lowest degree first, at `x` by Horner's method."""
    result = x.constant_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call("fmuladd", x, coefficient)
    return result


def split_constant(constant: Decimal, dtype: DType, count: int = 2) -> list[float]:
    """Return `count` floats of `dtype`, largest first, whose sum approximates `constant`."""
    terms = []
    for _ in range(count):
        terms.append(float(dtype.numpy.type(float(constant))))
        constant = _HIGH_PRECISION.subtract(constant, Decimal(terms[-1]))
    return terms


def two_sum(a: V, b: V) -> tuple[V, V]:
    """Return the rounded sum `a + b` and its exact rounding error."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


def two_product(a: V, b: V | float) -> tuple[V, V]:
    """Return the rounded product `a * b` and its exact rounding error."""
    product = a * b
    return product, a.call("fma", b, -product)


def mantissa_bits(x: V) -> int:
    """Return the number of explicit mantissa bits in the dtype of `x`."""
    return int(np.finfo(x.dtype.numpy).nmant)


def exponent_bias(x: V) -> int:
    """Return the exponent bias of the dtype of `x`, which is also its largest exponent."""
    return int(np.finfo(x.dtype.numpy).maxexp) - 1


def clamp(x: V, low: float, high: float) -> V:
    """Limit `x` to the interval from `low` to `high`. NaN propagates."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def round_product(x: V, factor: float) -> tuple[V, V]:
    """Round `x * factor` to the nearest integer, and return it as a float and as an integer.

    The product's magnitude must be less than `2 ** (mantissa_bits(x) - 1)`.
    """
    shifter = x.constant_like(1.5 * 2 ** mantissa_bits(x))  # floats near this are 1 apart
    shifted = x.call("fmuladd", factor, shifter)
    return shifted - shifter, shifted.to_bits() - shifter.to_bits()


def exp2_integer(exponent: V, like: V) -> V:
    """Return `2 ** exponent` in the dtype of `like`. The result must be a normal number."""
    return ((exponent + exponent_bias(like)) << mantissa_bits(like)).reinterpret(like.dtype)


def ldexp(x: V, exponent: V) -> V:
    """Return `x * 2 ** exponent`. `2 ** (exponent / 2)` must be a normal number."""
    half = exponent >> 1
    return x * exp2_integer(half, x) * exp2_integer(exponent - half, x)


def split_exponent(x: V) -> tuple[V, V]:
    """Return the floats `exponent` and `mantissa` for which `x == 2 ** exponent * mantissa`.

    `x` must be positive. `mantissa` is between `sqrt(1 / 2)` and `sqrt(2)`.
    """
    bit_count = mantissa_bits(x)
    is_subnormal = x < 2.0 ** (1 - exponent_bias(x))
    min_mantissa = x.constant_like(math.sqrt(0.5)).to_bits()
    bits = is_subnormal.select(x * 2.0**bit_count, x).to_bits() - min_mantissa
    exponent = (bits >> bit_count).to(DType.INT32).to(x.dtype)
    mantissa = ((bits & (1 << bit_count) - 1) + min_mantissa).reinterpret(x.dtype)
    return is_subnormal.select(exponent - bit_count, exponent), mantissa
