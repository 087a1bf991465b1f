"""The prefix-scan kernel and its schedule, for cumulative extrema, sums and linear recurrences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opserve_core.dtypes import DType
from opserve_kernels.cpu.builder import I64, Value, Variable
from opserve_kernels.cpu.kernel import Cursor, Kernel, KernelContext, Launch, VectorSlice
from opserve_kernels.cpu.kernels.elementwise import schedule_elementwise
from opserve_kernels.cpu.loop_nest import (
    CHUNK_ELEMENTS,
    MAX_SHORT_STRIDE,
    Level,
    LoopNest,
    StrideKind,
    exclude_axes,
    is_large_loop,
)
from opserve_kernels.cpu.packing import pack_operand
from opserve_kernels.cpu.vector_memory import VectorEmitter
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Buffer, Loop, count_iterations
from opserve_kernels.scalar.arithmetic import get_storage_dtype
from opserve_kernels.scalar.combiners import ExtremumScanCombiner, make_scan_combiner

# Independent scans in a chunk. More make longer contiguous reads, but their states, of at most
# 16 bytes each, must stay in L1.
_CHUNK_COLUMNS = 1024
# A shorter lane axis runs faster in scalar code than in partial vectors.
_MIN_VECTORIZED_LENGTH = 8
# Splitting the scan axis costs a second read of the input, so chunks may first grow to this size.
_MAX_CHUNK_ELEMENTS = 32 * CHUNK_ELEMENTS


def build_scan_nest(loop: Loop, vectorize_scan_axis: bool, chunk_columns: int) -> LoopNest:
    """Return the nest for `loop`, which has one sequential axis that no chunk splits.

    If `vectorize_scan_axis`, that axis is vectorized. Otherwise the last parallel axis is, in
    blocks of `chunk_columns`.
    """
    if vectorize_scan_axis:
        row_axes = loop.parallel_axes[-1:]
        levels = {
            Level.LANE: loop.reduction_axes,
            Level.ROW: row_axes,
            Level.OUTER: exclude_axes(loop.parallel_axes, *row_axes),
        }
        return LoopNest(loop, levels).partition(CHUNK_ELEMENTS, Level.ROW, Level.OUTER)
    levels = {
        Level.LANE: loop.parallel_axes[-1:],
        Level.REDUCTION: loop.reduction_axes,
        Level.OUTER: loop.parallel_axes[:-1],
    }
    nest = LoopNest(loop, levels, {Level.LANE: chunk_columns})
    return nest.partition(CHUNK_ELEMENTS, Level.OUTER)


def is_sequential_axis_innermost(loop: Loop) -> bool:
    """Return whether the output of `loop` is contiguous along its scanned or scattered axis."""
    return loop.reduction_axes[0].strides[loop.body.stores[0].access] == 1


def schedule_prefix_scan(loop: Loop) -> list[Launch]:
    """Return the launches that run the prefix scan `loop`.

    A long axis is split, and scanned in two passes. The first computes the total of each split.
    The second scans each split from the combined totals of those before it, and stores the results.
    """
    combiner = make_scan_combiner(loop.body)
    vectorize_scan_axis = _should_vectorize_scan_axis(loop, combiner.is_associative)
    scan_level = Level.LANE if vectorize_scan_axis else Level.REDUCTION
    lane_index = len(loop.parallel_axes) - (not vectorize_scan_axis)
    launches = []
    for access, load in loop.body.operand_loads.items():
        strides = [axis.strides[access] for axis in loop.parallel_axes + loop.reduction_axes]
        is_transposed = StrideKind.classify(strides[lane_index]) is StrideKind.ANY and 1 in strides
        if is_transposed and load.args == UNMASKED_LOAD and is_large_loop(loop):
            copy, loop = pack_operand(loop, lane_index, access)
            launches += schedule_elementwise(copy)

    nest = build_scan_nest(loop, vectorize_scan_axis, _CHUNK_COLUMNS)
    if vectorize_scan_axis and not is_sequential_axis_innermost(loop):
        # Interleaved scans share cache lines, so one thread runs them all.
        nest = replace(nest, block_sizes={Level.OUTER: 1})
    chunk_elements = loop.iteration_count // nest.chunk_count
    max_elements = _MAX_CHUNK_ELEMENTS if nest.chunk_count > 1 else 4 * CHUNK_ELEMENTS
    if combiner.is_associative and chunk_elements > max_elements:
        # Each split reads the totals of all earlier ones, so their count grows as a square root.
        nest = nest.partition(max(2 * CHUNK_ELEMENTS, int(chunk_elements**0.5) * 256), scan_level)
    split_count, scan_count = nest.count_blocks(scan_level), count_iterations(loop.parallel_axes)

    for dtype in combiner.dtypes:  # the last accesses hold the total of each split
        nbytes = split_count * scan_count * dtype.itemsize if split_count > 1 else 0
        loop = loop.append_access(Buffer(nbytes), per_result=True)
    split_strides = dict.fromkeys(range(len(loop.accesses))[-len(combiner.dtypes) :], scan_count)
    is_scalar = nest.get_size(Level.LANE) < _MIN_VECTORIZED_LENGTH and is_large_loop(loop)
    is_scalar |= vectorize_scan_axis and not combiner.is_associative
    for is_final_pass in (False, True) if split_count > 1 else (True,):
        pass_loop = replace(loop, scalars=(*loop.scalars, bytes([is_final_pass])))
        pass_nest = replace(
            build_scan_nest(pass_loop, vectorize_scan_axis, _CHUNK_COLUMNS),
            block_sizes=nest.block_sizes,
            split_strides=split_strides,
        )
        lane_strides = pass_nest.classify_strides(Level.LANE)
        kernel = PrefixScanKernel(loop.body, lane_strides, vectorize_scan_axis, is_scalar)
        launches.append(Launch(kernel, pass_nest))
    return launches


def _should_vectorize_scan_axis(loop: Loop, is_associative: bool) -> bool:
    """Return whether to vectorize the scan axis of `loop`, instead of its last parallel axis.

    The contiguous axis is preferred, unless it is very short and the other is not. A scan axis
    that is not contiguous is chosen only if the scan `is_associative`.
    """
    is_innermost = is_sequential_axis_innermost(loop)
    if not (is_large_loop(loop) and loop.parallel_axes):
        return is_innermost
    scan_size, batch_size = loop.reduction_axes[0].size, loop.parallel_axes[-1].size
    if is_innermost:
        return not scan_size <= MAX_SHORT_STRIDE < batch_size
    return is_associative and batch_size <= MAX_SHORT_STRIDE < scan_size


@dataclass(frozen=True)
class PrefixScanKernel(Kernel):
    """Scans one split of each row or column in a chunk.

    If `vectorize_scan_axis`, each vector is scanned in log2(lanes) steps and combined with the
    carry from earlier vectors. A vector that has no new extremum costs only a comparison.
    Otherwise each lane is an independent scan, and a chunk advances `_CHUNK_COLUMNS` of them one
    position at a time, so that it reads memory in order. If `is_scalar`, vectors have one lane.
    """

    vectorize_scan_axis: bool
    is_scalar: bool

    def emit(self, context: KernelContext) -> None:
        scan = _ScanEmitter(context, Level.LANE if self.vectorize_scan_axis else Level.REDUCTION)
        max_lanes = context.vector_bytes // max(scan.combiner.dtypes[0].itemsize, 4)
        lanes = 1 if self.is_scalar else min(context.choose_lane_count(), max_lanes)
        with context.emit_level_loop(Level.OUTER, context.get_origin()) as outer:
            if self.vectorize_scan_axis:
                with context.emit_level_loop(Level.ROW, outer) as row:
                    scan.emit_row_scan(row, lanes)
            else:
                scan.emit_column_scans(outer, lanes)


_State = Sequence[Value]


class _StateVariable:
    """A `Variable` for each component of a scan's state."""

    def __init__(self, state: Iterable[Value]) -> None:
        self._variables = [Variable(value) for value in state]

    def get(self) -> _State:
        return [variable.get() for variable in self._variables]

    def set(self, state: Iterable[Value]) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.set(value)


class _ScanEmitter:
    """Emits the loops of a `PrefixScanKernel` whose scan axis is at `scan_level`."""

    def __init__(self, context: KernelContext, scan_level: Level) -> None:
        self.context, self.builder = context, context.builder
        self.combiner = make_scan_combiner(context.body)
        self.split_index = context.ranges[scan_level].index
        self.is_final_pass = context.load_scalar(len(context.scalars), DType.BOOL)
        self.total_accesses = range(len(context.access_fields))[-len(self.combiner.dtypes) :]

    def emit_row_scan(self, row: Cursor, lanes: int) -> None:
        """Scan `row` along the lane level, in vectors of `lanes` lanes."""
        builder, combiner = self.builder, self.combiner
        scalar_slice = VectorSlice(builder.constant(0), 0)
        carry = _StateVariable(x.splat(lanes) for x in self._load_carry(row, scalar_slice))

        def scan_next_vector(vector: VectorSlice) -> None:
            # Within a vector, an extremum's position is its lane index, which needs fewer bits.
            is_extremum = isinstance(combiner, ExtremumScanCombiner)
            position = builder.iota(lanes, DType.INT32) if is_extremum else vector.start
            elements = combiner.make_state(VectorEmitter(row, vector), position)
            elements = (*map(vector.fill_inactive_lanes, elements, self._make_identity(elements)),)
            result, changes_carry = _StateVariable(carry.get()), builder.constant(True, DType.BOOL)
            if isinstance(combiner, ExtremumScanCombiner):
                changes_carry = combiner.is_new_extremum(elements[0], carry.get()[0]).any()
            with builder.emit_if(changes_carry):
                prefixes = self._scan_lanes(elements)
                if is_extremum:
                    prefixes = prefixes[0], prefixes[1].to(I64) + vector.start
                result.set(combiner.combine(carry.get(), prefixes))
                vector_total = [x.shuffle([lanes - 1] * lanes) for x in prefixes]
                carry.set(combiner.combine(carry.get(), vector_total))
            with builder.emit_if(self.is_final_pass):
                VectorEmitter(row, vector, **combiner.get_results(result.get())).store_results()

        self.context.emit_store_loop(lanes, row, scan_next_vector)
        self._store_total(row, scalar_slice, [x.extract_lane(0) for x in carry.get()])

    def emit_column_scans(self, outer: Cursor, lanes: int) -> None:
        """Scan the chunk's columns at `outer`, `lanes` at a time, with states on the stack."""
        context, builder, combiner = self.context, self.builder, self.combiner
        scan_range, lane_range = context.ranges[Level.REDUCTION], context.ranges[Level.LANE]
        state_arrays = [
            builder.allocate_stack(get_storage_dtype(dtype), count=_CHUNK_COLUMNS)
            + -lane_range.start
            for dtype in combiner.dtypes
        ]

        def load_state(vector: VectorSlice) -> _State:
            raw = ((array + vector.start).load(lanes, vector.mask) for array in state_arrays)
            return [*map(Value.to, raw, combiner.dtypes)]

        def store_state(vector: VectorSlice, state: _State) -> None:
            for array, value in zip(state_arrays, state, strict=True):
                (array + vector.start).store(value.to(array.dtype).splat(lanes), vector.mask)

        def initialize_columns(vectors: Sequence[VectorSlice]) -> None:
            store_state(vectors[0], self._load_carry(outer, vectors[0]))

        def advance_columns(vector: VectorSlice) -> None:
            state = combiner.combine(
                load_state(vector), combiner.make_state(VectorEmitter(row, vector), position)
            )
            store_state(vector, state)
            with builder.emit_if(self.is_final_pass):
                VectorEmitter(row, vector, **combiner.get_results(state)).store_results()

        def store_column_totals(vectors: Sequence[VectorSlice]) -> None:
            self._store_total(outer, vectors[0], load_state(vectors[0]))

        context.emit_vector_loop(lanes, initialize_columns)
        with builder.emit_for(scan_range.start, scan_range.stop) as position:
            row = outer.advance(Level.REDUCTION, position)
            context.emit_store_loop(lanes, row, advance_columns)
        context.emit_vector_loop(lanes, store_column_totals)

    def _make_identity(self, like: _State) -> _State:
        return [*map(Value.constant_like, like, self.combiner.identity)]

    def _scan_lanes(self, state: _State) -> _State:
        """Return the inclusive Hillis-Steele scan of `state` across its lanes."""
        lanes = state[0].lanes
        for distance in (1 << step for step in range(lanes.bit_length() - 1)):
            indices = [lane - distance if lane >= distance else lanes for lane in range(lanes)]
            pairs = zip(state, self._make_identity(state), strict=True)
            shifted = [value.shuffle(indices, identity) for value, identity in pairs]
            state = self.combiner.combine(shifted, state)
        return state

    def _load_carry(self, cursor: Cursor, vector: VectorSlice) -> _State:
        """Return the combined totals of all earlier splits, or the identity in the first pass."""
        identity = map(self.builder.constant, self.combiner.identity, self.combiner.dtypes)
        carry = _StateVariable(x.splat(vector.lanes) for x in identity)
        with self.builder.emit_for(0, self.is_final_pass.select(self.split_index, 0)) as index:
            emitter = VectorEmitter(cursor.advance_to_split(index), vector)
            total = [*map(emitter.emit_load, self.total_accesses, self.combiner.dtypes)]
            carry.set(self.combiner.combine(carry.get(), total))
        return carry.get()

    def _store_total(self, cursor: Cursor, vector: VectorSlice, total: _State) -> None:
        """In the first pass, store `total` as this split's total."""
        with self.builder.emit_if(~self.is_final_pass):
            emitter = VectorEmitter(cursor.advance_to_split(self.split_index), vector)
            for access, dtype, value in zip(
                self.total_accesses, self.combiner.dtypes, total, strict=True
            ):
                emitter.emit_store(access, dtype, value)
