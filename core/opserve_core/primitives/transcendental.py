"""Derivative rules of the transcendental functions, in float32 or float64.

`opserve_kernels.scalar.transcendental` implements the functions. In the rules, `t` is an operand's
tangent and `y` is the result.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opserve_core.dtypes import Number
from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import CustomJvp
from opserve_core.primitives.constants import full
from opserve_core.primitives.elementwise import (
    ElementwiseOp,
    absolute,
    add,
    bitwise_and,
    divide,
    equal,
    flip_sign,
    invert,
    is_finite,
    less,
    multiply,
    multiply_by_ratio,
    negate,
    sqrt,
    subtract,
    where,
)

# For operands (x, value, coefficient, exponent): x * value. Where exp(exponent) is out of the
# normal range, `value` stands for coefficient * exp(exponent), and the product is computed from
# that.
_multiply_by_exponential: ElementwiseOp = ElementwiseOp(
    "multiply_by_exponential",
    (
        lambda t, y, x, *factor: _multiply_by_exponential(t, *factor),
        lambda t, y, x, *factor: multiply(t, x),
        None,
        None,
    ),
)
# For operands (x, coefficient, power, base, exponent): x * coefficient * power, even where `power`,
# which is base ** exponent, has overflowed or underflowed.
_multiply_by_power: ElementwiseOp = ElementwiseOp(
    "multiply_by_power",
    (
        lambda t, y, x, c, p, *source: _multiply_by_power(t, c, p, *source),
        lambda t, y, x, c, p, *source: _multiply_by_power(t, x, p, *source),
        lambda t, y, x, c, p, *source: multiply(t, multiply(x, c)),
        None,
        None,
    ),
)

# A derivative, then the coefficient and the exponent of its asymptote: the function
# `coefficient * exp(exponent)` that it equals wherever that exponential is out of range.
_ExponentialDerivative = tuple[Node, Node | Number, Node]


def _define_unary(opcode: str, derivative: Callable[[Node, Node], Node]) -> ElementwiseOp:
    """Return the unary primitive `opcode`, whose derivative is `derivative(x, y)`."""
    return ElementwiseOp(opcode, (lambda t, y, x: multiply(t, derivative(x, y)),))


def _define_unary_with_divisor(opcode: str, divisor: Callable[[Node], Node]) -> ElementwiseOp:
    """Return the unary primitive `opcode`, whose derivative is `1 / divisor(x)`."""
    return ElementwiseOp(opcode, (lambda t, y, x: divide(t, divisor(x)),))


def _define_exponential(
    opcode: str, derivative: Callable[[Node], _ExponentialDerivative]
) -> ElementwiseOp:
    """Return the unary primitive `opcode`, whose `derivative(x)` grows or decays exponentially."""
    return ElementwiseOp(opcode, (lambda t, y, x: _multiply_by_exponential(t, *derivative(x)),))


def _define_logarithm(opcode: str, base: float) -> ElementwiseOp:
    """Return the primitive `opcode`, which is the logarithm to `base`."""
    return ElementwiseOp(opcode, (lambda t, y, x: multiply_by_ratio(t, 1 / math.log(base), x, 1),))


def _compute_one_minus_square(x: Node) -> Node:
    return multiply(subtract(1, x), add(x, 1))


def _compute_gaussian(x: Node, width: float, height: float) -> tuple[Node, float, Node]:
    """Return `height * exp(-x ** 2 / width)`, with its coefficient and its exponent."""
    exponent = multiply(multiply(x, -1 / width), x)
    return multiply(exp(exponent), height), height, exponent


def _compute_normal_density(x: Node) -> tuple[Node, float, Node]:
    return _compute_gaussian(x, 2, 1 / math.sqrt(2 * math.pi))


def _zero_positive(x: Node) -> Node:
    return where(less(x, 0), x, 0)


def _define_gated_activation(
    opcode: str, derivative: Callable[[Node], _ExponentialDerivative]
) -> ElementwiseOp:
    """Return the activation `opcode`, of the form `x * gate(x)`, with the given `derivative`.

    The derivative is constant beyond |x| = 10000. Its argument is clamped there, because an
    infinite `x` times the gate's zero derivative would be NaN.
    """

    def clamp_input(x: Node) -> Node:
        return where(less(10000, absolute(x)), flip_sign(10000, x), x)

    return _define_exponential(opcode, lambda x: derivative(clamp_input(x)))


def _compute_silu_derivative(x: Node) -> _ExponentialDerivative:
    return add(sigmoid(x), multiply(x, sigmoid_derivative(x))), add(x, 1), _zero_positive(x)


def _compute_gelu_derivative(x: Node) -> _ExponentialDerivative:
    density, height, exponent = _compute_normal_density(x)
    # In the lower tail, cdf / density has the asymptotic series -(1 - 1 / x**2 + 3 / x**4 ...) / x.
    inverse = divide(1, x)
    inverse_square, series = multiply(inverse, inverse), inverse
    for factor in (5, 3, 1):
        series = subtract(inverse, multiply(multiply(inverse_square, factor), series))
    coefficient = multiply(subtract(x, series), height)
    return add(normal_cdf(x), multiply(x, density)), coefficient, where(less(x, 0), exponent, 0)


def _compute_tanh_gelu_derivative(x: Node) -> _ExponentialDerivative:
    coefficient = math.sqrt(8 / math.pi)
    quadratic_term = multiply(multiply(x, 0.044715 * coefficient), x)
    gate_input, chain_factor = (
        multiply(x, add(term, coefficient))
        for term in (quadratic_term, multiply(quadratic_term, 3))
    )
    derivative = add(sigmoid(gate_input), multiply(chain_factor, sigmoid_derivative(gate_input)))
    return derivative, add(chain_factor, 1), _zero_positive(gate_input)


def _compute_tanh_derivative(x: Node) -> _ExponentialDerivative:
    doubled = add(x, x)
    return multiply(sigmoid_derivative(doubled), 4), 4, negate(absolute(doubled))


def _compute_softplus_derivative(x: Node) -> _ExponentialDerivative:
    return sigmoid(x), 1, _zero_positive(x)


def _compute_atan_jvp(tangent: Node, result: Node, x: Node) -> Node:
    """Return `tangent / (x * x + 1)`, with the divisor as two factors where 1 is negligible."""
    is_large = less(2.0**32, absolute(x))
    moderate = where(is_large, 0, x)
    first_divisor = where(is_large, x, add(multiply(moderate, moderate), 1))
    return multiply_by_ratio(tangent, 1, first_divisor, where(is_large, x, 1))


# Its derivative reads only the result, which saves memory traffic inside ops such as `softmax`.
exp = _define_unary("exp", lambda x, y: y)
# The same function, with a derivative that also holds where the result is out of range.
full_range_exp = replace(exp, partials=(lambda t, y, x: _multiply_by_exponential(t, y, 1, x),))
expm1 = _define_exponential("expm1", lambda x: (exp(x), 1, x))
log = _define_unary_with_divisor("log", lambda x: x)
log1p = _define_unary_with_divisor("log1p", lambda x: add(x, 1))
log2, log10 = _define_logarithm("log2", 2), _define_logarithm("log10", 10)

sin: ElementwiseOp = _define_unary("sin", lambda x, y: cos(x))
cos: ElementwiseOp = _define_unary("cos", lambda x, y: negate(sin(x)))
tan = _define_unary("tan", lambda x, y: add(multiply(y, y), 1))
asin = _define_unary_with_divisor("asin", lambda x: sqrt(_compute_one_minus_square(x)))
acos = _define_unary_with_divisor("acos", lambda x: negate(sqrt(_compute_one_minus_square(x))))
atan = ElementwiseOp("atan", (_compute_atan_jvp,))

sinh: ElementwiseOp = _define_exponential("sinh", lambda x: (cosh(x), 0.5, absolute(x)))
cosh: ElementwiseOp = _define_exponential(
    "cosh", lambda x: (sinh(x), flip_sign(0.5, x), absolute(x))
)
tanh: ElementwiseOp = _define_exponential("tanh", _compute_tanh_derivative)
asinh = _define_unary_with_divisor("asinh", lambda x: hypot(x, 1))
acosh = _define_unary_with_divisor(
    "acosh", lambda x: multiply(sqrt(subtract(x, 1)), sqrt(add(x, 1)))
)
atanh = _define_unary_with_divisor("atanh", _compute_one_minus_square)

# This has its own opcode because `y * (1 - y)` rounds to 0 long before the derivative underflows.
sigmoid_derivative: ElementwiseOp = _define_unary(
    "sigmoid_derivative", lambda x, y: multiply(y, tanh(multiply(x, -0.5)))
)
sigmoid = _define_exponential("sigmoid", lambda x: (sigmoid_derivative(x), 1, negate(absolute(x))))
softplus = _define_exponential("softplus", _compute_softplus_derivative)
silu = _define_gated_activation("silu", _compute_silu_derivative)
erf = _define_exponential("erf", lambda x: _compute_gaussian(x, 1, 2 / math.sqrt(math.pi)))
normal_cdf = _define_exponential("normal_cdf", _compute_normal_density)
gelu = _define_gated_activation("gelu", _compute_gelu_derivative)
tanh_gelu = _define_gated_activation("tanh_gelu", _compute_tanh_gelu_derivative)


def _subtract_no_nan(a: Node, b: Node) -> Node:
    """Return `a - b`, or 0 where they are equal infinities."""
    return where(bitwise_and(equal(a, b), invert(is_finite(a))), 0, subtract(a, b))


def _compute_logaddexp_jvp(tangent: Node, x: Node, other: Node) -> Node:
    """Return the JVP of `logaddexp(x, other)` for `x`."""
    derivative = _compute_softplus_derivative(_subtract_no_nan(x, other))
    return _multiply_by_exponential(tangent, *derivative)


logaddexp = ElementwiseOp(
    "logaddexp",
    (
        lambda t, y, a, b: _compute_logaddexp_jvp(t, a, b),
        lambda t, y, a, b: _compute_logaddexp_jvp(t, b, a),
    ),
)


def _compute_scaled_radius(a: Node, b: Node) -> tuple[Node, Node]:
    """Return `hypot(a, b) * scale`, or 1 at the origin, and `scale`.

    `scale` is a power of two that keeps the product a normal number.
    """
    info, estimate = np.finfo(a.dtype.numpy), add(absolute(a), absolute(b))
    is_small = less(estimate, 2 * float(info.smallest_normal))
    upscale = where(is_small, full(a.shape, 1 / float(info.eps), a.dtype, is_literal=True), 1)
    scale = where(is_finite(estimate), upscale, 0.5)
    return where(equal(estimate, 0), 1, hypot(multiply(a, scale), multiply(b, scale))), scale


def _compute_hypot_jvp(tangent: Node, x: Node, a: Node, b: Node) -> Node:
    """Return `tangent * x / hypot(a, b)`, which is 0 at the origin."""
    radius, scale = _compute_scaled_radius(a, b)
    return multiply_by_ratio(tangent, multiply(x, scale), radius, 1)


def _compute_atan2_jvp(tangent: Node, x: Node, a: Node, b: Node) -> Node:
    """Return `tangent * x / hypot(a, b) ** 2`, which is 0 at the origin."""
    radius, scale = _compute_scaled_radius(a, b)
    return multiply_by_ratio(tangent, multiply(multiply(x, scale), scale), radius, radius)


hypot: ElementwiseOp = ElementwiseOp(
    "hypot",
    (
        lambda t, y, a, b: _compute_hypot_jvp(t, a, a, b),
        lambda t, y, a, b: _compute_hypot_jvp(t, b, a, b),
    ),
)
atan2 = ElementwiseOp(
    "atan2",
    (
        lambda t, y, a, b: _compute_atan2_jvp(t, b, a, b),
        lambda t, y, a, b: _compute_atan2_jvp(t, negate(a), a, b),
    ),
)


def _compute_base_jvp(tangent: Node, result: Node, base: Node, exponent: Node) -> Node:
    """Return the JVP of `power` for `base`: 0 if `exponent` is 0, even if `1 / base` overflows."""
    is_tiny = less(absolute(base), float(np.finfo(base.dtype.numpy).smallest_normal))
    is_constant = bitwise_and(equal(exponent, 0), is_tiny)
    reduced_exponent = where(is_constant, 1, subtract(exponent, 1))
    reduced_power = power(base, reduced_exponent)
    # A large exponent is even, and subtracting 1 from it rounds to another even number.
    is_absorbed = less(2 / float(np.finfo(base.dtype.numpy).eps), absolute(exponent))
    coefficient = where(is_absorbed, flip_sign(exponent, base), exponent)
    return _multiply_by_power(tangent, coefficient, reduced_power, base, reduced_exponent)


def _compute_exponent_jvp(tangent: Node, result: Node, base: Node, exponent: Node) -> Node:
    """Return the JVP of `power` for `exponent`, using log(1) where `base` is 0."""
    return _multiply_by_power(tangent, log(where(equal(base, 0), 1, base)), result, base, exponent)


# Also accepts integers, if the exponent is not negative.
power: ElementwiseOp = ElementwiseOp("pow", (_compute_base_jvp, _compute_exponent_jvp))

_rsqrt_jvp = CustomJvp((lambda t, y, x: multiply_by_ratio(t, multiply(y, -0.5), x, 1),))
_cube_jvp = CustomJvp((lambda t, y, x: _multiply_by_power(t, 3, multiply(x, x), x, 2),))


def compute_rsqrt(x: Node) -> Node:
    """Return `1 / sqrt(x)`."""
    return _rsqrt_jvp(divide(1, sqrt(x)), x)


def compute_small_power(x: Node, exponent: int) -> Node:
    """Return `x ** exponent` by multiplication, for an `exponent` of 1, 2 or 3."""
    product = functools.reduce(multiply, [x] * exponent)
    return _cube_jvp(product, x) if exponent == 3 else product
