"""Maximum, minimum and logical OR over any set of axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.primitives.broadcast import Reduce, reduce_sum
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.elementwise import (
    bitwise_or,
    convert,
    divide,
    equal,
    invert,
    is_nan,
    negate,
    where,
)


@dataclass(frozen=True)
class Max(Reduce):
    """The maximum of one or more elements. NaN propagates, and ties share the derivative."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (x,) = node.operands
        is_maximum = bitwise_or(equal(x, self.broadcast_result(node, x)), is_nan(x))
        tie_count = reduce_sum(convert(is_maximum, x.dtype), self.axes)
        return divide(reduce_sum(where(is_maximum, tangent, 0), self.axes), tie_count)


def reduce_max(x: Node, axes: Sequence[int]) -> Node:
    """Return the maximum of `x` over `axes`, which must not have length 0."""
    compute_dtype = DType.UINT8 if x.dtype is DType.BOOL else x.dtype.compute_dtype
    return convert(Max(tuple(axes))(convert(x, compute_dtype)) if axes else x, x.dtype)


def reduce_min(x: Node, axes: Sequence[int]) -> Node:
    """Return the minimum of `x` over `axes`, as the maximum in the reversed order."""
    reverse_order = negate if x.dtype.is_float else invert
    return reverse_order(reduce_max(reverse_order(x), axes))


def reduce_any(flags: Node, axes: Sequence[int]) -> Node:
    """Return whether any of `flags` is true over `axes`. The result is false for no elements."""
    if flags.size == 0:
        return zeros_like(Max(tuple(axes))(flags))
    return reduce_max(flags, axes)
