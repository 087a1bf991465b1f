"""Floats with a separate exponent, for fallback paths whose products leave float64's range.

Scaling by a power of two is exact, so each operation rounds as it does in float64. None of this is
differentiable.
"""

from collections.abc import Callable
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.cumulative import LinearRecurrence, MaxPlusRecurrence
from opserve_core.primitives.elementwise import (
    absolute,
    add,
    bitcast,
    convert,
    is_finite,
    maximum,
    minimum,
    multiply,
    negate,
    rint,
    shift_left,
    subtract,
    where,
)
from opserve_core.primitives.transcendental import log2
from opserve_core.primitives.views import shift_axis

# Stands for the logarithm of infinity and NaN, and exceeds that of any ratio of finite floats.
_NON_FINITE_LOG2 = 4096


@dataclass(frozen=True)
class ExtendedFloat:
    """The tensor `mantissa * 2 ** exponent`. Both are float64, and `exponent` holds integers."""

    mantissa: Node
    exponent: Node

    @staticmethod
    def from_float(x: Node) -> "ExtendedFloat":
        """Split `x` into an exponent and a mantissa near 1."""
        x = convert(x, DType.FLOAT64)
        exponent = _round_exponent(_compute_log2(x))
        return ExtendedFloat(_ldexp(x, negate(exponent)), exponent)

    def to_float(self, dtype: DType) -> Node:
        return convert(_ldexp(self.mantissa, self.exponent), dtype)

    def multiply(
        self, other: "ExtendedFloat", multiply_mantissas: Callable[[Node, Node], Node] = multiply
    ) -> "ExtendedFloat":
        """Return the product with `other`. `multiply_mantissas` defines zero times infinity."""
        return ExtendedFloat(
            multiply_mantissas(self.mantissa, other.mantissa), add(self.exponent, other.exponent)
        )

    def apply_view(self, view: Callable[[Node], Node]) -> "ExtendedFloat":
        """Return the result of `view`, a function that only moves elements."""
        return ExtendedFloat(view(self.mantissa), view(self.exponent))

    def shift_products(self, axis: int) -> "ExtendedFloat":
        """Shift the elements one index forward along `axis`, with 1 at index 0."""
        return ExtendedFloat(shift_axis(self.mantissa, axis, 1), shift_axis(self.exponent, axis))


def solve_recurrence(
    recurrence: LinearRecurrence, terms: Node | ExtendedFloat, factors: Node
) -> ExtendedFloat:
    """Return `recurrence(terms, factors)`, without overflow or underflow.

    Each result is a sum of products. A first scan finds the exponent of the largest of them, and
    the recurrence then runs relative to those exponents.
    """
    if isinstance(terms, Node):
        terms = convert(terms, DType.FLOAT64)
        terms = ExtendedFloat(terms, zeros_like(terms))
    factors = convert(factors, DType.FLOAT64)
    term_logs = add(_compute_log2(terms.mantissa), terms.exponent)
    exponent = _round_exponent(
        MaxPlusRecurrence(recurrence.axis)(term_logs, _compute_log2(factors))
    )
    mantissa = recurrence(
        _ldexp(terms.mantissa, subtract(terms.exponent, exponent)),
        _ldexp(factors, subtract(shift_axis(exponent, recurrence.axis), exponent)),
    )
    return ExtendedFloat(mantissa, exponent)


def _compute_log2(x: Node) -> Node:
    return where(is_finite(x), log2(absolute(x)), _NON_FINITE_LOG2)


def _round_exponent(log: Node) -> Node:
    """Round the binary logarithm `log` to an integer. That of zero, `-inf`, becomes 0."""
    return where(is_finite(log), rint(log), 0)


def _ldexp(x: Node, exponent: Node) -> Node:
    """Return `x * 2 ** exponent`, by three normal factors that together span float64's range."""
    for _ in range(3):
        step = minimum(maximum(exponent, -1022), 1023)
        factor_bits = shift_left(add(convert(step, DType.INT64), 1023), 52)
        x, exponent = multiply(x, bitcast(factor_bits, DType.FLOAT64)), subtract(exponent, step)
    return x
