"""Rounding, and classification and manipulation of floats."""

import math

from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import elementwise
from opserve_core.primitives.annotations import CustomJvp
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.promotion import (
    apply_floating,
    as_tensor,
    float_result_type,
    promote_and_broadcast,
)


@op
def floor(x: Node, /) -> Node:
    """Round `x` down to an integer value. Integer dtypes are unchanged.

    >>> floor([-1.5, 0.5, 2.7])
    [-2.0, 0.0, 2.0]
    """
    return _apply_rounding(elementwise.floor, x)


@op
def ceil(x: Node, /) -> Node:
    """Round `x` up to an integer value. Integer dtypes are unchanged.

    >>> ceil([-1.5, 0.5, 2.7])
    [-1.0, 1.0, 3.0]
    """
    return _apply_rounding(elementwise.ceil, x)


@op
def trunc(x: Node, /) -> Node:
    """Round `x` toward zero to an integer value. Integer dtypes are unchanged.

    >>> trunc([-1.5, 0.5, 2.7])
    [-1.0, 0.0, 2.0]
    """
    return _apply_rounding(elementwise.truncate, x)


@op
def round(x: Node, /) -> Node:
    """Round `x` to the nearest integer value, with ties to even. Integer dtypes are unchanged.

    >>> round([-1.5, 0.5, 2.7])
    [-2.0, 0.0, 3.0]
    """
    return _apply_rounding(elementwise.rint, x)


def _apply_rounding(rounding: elementwise.ElementwiseOp, x: Node) -> Node:
    return rounding(as_tensor(x)) if x.dtype.is_float else as_tensor(x)


@op
def isnan(x: Node, /) -> Node:
    """Return whether each element of `x` is NaN.

    >>> isnan([1.0, "NaN"])
    [False, True]
    """
    return elementwise.is_nan(as_tensor(x))


@op
def isinf(x: Node, /) -> Node:
    """Return whether each element of `x` is infinite.

    >>> isinf([1.0, "-Infinity"])
    [False, True]
    """
    return elementwise.equal(elementwise.absolute(_convert_to_float(x)), math.inf)


@op
def isfinite(x: Node, /) -> Node:
    """Return whether each element of `x` is neither infinite nor NaN.

    >>> isfinite([1.0, "Infinity"])
    [True, False]
    """
    return elementwise.is_finite(_convert_to_float(x))


@op
def signbit(x: Node, /) -> Node:
    """Return whether the sign bit of each element of `x` is set, as it is for -0.

    >>> signbit([-0.0, 0.0, -2.0])
    [True, False, True]
    """
    return elementwise.less(elementwise.bitcast_to_integer(_convert_to_float(x)), 0)


def _convert_to_float(x: Node) -> Node:
    return elementwise.convert(x, float_result_type(x))


@op
def copysign(x1: Node, x2: Node, /) -> Node:
    """Return the magnitude of `x1` with the sign of `x2`.

    >>> copysign([1.0, -2.0], [-1.0, 1.0])
    [-1.0, 2.0]
    """
    return apply_floating(lambda a, b: elementwise.flip_sign(elementwise.absolute(a), b), x1, x2)


@op
def nextafter(x1: Node, x2: Node, /) -> Node:
    """Return the next representable float after `x1` in the direction of `x2`.

    The derivative is 1 for `x1` and 0 for `x2`.

    >>> nextafter([0.0], 1.0)
    [5e-324]
    """
    a, b = promote_and_broadcast(x1, x2, float_result_type(x1, x2))
    bits = elementwise.bitcast_to_integer(a)
    is_away_from_zero = elementwise.equal(elementwise.less(a, b), elementwise.less(0, a))
    adjacent = elementwise.bitcast(
        elementwise.add(bits, elementwise.where(is_away_from_zero, full_like(bits, 1), -1)), a.dtype
    )
    smallest_subnormal = elementwise.flip_sign(elementwise.bitcast(full_like(bits, 1), a.dtype), b)
    result = elementwise.where(
        elementwise.equal(a, b),
        b,
        elementwise.where(elementwise.equal(a, 0), smallest_subnormal, adjacent),
    )
    result = elementwise.where(
        elementwise.bitwise_or(elementwise.is_nan(a), elementwise.is_nan(b)), math.nan, result
    )
    return CustomJvp((lambda t, y, a: t,))(result, a)
