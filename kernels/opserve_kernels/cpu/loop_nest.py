"""Assigns a loop's axes to nest levels, partitions it into chunks, and builds its argument table.

Every kernel has the same five levels. Three are single axes. Each of the two outer levels covers
any number of axes, whose coordinates are decoded at run time, so no kernel depends on the rank.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from opserve_kernels.cost_model import CPU
from opserve_kernels.loop_ir.loops import Access, Axis, Loop, count_iterations
from opserve_kernels.schedule.memory_planning import BufferLocator

# Elements in a memory-bound chunk. A larger chunk amortizes the cost of claiming it, and a smaller
# one balances the load between threads.
CHUNK_ELEMENTS = 1 << 17
# Blocks of the lane axis are multiples of this, so only the last block ends in a partial vector.
LANE_BLOCK = 64
# The longest stride for which kernels are specialized.
MAX_SHORT_STRIDE = 4
# Elements in a write-combining buffer. A larger one is flushed less often, but must fit in L1.
STAGED_ELEMENTS = 1 << 11


class Level(enum.IntEnum):
    """A level of the loop nest, innermost first. Consecutive chunks differ in the first level."""

    LANE = 0  # the vectorized axis
    REDUCTION = 1  # the innermost other axis that is reduced, scanned or scattered
    REDUCTION_OUTER = 2  # the remaining reduction axes
    ROW = 3  # the innermost other parallel axis
    OUTER = 4  # the remaining parallel axes


class StrideKind(enum.Enum):
    """The stride of an access across vector lanes, as far as a kernel is specialized for it.

    Short strides use contiguous loads and shuffles. `ANY` needs a gather, which is slow.
    """

    ZERO = 0
    ONE = 1
    REVERSE = -1
    TWO = 2
    THREE = 3
    FOUR = 4
    ANY = None

    @classmethod
    def classify(cls, stride: int, is_large: bool = True) -> "StrideKind":
        """Return the kind of `stride`. Strides above 1 are specialized only if `is_large`."""
        return cls(stride) if -1 <= stride <= (MAX_SHORT_STRIDE if is_large else 1) else cls.ANY


class StoreMode(enum.IntEnum):
    """How a kernel stores its results. It is a run-time argument."""

    CACHED = 0  # ordinary stores
    STREAMED = 1  # non-temporal stores
    STAGED = 2  # non-temporal stores through a write-combining buffer


class AccessField(enum.IntEnum):
    """The words that describe one access in the argument table."""

    LANE_STRIDE = 0
    REDUCTION_STRIDE = 1
    ROW_STRIDE = 2
    SPLIT_STRIDE = 3
    OFFSET = 4  # in elements, from the start of the buffer
    BASE_INDEX = 5  # the index of the buffer's base address
    BYTE_OFFSET = 6  # of the buffer, from its base address


# The field that holds an access's stride along each single-axis level, in table order.
STRIDE_FIELDS = {
    Level.LANE: AccessField.LANE_STRIDE,
    Level.REDUCTION: AccessField.REDUCTION_STRIDE,
    Level.ROW: AccessField.ROW_STRIDE,
}

# The argument table is an array of 64-bit words. It holds, in order:
# - for each level, its size, block size and block count, and the table index of its axis list;
# - the store mode;
# - the fields of each access;
# - the loop's scalars;
# - for each outer level, its axis list: the rank, then each axis's size and strides.
LEVEL_WORDS = 4
STORE_MODE_INDEX = LEVEL_WORDS * len(Level)
FIRST_ACCESS_INDEX = STORE_MODE_INDEX + 1


@dataclass(frozen=True)
class LoopNest:
    """The `axes` of `loop` at each level, and the `block_sizes` that partition them into chunks.

    A level without axes has size 1, and a level without a block size is one block. Chunks that
    differ only in the reduction levels are the splits of one reduction. `split_strides` maps an
    access to its stride from one split to the next.
    """

    loop: Loop
    axes: Mapping[Level, tuple[Axis, ...]]
    block_sizes: Mapping[Level, int] = field(default_factory=dict)
    split_strides: Mapping[int, int] = field(default_factory=dict)

    def get_size(self, level: Level) -> int:
        """Return the number of iterations of `level`."""
        return count_iterations(self.axes.get(level, ()))

    def get_block_size(self, level: Level) -> int:
        """Return the number of iterations of `level` in one chunk."""
        return min(self.block_sizes.get(level, self.get_size(level)), self.get_size(level))

    def count_blocks(self, *levels: Level) -> int:
        """Return the product of the block counts of `levels`."""
        return math.prod(-(-self.get_size(level) // self.get_block_size(level)) for level in levels)

    @property
    def chunk_count(self) -> int:
        return self.count_blocks(*Level)

    @property
    def store_mode(self) -> StoreMode:
        """The store mode, which is non-temporal for contiguous results too large for the cache."""
        stored = [access for access, _ in self.loop.body.stores]
        if (
            _sum_buffer_bytes(self.loop.accesses) <= CPU.last_level_cache_bytes
            or _sum_buffer_bytes(self.loop.accesses[i] for i in stored)
            < CPU.last_level_cache_bytes // 4
            or self.get_strides(Level.LANE)[stored[0]] != 1
        ):
            return StoreMode.CACHED
        width = self.get_block_size(Level.LANE)
        if width % (LANE_BLOCK // 4) == 0 or width > STAGED_ELEMENTS // 2:
            return StoreMode.STREAMED
        are_rows_adjacent = self.get_strides(Level.ROW)[stored[0]] == width
        can_stage = are_rows_adjacent and self.loop.body.predicate is None
        return StoreMode.STAGED if can_stage else StoreMode.CACHED

    def get_strides(self, level: Level) -> tuple[int, ...]:
        """Return the stride of each access along the single-axis `level`.

        If `level` has no axis, any stride is valid, and 1 selects the most common kernel variant.
        """
        axes = self.axes.get(level)
        return axes[0].strides if axes else (1,) * len(self.loop.accesses)

    def classify_strides(self, level: Level) -> tuple[StrideKind, ...]:
        """Return the stride kind of each access along `level`."""
        is_large = is_large_loop(self.loop)
        return tuple(StrideKind.classify(stride, is_large) for stride in self.get_strides(level))

    def partition(self, chunk_elements: int, *levels: Level) -> "LoopNest":
        """Block `levels`, innermost first, so that a chunk has about `chunk_elements` elements."""
        block_sizes = dict(self.block_sizes)
        fixed_sizes = (self.get_block_size(level) for level in Level if level not in levels)
        remaining = chunk_elements // math.prod(fixed_sizes)
        for level in levels:
            multiple = LANE_BLOCK if level is Level.LANE else 1
            block_sizes[level] = round_up(max(remaining, 1), multiple)
            remaining //= min(block_sizes[level], self.get_size(level))
        return LoopNest(self.loop, self.axes, block_sizes, self.split_strides)

    def build_argument_table(self, locate: BufferLocator) -> list[int]:
        """Return the words of the argument table, with each buffer's location from `locate`."""
        words = [0] * STORE_MODE_INDEX + [self.store_mode]
        strides = [self.get_strides(level) for level in STRIDE_FIELDS]
        for access, (buffer, offset) in enumerate(self.loop.accesses):
            words += [level_strides[access] for level_strides in strides]
            words += [self.split_strides.get(access, 0), offset]
            words += locate(buffer) if buffer else (0, 0)
        words += [int.from_bytes(bits, "little") for bits in self.loop.scalars]
        for level in Level:
            sizes = self.get_size(level), self.get_block_size(level), self.count_blocks(level)
            words[LEVEL_WORDS * level : LEVEL_WORDS * (level + 1)] = *sizes, len(words)
            if level in (Level.OUTER, Level.REDUCTION_OUTER):
                axes = self.axes.get(level, ())
                words.append(len(axes))
                for axis in reversed(axes):
                    words += [axis.size, *axis.strides]
        return [word % 2**64 for word in words]


def is_large_loop(loop: Loop) -> bool:
    """Return whether `loop` does enough work to justify a kernel specialized for its shape."""
    return loop.in_row_tile or loop.iteration_count >= CPU.min_specialized_iterations


def _sum_buffer_bytes(accesses: Iterable[Access]) -> int:
    return sum(buffer.nbytes for buffer in {buffer for buffer, _ in accesses} if buffer)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def exclude_axes(axes: Iterable[Axis], *excluded: Axis | None) -> tuple[Axis, ...]:
    """Return `axes` without `excluded`. Axes are compared by identity, since two may be equal."""
    return tuple(axis for axis in axes if not any(axis is other for other in excluded))


def as_axis_tuple(axis: Axis | None) -> tuple[Axis, ...]:
    return (axis,) if axis else ()
