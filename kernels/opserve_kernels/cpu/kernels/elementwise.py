"""The elementwise kernel and its schedule, for loops that have no reduction axis."""

from dataclasses import dataclass, replace

from opserve_kernels.cpu.kernel import Kernel, KernelContext, Launch, VectorSlice
from opserve_kernels.cpu.kernels.transpose import schedule_transpose
from opserve_kernels.cpu.loop_nest import (
    CHUNK_ELEMENTS,
    LANE_BLOCK,
    MAX_SHORT_STRIDE,
    Level,
    LoopNest,
    as_axis_tuple,
    is_large_loop,
)
from opserve_kernels.cpu.streaming_stores import emit_row_loop
from opserve_kernels.cpu.vector_memory import VectorEmitter
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, Loop, make_copy_loop


def schedule_elementwise(loop: Loop) -> list[Launch]:
    """Return the launches that run the elementwise `loop`.

    The last axis is vectorized, or the one before it if the last is very short.
    """
    if new_loops := _coalesce_short_rows(loop):
        return [launch for new_loop in new_loops for launch in schedule_elementwise(new_loop)]
    axes = list(loop.parallel_axes)
    chunk_elements, blocked_levels = CHUNK_ELEMENTS, [Level.LANE, Level.ROW, Level.OUTER]
    if is_large_loop(loop) and len(axes) > 1 and axes[-1].size <= MAX_SHORT_STRIDE < axes[-2].size:
        # After this interchange, each row is another pass over the same cache lines. A chunk
        # therefore has all the rows, and is small enough to stay in the cache.
        axes[-2:] = axes[-1], axes[-2]
        chunk_elements, blocked_levels = CHUNK_ELEMENTS // 8, [Level.LANE, Level.OUTER]
    lane_axis, other_axes = axes[-1] if axes else None, axes[:-1]
    if lane_axis and (launch := schedule_transpose(loop, lane_axis, other_axes)):
        return [launch]
    levels = {
        Level.LANE: as_axis_tuple(lane_axis),
        Level.ROW: tuple(other_axes[-1:]),
        Level.OUTER: tuple(other_axes[:-1]),
    }
    nest = LoopNest(loop, levels).partition(chunk_elements, *blocked_levels)
    return [Launch(ElementwiseKernel(loop.body, nest.classify_strides(Level.LANE)), nest)]


def _coalesce_short_rows(loop: Loop) -> list[Loop]:
    """Rewrite `loop` to run `LANE_BLOCK` short rows as one long row, which fills its vectors.

    This applies if only operands that broadcast one row prevent the two axes from merging. Return
    the loops that replicate those operands, the main loop, and a loop for any remaining rows.
    Return no loops if it does not apply.
    """
    if len(loop.parallel_axes) != 2 or not is_large_loop(loop):
        return []
    row_axis, lane_axis = loop.parallel_axes
    width = lane_axis.size
    if width >= LANE_BLOCK // 2 or row_axis.size < LANE_BLOCK:  # a last row tile can have few rows
        return []
    loads = {load.slot: load for load in loop.body.instructions if load.opcode == "load"}
    unmergeable = [
        i for i, stride in enumerate(row_axis.strides) if stride != width * lane_axis.strides[i]
    ]
    if not all(
        i in loads and loads[i].args == UNMASKED_LOAD and not row_axis.strides[i]
        for i in unmergeable
    ):
        return []
    loops, accesses, lane_strides = [], list(loop.accesses), list(lane_axis.strides)
    for i in unmergeable:
        dtype = loads[i].dtype
        accesses[i], lane_strides[i] = Access(Buffer(LANE_BLOCK * width * dtype.itemsize), 0), 1
        axes = Axis(LANE_BLOCK, (0, width)), Axis(width, (lane_axis.strides[i], 1))
        loops.append(make_copy_loop(dtype, loop.accesses[i], accesses[i], axes))

    def coalesce_rows(first_row: int, group_count: int, group_rows: int) -> Loop:
        group_axis = Axis(group_count, tuple(stride * group_rows for stride in row_axis.strides))
        return replace(
            loop,
            parallel_axes=(group_axis, Axis(group_rows * width, tuple(lane_strides))),
            accesses=tuple(
                Access(buffer, offset + first_row * stride)
                for (buffer, offset), stride in zip(accesses, row_axis.strides, strict=True)
            ),
        )

    group_count, remaining_rows = divmod(row_axis.size, LANE_BLOCK)
    loops.append(coalesce_rows(0, group_count, LANE_BLOCK))
    if remaining_rows:
        loops.append(coalesce_rows(row_axis.size - remaining_rows, 1, remaining_rows))
    return loops


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Evaluates the body one vector at a time, row by row.

    No element is reused, so there is no tiling beyond the chunks. If the body has a predicate, a
    vector in which it is false in every lane is skipped.
    """

    def emit(self, context: KernelContext) -> None:
        def emit_vector(vector: VectorSlice) -> None:
            emitter = VectorEmitter(row, vector)
            if self.body.predicate is None:
                emitter.store_results()
            else:
                is_required = vector.mask_condition(emitter[self.body.predicate]).any()
                with context.builder.emit_if(is_required):
                    emitter.store_results()

        with (
            context.emit_level_loop(Level.OUTER, context.get_origin()) as outer,
            emit_row_loop(context, outer) as row,
        ):
            context.emit_store_loop(context.choose_lane_count(), row, emit_vector)
