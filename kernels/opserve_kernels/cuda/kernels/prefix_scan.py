"""Schedules the prefix-scan kernel, and generates the code for `prefix_scan.cu`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_kernels.cost_model import estimate_cost
from opserve_kernels.cuda.builder import CudaValue, FunctionBuilder, get_cuda_type
from opserve_kernels.cuda.codegen import (
    POSITION_PARAMETERS,
    CudaEmitter,
    generate_epilogue,
    generate_struct,
    get_struct_fields,
)
from opserve_kernels.cuda.kernel import (
    BLOCK_THREADS,
    INT32_INDEX_LIMIT,
    MAX_UNROLLED_COST,
    SATURATING_THREADS,
    WARP_THREADS,
    Kernel,
    Launch,
    ceil_divide,
    round_up_to_power_of_two,
)
from opserve_kernels.cuda.kernels.elementwise import schedule_elementwise
from opserve_kernels.loop_ir.instructions import Body, Instruction, Store
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, Loop, count_iterations
from opserve_kernels.scalar.combiners import make_scan_combiner

# The elements of one thread in one tile. A short line or an expensive body takes the minimum.
_MIN_ITEMS, _MAX_ITEMS = 4, 16
# This many adjacent threads on adjacent lines are enough for their accesses to coalesce.
_MIN_COALESCED_LINES = 16
# A node of the look-back tree takes 8 bytes for each 4 bytes of the largest state.
_TREE_NODE_BYTES = 32
# This many blocks saturate the memory bandwidth when each scans whole lines, without look-back.
_SATURATING_BLOCKS = 128
# If one subgroup per line makes this many threads, no line needs more subgroups.
_SATURATING_LINE_THREADS = SATURATING_THREADS // 2


def schedule_prefix_scan(loop: Loop) -> list[Launch]:
    """Return the launches for the scan `loop`. A line is one sequence that is scanned.

    A contiguous line gets a subgroup of up to a warp, and a strided one a single thread. With few
    lines, each gets several subgroups, and with fewer still, several blocks that use look-back.
    """
    body = loop.body
    line_count, length = count_iterations(loop.parallel_axes), count_iterations(loop.reduction_axes)
    is_strided = loop.reduction_axes[0].strides[body.stores[0].access] >= _MIN_COALESCED_LINES
    is_associative = make_scan_combiner(body).is_associative
    subgroup_width = 1
    if is_associative and not is_strided:
        subgroup_width = round_up_to_power_of_two(length, WARP_THREADS)
    is_long = length > 2 * _MIN_ITEMS * subgroup_width
    is_cheap = estimate_cost(body.instructions) <= MAX_UNROLLED_COST
    items = _MAX_ITEMS if is_long and is_cheap else _MIN_ITEMS

    has_several_subgroups = (
        is_associative
        and line_count * subgroup_width < _SATURATING_LINE_THREADS
        and length > 2 * items * subgroup_width
    )
    subgroup_count = 1
    if has_several_subgroups:
        subgroup_count = BLOCK_THREADS // max(subgroup_width, _MIN_COALESCED_LINES)
    threads_per_line = subgroup_count * subgroup_width
    lines_per_block = BLOCK_THREADS // threads_per_line
    line_group_count = ceil_divide(line_count, lines_per_block)
    tile_count = ceil_divide(length, threads_per_line * items)
    uses_look_back = (
        has_several_subgroups and line_group_count < _SATURATING_BLOCKS and tile_count > 4
    )

    nodes_per_line = _count_tree_nodes(tile_count, threads_per_line) if uses_look_back else 0
    tree = Buffer(_TREE_NODE_BYTES * line_group_count * lines_per_block * nodes_per_line)
    loop = loop.append_access(tree)
    index_dtype = DType.INT32 if length < INT32_INDEX_LIMIT else DType.INT64
    launch = Launch(
        PrefixScanKernel(body, subgroup_width, items, subgroup_count, uses_look_back, index_dtype),
        loop,
        line_group_count * (tile_count if uses_look_back else 1),
        {"parallel": loop.parallel_axes, "reduction": loop.reduction_axes},
        {"line_group_count": line_group_count, "tile_count": tile_count},
    )
    if not uses_look_back:
        return [launch]
    return [*schedule_elementwise(_make_zeroing_loop(tree)), launch]


def _count_tree_nodes(leaf_count: int, radix: int) -> int:
    """Return the nodes of a look-back tree with `leaf_count` leaves, excluding its root."""
    if leaf_count <= 1:
        return 0
    return leaf_count + _count_tree_nodes(ceil_divide(leaf_count, radix), radix)


def _make_zeroing_loop(buffer: Buffer) -> Loop:
    """Return a loop that zeroes `buffer`."""
    body = Body((Instruction("literal", DType.UINT64, bits=bytes(8)),), (Store(0, 0),))
    axes = (Axis(buffer.nbytes // 8, (1,)),)
    return Loop(body, axes, (), (Access(buffer, 0),))


@dataclass(frozen=True)
class PrefixScanKernel(Kernel):
    """Scans in tiles of `subgroup_count` x `subgroup_width` x `items` elements.

    `index_dtype` holds an index into a line, which is part of a cumulative extremum's state.
    """

    subgroup_width: int
    items: int
    subgroup_count: int
    uses_look_back: bool
    index_dtype: DType
    template = "kernels/prefix_scan.cu"

    def get_constants(self) -> Mapping[str, int]:
        return {
            "SUBGROUP_WIDTH": self.subgroup_width,
            "ITEMS": self.items,
            "SUBGROUP_COUNT": self.subgroup_count,
            "USES_LOOK_BACK": self.uses_look_back,
        }

    def generate_definitions(self) -> Iterator[str]:
        combiner = make_scan_combiner(self.body, self.index_dtype)
        dtypes = combiner.dtypes
        yield generate_struct("State", dtypes, alignment=8)

        builder = FunctionBuilder()
        identity = map(builder.make_constant, combiner.identity, dtypes)
        yield builder.format_returning_function("State get_identity()", *identity)

        builder = FunctionBuilder()
        combined = combiner.combine(*(get_struct_fields(builder, name, dtypes) for name in "ab"))
        yield builder.format_returning_function("State combine_states(State a, State b)", *combined)

        builder = FunctionBuilder()
        index = CudaValue(builder, "index", self.index_dtype)
        state = combiner.make_state(CudaEmitter(builder, self.body), index)
        signature = f"State load_state({POSITION_PARAMETERS}, {get_cuda_type(index.dtype)} index)"
        yield builder.format_returning_function(signature, *state)

        builder = FunctionBuilder()
        results = combiner.get_results(get_struct_fields(builder, "state", dtypes))
        yield generate_epilogue(builder, self.body, results)
