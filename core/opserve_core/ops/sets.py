"""Unique values and set membership."""

from typing import NamedTuple

from opserve_core.dtypes import DType, cast_scalar
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import elementwise, sorting
from opserve_core.primitives.constants import full, full_like
from opserve_core.primitives.cumulative import CumulativeSum
from opserve_core.primitives.dynamic_size import SizeResolver, find_true_indices
from opserve_core.primitives.indexing import Gather, ScatterAdd, broadcast_iota, take
from opserve_core.primitives.promotion import as_tensor, result_type
from opserve_core.primitives.sorting import argsort_keys, make_sort_keys, search_sorted, sort_values
from opserve_core.primitives.views import Pad, reshape, shift_axis


class UniqueAll(NamedTuple):
    values: Node
    indices: Node
    inverse_indices: Node
    counts: Node


class UniqueCounts(NamedTuple):
    values: Node
    counts: Node


class UniqueInverse(NamedTuple):
    values: Node
    inverse_indices: Node


@op
def unique_all(x: Node, /, *, size_resolver: SizeResolver) -> UniqueAll:
    """Return the sorted unique values of `x`, with first indices, inverse indices and counts.

    The first indices refer to the flattened `x`. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_all([7, 3, 7])
    ([3, 7], [1, 0], [1, 0, 1], [1, 2])
    """
    flat = reshape(as_tensor(x), (x.size,))
    order = argsort_keys(make_sort_keys(flat))
    is_first = _mark_run_starts(Gather(0)(flat, order))
    starts, (order, is_first) = find_true_indices(size_resolver, is_first, order, is_first)
    ranks = elementwise.subtract(CumulativeSum(0)(elementwise.convert(is_first, DType.INT64)), 1)
    inverse_indices, first_indices = ScatterAdd(0, x.size)(ranks, order), Gather(0)(order, starts)
    return UniqueAll(
        Gather(0)(flat, first_indices),
        first_indices,
        reshape(inverse_indices, x.shape),
        _compute_run_lengths(starts, x.size),
    )


@op
def unique_counts(x: Node, /, *, size_resolver: SizeResolver) -> UniqueCounts:
    """Return the sorted unique values of `x` and their counts. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_counts([7, 3, 7])
    ([3, 7], [1, 2])
    """
    # Floats need the indices, which select the first signed zero and carry the gradient.
    if x.dtype.is_float:
        result = unique_all(x, size_resolver=size_resolver)
        return UniqueCounts(result.values, result.counts)
    sorted_values = sort_values(reshape(as_tensor(x), (x.size,)))
    starts, (sorted_values,) = find_true_indices(
        size_resolver, _mark_run_starts(sorted_values), sorted_values
    )
    return UniqueCounts(Gather(0)(sorted_values, starts), _compute_run_lengths(starts, x.size))


@op
def unique_inverse(x: Node, /, *, size_resolver: SizeResolver) -> UniqueInverse:
    """Return the sorted unique values of `x`, and the index among them of each element of `x`.

    Each NaN is a distinct value. The result's size depends on the data, so this op is not supported
    under `jit` or `vmap`.

    >>> unique_inverse([7, 3, 7])
    ([3, 7], [1, 0, 1])
    """
    result = unique_all(x, size_resolver=size_resolver)
    return UniqueInverse(result.values, result.inverse_indices)


@op
def unique_values(x: Node, /, *, size_resolver: SizeResolver) -> Node:
    """Return the sorted unique values of `x`. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_values([7, 3, 7])
    [3, 7]
    """
    return unique_counts(x, size_resolver=size_resolver).values


def _mark_run_starts(sorted_values: Node) -> Node:
    """Return where a run of equal elements starts in the vector `sorted_values`."""
    return elementwise.bitwise_or(
        elementwise.not_equal(sorted_values, shift_axis(sorted_values, 0)),
        elementwise.equal(broadcast_iota(sorted_values.shape, 0), 0),
    )


def _compute_run_lengths(starts: Node, size: int) -> Node:
    """Return the lengths of the runs that begin at `starts`, in a vector of `size` elements."""
    stops = Pad(((-1, 1),), cast_scalar(size, DType.INT64).tobytes())(starts)
    return elementwise.subtract(stops, starts)


@op
def isin(x1: Node, x2: Node, /, *, invert: bool = False) -> Node:
    """Return whether each element of `x1` occurs in `x2`. `invert` negates the result.

    >>> isin([1, 2, 3], [3, 1])
    [True, False, True]
    """
    dtype = result_type(x1, x2)
    x1, x2 = elementwise.convert(x1, dtype), reshape(elementwise.convert(x2, dtype), (x2.size,))
    if x2.size == 0:
        return full(x1.shape, invert, DType.BOOL)
    sorted_keys, keys = sorting.Sort()(make_sort_keys(x2)), make_sort_keys(x1)
    insertion_index = search_sorted(sorted_keys, keys, count_equal=False)
    last_index = full_like(insertion_index, x2.size - 1)
    nearest = take(sorted_keys, elementwise.minimum(insertion_index, last_index), 0)
    is_member = elementwise.bitwise_and(elementwise.equal(nearest, keys), elementwise.equal(x1, x1))
    return elementwise.invert(is_member) if invert else is_member
