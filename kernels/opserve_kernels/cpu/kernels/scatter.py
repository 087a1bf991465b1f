"""The scatter-add kernel and its schedule: adds updates at computed indices along one axis."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opserve_kernels.cpu.builder import Pointer, Value
from opserve_kernels.cpu.kernel import Cursor, Kernel, KernelContext, Launch, VectorSlice
from opserve_kernels.cpu.kernels.prefix_scan import build_scan_nest, is_sequential_axis_innermost
from opserve_kernels.cpu.loop_nest import LANE_BLOCK, Level, is_large_loop, round_up
from opserve_kernels.cpu.vector_memory import VectorEmitter, are_consecutive
from opserve_kernels.loop_ir.loops import Buffer, Loop
from opserve_kernels.scalar.combiners import compensated_add

# Fewer columns would leave most lanes inactive, so the scatter axis is vectorized instead.
_MIN_COLUMNS = 8


def schedule_scatter(loop: Loop, thread_count: int) -> list[Launch]:
    """Schedule the scatter-add `loop`, with scratch space for `thread_count` threads."""
    vectorize_scatter_axis = is_sequential_axis_innermost(loop) or (
        loop.parallel_axes[-1].size < _MIN_COLUMNS and is_large_loop(loop)
    )
    column_count = 1 if vectorize_scatter_axis else min(loop.parallel_axes[-1].size, LANE_BLOCK)
    chunk_count = build_scan_nest(loop, vectorize_scatter_axis, LANE_BLOCK).chunk_count
    accumulator_count = round_up(loop.scatter_length * column_count, LANE_BLOCK)
    itemsize = loop.body.instructions[loop.body.operand].dtype.itemsize
    scratch = Buffer(min(chunk_count, thread_count) * 2 * accumulator_count * itemsize)
    # `_ScatterEmitter` loads these, in the same order.
    arguments = loop.scatter_length, column_count, accumulator_count, chunk_count <= thread_count
    scalars = (*loop.scalars, *(argument.to_bytes(8, "little") for argument in arguments))
    loop = replace(loop.append_access(scratch), scalars=scalars)
    nest = build_scan_nest(loop, vectorize_scatter_axis, LANE_BLOCK)
    kernel = ScatterKernel(loop.body, nest.classify_strides(Level.LANE), vectorize_scatter_axis)
    return [Launch(kernel, nest)]


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """Accumulates updates in scratch space, then stores each result once.

    No chunk splits the scatter axis, so one thread adds all the updates of a result, in order, and
    the sums are deterministic. The scratch space holds a total and a Kahan error term for each
    result. It covers one row if `vectorize_scatter_axis`, and up to `LANE_BLOCK` columns otherwise.
    """

    vectorize_scatter_axis: bool

    def emit(self, context: KernelContext) -> None:
        scatter = _ScatterEmitter(context)
        with context.emit_level_loop(Level.OUTER, context.get_origin()) as outer:
            if self.vectorize_scatter_axis:
                with context.emit_level_loop(Level.ROW, outer) as row:
                    scatter.emit_row_scatter(row)
            else:
                scatter.emit_column_scatters(outer)


class _ScatterEmitter:
    """Emits the loops of a `ScatterKernel`."""

    def __init__(self, context: KernelContext) -> None:
        self.context, self.builder, self.body = context, context.builder, context.body
        dtype = self.body.instructions[self.body.operand].dtype
        self.lanes = context.vector_bytes // dtype.itemsize
        self.output_length, self.column_count, self.accumulator_count, has_scratch_per_chunk = (
            context.load_scalar(len(context.scalars) + i) for i in range(4)
        )
        is_per_chunk = has_scratch_per_chunk.not_equal(0)
        scratch_index = is_per_chunk.select(context.chunk_index, context.thread_index)
        scratch = context.pointers[-1].cast(dtype)
        self.totals: Pointer = scratch + scratch_index * self.accumulator_count * 2
        self.error_terms = self.totals + self.accumulator_count

    def emit_row_scatter(self, row: Cursor) -> None:
        """Scatter the updates of `row`, whose lanes may have conflicting indices.

        A vector's indices are usually consecutive or all equal. Both cases are vectorized, and any
        other is added lane by lane.
        """
        builder = self.builder

        def add_updates(vectors: Sequence[VectorSlice]) -> None:
            (vector,) = vectors
            updates, indices = self._load_updates(row, vector)
            first_index = indices.extract_lane(0)
            is_contiguous = are_consecutive(indices, vector.mask)
            with builder.emit_if(is_contiguous):
                self._accumulate(first_index, updates, vector.mask)
            with builder.emit_if(~is_contiguous):
                indices = vector.fill_inactive_lanes(indices, first_index)
                is_uniform = indices.equals(first_index).all()
                with builder.emit_if(is_uniform):
                    self._accumulate(first_index, updates.reduce_lanes(operator.add))
                with builder.emit_if(~is_uniform):
                    self._accumulate_each_lane(indices, updates)

        def store_totals(vectors: Sequence[VectorSlice]) -> None:
            self._store_totals(row, vectors[0], vectors[0].start)

        self._clear_scratch()
        self.context.emit_vector_loop(self.lanes, add_updates)
        output_bounds = builder.constant(0), self.output_length
        self.context.emit_vector_loop(self.lanes, store_totals, bounds=output_bounds)

    def emit_column_scatters(self, outer: Cursor) -> None:
        """Scatter the chunk's columns at `outer`. Each lane is a column, so none conflict."""
        context, builder = self.context, self.builder
        first_column = context.ranges[Level.LANE].start

        def add_updates(vectors: Sequence[VectorSlice]) -> None:
            (vector,) = vectors
            updates, indices = self._load_updates(row, vector)
            offsets = indices * self.column_count + (vector.start - first_column)
            offsets += builder.iota(self.lanes)
            is_contiguous = are_consecutive(offsets, vector.mask)
            with builder.emit_if(is_contiguous):
                self._accumulate(offsets.extract_lane(0), updates, vector.mask)
            with builder.emit_if(~is_contiguous):
                self._accumulate(offsets, updates, vector.mask)

        def store_totals(vectors: Sequence[VectorSlice]) -> None:
            self._store_totals(row, vectors[0], row_offset + vectors[0].start)

        self._clear_scratch()
        with context.emit_level_loop(Level.REDUCTION, outer) as row:
            context.emit_vector_loop(self.lanes, add_updates)
        with builder.emit_for(0, self.output_length) as row_index:
            row = outer.advance(Level.REDUCTION, row_index)
            row_offset = row_index * self.column_count - first_column
            context.emit_vector_loop(self.lanes, store_totals)

    def _load_updates(self, row: Cursor, vector: VectorSlice) -> tuple[Value, Value]:
        """Return the updates at `vector` in `row`, with 0 in inactive lanes, and their indices."""
        emitter = VectorEmitter(row, vector)
        updates = emitter[self.body.operand]
        updates = vector.fill_inactive_lanes(updates, updates.constant_like(0))
        return updates, emitter[self.body.second_operand].splat(self.lanes)

    def _clear_scratch(self) -> None:
        with self.builder.emit_for(0, self.accumulator_count * 2, self.lanes) as offset:
            (self.totals + offset).store(self.builder.constant(0, self.totals.dtype, self.lanes))

    def _accumulate(self, offset: Value, updates: Value, mask: Value | None = None) -> None:
        """Add `updates` to the accumulators from a scalar `offset`, or at a vector of offsets."""
        pointers = self.totals + offset, self.error_terms + offset
        total, error_term = (pointer.load(updates.lanes, mask) for pointer in pointers)
        if not updates.dtype.is_float:
            pointers[0].store(total + updates, mask)
            return
        for pointer, value in zip(
            pointers, compensated_add(total, error_term + updates), strict=True
        ):
            pointer.store(value, mask)

    def _accumulate_each_lane(self, indices: Value, updates: Value) -> None:
        """Add `updates` at `indices` in a scalar loop, which is correct for repeated indices."""
        index_array = self.builder.allocate_stack(indices.dtype, indices.lanes)
        update_array = self.builder.allocate_stack(updates.dtype, updates.lanes)
        index_array.store(indices)
        update_array.store(updates)
        with self.builder.emit_for(0, self.builder.constant(self.lanes)) as lane:
            self._accumulate(index_array[lane], update_array[lane])

    def _store_totals(self, row: Cursor, vector: VectorSlice, offset: Value) -> None:
        """Store the accumulators from `offset` as the results at `vector` in `row`."""
        total = (self.totals + offset).load(self.lanes, vector.mask)
        error_term = (self.error_terms + offset).load(self.lanes, vector.mask)
        VectorEmitter(row, vector, combiner_result=total + error_term).store_results()
