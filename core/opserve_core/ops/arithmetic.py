"""Elementwise arithmetic. Operands broadcast against each other."""

from opserve_core.errors import RequestError
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import annotations, elementwise, transcendental
from opserve_core.primitives.assertions import Assert, assert_non_negative
from opserve_core.primitives.constants import WeakScalar, zeros_like
from opserve_core.primitives.promotion import (
    apply_floating,
    apply_promoted,
    apply_selection,
    as_tensor,
    promote_and_broadcast,
    propagate_weak_type,
    result_type,
)
from opserve_core.primitives.validation import check_numeric


@op
def add(x1: Node, x2: Node, /) -> Node:
    """Return `x1 + x2`. Integers wrap on overflow, and bools are combined with OR.

    >>> add([1, 2], 10)
    [11, 12]
    """
    return _apply_arithmetic(elementwise.add, x1, x2)


@op
def subtract(x1: Node, x2: Node, /) -> Node:
    """Return `x1 - x2`. Integers wrap on overflow, and two bool operands are rejected.

    >>> subtract([5, 7], [1, 2])
    [4, 5]
    """
    check_numeric(result_type(x1, x2))
    return _apply_arithmetic(elementwise.subtract, x1, x2)


@op
def multiply(x1: Node, x2: Node, /) -> Node:
    """Return `x1 * x2`. Integers wrap on overflow, and bools are combined with AND.

    >>> multiply([[1], [2]], [3, 4])
    [[3, 4], [6, 8]]
    """
    return _apply_arithmetic(elementwise.multiply, x1, x2)


def _apply_arithmetic(function: elementwise.ElementwiseOp, x1: Node, x2: Node) -> Node:
    """Apply `function`, which rounds once, to `x1` and `x2`. Only a scalar needs a wider dtype."""
    if x1.type.weak or x2.type.weak:
        return propagate_weak_type(apply_promoted(function, x1, x2), x1, x2)
    return function(*promote_and_broadcast(x1, x2))


@op
def divide(x1: Node, x2: Node, /) -> Node:
    """Return `x1 / x2`. Integers produce float64. Division by zero returns an infinity or NaN.

    >>> divide([1, 3], 2)
    [0.5, 1.5]
    """
    return propagate_weak_type(apply_floating(elementwise.divide, x1, x2), x1, x2)


@op
def floor_divide(x1: Node, x2: Node, /) -> Node:
    """Return `x1 // x2`, rounded toward negative infinity. Integer division by 0 is rejected.

    >>> floor_divide([7, -7], 2)
    [3, -4]
    """
    return _apply_division("floor_divide", elementwise.floor_divide, x1, x2)


@op
def remainder(x1: Node, x2: Node, /) -> Node:
    """Return `x1 % x2`, which has the sign of `x2`. Integer division by 0 is rejected.

    >>> remainder([7, -7], 3)
    [1, 2]
    """
    return _apply_division("remainder", elementwise.remainder, x1, x2)


def _apply_division(op_name: str, function: elementwise.ElementwiseOp, x1: Node, x2: Node) -> Node:
    """Apply `function` to `x1` and `x2`, and reject an integer divisor of 0 as `op_name`."""
    dtype = check_numeric(result_type(x1, x2))
    if not dtype.is_float and not isinstance(x2.primitive, WeakScalar):
        assertion = Assert("division_by_zero", f"{op_name}: an integer was divided by {{}}")
        x2 = assertion(x2, elementwise.not_equal(x2, 0))
    elif isinstance(x2.primitive, WeakScalar) and not dtype.is_float and not x2.primitive.value:
        raise RequestError("division_by_zero", "an integer was divided by 0")
    return propagate_weak_type(apply_promoted(function, x1, x2), x1, x2)


@op
def pow(x1: Node, x2: Node, /) -> Node:
    """Return `x1 ** x2`. Integers wrap on overflow, and reject a negative exponent.

    >>> pow([2, 3], 3)
    [8, 27]
    """
    dtype = check_numeric(result_type(x1, x2))
    if not dtype.is_float:
        x2 = assert_non_negative(
            x2, "negative_power", "pow: integers do not support the exponent {}; use a float dtype"
        )
    if isinstance(x2.primitive, WeakScalar) and x2.primitive.value in (1, 2, 3):
        exponent = int(x2.primitive.value)
        result = apply_promoted(
            lambda x: transcendental.compute_small_power(x, exponent), x1, dtype=dtype
        )
    else:
        result = apply_promoted(transcendental.power, x1, x2)
    return propagate_weak_type(result, x1, x2)


@op
def negative(x: Node, /) -> Node:
    """Return `-x`. Integers wrap on overflow, and bools are rejected.

    >>> negative([1, -2])
    [-1, 2]
    """
    check_numeric(x.dtype)
    return propagate_weak_type(elementwise.negate(as_tensor(x)), x)


@op
def positive(x: Node, /) -> Node:
    """Return `+x`, which equals `x`. Bools are rejected.

    >>> positive([1, -2])
    [1, -2]
    """
    return propagate_weak_type(elementwise.convert(x, check_numeric(x.dtype)), x)


@op
def abs(x: Node, /) -> Node:
    """Return the absolute value of `x`.

    The minimum value of a signed integer dtype is unchanged. The derivative at 0 is 0.

    >>> abs([-3, 2])
    [3, 2]
    """
    if x.dtype.is_float:
        return propagate_weak_type(elementwise.absolute(as_tensor(x)), x)
    x = as_tensor(x)
    return elementwise.maximum(x, elementwise.negate(x)) if x.dtype.is_signed else x


@op
def sign(x: Node, /) -> Node:
    """Return the sign of `x`: -1, 0 or 1, and NaN for NaN.

    >>> sign([-3, 0, 2])
    [-1, 0, 1]
    """
    x = annotations.stop_gradient(elementwise.convert(x, check_numeric(x.dtype)))
    nonpositive_sign = (
        elementwise.where(elementwise.less(x, 0), -1, x)
        if x.dtype.is_float or x.dtype.is_signed
        else x
    )
    return elementwise.where(elementwise.less(0, x), 1, elementwise.add(nonpositive_sign, 0))


@op
def square(x: Node, /) -> Node:
    """Return `x * x`.

    >>> square([-3, 2])
    [9, 4]
    """
    return multiply(x, x)


@op
def reciprocal(x: Node, /) -> Node:
    """Return `1 / x`.

    >>> reciprocal([2, -4])
    [0.5, -0.25]
    """
    return apply_floating(lambda x: elementwise.divide(1, x), x)


@op
def minimum(x1: Node, x2: Node, /) -> Node:
    """Return the elementwise minimum of `x1` and `x2`.

    NaN propagates from either operand, -0 is less than +0, and bools are combined with AND. The
    gradient flows to the selected operand, half to each on a tie, and in full to both where either
    is NaN.

    >>> minimum([1, 5], 3)
    [1, 3]
    """
    return apply_selection(elementwise.minimum, x1, x2)


@op
def maximum(x1: Node, x2: Node, /) -> Node:
    """Return the elementwise maximum of `x1` and `x2`.

    NaN propagates from either operand, +0 is greater than -0, and bools are combined with OR. The
    gradient flows to the selected operand, half to each on a tie, and in full to both where either
    is NaN.

    >>> maximum([1, 5], 3)
    [3, 5]
    """
    return apply_selection(elementwise.maximum, x1, x2)


@op
def clip(x: Node, /, min: Node | None = None, max: Node | None = None) -> Node:
    """Clamp `x` to the range from `min` to `max`. Where `min` exceeds `max`, the result is `max`.

    The result has the dtype of `x`, unless that is an integer dtype and a bound is a float. A NaN
    bound produces NaN. Where `x` equals a bound, the gradient flows to `x`.

    >>> clip([1, 5, 9], min=2, max=6)
    [2, 5, 6]
    """
    x = elementwise.convert(x, check_numeric(x.dtype))
    for bound, is_lower in ((min, True), (max, False)):
        if bound is not None:
            x = _apply_bound(x, bound, is_lower)
    return x


def _apply_bound(x: Node, bound: Node, is_lower: bool) -> Node:
    """Clamp `x` to `bound`, which is a lower bound if `is_lower` and an upper bound otherwise."""
    if isinstance(bound.primitive, WeakScalar) and not (x.dtype.is_float or bound.dtype.is_float):
        dtype_min, dtype_max = x.dtype.bounds
        # A scalar bound that has no effect may be out of range for the dtype.
        value = bound.primitive.value
        bound = WeakScalar(max(value, dtype_min) if is_lower else min(value, dtype_max))()

    def clamp_elements(x: Node, bound: Node) -> Node:
        is_out_of_bounds = elementwise.less(x, bound) if is_lower else elementwise.less(bound, x)
        return elementwise.select_branch(
            elementwise.bitwise_or(is_out_of_bounds, elementwise.is_nan(bound)), bound, x
        )

    result = apply_selection(clamp_elements, x, bound)
    return elementwise.convert(result, x.dtype) if result.dtype.kind == x.dtype.kind else result


@op
def real(x: Node, /) -> Node:
    """Return the real part of `x`, which is `x`, because every dtype is real.

    >>> real([1.5, 2.0])
    [1.5, 2.0]
    """
    return as_tensor(x)


@op
def conj(x: Node, /) -> Node:
    """Return the complex conjugate of `x`, which is `x`, because every dtype is real.

    >>> conj([1.5, 2.0])
    [1.5, 2.0]
    """
    return as_tensor(x)


@op
def imag(x: Node, /) -> Node:
    """Return the imaginary part of `x`, which is 0, because every dtype is real.

    >>> imag([1.5, 2.0])
    [0.0, 0.0]
    """
    return zeros_like(x)


@op
def stop_gradient(x: Node, /) -> Node:
    """Return `x` as a constant for differentiation: no derivative flows through the result.

    >>> stop_gradient([1.5, 2.0])
    [1.5, 2.0]
    """
    return annotations.stop_gradient(as_tensor(x))
