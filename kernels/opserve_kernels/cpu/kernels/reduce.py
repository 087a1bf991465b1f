"""The reduction kernel, which also computes matrix products and pairwise distances."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from opserve_kernels.cpu.builder import Value, Variable
from opserve_kernels.cpu.kernel import Cursor, Kernel, KernelContext, VectorSlice
from opserve_kernels.cpu.loop_nest import Level
from opserve_kernels.cpu.vector_memory import VectorEmitter
from opserve_kernels.scalar.combiners import ReductionCombiner


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """Reduces into a register tile of `tile_rows` by `tile_vectors` accumulators.

    An operand that is the same for every row is loaded once for the whole tile, as in a GEMM
    microkernel. If `reduces_lanes`, a reduction axis is vectorized, and the lanes are combined at
    the end. Otherwise a parallel axis is vectorized, and each lane is a separate result.

    `reduction_levels` lists the reduction levels that have axes, other than the lane level.
    `row_invariant` and `reduction_invariant` mark the accesses with stride 0 along those levels.
    """

    reduces_lanes: bool
    tile_rows: int
    tile_vectors: int
    reduction_levels: tuple[Level, ...]
    row_invariant: tuple[bool, ...]
    reduction_invariant: tuple[bool, ...]

    def should_prefetch(self, access: int) -> bool:
        return not (self.row_invariant[access] or self.reduction_invariant[access])

    def is_constant_along(self, level: Level, access: int) -> bool:
        if level is Level.ROW:
            return self.row_invariant[access]
        if level is Level.REDUCTION:
            return self.reduction_invariant[access]
        return super().is_constant_along(level, access)

    def emit(self, context: KernelContext) -> None:
        builder, row_range = context.builder, context.ranges[Level.ROW]
        split_index = builder.constant(0)
        for level in get_reduction_levels(self.reduces_lanes):
            split_index = split_index * context.ranges[level].count + context.ranges[level].index
        origin = context.get_origin().advance_to_split(split_index)
        with (
            context.emit_level_loop(Level.OUTER, origin) as outer,
            builder.emit_for(row_range.start, row_range.stop, self.tile_rows) as first_row,
        ):
            # A tile that extends past the last row recomputes that row.
            row_indices = [(first_row + i).min(row_range.stop - 1) for i in range(self.tile_rows)]
            rows = [outer.advance(Level.ROW, index) for index in row_indices]
            if self.reduces_lanes:
                self._emit_horizontal_tile(context, rows)
            else:
                context.emit_vector_loop(
                    self._choose_lane_count(context),
                    lambda vectors: self._emit_vertical_tile(context, rows, vectors),
                    self._choose_vector_count(context),
                )

    def _choose_vector_count(self, context: KernelContext) -> int:
        """Limit `tile_vectors` so that the accumulators leave half the registers for operands."""
        max_vectors = context.builder.target.vector_registers // 2 // self.tile_rows
        return max(min(self.tile_vectors, max_vectors), 1)

    def _choose_lane_count(self, context: KernelContext) -> int:
        """Return a lane count for which each accumulator fits in one register."""
        itemsize = self.body.instructions[self.body.operand].dtype.compute_dtype.itemsize
        preferred_lanes = max(context.choose_lane_count(), context.vector_bytes // 4)
        return min(context.vector_bytes // itemsize, preferred_lanes)

    def _emit_vertical_tile(
        self, context: KernelContext, rows: Sequence[Cursor], vectors: Sequence[VectorSlice]
    ) -> None:
        """Compute and store one result for each lane of `vectors` in each of `rows`."""
        tile = _RegisterTile(context, len(rows), len(vectors), vectors[0].lanes)
        with self._emit_predicate_guard(context, rows, vectors):
            with self._emit_reduction_loops(context, rows, tile.emit_blocked_loop) as cursors:
                tile.accumulate(cursors, vectors, masked=False)
            for row, accumulators in zip(rows, tile.accumulators, strict=True):
                for vector, accumulator in zip(vectors, accumulators, strict=True):
                    result = accumulator.get_result()
                    VectorEmitter(row, vector, combiner_result=result).store_results()

    def _emit_horizontal_tile(self, context: KernelContext, rows: Sequence[Cursor]) -> None:
        """Compute and store one result for each of `rows`, by reducing across the lanes."""
        lanes, vector_count = self._choose_lane_count(context), self._choose_vector_count(context)
        scalar_slice = VectorSlice(context.builder.constant(0), 0)
        tile = _RegisterTile(context, len(rows), vector_count, lanes)

        def accumulate_vectors(vectors: Sequence[VectorSlice]) -> None:
            tile.accumulate(cursors, vectors, masked=True)
            tile.count_terms(1)

        with self._emit_predicate_guard(context, rows, [scalar_slice]):
            with self._emit_reduction_loops(context, rows, context.builder.emit_for) as cursors:
                context.emit_vector_loop(lanes, accumulate_vectors, vector_count)
            for row, (first, *others) in zip(rows, tile.accumulators, strict=True):
                total = first.get_result()
                for other in others:
                    total = tile.combiner.combine(total, other.get_result())
                result = total.reduce_lanes(tile.combiner.combine)
                VectorEmitter(row, scalar_slice, combiner_result=result).store_results()

    @contextmanager
    def _emit_reduction_loops(
        self,
        context: KernelContext,
        rows: Sequence[Cursor],
        emit_inner_loop: Callable[[Value, Value], AbstractContextManager[Value]],
    ) -> Iterator[Sequence[Cursor]]:
        """Loop over `reduction_levels`, and yield `rows` advanced to each iteration.

        `emit_inner_loop(start, stop)` emits the loop over `Level.REDUCTION`.
        """
        with ExitStack() as loops:
            if Level.REDUCTION_OUTER in self.reduction_levels:
                zero = Cursor(context, (context.builder.constant(0),) * len(rows[0].offsets))
                shift = loops.enter_context(context.emit_level_loop(Level.REDUCTION_OUTER, zero))
                rows = [
                    Cursor(context, tuple(map(operator.add, row.offsets, shift.offsets)))
                    for row in rows
                ]
            if Level.REDUCTION in self.reduction_levels:
                inner_range = context.ranges[Level.REDUCTION]
                index = loops.enter_context(emit_inner_loop(inner_range.start, inner_range.stop))
                rows = [row.advance(Level.REDUCTION, index) for row in rows]
            yield rows

    @contextmanager
    def _emit_predicate_guard(
        self, context: KernelContext, rows: Sequence[Cursor], vectors: Sequence[VectorSlice]
    ) -> Iterator[None]:
        """Skip the `with` block if the body's predicate is false in all `vectors` of all `rows`."""
        if self.body.predicate is None:
            yield
            return
        is_required, *others = (
            vector.mask_condition(VectorEmitter(row, vector)[self.body.predicate])
            for row in rows
            for vector in vectors
        )
        for other in others:
            is_required |= other
        with context.builder.emit_if(is_required.any()):
            yield


def get_reduction_levels(reduces_lanes: bool) -> tuple[Level, ...]:
    """Return the reduced levels, innermost first. They include the lanes if `reduces_lanes`."""
    return (*[Level.LANE] * reduces_lanes, Level.REDUCTION, Level.REDUCTION_OUTER)


class _RegisterTile:
    """`row_count` by `vector_count` accumulators of `lanes` lanes, which are flushed together."""

    def __init__(
        self, context: KernelContext, row_count: int, vector_count: int, lanes: int
    ) -> None:
        self.builder, self.combiner = context.builder, ReductionCombiner(context.body)
        identity = self.builder.constant(self.combiner.identity, self.combiner.dtype, lanes)
        self.accumulators = [
            [_Accumulator(self.combiner, identity) for _ in range(vector_count)]
            for _ in range(row_count)
        ]
        self.remaining_terms = Variable(self.builder.constant(self.combiner.block_length))

    def accumulate(
        self, rows: Sequence[Cursor], vectors: Sequence[VectorSlice], *, masked: bool
    ) -> None:
        """Accumulate the operand at `vectors` in `rows`. If `masked`, skip the inactive lanes."""
        for row, accumulators in zip(rows, self.accumulators, strict=True):
            for vector, accumulator in zip(vectors, accumulators, strict=False):
                accumulator.accumulate(VectorEmitter(row, vector), vector.mask if masked else None)

    @contextmanager
    def emit_blocked_loop(self, start: Value, stop: Value) -> Iterator[Value]:
        """Loop from `start` to `stop`, for a body that accumulates one term in each iteration.

        The loop is split into accumulation blocks, so the inner loop has no test for a flush.
        """
        block_start = Variable(start)
        with self.builder.emit_while(lambda: block_start.get() < stop):
            block_stop = stop
            if self.combiner.is_compensated:
                block_stop = stop.min(block_start.get() + self.remaining_terms.get())
            with self.builder.emit_for(block_start.get(), block_stop) as index:
                yield index
            self.count_terms(block_stop - block_start.get())
            block_start.set(block_stop)

    def count_terms(self, term_count: Value | int) -> None:
        """Count `term_count` accumulated terms, and flush the accumulators if they end a block."""
        if self.combiner.is_compensated:
            self.remaining_terms.set(self.remaining_terms.get() - term_count)
            with self.builder.emit_if(self.remaining_terms.get().equals(0), unlikely=True):
                self.remaining_terms.set(self.builder.constant(self.combiner.block_length))
                for accumulators in self.accumulators:
                    for accumulator in accumulators:
                        accumulator.flush_block()


class _Accumulator:
    """One vector of results: the current block's `partial` result, and earlier blocks' `total`."""

    def __init__(self, combiner: ReductionCombiner, identity: Value) -> None:
        self.combiner, self.partial, self.total = combiner, Variable(identity), Variable(identity)

    def accumulate(self, emitter: VectorEmitter, mask: Value | None) -> None:
        old = self.partial.get()
        new = self.combiner.accumulate(old, emitter)
        self.partial.set(mask.select(new, old) if mask else new)

    def flush_block(self) -> None:
        total, error_term = self.combiner.flush_block(self.total.get(), self.partial.get())
        self.total.set(total)
        self.partial.set(error_term)

    def get_result(self) -> Value:
        partial = self.partial.get()
        return self.total.get() + partial if self.combiner.is_compensated else partial
