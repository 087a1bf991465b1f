"""Roots, exponentials, logarithms and trigonometric functions. Integers produce float64."""

from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import elementwise, transcendental
from opserve_core.primitives.promotion import apply_floating


@op
def sqrt(x: Node, /) -> Node:
    """Return the square root of `x`.

    >>> sqrt([4.0, 2.0])
    [2.0, 1.414]
    """
    return apply_floating(elementwise.sqrt, x)


@op
def rsqrt(x: Node, /) -> Node:
    """Return `1 / sqrt(x)`.

    >>> rsqrt([4.0, 2.0])
    [0.5, 0.7071]
    """
    return apply_floating(transcendental.compute_rsqrt, x)


@op
def exp(x: Node, /) -> Node:
    """Return `e ** x`.

    >>> exp([0.0, 1.0])
    [1.0, 2.718]
    """
    return apply_floating(transcendental.full_range_exp, x)


@op
def expm1(x: Node, /) -> Node:
    """Return `exp(x) - 1`, computed accurately for `x` near 0.

    >>> expm1([1e-10, 1.0])
    [1e-10, 1.718]
    """
    return apply_floating(transcendental.expm1, x)


@op
def log(x: Node, /) -> Node:
    """Return the natural logarithm of `x`.

    >>> log([1.0, 10.0])
    [0.0, 2.303]
    """
    return apply_floating(transcendental.log, x)


@op
def log1p(x: Node, /) -> Node:
    """Return `log(1 + x)`, computed accurately for `x` near 0.

    >>> log1p([1e-10, 1.0])
    [1e-10, 0.6931]
    """
    return apply_floating(transcendental.log1p, x)


@op
def log2(x: Node, /) -> Node:
    """Return the base-2 logarithm of `x`.

    >>> log2([8.0, 10.0])
    [3.0, 3.322]
    """
    return apply_floating(transcendental.log2, x)


@op
def log10(x: Node, /) -> Node:
    """Return the base-10 logarithm of `x`.

    >>> log10([1000.0, 2.0])
    [3.0, 0.301]
    """
    return apply_floating(transcendental.log10, x)


@op
def sin(x: Node, /) -> Node:
    """Return the sine of `x`, an angle in radians.

    >>> sin([0.0, 1.0])
    [0.0, 0.8415]
    """
    return apply_floating(transcendental.sin, x)


@op
def cos(x: Node, /) -> Node:
    """Return the cosine of `x`, an angle in radians.

    >>> cos([0.0, 1.0])
    [1.0, 0.5403]
    """
    return apply_floating(transcendental.cos, x)


@op
def tan(x: Node, /) -> Node:
    """Return the tangent of `x`, an angle in radians.

    >>> tan([0.0, 1.0])
    [0.0, 1.557]
    """
    return apply_floating(transcendental.tan, x)


@op
def asin(x: Node, /) -> Node:
    """Return the inverse sine of `x`, from -pi/2 to pi/2.

    >>> asin([0.5, 1.0])
    [0.5236, 1.571]
    """
    return apply_floating(transcendental.asin, x)


@op
def acos(x: Node, /) -> Node:
    """Return the inverse cosine of `x`, from 0 to pi.

    >>> acos([0.5, -1.0])
    [1.047, 3.142]
    """
    return apply_floating(transcendental.acos, x)


@op
def atan(x: Node, /) -> Node:
    """Return the inverse tangent of `x`, from -pi/2 to pi/2.

    >>> atan([1.0, -10.0])
    [0.7854, -1.471]
    """
    return apply_floating(transcendental.atan, x)


@op
def sinh(x: Node, /) -> Node:
    """Return the hyperbolic sine of `x`.

    >>> sinh([0.0, 1.0])
    [0.0, 1.175]
    """
    return apply_floating(transcendental.sinh, x)


@op
def cosh(x: Node, /) -> Node:
    """Return the hyperbolic cosine of `x`.

    >>> cosh([0.0, 1.0])
    [1.0, 1.543]
    """
    return apply_floating(transcendental.cosh, x)


@op
def tanh(x: Node, /) -> Node:
    """Return the hyperbolic tangent of `x`.

    >>> tanh([0.0, 1.0])
    [0.0, 0.7616]
    """
    return apply_floating(transcendental.tanh, x)


@op
def asinh(x: Node, /) -> Node:
    """Return the inverse hyperbolic sine of `x`.

    >>> asinh([0.0, 1.0])
    [0.0, 0.8814]
    """
    return apply_floating(transcendental.asinh, x)


@op
def acosh(x: Node, /) -> Node:
    """Return the inverse hyperbolic cosine of `x`.

    >>> acosh([1.0, 2.0])
    [0.0, 1.317]
    """
    return apply_floating(transcendental.acosh, x)


@op
def atanh(x: Node, /) -> Node:
    """Return the inverse hyperbolic tangent of `x`.

    >>> atanh([0.0, 0.5])
    [0.0, 0.5493]
    """
    return apply_floating(transcendental.atanh, x)


@op
def erf(x: Node, /) -> Node:
    """Return the error function of `x`.

    >>> erf([0.0, 1.0])
    [0.0, 0.8427]
    """
    return apply_floating(transcendental.erf, x)


@op
def atan2(x1: Node, x2: Node, /) -> Node:
    """Return the angle of the point (`x2`, `x1`), from -pi to pi.

    >>> atan2([1.0, -1.0], -1.0)
    [2.356, -2.356]
    """
    return apply_floating(transcendental.atan2, x1, x2)


@op
def hypot(x1: Node, x2: Node, /) -> Node:
    """Return `sqrt(x1 ** 2 + x2 ** 2)`, without intermediate overflow.

    >>> hypot([3.0, 5.0], [4.0, 12.0])
    [5.0, 13.0]
    """
    return apply_floating(transcendental.hypot, x1, x2)


@op
def logaddexp(x1: Node, x2: Node, /) -> Node:
    """Return `log(exp(x1) + exp(x2))`, without intermediate overflow.

    >>> logaddexp([0.0, 1000.0], [0.0, 1000.0])
    [0.6931, 1001.0]
    """
    return apply_floating(transcendental.logaddexp, x1, x2)
