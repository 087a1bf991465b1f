"""Elementwise comparisons, which return bools, and selection by a condition."""

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import elementwise
from opserve_core.primitives.broadcast import broadcast_to
from opserve_core.primitives.promotion import (
    as_tensor,
    broadcast_shapes,
    cast_and_broadcast,
    promote_for_comparison,
    result_type,
)


@op
def equal(x1: Node, x2: Node, /) -> Node:
    """Return `x1 == x2` elementwise. The result is false where either is NaN.

    >>> equal([1, 2, 3], 2)
    [False, True, False]
    """
    return elementwise.equal(*promote_for_comparison(x1, x2))


@op
def not_equal(x1: Node, x2: Node, /) -> Node:
    """Return `x1 != x2` elementwise. The result is true where either is NaN.

    >>> not_equal([1, 2, 3], 2)
    [True, False, True]
    """
    return elementwise.not_equal(*promote_for_comparison(x1, x2))


@op
def less(x1: Node, x2: Node, /) -> Node:
    """Return `x1 < x2` elementwise. The result is false where either is NaN.

    >>> less([1, 2, 3], 2)
    [True, False, False]
    """
    return elementwise.less(*promote_for_comparison(x1, x2))


@op
def less_equal(x1: Node, x2: Node, /) -> Node:
    """Return `x1 <= x2` elementwise. The result is false where either is NaN.

    >>> less_equal([1, 2, 3], 2)
    [True, True, False]
    """
    return elementwise.less_equal(*promote_for_comparison(x1, x2))


@op
def greater(x1: Node, x2: Node, /) -> Node:
    """Return `x1 > x2` elementwise. The result is false where either is NaN.

    >>> greater([1, 2, 3], 2)
    [False, False, True]
    """
    return elementwise.less(*reversed(promote_for_comparison(x1, x2)))


@op
def greater_equal(x1: Node, x2: Node, /) -> Node:
    """Return `x1 >= x2` elementwise. The result is false where either is NaN.

    >>> greater_equal([1, 2, 3], 2)
    [False, True, True]
    """
    return elementwise.less_equal(*reversed(promote_for_comparison(x1, x2)))


@op
def where(condition: Node, x1: Node, x2: Node, /) -> Node:
    """Return `x1` where `condition` is true, and `x2` elsewhere. All three broadcast.

    The gradient of the unselected operand is exactly zero.

    >>> where([True, False], [1, 2], 0)
    [1, 0]
    """
    dtype = result_type(x1, x2)
    shape = broadcast_shapes(condition.shape, broadcast_shapes(x1.shape, x2.shape))
    mask = broadcast_to(elementwise.convert(as_tensor(condition), DType.BOOL), shape)
    return elementwise.select_branch(
        mask, cast_and_broadcast(x1, dtype, shape), cast_and_broadcast(x2, dtype, shape)
    )
