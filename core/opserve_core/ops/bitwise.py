"""Bitwise and logical operations."""

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import elementwise
from opserve_core.primitives.assertions import assert_non_negative
from opserve_core.primitives.promotion import as_tensor, promote_and_broadcast, result_type
from opserve_core.primitives.validation import check_integral


@op
def bitwise_and(x1: Node, x2: Node, /) -> Node:
    """Return `x1 & x2`, for integers or bools.

    >>> bitwise_and([12, 10], 6)
    [4, 2]
    """
    return elementwise.bitwise_and(
        *promote_and_broadcast(x1, x2, check_integral(result_type(x1, x2), allow_bool=True))
    )


@op
def bitwise_or(x1: Node, x2: Node, /) -> Node:
    """Return `x1 | x2`, for integers or bools.

    >>> bitwise_or([12, 10], 6)
    [14, 14]
    """
    return elementwise.bitwise_or(
        *promote_and_broadcast(x1, x2, check_integral(result_type(x1, x2), allow_bool=True))
    )


@op
def bitwise_xor(x1: Node, x2: Node, /) -> Node:
    """Return `x1 ^ x2`, for integers or bools.

    >>> bitwise_xor([12, 10], 6)
    [10, 12]
    """
    return elementwise.bitwise_xor(
        *promote_and_broadcast(x1, x2, check_integral(result_type(x1, x2), allow_bool=True))
    )


@op
def bitwise_invert(x: Node, /) -> Node:
    """Return `~x`, for integers or bools.

    >>> bitwise_invert([0, 5])
    [-1, -6]
    """
    return elementwise.invert(elementwise.convert(x, check_integral(x.dtype, allow_bool=True)))


@op
def bitwise_left_shift(x1: Node, x2: Node, /) -> Node:
    """Return `x1 << x2`. A shift count of at least the bit width produces 0.

    A negative count is rejected.

    >>> bitwise_left_shift([1, 3], 2)
    [4, 12]
    """
    return _apply_shift("bitwise_left_shift", elementwise.shift_left, x1, x2)


@op
def bitwise_right_shift(x1: Node, x2: Node, /) -> Node:
    """Return `x1 >> x2`, preserving the sign. A negative shift count is rejected.

    >>> bitwise_right_shift([8, -8], 2)
    [2, -2]
    """
    return _apply_shift("bitwise_right_shift", elementwise.shift_right, x1, x2)


def _apply_shift(op_name: str, shift: elementwise.ElementwiseOp, x1: Node, x2: Node) -> Node:
    """Apply `shift` to `x1` and the counts `x2`, and reject a negative count as `op_name`."""
    dtype = check_integral(result_type(x1, x2))
    counts = assert_non_negative(
        x2, "negative_shift", f"{op_name}: the shift count {{}} is negative"
    )
    return shift(*promote_and_broadcast(x1, counts, dtype))


@op
def logical_and(x1: Node, x2: Node, /) -> Node:
    """Return whether both `x1` and `x2` are true. Every nonzero value is true.

    >>> logical_and([True, True, False], [True, False, False])
    [True, False, False]
    """
    return elementwise.bitwise_and(
        *promote_and_broadcast(_convert_to_bool(x1), _convert_to_bool(x2))
    )


@op
def logical_or(x1: Node, x2: Node, /) -> Node:
    """Return whether `x1` or `x2` is true. Every nonzero value is true.

    >>> logical_or([True, True, False], [True, False, False])
    [True, True, False]
    """
    return elementwise.bitwise_or(
        *promote_and_broadcast(_convert_to_bool(x1), _convert_to_bool(x2))
    )


@op
def logical_xor(x1: Node, x2: Node, /) -> Node:
    """Return whether exactly one of `x1` and `x2` is true. Every nonzero value is true.

    >>> logical_xor([True, True, False], [True, False, False])
    [False, True, False]
    """
    return elementwise.bitwise_xor(
        *promote_and_broadcast(_convert_to_bool(x1), _convert_to_bool(x2))
    )


@op
def logical_not(x: Node, /) -> Node:
    """Return whether each element of `x` is false or 0.

    >>> logical_not([True, False])
    [False, True]
    """
    return elementwise.invert(_convert_to_bool(x))


def _convert_to_bool(x: Node) -> Node:
    return elementwise.convert(as_tensor(x), DType.BOOL)
