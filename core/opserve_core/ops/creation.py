"""Ops that create a tensor from attrs, or from the shape of another tensor."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from opserve_core.dtypes import MAX_EXACT_INTEGER, DType, Number, cast_scalar, check_exact_integer
from opserve_core.errors import RequestError, format_value
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape
from opserve_core.ops.registry import op
from opserve_core.primitives import constants
from opserve_core.primitives.assertions import normalize_checked_indices
from opserve_core.primitives.broadcast import broadcast_over_axes
from opserve_core.primitives.constants import Iota
from opserve_core.primitives.elementwise import (
    add,
    bitwise_and,
    convert,
    equal,
    floor_divide,
    invert,
    less,
    less_equal,
    multiply,
    not_equal,
    remainder,
    where,
)
from opserve_core.primitives.indexing import broadcast_along_axis, broadcast_iota
from opserve_core.primitives.validation import check_length, check_numeric, normalize_shape


@op(accepts_device=True)
def full(shape: int | Sequence[int], fill_value: Number, *, dtype: DType | None = None) -> Node:
    """Return a tensor of `shape` filled with `fill_value`.

    `dtype` defaults to bool, int64 or float64, according to the type of `fill_value`.

    >>> full(shape=[2, 2], fill_value=7)
    [[7, 7], [7, 7]]
    """
    dtype = dtype or DType.from_scalar(fill_value)
    check_exact_integer(fill_value, dtype)
    return constants.full(normalize_shape(shape), fill_value, dtype)


@op(accepts_device=True)
def zeros(shape: int | Sequence[int], *, dtype: DType | None = None) -> Node:
    """Return a tensor of `shape` filled with zeros. `dtype` defaults to float64.

    >>> zeros(shape=3)
    [0.0, 0.0, 0.0]
    """
    return full(shape, 0, dtype=dtype or DType.FLOAT64)


@op(accepts_device=True)
def ones(shape: int | Sequence[int], *, dtype: DType | None = None) -> Node:
    """Return a tensor of `shape` filled with ones. `dtype` defaults to float64.

    >>> ones(shape=3)
    [1.0, 1.0, 1.0]
    """
    return full(shape, 1, dtype=dtype or DType.FLOAT64)


@op(accepts_device=True)
def empty(shape: int | Sequence[int], *, dtype: DType | None = None) -> Node:
    """Return the same as `zeros(shape, dtype=dtype)`, because no tensor is left uninitialized.

    >>> empty(shape=3)
    [0.0, 0.0, 0.0]
    """
    return full(shape, 0, dtype=dtype or DType.FLOAT64)


@op(accepts_device=True)
def full_like(x: Node, /, fill_value: Number, *, dtype: DType | None = None) -> Node:
    """Return a tensor with the shape of `x`, filled with `fill_value`.

    `dtype` defaults to the dtype of `x`.

    >>> full_like([1, 2], fill_value=7)
    [7, 7]
    """
    return full(x.shape, fill_value, dtype=dtype or x.dtype)


@op(accepts_device=True)
def zeros_like(x: Node, /, *, dtype: DType | None = None) -> Node:
    """Return zeros with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> zeros_like([1.5, 2.5])
    [0.0, 0.0]
    """
    return full_like(x, 0, dtype=dtype)


@op(accepts_device=True)
def ones_like(x: Node, /, *, dtype: DType | None = None) -> Node:
    """Return ones with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> ones_like([1.5, 2.5])
    [1.0, 1.0]
    """
    return full_like(x, 1, dtype=dtype)


@op(accepts_device=True)
def empty_like(x: Node, /, *, dtype: DType | None = None) -> Node:
    """Return zeros with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> empty_like([1.5, 2.5])
    [0.0, 0.0]
    """
    return full_like(x, 0, dtype=dtype)


@op(accepts_device=True)
def arange(
    start: int | float,
    /,
    stop: int | float | None = None,
    step: int | float = 1,
    *,
    dtype: DType | None = None,
) -> Node:
    """Return the values from `start` up to but excluding `stop`, in increments of `step`.

    Without `stop`, the range is from 0 up to `start`. `dtype` defaults to int64, or to float64 if
    any of the three is a float.

    >>> arange(start=1, stop=8, step=3)
    [1, 4, 7]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    numbers = start, stop, step
    if step == 0 or not all(map(_is_finite, numbers)):
        raise RequestError(
            "invalid_attr",
            f"start, stop and step {format_value(numbers)} must be finite, and step nonzero",
        )
    is_integral = all(isinstance(number, int) for number in numbers)
    dtype = check_numeric(dtype or (DType.INT64 if is_integral else DType.FLOAT64))
    is_exact = not dtype.is_float and all(number % 1 == 0 for number in numbers)
    if is_exact or is_integral:
        start, stop, step = map(int, numbers)
        count: float = -((start - stop) // step)
    else:
        count = _count_float_steps(*map(_convert_to_float, numbers))
    index = Iota(0, check_length("the length", math.ceil(min(max(count, 0), 2**63))))()
    last = Fraction(start) + (index.size - 1) * Fraction(step)
    _check_ends((start, last) if index.size else (), dtype)
    if is_exact:
        return convert(_build_wrapping_progression(index, int(start), int(step)), dtype)
    start, stop, step = map(_convert_to_float, numbers)
    scale = 0.5 if math.isinf(stop - start) else 1
    return convert(_build_scaled_progression(index, start * scale, step * scale, scale), dtype)


def _is_finite(number: int | float) -> bool:
    return abs(number) < math.inf


def _convert_to_float(number: int | float) -> float:
    return float(cast_scalar(number, DType.FLOAT64))


def _count_float_steps(start: float, stop: float, step: float) -> float:
    """Return `(stop - start) / step`, or 1 if that is positive but underflows."""
    if math.isinf(stop - start):
        return stop / step - start / step
    count = (stop - start) / step
    return max(count, 1) if start != stop and (start < stop) == (step > 0) else count


def _check_ends(ends: Sequence[float | Fraction], dtype: DType) -> None:
    """Raise `RequestError` unless the integer part of each of `ends` fits in `dtype`."""
    for end in ends:
        cast_scalar(int(end), dtype)


def _build_progression(index: Node, start: float, step: float) -> Node:
    """Return `start + index * step`, computed in the dtype of `index`."""
    offset = multiply(index, constants.full_like(index, step))
    return add(offset, constants.full_like(index, start))


def _build_wrapping_progression(index: Node, start: int, step: int) -> Node:
    """Return `start + index * step` in wrapping uint64, which is exact for every integer dtype."""
    return _build_progression(convert(index, DType.UINT64), start % 2**64, step % 2**64)


def _build_scaled_progression(index: Node, start: float, step: float, scale: float) -> Node:
    """Return `(start + index * step) / scale` in float64, where `scale` is a power of two."""
    values = _build_progression(convert(index, DType.FLOAT64), start, step)
    return values if scale == 1 else multiply(values, 1 / scale)


@op(accepts_device=True)
def linspace(
    start: int | float,
    stop: int | float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    endpoint: bool = True,
) -> Node:
    """Return `num` evenly spaced values from `start` to `stop`. `dtype` defaults to float64.

    If `endpoint` is false, `stop` is excluded: it would be the next value. An integer `dtype`
    rounds each value toward zero, exactly if `start` and `stop` are integers.

    >>> linspace(start=0, stop=1, num=5)
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    if not (_is_finite(start) and _is_finite(stop)):
        raise RequestError(
            "invalid_attr", f"start and stop {format_value((start, stop))} must be finite"
        )
    index = Iota(0, check_length("num", num))()
    interval_count, dtype = max(num - endpoint, 1), check_numeric(dtype or DType.FLOAT64)
    last = Fraction(start) + (Fraction(stop) - Fraction(start)) * (num - 1) / interval_count
    _check_ends((start, last) if num else (), dtype)
    if not dtype.is_float and start % 1 == stop % 1 == 0:
        values = _build_integer_linspace(index, int(start), int(stop), interval_count)
        return convert(values, dtype)
    if not dtype.is_float and max(abs(start), abs(stop)) > MAX_EXACT_INTEGER:
        raise RequestError(
            "invalid_attr",
            f"start and stop {format_value((start, stop))} must both be integers, because one "
            f"exceeds 2 ** 53 and dtype is {dtype}",
        )
    start, stop = _convert_to_float(start), _convert_to_float(stop)
    return convert(_build_float_linspace(index, start, stop, interval_count), dtype)


def _build_integer_linspace(index: Node, start: int, stop: int, interval_count: int) -> Node:
    """Return `start + index * (stop - start) / interval_count`, truncated, as wrapping uint64."""
    step, step_remainder = divmod(stop - start, interval_count)
    if step_remainder * index.size >= 2**64:
        raise RequestError(
            "invalid_attr", f"num is {index.size}, but an integer dtype allows at most 2 ** 32"
        )
    numerator = _build_wrapping_progression(index, 0, step_remainder)
    divisor = constants.full_like(numerator, interval_count)
    floored = add(_build_wrapping_progression(index, start, step), floor_divide(numerator, divisor))
    if min(start, stop) >= 0:
        return floored
    # The values are negative on one side of the index at which they cross 0.
    crossing = Fraction(-start * interval_count, stop - start or 1)
    boundary = math.ceil(crossing) if start <= stop else math.floor(crossing) + 1
    is_before = less(index, constants.full_like(index, min(max(boundary, 0), index.size)))
    is_negative = is_before if start <= stop else invert(is_before)
    is_inexact = not_equal(remainder(numerator, divisor), 0)
    return add(floored, convert(bitwise_and(is_negative, is_inexact), DType.UINT64))


def _build_float_linspace(index: Node, start: float, stop: float, interval_count: int) -> Node:
    """Return `start + index * (stop - start) / interval_count` in float64, with exact ends."""
    # Scale the ends if their difference overflows, or if the step could be subnormal.
    is_tiny = max(abs(start), abs(stop)) < 2.0**-512
    scale = 0.5 if math.isinf(stop - start) else 2.0**512 if is_tiny else 1
    step = (stop * scale - start * scale) / interval_count
    values = _build_scaled_progression(index, start * scale, step, scale)
    for end_index, end_value in [(0, start), (interval_count, stop)]:
        is_end = equal(index, constants.full_like(index, end_index))
        values = where(is_end, constants.full_like(values, end_value), values)
    return values


@op(accepts_device=True)
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DType | None = None
) -> Node:
    """Return an `n_rows` by `n_cols` matrix with ones on diagonal `k` and zeros elsewhere.

    `n_cols` defaults to `n_rows`, and `dtype` to float64. A positive `k` is above the main
    diagonal.

    >>> eye(n_rows=2, n_cols=3, k=1)
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = normalize_shape([n_rows, n_rows if n_cols is None else n_cols])
    return convert(equal(*_build_diagonal_indices(shape, k)), dtype or DType.FLOAT64)


@op
def tril(x: Node, /, *, k: int = 0) -> Node:
    """Return `x` with zeros above diagonal `k` of its last two axes.

    >>> tril([[1, 2], [3, 4]])
    [[1, 0], [3, 4]]
    """
    return where(less_equal(*_build_diagonal_indices(x.shape, k)), x, 0)


@op
def triu(x: Node, /, *, k: int = 0) -> Node:
    """Return `x` with zeros below diagonal `k` of its last two axes.

    >>> triu([[1, 2], [3, 4]])
    [[1, 2], [0, 4]]
    """
    return where(less(*_build_diagonal_indices(x.shape, k)), 0, x)


def _build_diagonal_indices(shape: Shape, k: int) -> tuple[Node, Node]:
    """Return, for each element of `shape`, its column and the column of diagonal `k` in its row."""
    if len(shape) < 2:
        raise RequestError(
            "shape_mismatch", f"x has shape {shape}, but must be [..., rows, columns]"
        )
    diagonal_columns = Iota(min(max(k, -shape[-2]), shape[-1]), shape[-2])()
    columns = broadcast_iota(shape, len(shape) - 1)
    return columns, broadcast_along_axis(diagonal_columns, shape, len(shape) - 2)


@op
def meshgrid(*arrays: Node, indexing: Literal["xy", "ij"] = "xy") -> tuple[Node, ...]:
    """Return coordinate grids: each vector of `arrays`, broadcast over the axes of the others.

    `indexing="xy"` swaps the first two axes.

    >>> meshgrid([1, 2], [3, 4, 5], indexing="ij")
    ([[1, 1, 1], [2, 2, 2]], [[3, 4, 5], [3, 4, 5]])
    """
    if invalid_shapes := [x.shape for x in arrays if x.ndim != 1]:
        raise RequestError(
            "shape_mismatch", f"each input must be 1-d, but one has shape {invalid_shapes[0]}"
        )
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(arrays[axis].size for axis in axes)
    return tuple(broadcast_along_axis(x, shape, axis) for x, axis in zip(arrays, axes, strict=True))


@op(accepts_device=True)
def one_hot(indices: Node, /, num_classes: int, *, dtype: DType = DType.INT64) -> Node:
    """Encode `indices` on a new last axis of length `num_classes`: 1 at the index, 0 elsewhere.

    >>> one_hot([2, 0], num_classes=3)
    [[0, 0, 1], [1, 0, 0]]
    """
    shape = (*indices.shape, check_length("num_classes", num_classes))
    classes = broadcast_over_axes(
        normalize_checked_indices("one_hot", indices, num_classes), [indices.ndim], shape
    )
    return convert(equal(classes, broadcast_iota(shape, indices.ndim)), dtype)
