"""Accumulates the cotangents of a tensor that has several uses."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from opserve_core.ir.node import Node
from opserve_core.primitives.concatenate import concat
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.elementwise import ElementwiseOp, add
from opserve_core.primitives.views import Pad, slice_axis


def sum_cotangents(cotangents: Sequence[Node], combine: ElementwiseOp = add) -> Node:
    """Return the sum of `cotangents`. Those of disjoint slices are concatenated instead of added.

    Otherwise the gradient of a loop over n rows would cost n times the tensor's size. `combine`
    adds two of them, and is `bitwise_or` for their masks.
    """
    if len(cotangents) < 4:
        return reduce(combine, cotangents)
    addends: list[Node] = []
    # For each axis, groups of slices that do not overlap.
    groups: dict[int, list[list[Node]]] = defaultdict(list)
    for axis, start, cotangent in sorted(map(_locate_slice, cotangents), key=lambda item: item[:2]):
        if axis < 0:
            addends.append(cotangent)
            continue
        group = next(
            (item for item in groups[axis] if _get_slice_stop(item[-1], axis) <= start), None
        )
        if group is None:
            groups[axis].append(group := [])
        group.append(cotangent)
    addends += (_concat_disjoint_slices(group, axis) for axis in groups for group in groups[axis])
    return reduce(combine, addends)


def _locate_slice(cotangent: Node) -> tuple[int, int, Node]:
    """Return (axis, start, `cotangent`) if it is zero-padded on exactly one axis, else axis -1."""
    if isinstance(cotangent.primitive, Pad) and not any(cotangent.primitive.fill_bits):
        padded_axes = [
            (axis, pair) for axis, pair in enumerate(cotangent.primitive.pad_widths) if any(pair)
        ]
        if len(padded_axes) == 1 and min(padded_axes[0][1]) >= 0:
            return padded_axes[0][0], padded_axes[0][1][0], cotangent
    return -1, 0, cotangent


def _get_slice_stop(cotangent: Node, axis: int) -> int:
    return _locate_slice(cotangent)[1] + cotangent.operands[0].shape[axis]


def _concat_disjoint_slices(group: Sequence[Node], axis: int) -> Node:
    """Return the sum of `group`, whose slices are disjoint and ordered on `axis`, as a `Concat`."""
    zeros, segments, stop = zeros_like(group[0]), [], 0
    for cotangent in group:
        segments += [
            slice_axis(zeros, axis, slice(stop, _locate_slice(cotangent)[1])),
            cotangent.operands[0],
        ]
        stop = _get_slice_stop(cotangent, axis)
    return (
        concat([*segments, slice_axis(zeros, axis, slice(stop, None))], axis)
        if group[1:]
        else group[0]
    )
