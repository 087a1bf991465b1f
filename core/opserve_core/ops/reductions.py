"""Reductions over `axis`, or over all axes if it is None. `keepdims` keeps them at length 1."""

import math
from collections.abc import Sequence

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives.broadcast import reduce_sum
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import (
    convert,
    divide,
    equal,
    invert,
    not_equal,
)
from opserve_core.primitives.moments import Moment, StandardDeviation, Variance
from opserve_core.primitives.products import Product
from opserve_core.primitives.promotion import (
    apply_floating,
    apply_keepdims,
    as_tensor,
    sum_result_type,
)
from opserve_core.primitives.reductions import reduce_any, reduce_max, reduce_min
from opserve_core.primitives.summation import compute_mean, compute_sum
from opserve_core.primitives.validation import normalize_reduction_axes


@op
def sum(
    x: Node,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
) -> Node:
    """Return the sum of `x` over `axis`, or over all axes.

    `x` is first converted to `dtype`. By default, floats keep their dtype, unsigned integers become
    uint64, and other integers and bools become int64. With `keepdims`, the reduced axes remain with
    length 1.

    >>> sum([[1, 2], [3, 4]], axis=0)
    [4, 6]
    """
    axes = normalize_reduction_axes(axis, x)
    return apply_keepdims(
        compute_sum(convert(x, sum_result_type(x, dtype)), axes), x, axes, keepdims
    )


@op
def prod(
    x: Node,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
) -> Node:
    """Return the product of `x` over `axis`, or over all axes. `dtype` is as for `sum`.

    >>> prod([[1, 2], [3, 4]], axis=1)
    [2, 12]
    """
    axes, dtype = normalize_reduction_axes(axis, x), sum_result_type(x, dtype)
    # In float32, a strided partial product could overflow where the full product does not.
    factors = convert(convert(x, dtype), DType.FLOAT64 if dtype.is_float else dtype)
    return apply_keepdims(convert(Product(axes)(factors), dtype), x, axes, keepdims)


@op
def mean(x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Node:
    """Return the mean of `x` over `axis`, or over all axes.

    Integers produce float64, and an empty reduction returns NaN.

    >>> mean([[1, 2], [3, 4]], axis=0)
    [2.0, 3.0]
    """
    axes = normalize_reduction_axes(axis, x)
    return apply_keepdims(apply_floating(lambda x: compute_mean(x, axes), x), x, axes, keepdims)


@op
def var(
    x: Node,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
) -> Node:
    """Return the variance of `x` over `axis`, or over all axes.

    This is the sum of the squared deviations, divided by their count minus `correction`. If that
    divisor is not positive, the result is NaN.

    >>> var([1.0, 2.0, 6.0], correction=1)
    7.0
    """
    return _apply_moment(Variance(normalize_reduction_axes(axis, x), correction), x, keepdims)


@op
def std(
    x: Node,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
) -> Node:
    """Return the standard deviation of `x`: the square root of `var` with the same arguments.

    Where the variance is 0, the gradient is 0.

    >>> std([1.0, 2.0, 6.0], correction=1)
    2.646
    """
    moment = StandardDeviation(normalize_reduction_axes(axis, x), correction)
    return _apply_moment(moment, x, keepdims)


def _apply_moment(moment: Moment, x: Node, keepdims: bool) -> Node:
    """Apply `moment` to `x` in a float dtype. The result is NaN unless its divisor is positive."""

    def compute_moment(x: Node) -> Node:
        divisor = moment.get_divisor(x)
        if x.size and divisor > 0:
            return moment(x)
        total = reduce_sum(x, moment.axes)
        return divide(total, full_like(total, divisor if divisor > 0 else math.nan))

    return apply_keepdims(apply_floating(compute_moment, x), x, moment.axes, keepdims)


@op
def max(x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Node:
    """Return the maximum of `x` over `axis`, or over all axes.

    NaN propagates, and ties share the gradient equally.

    >>> max([[1, 5], [3, 2]], axis=1)
    [5, 3]
    """
    axes = normalize_nonempty_axes(axis, x)
    return apply_keepdims(reduce_max(as_tensor(x), axes), x, axes, keepdims)


@op
def min(x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Node:
    """Return the minimum of `x` over `axis`, or over all axes.

    NaN propagates, and ties share the gradient equally.

    >>> min([[1, 5], [3, 2]], axis=1)
    [1, 2]
    """
    axes = normalize_nonempty_axes(axis, x)
    return apply_keepdims(reduce_min(as_tensor(x), axes), x, axes, keepdims)


def normalize_nonempty_axes(axis: int | Sequence[int] | None, x: Node) -> tuple[int, ...]:
    """Return `axis` as sorted, non-negative axes of `x`, for a reduction with no identity.

    Raise `RequestError` if one of those axes has length 0.
    """
    axes = normalize_reduction_axes(axis, x)
    if empty_axes := [index for index in axes if x.shape[index] == 0]:
        raise RequestError(
            "shape_mismatch",
            f"axis {empty_axes[0]} of shape {x.shape} is empty, and the reduction has no identity",
        )
    return axes


@op
def any(x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Node:
    """Return whether any element of `x` over `axis`, or over all axes, is nonzero.

    >>> any([[0, 1], [0, 0]], axis=1)
    [True, False]
    """
    axes = normalize_reduction_axes(axis, x)
    return apply_keepdims(reduce_any(not_equal(as_tensor(x), 0), axes), x, axes, keepdims)


@op
def all(x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Node:
    """Return whether every element of `x` over `axis`, or over all axes, is nonzero.

    >>> all([[1, 1], [0, 1]], axis=1)
    [True, False]
    """
    return invert(any(equal(as_tensor(x), 0), axis, keepdims=keepdims))


@op
def count_nonzero(
    x: Node, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Node:
    """Return the number of nonzero elements of `x` over `axis`, or over all axes.

    >>> count_nonzero([[0, 7], [3, 4]], axis=1)
    [1, 2]
    """
    return sum(not_equal(as_tensor(x), 0), axis, keepdims=keepdims)
