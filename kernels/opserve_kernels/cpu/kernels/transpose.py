"""The elementwise kernel for loops with a transposed operand, and its schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opserve_core.dtypes import DType
from opserve_kernels.cpu.builder import Pointer, Value
from opserve_kernels.cpu.kernel import Cursor, Kernel, KernelContext, Launch
from opserve_kernels.cpu.loop_nest import (
    CHUNK_ELEMENTS,
    AccessField,
    Level,
    LoopNest,
    StrideKind,
    exclude_axes,
    is_large_loop,
    round_up,
)
from opserve_kernels.cpu.vector_memory import VectorEmitter
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Axis, Loop
from opserve_kernels.scalar.arithmetic import get_storage_dtype

# Columns in a chunk. Fewer would write too little of each output row at a time, and more would read
# too many rows of the transposed operand at a time.
_STRIP_WIDTH = 256
# With fewer rows than this, tiles are mostly padding, and gathers are used instead.
_MIN_ROWS = 8
# The side of the largest square tile, which takes this many vector registers.
_MAX_TILE_SIZE = 16


def schedule_transpose(loop: Loop, lane_axis: Axis, other_axes: Sequence[Axis]) -> Launch | None:
    """Return a launch of `TransposeKernel` for `loop`, or None if that kernel does not apply.

    It applies if an operand needs a gather along `lane_axis`, but is contiguous along one of
    `other_axes`.
    """
    load_dtypes = {
        load.slot: load.dtype
        for load in loop.body.instructions
        if load.opcode == "load" and load.args == UNMASKED_LOAD
    }
    strided = [
        i for i in load_dtypes if StrideKind.classify(lane_axis.strides[i]) is StrideKind.ANY
    ]
    row_axis = next(
        (axis for axis in other_axes if any(axis.strides[i] == 1 for i in strided)), None
    )
    if not row_axis or row_axis.size < _MIN_ROWS:
        return None
    if not is_large_loop(loop) or loop.body.predicate is not None:
        return None
    transposed = {i: load_dtypes[i] for i in strided if row_axis.strides[i] == 1}
    levels = {
        Level.LANE: (lane_axis,),
        Level.ROW: (row_axis,),
        Level.OUTER: exclude_axes(other_axes, row_axis),
    }
    nest = LoopNest(loop, levels, {Level.LANE: _STRIP_WIDTH})
    nest = nest.partition(CHUNK_ELEMENTS // 2, Level.ROW, Level.OUTER)
    chunk_rows = round_up(nest.get_block_size(Level.ROW), _MAX_TILE_SIZE)
    nest = replace(nest, block_sizes={**nest.block_sizes, Level.ROW: chunk_rows})
    lane_strides = tuple(
        StrideKind.ONE if access in transposed else stride_kind
        for access, stride_kind in enumerate(nest.classify_strides(Level.LANE))
    )
    return Launch(TransposeKernel(loop.body, lane_strides, tuple(transposed.items())), nest)


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """An elementwise kernel that replaces gathers with in-register transposes.

    It works in strips of `tile_size` rows by `_STRIP_WIDTH` columns. Each operand in
    `transposed_operands`, an access with its dtype, is loaded in square tiles along its contiguous
    axis. The tiles are transposed into a stack buffer, from which the body loads contiguous rows.
    """

    transposed_operands: tuple[tuple[int, DType], ...]

    def emit(self, context: KernelContext) -> None:
        builder = context.builder
        row_range, lane_range = context.ranges[Level.ROW], context.ranges[Level.LANE]
        tile_size = max(min(context.vector_bytes // 4, _MAX_TILE_SIZE), 4)
        with (
            context.emit_level_loop(Level.OUTER, context.get_origin()) as outer,
            builder.emit_for(row_range.start, row_range.stop, tile_size) as first_row,
        ):
            for access, dtype in self.transposed_operands:
                strip = builder.allocate_stack(
                    get_storage_dtype(dtype), count=tile_size * _STRIP_WIDTH
                )
                base = context.pointers[access].cast(strip.dtype)
                source = base + (outer.offsets[access] + first_row)
                stride = context.access_fields[access][AccessField.LANE_STRIDE]
                _fill_strip(context, strip, source, stride, row_range.stop - first_row, tile_size)
                context.pointers[access] = strip
            with builder.emit_for(
                first_row, row_range.stop.min(first_row + tile_size)
            ) as row_index:
                offsets = list(outer.advance(Level.ROW, row_index).offsets)
                for access, _ in self.transposed_operands:
                    offsets[access] = (row_index - first_row) * _STRIP_WIDTH - lane_range.start
                row = Cursor(context, tuple(offsets))
                context.emit_store_loop(
                    context.choose_lane_count(),
                    row,
                    lambda vector: VectorEmitter(row, vector).store_results(),
                )


def _fill_strip(
    context: KernelContext,
    strip: Pointer,
    source: Pointer,
    stride: Value,
    row_count: Value,
    tile_size: int,
) -> None:
    """Fill the rows of `strip` from the chunk's columns, which are `stride` apart in `source`.

    At most `tile_size` of the `row_count` remaining rows are read. A tile that extends past the
    last column repeats that column.
    """
    builder, lane_range = context.builder, context.ranges[Level.LANE]
    row_mask = builder.iota(tile_size, DType.INT32) < row_count.min(tile_size).to(DType.INT32)
    with builder.emit_for(lane_range.start, lane_range.stop, tile_size) as first_column:
        columns = [
            source + (first_column + i).min(lane_range.stop - 1) * stride for i in range(tile_size)
        ]
        tile = [column.load(tile_size, row_mask) for column in columns]
        for column in columns:
            (column + 2 * tile_size).prefetch()
        for row_index, row in enumerate(_transpose_tile(tile)):
            (strip + (first_column - lane_range.start + row_index * _STRIP_WIDTH)).store(row)


def _transpose_tile(tile: list[Value]) -> list[Value]:
    """Transpose the n vectors of n lanes in `tile`, by interleaving its halves log2(n) times."""
    size, half = len(tile), len(tile) // 2
    for _ in range(half.bit_length()):
        tile = [
            a.shuffle([start + i // 2 + i % 2 * size for i in range(size)], b)
            for a, b in zip(tile[:half], tile[half:], strict=True)
            for start in (0, half)
        ]
    return tile
