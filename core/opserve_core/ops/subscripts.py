"""Python's `x[key]` and `x[key] = value`, with NumPy's semantics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape
from opserve_core.ops.registry import op
from opserve_core.primitives.assertions import normalize_checked_indices
from opserve_core.primitives.broadcast import (
    broadcast_over_axes,
    broadcast_to,
    move_axis,
    permute_axes,
)
from opserve_core.primitives.constants import full, full_like
from opserve_core.primitives.dynamic_size import SizeResolver, find_true_indices
from opserve_core.primitives.elementwise import (
    add,
    convert,
    less,
    maximum,
    multiply,
    not_equal,
    subtract,
    where,
)
from opserve_core.primitives.indexing import Gather, ScatterAdd, broadcast_along_axis, take
from opserve_core.primitives.promotion import as_tensor, broadcast_checked, promote_and_broadcast
from opserve_core.primitives.sorting import argsort_keys, make_sort_keys
from opserve_core.primitives.views import Slice, flatten_axes, flip_axes, reshape, shift_axis

# One entry of a key: an index, a slice, a new axis, an ellipsis, or the next index tensor.
Entry = int | tuple[int | None, int | None, int | None] | None | Literal["...", "tensor"]


@op
def getitem(x: Node, /, *indices: Node, key: Sequence[Entry], size_resolver: SizeResolver) -> Node:
    """Return `x[key]`.

    Each entry of `key` is an index, a `[start, stop, step]` slice, null for a new axis, "..." for
    all remaining axes, or "tensor" for the next input in `indices`, which is an index tensor or a
    mask. The size of a mask's selection depends on its values, so masks are not supported under
    `jit` or `vmap`.

    >>> getitem([[1, 2, 3], [4, 5, 6]], key=[-1, [None, None, 2]])
    [4, 6]
    """
    selection = _parse_key("getitem", x.shape, key, indices, size_resolver)
    return selection.read_elements(as_tensor(x))


@op
def setitem(
    x: Node, value: Node, /, *indices: Node, key: Sequence[Entry], size_resolver: SizeResolver
) -> Node:
    """Return a copy of `x` in which `x[key]` is set to `value`.

    `value` is broadcast and converted to the dtype of `x`. `key` and `indices` are as for
    `getitem`. If an index is repeated, the last value is stored. Assigning a single value through a
    mask is also supported under `jit` and `vmap`.

    >>> setitem([1, 2, 3], 0, key=[[1, None, None]])
    [1, 0, 0]
    """
    x = as_tensor(x)
    if value.dtype.kind > x.dtype.kind and value.dtype.is_float:
        raise RequestError(
            "dtype_mismatch", f"a float value would be truncated in {x.dtype}; use astype"
        )
    value = convert(value, x.dtype)
    if (
        list(key) == ["tensor"]
        and [mask.dtype for mask in indices] == [DType.BOOL]
        and value.size == 1
    ):
        _check_mask_shape(indices[0], x.shape[: indices[0].ndim])
        is_selected = broadcast_over_axes(indices[0], range(indices[0].ndim, x.ndim), x.shape)
        return where(is_selected, broadcast_to(reshape(value, ()), x.shape), x)
    return _parse_key("setitem", x.shape, key, indices, size_resolver).write_elements(x, value)


@dataclass(frozen=True)
class _Selection:
    """A parsed key: basic indexing, optionally followed by advanced indexing.

    `slice` is applied first, and its result is reshaped to `shape`. If the key has index tensors,
    `flat_indices` then gathers from the flattened `axes`, and its own axes are inserted into the
    result at `result_axis`.
    """

    slice: Slice
    shape: Shape
    axes: Sequence[int]
    flat_indices: Node | None
    result_axis: int

    def read_elements(self, x: Node) -> Node:
        """Return the selected elements of `x`."""
        x = reshape(self.slice(x), self.shape)
        if self.flat_indices is None:
            return x
        flattened = flatten_axes(x, self.axes)
        return take(
            move_axis(flattened, flattened.ndim - 1, self.result_axis),
            self.flat_indices,
            self.result_axis,
        )

    def write_elements(self, x: Node, value: Node) -> Node:
        """Return `x` with the selected elements replaced by `value`."""
        selected_shape = self.read_elements(x).shape
        extra_rank = value.ndim - len(selected_shape)
        if extra_rank > 0 and math.prod(value.shape[:extra_rank]) == 1:
            value = reshape(value, value.shape[extra_rank:])
        value, sliced = broadcast_checked(value, selected_shape, "value"), self.slice(x)
        if value.size == 0:
            return x
        if self.flat_indices is not None:
            value = self._scatter_values(reshape(sliced, self.shape), value, self.flat_indices)
        is_in_slice = self.slice.apply_transpose(full(sliced.shape, True, DType.BOOL), x.shape)
        return where(
            is_in_slice, self.slice.apply_transpose(reshape(value, sliced.shape), x.shape), x
        )

    def _scatter_values(self, sliced: Node, value: Node, flat_indices: Node) -> Node:
        """Return `sliced` with `value` stored at `flat_indices`. The last duplicate is stored."""
        flattened = flatten_axes(sliced, self.axes)
        last_axis, destinations = flattened.ndim - 1, reshape(flat_indices, (flat_indices.size,))
        order = argsort_keys(make_sort_keys(destinations))
        destinations = Gather(0)(destinations, order)
        is_last_write = not_equal(
            destinations, flip_axes(shift_axis(flip_axes(destinations, [0]), 0, -1), [0])
        )
        # For each destination, 1 plus the index of the value that it receives, or 0 for none.
        sources = ScatterAdd(0, flattened.shape[last_axis])(
            where(is_last_write, add(order, 1), 0), destinations
        )
        values = flatten_axes(value, range(self.result_axis, self.result_axis + flat_indices.ndim))
        updates = take(values, maximum(subtract(sources, 1), 0), last_axis)
        flattened = where(
            broadcast_along_axis(less(0, sources), flattened.shape, last_axis), updates, flattened
        )
        axis_order = [*(axis for axis in range(sliced.ndim) if axis not in self.axes), *self.axes]
        merged = reshape(flattened, tuple(sliced.shape[axis] for axis in axis_order))
        return permute_axes(merged, [axis_order.index(axis) for axis in range(sliced.ndim)])


def _parse_key(
    op_name: str,
    shape: Shape,
    key: Sequence[Entry],
    index_tensors: Sequence[Node],
    size_resolver: SizeResolver,
) -> _Selection:
    """Parse `key` and its `index_tensors` for a tensor of `shape`. Errors name `op_name`."""
    if key.count("tensor") != len(index_tensors) or key.count("...") > 1:
        raise RequestError(
            "invalid_index",
            'key must have one "tensor" for each index tensor, and at most one "..."',
        )
    remaining_tensors = iter(index_tensors)
    items = [next(remaining_tensors) if entry == "tensor" else entry for entry in key]
    ellipsis_rank = len(shape) - sum(map(_count_indexed_axes, items))
    if ellipsis_rank < 0:
        raise RequestError("invalid_index", f"the key has too many indices for shape {shape}")
    ranges: list[range] = []
    sliced_shape: list[int] = []
    advanced_indices: list[tuple[int, Node]] = []
    # Maps the key index of each index tensor or integer to the number of axes that precede it.
    preceding_axes: dict[int, int] = {}
    for key_index, item in enumerate(items if "..." in key else [*items, "..."]):
        axis_count = ellipsis_rank if item == "..." else _count_indexed_axes(item)
        lengths = shape[len(ranges) : len(ranges) + axis_count]
        if isinstance(item, int | Node):
            preceding_axes[key_index] = len(sliced_shape)
        if isinstance(item, Node):
            advanced_indices.append(
                (len(sliced_shape), _flatten_index_tensor(op_name, item, lengths, size_resolver))
            )
        item_ranges = [_resolve_range(item, length) for length in lengths]
        ranges += item_ranges
        if isinstance(item, Node) or item is None:
            sliced_shape.append(math.prod(lengths))
        elif not isinstance(item, int):
            sliced_shape += map(len, item_ranges)

    flat_indices = None
    for axis, indices in advanced_indices:
        if flat_indices is None:
            flat_indices = indices
        else:
            with error_context("the index tensors"):
                flat_indices, indices = promote_and_broadcast(
                    multiply(flat_indices, full_like(flat_indices, sliced_shape[axis])), indices
                )
            flat_indices = add(flat_indices, indices)
    # As in NumPy, the axes of nonadjacent advanced indices come first in the result.
    key_indices = list(preceding_axes)
    are_adjacent = bool(key_indices) and key_indices[-1] - key_indices[0] < len(key_indices)
    result_axis = preceding_axes[key_indices[0]] if are_adjacent else 0
    return _Selection(
        Slice(tuple(ranges)),
        tuple(sliced_shape),
        [axis for axis, _ in advanced_indices],
        flat_indices,
        result_axis,
    )


def _count_indexed_axes(item: Entry | Node) -> int:
    if isinstance(item, Node) and item.dtype is DType.BOOL:
        return item.ndim
    return int(item is not None and item != "...")


def _resolve_range(item: Entry | Node, length: int) -> range:
    """Return the indices that `item` selects by basic indexing on an axis of `length`."""
    if isinstance(item, int):
        if not -length <= item < length:
            raise RequestError(
                "invalid_index", f"index {format_value(item)} is out of range for length {length}"
            )
        return range(item % length, item % length + 1)
    if isinstance(item, tuple) and item[2] == 0:
        raise RequestError("invalid_index", "a slice's step must not be 0")
    return range(length)[slice(*item)] if isinstance(item, tuple) else range(length)


def _flatten_index_tensor(
    op_name: str, tensor: Node, lengths: Shape, size_resolver: SizeResolver
) -> Node:
    """Return the index tensor or mask `tensor` as indices into its flattened axes, of `lengths`."""
    if tensor.dtype is not DType.BOOL:
        return normalize_checked_indices(op_name, tensor, lengths[0])
    _check_mask_shape(tensor, lengths)
    return find_true_indices(size_resolver, reshape(as_tensor(tensor), (tensor.size,)))[0]


def _check_mask_shape(mask: Node, lengths: Shape) -> None:
    if mask.shape != lengths and (mask.size or mask.ndim != len(lengths)):
        raise RequestError(
            "invalid_index", f"mask shape {mask.shape} does not match the indexed shape {lengths}"
        )
