"""Schedules a reduction: its vectorized axis, packed operands, register tile and chunks.

An axis index counts the loop's parallel axes first, then its reduction axes. `lane_index` is the
index of the vectorized axis, or None for a loop without axes.
"""

from collections.abc import Iterator
from dataclasses import replace

from opserve_kernels.cost_model import estimate_cost
from opserve_kernels.cpu.kernel import Launch
from opserve_kernels.cpu.kernels.elementwise import schedule_elementwise
from opserve_kernels.cpu.kernels.reduce import ReduceKernel, get_reduction_levels
from opserve_kernels.cpu.loop_nest import (
    CHUNK_ELEMENTS,
    LANE_BLOCK,
    Level,
    LoopNest,
    StrideKind,
    as_axis_tuple,
    exclude_axes,
    is_large_loop,
    round_up,
)
from opserve_kernels.cpu.packing import pack_operand
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Access, Axis, Loop, count_iterations

# The vector width that the schedule assumes, whatever the target.
_NOMINAL_LANES = 16
# Approximate cycles for one vector: of an iteration, a gather, and a reduction across its lanes.
_ITERATION_COST, _GATHER_COST, _LANE_REDUCTION_COST = 2, 24, 24
# Packing costs one copy, which is profitable if each element is read at least this many times.
_MIN_PACK_REUSE = 4
# A chunk that reuses its operands from the cache processes this many elements in the same time.
_TILED_CHUNK_ELEMENTS = 8 * CHUNK_ELEMENTS
# Elements in a panel of a shared operand. A larger panel would not stay in L1 between rows.
_PANEL_ELEMENTS = 1 << 13
# Packing by panels is profitable from this reduction length, and this many reads of each element.
_MIN_PANEL_TERMS, _MIN_PANEL_REUSE = 64, 64
# This many terms, this many elements apart, span more pages than the TLB holds.
_TLB_THRESHOLD = 256
# With fewer chunks, a long reduction is split. That occupies the threads but needs a second pass.
_MIN_CHUNKS = 16
# The number of rows that the hardware prefetchers can follow at once.
_MAX_STREAMED_ROWS = 32
# For a costlier operand, a large register tile gains little and takes long to compile.
_MAX_TILED_OPERAND_COST = 24


def schedule_reduction(loop: Loop) -> list[Launch]:
    """Return the launches that run the reduction `loop`, vectorized along its cheapest axis."""
    axis_count = len(loop.parallel_axes) + len(loop.reduction_axes)
    if not axis_count:
        return _build_launches(loop, None, [])
    lane_index = min(range(axis_count), key=lambda i: (_estimate_vectorization_cost(loop, i), -i))
    loads = loop.body.operand_loads
    paneled = [i for i in loads if _needs_panels(loop, lane_index, i)]
    packed = [i for i in loads if i in paneled or _should_pack(loop, lane_index, i)]
    if not paneled:
        return _build_launches(loop, lane_index, packed)
    return [
        launch
        for panel_loop in _split_into_panels(loop, lane_index)
        for launch in _build_launches(panel_loop, lane_index + 1, packed)
    ]


def _build_launches(loop: Loop, lane_index: int | None, packed_accesses: list[int]) -> list[Launch]:
    """Return the launches that pack `packed_accesses` and then run `loop`.

    A split reduction stores partial results, and further launches combine them.
    """
    launches: list[Launch] = []
    if lane_index is not None:
        for access in packed_accesses:
            copy, loop = pack_operand(loop, lane_index, access)
            launches += schedule_elementwise(copy)
        for access in loop.body.operand_loads:
            if _exceeds_tlb(loop, lane_index, access):
                copy, loop = pack_operand(loop, len(loop.parallel_axes), access)
                launches += schedule_elementwise(copy)

    reduces_lanes = lane_index is not None and lane_index >= len(loop.parallel_axes)
    nest = _build_nest(loop, lane_index)
    kernel = _choose_kernel(nest, reduces_lanes)
    nest = _partition_nest(nest, kernel)
    split_count = nest.count_blocks(*get_reduction_levels(reduces_lanes))
    if split_count == 1:
        return [*launches, Launch(kernel, nest)]

    partial_loop, final_loop = loop.split_reduction(split_count)
    nest = replace(
        _build_nest(partial_loop, lane_index),
        block_sizes=nest.block_sizes,
        split_strides={len(loop.accesses): count_iterations(loop.parallel_axes)},
    )
    launches.append(Launch(_choose_kernel(nest, reduces_lanes), nest))
    return launches + schedule_reduction(final_loop)


def _get_nominal_axes(loop: Loop) -> list[Axis]:
    """Return the axes to schedule for. A small loop counts as large, to share the same kernel."""
    axes = list(loop.parallel_axes + loop.reduction_axes)
    return axes if is_large_loop(loop) else [Axis(1024, axis.strides) for axis in axes]


def _count_reuse(loop: Loop, access: int) -> int:
    """Return how many times `loop` reads each element at `access`."""
    return count_iterations([axis for axis in _get_nominal_axes(loop) if axis.strides[access] == 0])


def _is_unmasked_load(loop: Loop, access: int) -> bool:
    return loop.body.operand_loads[access].args == UNMASKED_LOAD


def _should_pack(loop: Loop, lane_index: int, access: int) -> bool:
    """Return whether `access` is strided across the lanes, and reused enough to be packed."""
    stride = _get_nominal_axes(loop)[lane_index].strides[access]
    return (
        _is_unmasked_load(loop, access)
        and _estimate_access_cost(loop, stride) > 0
        and _count_reuse(loop, access) >= _MIN_PACK_REUSE
    )


def _get_panel_width(loop: Loop) -> int:
    return round_up(max(_PANEL_ELEMENTS // count_iterations(loop.reduction_axes), 1), LANE_BLOCK)


def _needs_panels(loop: Loop, lane_index: int, access: int) -> bool:
    """Return whether one tile's terms at `access` are so far apart that they evict each other."""
    if lane_index >= len(loop.parallel_axes) or not _is_unmasked_load(loop, access):
        return False
    width, lane_strides = loop.parallel_axes[lane_index]
    return (
        lane_strides[access] != 0
        and any(axis.strides[access] for axis in loop.reduction_axes)
        and width >= 4 * _get_panel_width(loop)
        and count_iterations(loop.reduction_axes) >= _MIN_PANEL_TERMS
        and _count_reuse(loop, access) >= _MIN_PANEL_REUSE
    )


def _exceeds_tlb(loop: Loop, lane_index: int, access: int) -> bool:
    """Return whether `access` is broadcast across the lanes and has each term on another page.

    That is the case for the transposed left operand of a matrix product.
    """
    if len(loop.reduction_axes) != 1 or lane_index >= len(loop.parallel_axes):
        return False
    ((term_count, strides),) = loop.reduction_axes
    return (
        loop.parallel_axes[lane_index].strides[access] == 0
        and _is_unmasked_load(loop, access)
        and min(term_count, strides[access]) >= _TLB_THRESHOLD
        and _count_reuse(loop, access) >= 2 * _NOMINAL_LANES
    )


def _split_into_panels(loop: Loop, lane_index: int) -> Iterator[Loop]:
    """Yield `loop` with its vectorized axis split into full panels, then the remainder loop."""
    axes, panel_width = loop.parallel_axes, _get_panel_width(loop)
    size, strides = axes[lane_index]
    panel_strides = tuple(panel_width * stride for stride in strides)
    full_panels, remainder = divmod(size, panel_width)
    for start, count, width in (0, full_panels, panel_width), (size - remainder, 1, remainder):
        if width:
            panel_axes = Axis(count, panel_strides), Axis(width, strides)
            yield replace(
                loop,
                parallel_axes=(*axes[:lane_index], *panel_axes, *axes[lane_index + 1 :]),
                accesses=tuple(
                    Access(buffer, offset + start * stride)
                    for (buffer, offset), stride in zip(loop.accesses, strides, strict=True)
                ),
            )


def _estimate_access_cost(loop: Loop, stride: int) -> int:
    """Return the extra cycles for a vector access with `stride`, relative to a contiguous one."""
    if StrideKind.classify(stride, is_large_loop(loop)) is StrideKind.ANY:
        return _GATHER_COST
    return stride if stride > 1 else 0


def _estimate_vectorization_cost(loop: Loop, lane_index: int) -> float:
    """Return the cycles for one vector of terms if `loop` is vectorized along `lane_index`."""
    axes = _get_nominal_axes(loop)
    size, strides = axes[lane_index]
    term_count = count_iterations(axes[len(loop.parallel_axes) :])
    cost = float(_ITERATION_COST)
    for access in loop.body.operand_loads:
        reuse = _count_reuse(loop, access) if _should_pack(loop, lane_index, access) else 1
        cost += _estimate_access_cost(loop, strides[access]) / reuse
    if lane_index >= len(loop.parallel_axes):
        cost += _LANE_REDUCTION_COST * min(size, _NOMINAL_LANES) / term_count
    else:
        cost += 2 * _estimate_access_cost(loop, strides[loop.body.stores[0].access]) / term_count
    return (
        cost * round_up(size, _NOMINAL_LANES) / size
    )  # inactive lanes cost as much as active ones


def _build_nest(loop: Loop, lane_index: int | None) -> LoopNest:
    """Assign the axes of `loop` to levels.

    The row axis is the parallel axis along which the most vector loads are invariant, because the
    rows of a register tile share those loads.
    """
    axes = loop.parallel_axes + loop.reduction_axes
    lane_axis = None if lane_index is None else axes[lane_index]
    parallel_axes = exclude_axes(loop.parallel_axes, lane_axis)
    reduction_axes = exclude_axes(loop.reduction_axes, lane_axis)
    vector_loads = [
        i
        for i in loop.body.operand_loads
        if lane_axis
        and lane_axis.strides[i]
        and any(axis.strides[i] for axis in loop.reduction_axes)
    ]

    def count_invariant_loads(axis: Axis) -> int:
        return sum(axis.strides[i] == 0 for i in vector_loads)

    row_axis = max(reversed(parallel_axes), key=count_invariant_loads, default=None)
    inner_axis = max(reversed(reduction_axes), key=lambda axis: min(axis.size, 8), default=None)
    return LoopNest(
        loop,
        {
            Level.LANE: as_axis_tuple(lane_axis),
            Level.REDUCTION: as_axis_tuple(inner_axis),
            Level.REDUCTION_OUTER: exclude_axes(reduction_axes, inner_axis),
            Level.ROW: as_axis_tuple(row_axis),
            Level.OUTER: exclude_axes(parallel_axes, row_axis),
        },
    )


def _choose_kernel(nest: LoopNest, reduces_lanes: bool) -> ReduceKernel:
    """Return the kernel for `nest`, with the largest tile that registers and compile time allow."""
    body = nest.loop.body
    loads = body.operand_loads
    row_strides, lane_strides = nest.get_strides(Level.ROW), nest.get_strides(Level.LANE)
    vector_loads = [i for i in loads if lane_strides[i]]
    # With several streamed operands, four rows of each are more than the prefetchers can follow.
    stream_count = sum(_count_reuse(nest.loop, i) == 1 for i in vector_loads)
    rows = 4 if stream_count < 2 and any(not row_strides[i] for i in vector_loads) else 1
    vectors = 2 if rows > 1 and (reduces_lanes or any(row_strides[i] for i in vector_loads)) else 4
    if body.predicate is not None:
        rows, vectors = 1, 1
    elif estimate_cost(body.get_dependencies(body.operand)) > _MAX_TILED_OPERAND_COST:
        rows, vectors = 1, 2
    elif nest.get_size(Level.LANE) < LANE_BLOCK and is_large_loop(nest.loop):
        vectors = 1 if reduces_lanes or nest.get_size(Level.LANE) < 2 * _NOMINAL_LANES else 2
        rows *= 2 if rows > 1 and not reduces_lanes else 1

    def mark_invariant_loads(level: Level) -> tuple[bool, ...]:
        return tuple(i in loads and not stride for i, stride in enumerate(nest.get_strides(level)))

    return ReduceKernel(
        body,
        nest.classify_strides(Level.LANE),
        reduces_lanes,
        tile_rows=rows,
        tile_vectors=vectors,
        reduction_levels=tuple(
            level for level in (Level.REDUCTION, Level.REDUCTION_OUTER) if nest.axes[level]
        ),
        row_invariant=mark_invariant_loads(Level.ROW) if rows > 1 else (False,) * len(row_strides),
        reduction_invariant=mark_invariant_loads(Level.REDUCTION),
    )


def _partition_nest(nest: LoopNest, kernel: ReduceKernel) -> LoopNest:
    """Partition `nest` into chunks that hold whole register tiles of `kernel`.

    The reduction levels are split only if the parallel levels leave too few or too large chunks.
    """
    loop = nest.loop
    has_stream = any(_count_reuse(loop, i) == 1 for i in loop.body.operand_loads)
    is_tiled = kernel.tile_rows > 1
    chunk_elements = _TILED_CHUNK_ELEMENTS if is_tiled and not has_stream else CHUNK_ELEMENTS
    block_sizes = {Level.ROW: kernel.tile_rows, Level.OUTER: 1}
    if not kernel.reduces_lanes:
        stream_width = chunk_elements // _MAX_STREAMED_ROWS
        block_sizes[Level.LANE] = (
            stream_width if has_stream and not is_tiled else _get_panel_width(loop)
        )
    nest = replace(nest, block_sizes=block_sizes)
    if loop.iteration_count > 2 * chunk_elements:
        are_chunks_too_large = loop.iteration_count > 8 * chunk_elements * nest.chunk_count
        if are_chunks_too_large or nest.chunk_count < _MIN_CHUNKS:
            nest = nest.partition(chunk_elements, *get_reduction_levels(kernel.reduces_lanes))
    nest = nest.partition(chunk_elements, Level.ROW, Level.OUTER)
    chunk_rows = round_up(nest.get_block_size(Level.ROW), kernel.tile_rows)
    return replace(nest, block_sizes={**nest.block_sizes, Level.ROW: chunk_rows})
