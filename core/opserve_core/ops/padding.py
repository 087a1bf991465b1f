"""Padding and cropping."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

from opserve_core.dtypes import Number, cast_scalar, check_exact_integer
from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives.broadcast import broadcast_to
from opserve_core.primitives.constants import Iota, full_like
from opserve_core.primitives.elementwise import add, convert, maximum, minimum, remainder, subtract
from opserve_core.primitives.indexing import take
from opserve_core.primitives.promotion import as_tensor
from opserve_core.primitives.validation import MAX_AXIS_LENGTH
from opserve_core.primitives.views import Pad, flip_axes, pad_zeros, slice_axis
from opserve_core.thresholds import MIN_SPECIALIZED_ITERATIONS


@op
def pad(
    x: Node,
    /,
    paddings: Sequence[tuple[int, int]],
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant",
    value: Number = 0,
) -> Node:
    """Pad each axis of `x` by its `[before, after]` pair in `paddings`, first axis first.

    For the input `1 2 3`, each `mode` produces: `constant`, the fill `value`; `reflect`,
    `3 2 | 1 2 3 | 2 1`; `symmetric`, `2 1 | 1 2 3 | 3 2`; `edge`, `1 1 | 1 2 3 | 3 3`; `wrap`,
    `2 3 | 1 2 3 | 1 2`. Padding wider than the axis repeats the pattern. A negative width crops,
    after the other side is padded; only `wrap` crops first.

    >>> pad([1, 2, 3], paddings=[[2, -1]], mode="reflect")
    [3, 2, 1, 2]
    """
    x = as_tensor(x)
    _check_paddings(x, paddings)
    if mode == "constant":
        with error_context("attr value"):
            check_exact_integer(value, x.dtype)
            return Pad(tuple(paddings), cast_scalar(value, x.dtype).tobytes())(x)
    # Pad in the compute dtype, so that the gradient is rounded once for any number of padded axes.
    padded = convert(x, x.dtype.compute_dtype)
    if (
        x.size >= MIN_SPECIALIZED_ITERATIONS
        and 0 <= min(paddings[-1]) <= max(paddings[-1]) < x.shape[-1]
    ):
        padded, paddings = _pad_with_slices(padded, *paddings[-1], mode), [*paddings[:-1], (0, 0)]
    # Axes that shrink come first, so that no intermediate tensor exceeds both `x` and the result.
    for axis, (before, after) in sorted(enumerate(paddings), key=lambda item: sum(item[1]) >= 0):
        if before > 0 or after > 0:
            with error_context(f"axis {axis}"):
                source_indices = _compute_source_indices(x.shape[axis], before, after, mode)
            padded = take(padded, source_indices, axis)
    crops = [pair if max(pair) <= 0 else (0, 0) for pair in paddings]
    return convert(pad_zeros(padded, crops), x.dtype)


def _check_paddings(x: Node, paddings: Sequence[tuple[int, int]]) -> None:
    """Raise `RequestError` unless `paddings` gives each axis of `x` a valid length."""
    if len(paddings) != x.ndim:
        raise RequestError(
            "invalid_attr",
            f"paddings needs one [before, after] pair for each axis of shape {x.shape}, "
            f"but has {len(paddings)}",
        )
    for axis, (length, pair) in enumerate(zip(x.shape, paddings, strict=True)):
        if max(map(abs, pair)) > MAX_AXIS_LENGTH:
            raise RequestError("invalid_attr", f"paddings {format_value(list(pair))} exceed 2^60")
        if length + sum(pair) < 0:
            raise RequestError(
                "invalid_attr",
                f"paddings {list(pair)} would give axis {axis}, of length {length}, "
                f"the negative length {length + sum(pair)}",
            )


def _pad_with_slices(x: Node, before: int, after: int, mode: str) -> Node:
    """Pad the last axis of `x` with slices of it, because vector loads are faster than gathers."""
    last_axis, length, edge_offset = x.ndim - 1, x.shape[-1], mode == "reflect"

    def build_border(count: int, is_left: bool) -> Node:
        if mode == "edge":
            edge = slice_axis(x, last_axis, slice(1) if is_left else slice(-1, None))
            return broadcast_to(edge, (*x.shape[:-1], count))
        reads_start = is_left != (mode == "wrap")
        start = edge_offset if reads_start else length - edge_offset - count
        return flip_axes(
            slice_axis(x, last_axis, slice(start, start + count)), [last_axis] * (mode != "wrap")
        )

    def pad_segment(segment: Node, start: int) -> Node:
        pad_widths = (
            *[(0, 0)] * last_axis,
            (start, before + length + after - start - segment.shape[-1]),
        )
        # -0.0 is the additive identity, so the sum of the padded segments is exact.
        return Pad(pad_widths, cast_scalar(-0.0, x.dtype).tobytes())(segment)

    left, right = build_border(before, is_left=True), build_border(after, is_left=False)
    segments = (left, 0), (x, before), (right, before + length)
    return reduce(add, [pad_segment(segment, start) for segment, start in segments if segment.size])


def _compute_source_indices(length: int, before: int, after: int, mode: str) -> Node:
    """Return, for each index of the padded axis, the index of the element that it copies."""
    index = Iota(-before, length + before + after)()

    def make_constant(value: int) -> Node:
        return full_like(index, value)

    first, last = 0, length - 1
    if mode == "wrap":
        first, last = max(-before, 0), last + min(after, 0)
    if last < first:
        reason = "is empty" if length == 0 else f"is empty after paddings {[before, after]} crop it"
        raise RequestError("invalid_attr", f"mode {mode!r} has nothing to copy: the axis {reason}")
    if mode == "edge":
        return minimum(maximum(index, 0), make_constant(last))
    if mode == "wrap":
        wrapped = remainder(subtract(index, make_constant(first)), make_constant(last + 1 - first))
        return add(wrapped, make_constant(first))
    period, mirror = (max(2 * last, 1),) * 2 if mode == "reflect" else (2 * length, 2 * length - 1)
    phase = remainder(index, make_constant(period))
    return minimum(phase, subtract(make_constant(mirror), phase))
