"""Ops that change a tensor's shape, element order or dtype."""

import functools
import math
from collections.abc import Sequence

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, format_value
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape
from opserve_core.ops.registry import op
from opserve_core.primitives import concatenate, views
from opserve_core.primitives.assertions import assert_non_negative
from opserve_core.primitives.broadcast import broadcast_over_axes, permute_axes, reduce_sum
from opserve_core.primitives.constants import Iota, WeakScalar, full_like
from opserve_core.primitives.cumulative import CumulativeSum
from opserve_core.primitives.dynamic_size import SizeResolver
from opserve_core.primitives.elementwise import convert, minimum
from opserve_core.primitives.indexing import take
from opserve_core.primitives.promotion import as_tensor, broadcast_checked, broadcast_shapes
from opserve_core.primitives.sorting import search_sorted
from opserve_core.primitives.validation import (
    as_sequence,
    check_integral,
    check_length,
    normalize_axes,
    normalize_axis,
    normalize_shape,
)
from opserve_core.primitives.views import flip_axes, slice_axis


@op(accepts_device=True)
def astype(x: Node, dtype: DType, /, *, copy: bool = True) -> Node:
    """Convert `x` to `dtype`. `copy` has no effect in the service.

    Floats round to nearest, and integers wrap. Conversion from float to integer truncates toward
    zero, saturates if the value is out of range, and maps NaN to 0.

    >>> astype([1.9, -1.9, 300.0], dtype="int8")
    [1, -1, 127]
    """
    return convert(as_tensor(x), dtype)


@op
def reshape(x: Node, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Node:
    """Return the elements of `x`, in row-major order, with a new `shape`. One length may be -1.

    `copy` has no effect, because tensors never share memory.

    >>> reshape([1, 2, 3, 4], shape=[2, -1])
    [[1, 2], [3, 4]]
    """
    lengths = list(as_sequence(shape))
    if lengths.count(-1) > 1 or min(lengths, default=0) < -1:
        raise RequestError(
            "invalid_attr",
            f"shape {format_value(lengths)} may have one -1, and no other negative length",
        )
    if -1 in lengths and 0 not in lengths:
        lengths[lengths.index(-1)] = x.size // -math.prod(lengths)
    if -1 in lengths or math.prod(lengths) != x.size:
        raise RequestError(
            "shape_mismatch",
            f"x has shape {x.shape}, and its {x.size} elements do not determine "
            f"a tensor of shape {format_value(shape)}",
        )
    return views.reshape(as_tensor(x), normalize_shape(lengths))


@op
def expand_dims(x: Node, /, axis: int | Sequence[int] = 0) -> Node:
    """Insert an axis of length 1 into `x` at each index in `axis`, which refers to the result.

    >>> expand_dims([1, 2], axis=-1)
    [[1], [2]]
    """
    rank = x.ndim + len(as_sequence(axis))
    axes, lengths = normalize_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if index in axes else next(lengths) for index in range(rank)])


@op
def squeeze(x: Node, /, axis: int | Sequence[int]) -> Node:
    """Remove from `x` the axes in `axis`, which must have length 1.

    >>> squeeze([[1, 2]], axis=0)
    [1, 2]
    """
    axes = normalize_axes(axis, x.ndim)
    if non_unit_axes := [index for index in axes if x.shape[index] != 1]:
        raise RequestError(
            "shape_mismatch", f"axis {non_unit_axes[0]} of shape {x.shape} is not of length 1"
        )
    return reshape(x, [length for index, length in enumerate(x.shape) if index not in axes])


@op
def permute_dims(x: Node, /, axes: Sequence[int]) -> Node:
    """Return `x` with its axes in the order given by `axes`.

    >>> permute_dims([[1, 2, 3]], axes=[1, 0])
    [[1], [2], [3]]
    """
    order = normalize_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise RequestError(
            "invalid_axis", f"axes {format_value(axes)} must name each axis of {x.shape}"
        )
    return permute_axes(as_tensor(x), order)


@op
def moveaxis(x: Node, source: int | Sequence[int], destination: int | Sequence[int], /) -> Node:
    """Move the axes `source` of `x` to `destination`. The other axes keep their order.

    >>> moveaxis([[1, 2, 3]], source=0, destination=-1)
    [[1], [2], [3]]
    """
    sources, targets = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise RequestError("invalid_axis", "destination must list as many axes as source")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, source_axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source_axis)
    return permute_dims(x, order)


@op
def matrix_transpose(x: Node, /) -> Node:
    """Return `x` with its last two axes swapped.

    >>> matrix_transpose([[1, 2], [3, 4]])
    [[1, 3], [2, 4]]
    """
    return moveaxis(x, -2, -1)


@op
def broadcast_to(x: Node, /, shape: int | Sequence[int]) -> Node:
    """Broadcast `x` to `shape`.

    >>> broadcast_to([1, 2], shape=[2, 2])
    [[1, 2], [1, 2]]
    """
    return broadcast_checked(as_tensor(x), normalize_shape(shape), "x")


@op
def broadcast_arrays(*arrays: Node) -> tuple[Node, ...]:
    """Broadcast all of `arrays` to their common shape.

    >>> broadcast_arrays([[1], [2]], [3, 4])
    ([[1, 1], [2, 2]], [[3, 4], [3, 4]])
    """
    shape: Shape = functools.reduce(broadcast_shapes, (x.shape for x in arrays), ())
    return tuple(broadcast_to(x, shape) for x in arrays)


@op
def flip(x: Node, /, axis: int | Sequence[int] | None = None) -> Node:
    """Reverse `x` along `axis`, or along all axes if it is None.

    >>> flip([1, 2, 3])
    [3, 2, 1]
    """
    return flip_axes(as_tensor(x), normalize_axes(axis, x.ndim))


@op
def roll(x: Node, /, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Node:
    """Shift `x` cyclically by `shift` along `axis`: elements that pass the end move to the start.

    If `axis` is None, `x` is flattened, shifted and restored to its shape.

    >>> roll([1, 2, 3], shift=1)
    [3, 1, 2]
    """
    if axis is None:
        return reshape(roll(reshape(x, x.size), sum(as_sequence(shift)), 0), x.shape)
    axes = [normalize_axis(roll_axis, x.ndim) for roll_axis in as_sequence(axis)]
    shifts = [shift] * len(axes) if isinstance(shift, int) else shift
    if len(shifts) != len(axes):
        raise RequestError("invalid_attr", "shift must be one number, or one for each axis")
    for roll_axis in sorted(set(axes)):
        total_shift = sum(
            count for count, shift_axis in zip(shifts, axes, strict=True) if shift_axis == roll_axis
        )
        split = -total_shift % max(x.shape[roll_axis], 1)
        x = concatenate.concat(
            [slice_axis(x, roll_axis, slice(split, None)), slice_axis(x, roll_axis, slice(split))],
            roll_axis,
        )
    return as_tensor(x)


@op
def tile(x: Node, repetitions: Sequence[int], /) -> Node:
    """Repeat `x` as a whole, with one count in `repetitions` for each of the last axes.

    >>> tile([1, 2], repetitions=[2, 2])
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    rank, counts = max(x.ndim, len(repetitions)), normalize_shape(repetitions)
    counts, lengths = ((1,) * (rank - len(sizes)) + sizes for sizes in (counts, x.shape))
    pairs = list(zip(counts, lengths, strict=True))
    repeated = broadcast_over_axes(reshape(x, lengths), range(0, 2 * rank, 2), sum(pairs, ()))
    return reshape(repeated, [count * length for count, length in pairs])


@op
def repeat(
    x: Node, repeats: Node | None = None, /, *, axis: int | None = None, size_resolver: SizeResolver
) -> Node:
    """Repeat each element of `x` along `axis`. If `axis` is None, `x` is flattened first.

    `repeats` is one count, or a vector with one count per element. With a vector, the result's size
    depends on the data, so that form is not supported under `jit` or `vmap`.

    >>> repeat([1, 2], repeats=2)
    [1, 1, 2, 2]
    """
    if repeats is None:
        raise RequestError("missing_attr", "repeats is required, as an attr or as a second input")
    check_integral(repeats.dtype)
    x, axis = (reshape(x, x.size), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    leading_shape, (length, *trailing_shape) = x.shape[:axis], x.shape[axis:]
    if isinstance(repeats.primitive, WeakScalar):
        count = check_length("repeats", int(repeats.primitive.value))
        repeated = broadcast_over_axes(
            x, [axis + 1], (*leading_shape, length, count, *trailing_shape)
        )
        return reshape(repeated, (*leading_shape, length * count, *trailing_shape))
    counts = assert_non_negative(repeats, "invalid_data", "repeat: the count {} is negative")
    counts = broadcast_checked(as_tensor(counts), (length,), "repeats")
    # A float64 sum cannot wrap, and it is exact for any length that fits in memory.
    size = convert(reduce_sum(convert(counts, DType.FLOAT64), [0]), DType.INT64)
    result_length, (ends,) = size_resolver.resolve_size(
        size, CumulativeSum(0)(convert(counts, DType.INT64))
    )
    source_indices = search_sorted(
        ends, Iota(0, check_length("the length", result_length))(), count_equal=True
    )
    return take(x, minimum(source_indices, full_like(source_indices, length - 1)), axis)
