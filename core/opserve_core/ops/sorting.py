"""Sorting and searching. NaN is the largest value, and signed zeros are equal."""

from collections.abc import Callable, Sequence
from typing import Literal

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, format_value
from opserve_core.ir.node import Node
from opserve_core.ops.reductions import normalize_nonempty_axes
from opserve_core.ops.registry import op
from opserve_core.primitives.annotations import Materialize
from opserve_core.primitives.assertions import normalize_checked_indices
from opserve_core.primitives.broadcast import broadcast_over_axes, move_axis
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.dynamic_size import SizeResolver, find_true_indices
from opserve_core.primitives.elementwise import (
    bitwise_or,
    convert,
    equal,
    floor_divide,
    invert,
    is_nan,
    not_equal,
    remainder,
    where,
)
from opserve_core.primitives.indexing import Gather, broadcast_iota
from opserve_core.primitives.promotion import apply_keepdims, as_tensor, result_type
from opserve_core.primitives.reductions import reduce_max, reduce_min
from opserve_core.primitives.sorting import (
    argsort_keys,
    make_sort_keys,
    search_sorted,
    sort_values,
    top_k_indices,
)
from opserve_core.primitives.validation import normalize_axis
from opserve_core.primitives.views import reshape


@op
def sort(x: Node, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Node:
    """Sort `x` along `axis`, in ascending order unless `descending`. NaN is the largest value.

    The sort is always stable, regardless of `stable`.

    >>> sort([3, 1, 2], descending=True)
    [3, 2, 1]
    """
    return _apply_along_axis(lambda x: sort_values(x, descending), x, axis)


@op
def argsort(x: Node, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Node:
    """Return the int64 indices that sort `x` along `axis`, in ascending order unless `descending`.

    Equal elements always keep their order, regardless of `stable`.

    >>> argsort([3, 1, 3, 2])
    [1, 3, 0, 2]
    """
    return _apply_along_axis(lambda x: argsort_keys(_make_directed_keys(x, descending)), x, axis)


@op
def topk(x: Node, /, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Node, Node]:
    """Return the `k` largest elements of `x` along `axis`, sorted, and their int64 indices.

    If `largest` is false, the smallest elements are returned. A tie selects the lower index, and
    NaN is the largest value.

    >>> topk([5, 9, 1, 9], k=3)
    ([9, 9, 5], [1, 3, 0])
    """
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise RequestError(
            "invalid_attr", f"k is {format_value(k)}, but the axis has length {x.shape[axis]}"
        )
    indices = _apply_along_axis(
        lambda x: top_k_indices(_make_directed_keys(x, not largest), k), x, axis
    )
    return Gather(axis)(x, indices), indices


def _make_directed_keys(x: Node, reverse: bool) -> Node:
    return invert(make_sort_keys(x)) if reverse else make_sort_keys(x)


def _apply_along_axis(function: Callable[[Node], Node], x: Node, axis: int) -> Node:
    """Apply `function`, which operates on the last axis, along `axis` of `x`."""
    axis, last_axis = normalize_axis(axis, x.ndim), x.ndim - 1
    return move_axis(function(move_axis(x, axis, last_axis)), last_axis, axis)


@op
def argmax(x: Node, /, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """Return the int64 index of the first maximum or NaN of `x` along `axis`.

    If `axis` is None, the index refers to the flattened tensor.

    >>> argmax([[1, 5, 5], [3, 2, 2]], axis=1)
    [1, 0]
    """
    return _find_first_extremum(reduce_max, x, axis, keepdims)


@op
def argmin(x: Node, /, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """Return the int64 index of the first minimum or NaN of `x` along `axis`.

    If `axis` is None, the index refers to the flattened tensor.

    >>> argmin([[1, 5, 5], [3, 2, 2]], axis=1)
    [0, 1]
    """
    return _find_first_extremum(reduce_min, x, axis, keepdims)


def _find_first_extremum(
    reduction: Callable[[Node, Sequence[int]], Node], x: Node, axis: int | None, keepdims: bool
) -> Node:
    """Return the first index on `axis` at which `x` is NaN or equals the result of `reduction`."""
    axes = normalize_nonempty_axes(axis, x)
    values, axis = (reshape(as_tensor(x), (x.size,)), 0) if axis is None else (x, axes[0])
    extremum = broadcast_over_axes(reduction(values, [axis]), [axis], values.shape)
    # An int32 vector has twice as many lanes as an int64 vector.
    dtype = DType.INT32 if values.shape[axis] < 2**31 else DType.INT64
    index = convert(broadcast_iota(values.shape, axis), dtype)
    candidates = where(bitwise_or(equal(values, extremum), is_nan(values)), index, dtype.bounds[1])
    return apply_keepdims(convert(reduce_min(candidates, [axis]), DType.INT64), x, axes, keepdims)


@op
def searchsorted(
    x1: Node, x2: Node, /, *, side: Literal["left", "right"] = "left", sorter: Node | None = None
) -> Node:
    """Return the index at which to insert each element of `x2` into the ascending vector `x1`.

    `side` selects the index to the `left` or `right` of equal elements. If `x1` is not sorted,
    `sorter` holds the indices that sort it.

    >>> searchsorted([1, 3, 3, 7], [3, 8])
    [1, 4]
    """
    if x1.ndim != 1 or (sorter and sorter.shape != x1.shape):
        raise RequestError(
            "shape_mismatch", f"x1 {x1.shape} must be 1-d, and sorter must have the same shape"
        )
    if sorter:
        x1 = Gather(0)(x1, normalize_checked_indices("searchsorted", sorter, x1.size))
    sorted_keys, keys = (make_sort_keys(convert(x, result_type(x1, x2))) for x in (x1, x2))
    return search_sorted(Materialize()(sorted_keys), keys, count_equal=side == "right")


@op
def nonzero(x: Node, /, *, size_resolver: SizeResolver) -> tuple[Node, ...]:
    """Return the indices of the nonzero elements of `x` in row-major order, as one vector per axis.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> nonzero([[0, 7], [3, 0]])
    ([0, 1], [1, 0])
    """
    if x.ndim == 0:
        raise RequestError("shape_mismatch", "x is 0-d, so it has no indices")
    quotient, _ = find_true_indices(size_resolver, reshape(not_equal(x, 0), (x.size,)))
    inner_indices: list[Node] = []
    for length in reversed(x.shape[1:]):
        inner_indices.insert(0, remainder(quotient, full_like(quotient, length)))
        quotient = floor_divide(quotient, full_like(quotient, length))
    return quotient, *inner_indices
