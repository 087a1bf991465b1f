"""Sorting, top-k selection and binary search.

The only primitive sorts unsigned integers, which libraries sort fastest. Every dtype maps to such
keys, and a sort is made stable by packing each element's index into the bits below its key.
"""

import math
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_core.errors import LimitError
from opserve_core.ir.node import Node, Primitive
from opserve_core.primitives.annotations import Materialize
from opserve_core.primitives.broadcast import broadcast_over_axes
from opserve_core.primitives.constants import full, full_like
from opserve_core.primitives.elementwise import (
    add,
    bitcast_to_integer,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    convert,
    invert,
    is_nan,
    less,
    less_equal,
    minimum,
    multiply,
    shift_left,
    shift_right,
    where,
)
from opserve_core.primitives.indexing import Gather, broadcast_iota, take
from opserve_core.primitives.reductions import Max
from opserve_core.primitives.type_rules import TypePreservingPrimitive
from opserve_core.primitives.views import reshape, slice_axis, split_into_blocks

# A packed uint64 has this many bits for the key, and as many for the index.
_PACKED_FIELD_BITS = 32
# For a smaller top-k block, finding the maximum costs more than it saves in sorting.
_MIN_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Sort(TypePreservingPrimitive):
    """Sorts uint32 or uint64 keys in ascending order along the last axis."""

    def batch(self, size: int) -> Primitive:
        return self


def make_sort_keys(x: Node) -> Node:
    """Return unsigned keys that order like `x`. Signed zeros are equal, and NaN is the largest."""
    if x.dtype.is_float:
        x = convert(x, x.dtype.compute_dtype)
        bits = bitcast_to_integer(add(x, 0))
        greatest = bits.dtype.bounds[1]
        x = where(is_nan(x), greatest, where(less(bits, 0), bitwise_xor(bits, greatest), bits))
    key_dtype = DType.UINT64 if x.dtype.itemsize == 8 else DType.UINT32
    return bitwise_xor(convert(x, key_dtype), _get_sign_bit(key_dtype, x.dtype))


def _get_sign_bit(key_dtype: DType, dtype: DType) -> int:
    """Return the sign bit of `key_dtype` if `dtype` is signed, and 0 otherwise."""
    return dtype.is_signed << 8 * key_dtype.itemsize - 1


def argsort_keys(keys: Node) -> Node:
    """Return the indices that stably sort `keys` along the last axis.

    64-bit keys take two passes, as in a radix sort: by the low half, then by the high half.
    """
    last_axis = keys.ndim - 1
    if keys.shape[last_axis] > 2**_PACKED_FIELD_BITS:
        raise LimitError(
            "too_large", f"cannot sort an axis of more than 2^{_PACKED_FIELD_BITS} elements"
        )
    if keys.dtype is DType.UINT64:
        low_order = argsort_keys(convert(keys, DType.UINT32))
        high_keys = convert(
            shift_right(Gather(last_axis)(keys, low_order), _PACKED_FIELD_BITS), DType.UINT32
        )
        return Gather(last_axis)(low_order, argsort_keys(high_keys))
    key, index = (convert(x, DType.UINT64) for x in (keys, broadcast_iota(keys.shape, last_axis)))
    packed = Sort()(bitwise_or(shift_left(key, _PACKED_FIELD_BITS), index))
    return convert(bitwise_and(packed, 2**_PACKED_FIELD_BITS - 1), DType.INT64)


def sort_values(x: Node, descending: bool = False) -> Node:
    """Sort `x` along the last axis. Integers need no indices, because ties are identical."""
    keys = invert(make_sort_keys(x)) if descending else make_sort_keys(x)
    if x.dtype.is_float:
        return Gather(x.ndim - 1)(x, argsort_keys(keys))
    keys = invert(Sort()(keys)) if descending else Sort()(keys)
    return convert(bitwise_xor(keys, _get_sign_bit(keys.dtype, x.dtype)), x.dtype)


def top_k_indices(keys: Node, k: int) -> Node:
    """Return the indices of the `k` largest `keys` along the last axis, in descending order.

    Ties select the lower index. The k largest keys lie in the k blocks with the largest maxima, so
    a reduction finds those blocks and the search recurses into them, until few enough keys remain
    to sort.
    """
    last_axis, length = keys.ndim - 1, keys.shape[-1]
    block_size = max(
        1 << (math.isqrt(length // max(k, 1)) * 3 // 2).bit_length() >> 1, _MIN_BLOCK_SIZE
    )
    if length < 2 * k * block_size or keys.size == 0 or k == 0:
        return slice_axis(argsort_keys(invert(keys)), last_axis, slice(k))
    block_indices = sort_values(
        top_k_indices(Max((last_axis + 1,))(split_into_blocks(keys, last_axis, block_size)), k)
    )
    shape = (*block_indices.shape, block_size)
    block_starts = broadcast_over_axes(
        multiply(block_indices, full_like(block_indices, block_size)), [last_axis + 1], shape
    )
    indices = reshape(
        add(block_starts, broadcast_iota(shape, last_axis + 1)), (*keys.shape[:-1], k * block_size)
    )
    last_index = full_like(indices, length - 1)
    candidates = where(
        less(last_index, indices), 0, Gather(last_axis)(keys, minimum(indices, last_index))
    )
    return Gather(last_axis)(indices, top_k_indices(Materialize()(candidates), k))


def search_sorted(sorted_keys: Node, queries: Node, *, count_equal: bool) -> Node:
    """Count the elements of the vector `sorted_keys` below each of `queries`, by binary search.

    With `count_equal`, equal keys are counted too.
    """
    precedes = less_equal if count_equal else less
    count, flat_queries, length = (
        full((queries.size,), 0, DType.INT64),
        reshape(queries, (queries.size,)),
        sorted_keys.size,
    )
    while length:
        half = (length + 1) // 2
        probe = take(sorted_keys, add(count, full_like(count, half - 1)), 0)
        count = add(count, where(precedes(probe, flat_queries), full_like(count, half), 0))
        length -= half
    return reshape(count, queries.shape)
