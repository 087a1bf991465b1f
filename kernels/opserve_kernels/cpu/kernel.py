"""The base class of CPU kernels, their prologue, and the loops that they share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from opserve_core.dtypes import DType
from opserve_kernels.allocator import ALIGNMENT
from opserve_kernels.cpu.builder import I64, FunctionBuilder, Pointer, Value, Variable
from opserve_kernels.cpu.loop_nest import (
    FIRST_ACCESS_INDEX,
    LEVEL_WORDS,
    STORE_MODE_INDEX,
    STRIDE_FIELDS,
    AccessField,
    Level,
    LoopNest,
    StoreMode,
    StrideKind,
)
from opserve_kernels.cpu.target import Target
from opserve_kernels.loop_ir.instructions import Body
from opserve_kernels.loop_ir.loops import Loop
from opserve_kernels.scalar.arithmetic import from_storage, get_storage_dtype

KERNEL_SIGNATURE = "i1 @run(ptr %table, ptr %bases, i64 %chunk, i64 %thread)"


@dataclass(frozen=True)
class Kernel:
    """A kernel variant: all that its code depends on. A subclass for each loop kind emits it.

    `lane_strides` holds the stride kind of each access of `body` along the vectorized axis.
    """

    body: Body
    lane_strides: tuple[StrideKind, ...]

    def should_prefetch(self, access: int) -> bool:
        """Return whether contiguous loads at `access` prefetch the data that follows."""
        return True

    def emit(self, context: "KernelContext") -> None:
        """Emit the loops over one chunk, after the prologue that `context` has emitted."""
        raise NotImplementedError

    def is_constant_along(self, level: Level, access: int) -> bool:
        """Return whether `access` is known at compile time to have stride 0 along `level`."""
        return level is Level.LANE and self.lane_strides[access] is StrideKind.ZERO

    def generate_source(self, target: Target) -> str:
        """Return the LLVM IR, for `target`, of a function that runs one chunk.

        That function returns true if `body.reports_nan` is set and it stored a NaN.
        """
        context = KernelContext(self, target)
        self.emit(context)
        context.builder.emit_statement(f"ret {context.nan_flag.get()}")
        return context.builder.format_function(KERNEL_SIGNATURE)


@dataclass(frozen=True)
class Launch:
    """A scheduled loop: its `kernel` variant, and the `nest` that supplies run-time arguments."""

    kernel: Kernel
    nest: LoopNest

    @property
    def loop(self) -> Loop:
        return self.nest.loop


@dataclass(frozen=True)
class BlockRange:
    """A chunk's range of one level, from `start` to `stop`. It is block `index` of `count`."""

    start: Value
    stop: Value
    index: Value
    count: Value


class KernelContext:
    """Emits the prologue of `kernel` for `target`, and holds the arguments that it loads.

    The prologue reads the argument table once, before any store that LLVM must assume aliases it.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.body, self.vector_bytes = kernel, kernel.body, target.vector_bytes
        self.builder = builder = FunctionBuilder(target)
        self.chunk_index = Value(builder, "%chunk", I64)
        self.thread_index = Value(builder, "%thread", I64)
        self.nan_flag = Variable(builder.constant(False, DType.BOOL))
        self._table = table = Pointer(builder, "%table", I64)

        self.ranges: dict[Level, BlockRange] = {}
        quotient = self.chunk_index
        for level in Level:
            size, block_size, block_count = (table[LEVEL_WORDS * level + i] for i in range(3))
            index, quotient = quotient % block_count, quotient // block_count
            start, stop = index * block_size, size.min(index * block_size + block_size)
            self.ranges[level] = BlockRange(start, stop, index, block_count)

        self.store_mode = table[STORE_MODE_INDEX]
        access_count = len(kernel.lane_strides)
        self.access_fields = [
            {
                field: table[FIRST_ACCESS_INDEX + len(AccessField) * i + field]
                for field in AccessField
            }
            for i in range(access_count)
        ]
        base_addresses = Pointer(builder, "%bases", I64)
        self.pointers = [
            builder.emit_pointer(
                base_addresses[fields[AccessField.BASE_INDEX]] + fields[AccessField.BYTE_OFFSET],
                DType.UINT8,
            )
            for fields in self.access_fields
        ]
        self.is_streaming = self.store_mode.equals(StoreMode.STREAMED)
        for access, _ in self.body.stores:  # a row tile may start at an unaligned address
            self.is_streaming &= (self.pointers[access].to_address() & (ALIGNMENT - 1)).equals(0)
        self._scalar_table = table + (FIRST_ACCESS_INDEX + len(AccessField) * access_count)
        self.scalars = {
            instruction.slot: self.load_scalar(instruction.slot, instruction.dtype)
            for instruction in self.body.instructions
            if instruction.opcode == "scalar"
        }

    def load_scalar(self, slot: int, dtype: DType = I64) -> Value:
        """Load the run-time scalar at index `slot`, whose type is `dtype`."""
        raw = (self._scalar_table + slot).cast(get_storage_dtype(dtype)).load()
        return from_storage(raw, dtype)

    def choose_lane_count(self) -> int:
        """Return the lane count that fills a register with the body's narrowest dtype.

        It is limited so that a vector of the widest dtype takes at most four registers.
        """
        dtypes = (instruction.dtype for instruction in self.body.instructions)
        sizes = [dtype.compute_dtype.itemsize for dtype in dtypes if dtype is not DType.BOOL] or [1]
        return min(self.vector_bytes // min(sizes), 4 * self.vector_bytes // max(sizes))

    def get_origin(self) -> "Cursor":
        """Return the cursor at index 0 of every level."""
        return Cursor(self, tuple(fields[AccessField.OFFSET] for fields in self.access_fields))

    @contextmanager
    def emit_level_loop(self, level: Level, cursor: "Cursor") -> Iterator["Cursor"]:
        """Loop over the chunk's range of `level`, and yield `cursor` advanced to each index.

        `level` must not be `Level.LANE`, which `emit_vector_loop` iterates.
        """
        with self.builder.emit_for(self.ranges[level].start, self.ranges[level].stop) as index:
            if level in (Level.OUTER, Level.REDUCTION_OUTER):
                yield self._unravel_index(level, cursor, index)
            else:
                yield cursor.advance(level, index)

    def _unravel_index(self, level: Level, cursor: "Cursor", index: Value) -> "Cursor":
        """Return `cursor` advanced to the flat `index` of `level`, which has any number of axes."""
        axis_list = self._table + self._table[LEVEL_WORDS * level + 3]
        offsets, quotient = [Variable(offset) for offset in cursor.offsets], Variable(index)
        with self.builder.emit_for(0, axis_list[0]) as axis_index:
            axis = axis_list + (axis_index * (1 + len(offsets)) + 1)  # its size, then its strides
            coordinate = quotient.get() % axis[0]
            quotient.set(quotient.get() // axis[0])
            for access, offset in enumerate(offsets):
                if not self.kernel.is_constant_along(level, access):
                    offset.set(offset.get() + coordinate * axis[1 + access])
        return replace(cursor, offsets=tuple(offset.get() for offset in offsets))

    def emit_vector_loop(
        self,
        lanes: int,
        emit_body: Callable[[Sequence["VectorSlice"]], None],
        unroll: int = 1,
        bounds: tuple[Value, Value] | None = None,
    ) -> None:
        """Strip-mine the lane level into vectors of `lanes` lanes, and call `emit_body` on them.

        The main loop passes `unroll` full vectors at a time, and the remainder loop passes one
        masked vector. `bounds` replaces the chunk's range of the lane level.
        """
        builder, lane_range = self.builder, self.ranges[Level.LANE]
        start, stop = bounds or (lane_range.start, lane_range.stop)
        step = lanes * unroll
        main_stop = stop - ((stop - start) & (step - 1))
        with builder.emit_for(start, main_stop, step) as index:
            emit_body([VectorSlice(index + lanes * i, lanes) for i in range(unroll)])
        if step > 1:
            with builder.emit_for(main_stop, stop, lanes) as index:
                active_lanes = (stop - index).min(lanes).to(DType.INT32)
                mask = builder.iota(lanes, DType.INT32) < active_lanes
                emit_body([VectorSlice(index, lanes, mask)])

    def emit_store_loop(
        self, lanes: int, row: "Cursor", emit_body: Callable[["VectorSlice"], None]
    ) -> None:
        """Emit a vector loop of `lanes` lanes over `row`, for an `emit_body` that stores results.

        Non-temporal stores must be aligned, so when streaming, the loop runs twice: over the
        elements before the first aligned address, then over the others.
        """
        lane_range, access = self.ranges[Level.LANE], self.body.stores[0].access
        if lanes == 1 or self.kernel.lane_strides[access] is not StrideKind.ONE:
            self.emit_vector_loop(lanes, lambda vectors: emit_body(vectors[0]))
            return

        def emit_aligned_body(vectors: Sequence[VectorSlice]) -> None:
            emit_body(replace(vectors[0], may_stream=not vectors[0].mask))

        unaligned_count = -(row.offsets[access] + lane_range.start) & (lanes - 1)
        peeled_count = self.is_streaming.select(unaligned_count, 0)
        start = Variable(lane_range.start)
        stop = Variable(
            peeled_count.equals(0).select(
                lane_range.stop, lane_range.stop.min(lane_range.start + peeled_count)
            )
        )
        with self.builder.emit_while(lambda: start.get() < lane_range.stop):
            self.emit_vector_loop(lanes, emit_aligned_body, bounds=(start.get(), stop.get()))
            start.set(stop.get())
            stop.set(lane_range.stop)


@dataclass(frozen=True)
class VectorSlice:
    """The `lanes` indices of the lane level from `start`, or one scalar index if `lanes` is 0.

    `mask` marks the active lanes of a partial vector. `may_stream` is set if the slice is aligned
    for a non-temporal store whenever the kernel is streaming.
    """

    start: Value
    lanes: int
    mask: Value | None = None
    may_stream: bool = False

    def mask_condition(self, condition: Value) -> Value:
        """Return `condition`, made false in the inactive lanes."""
        return condition & self.mask if self.mask else condition

    def fill_inactive_lanes(self, value: Value, fill: Value) -> Value:
        """Return a vector that has `value` in the active lanes and `fill` in the others."""
        return (self.mask.select(value, fill) if self.mask else value).splat(self.lanes)


@dataclass(frozen=True)
class Cursor:
    """A position in the loop nest, represented by the element offset of each access."""

    context: KernelContext
    offsets: tuple[Value, ...]

    def advance(self, level: Level, count: Value) -> "Cursor":
        """Return the cursor `count` iterations further along the single-axis `level`."""
        kernel, offsets = self.context.kernel, list(self.offsets)
        for access, fields in enumerate(self.context.access_fields):
            if level is Level.LANE and kernel.lane_strides[access] is StrideKind.ONE:
                offsets[access] += count
            elif not kernel.is_constant_along(level, access):
                offsets[access] += count * fields[STRIDE_FIELDS[level]]
        return Cursor(self.context, tuple(offsets))

    def advance_to_split(self, split_index: Value) -> "Cursor":
        """Return the cursor at the partial results of the split at `split_index`."""
        pairs = zip(self.offsets, self.context.access_fields, strict=True)
        offsets = (
            offset + split_index * fields[AccessField.SPLIT_STRIDE] for offset, fields in pairs
        )
        return Cursor(self.context, tuple(offsets))
