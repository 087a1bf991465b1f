"""Packs an operand: copies it into the order in which a kernel reads it."""

from dataclasses import replace

from opserve_kernels.cpu.loop_nest import LANE_BLOCK
from opserve_kernels.loop_ir.loops import (
    Access,
    Axis,
    Buffer,
    Loop,
    compute_row_major_strides,
    make_copy_loop,
)

# float32 elements in a cache line.
_CACHE_LINE_ELEMENTS = 16


def pack_operand(loop: Loop, axis_index: int, access: int) -> tuple[Loop, Loop]:
    """Make the operand that `loop` reads at `access` contiguous along the axis at `axis_index`.

    Return a loop that copies the operand to a new buffer, and `loop` rewritten to read that buffer.
    `axis_index` counts the parallel axes first, then the reduction axes.
    """
    axes, dtype = loop.parallel_axes + loop.reduction_axes, loop.body.operand_loads[access].dtype
    order = [i for i, axis in enumerate(axes) if axis.strides[access] and i != axis_index]
    order.append(axis_index)
    shape = [axes[i].size for i in order]
    if shape[-1] >= 4 * LANE_BLOCK:
        # Pad rows to an odd number of cache lines, so that they map to all the cache's sets.
        shape[-1] = (-(-shape[-1] // _CACHE_LINE_ELEMENTS) | 1) * _CACHE_LINE_ELEMENTS
    strides = dict(zip(order, compute_row_major_strides(shape), strict=True))
    packed = Access(Buffer(shape[0] * strides[order[0]] * dtype.itemsize), 0)
    copy_axes = [Axis(axes[i].size, (axes[i].strides[access], strides[i])) for i in order]
    copy = make_copy_loop(dtype, loop.accesses[access], packed, copy_axes)
    new_axes = [
        Axis(size, (*old_strides[:access], strides.get(i, 0), *old_strides[access + 1 :]))
        for i, (size, old_strides) in enumerate(axes)
    ]
    return copy, replace(
        loop,
        parallel_axes=tuple(new_axes[: len(loop.parallel_axes)]),
        reduction_axes=tuple(new_axes[len(loop.parallel_axes) :]),
        accesses=(*loop.accesses[:access], packed, *loop.accesses[access + 1 :]),
    )
