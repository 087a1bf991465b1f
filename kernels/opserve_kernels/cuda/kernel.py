"""The base class of GPU kernels, the assembly of their source, and their launch arguments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import ClassVar

from opserve_kernels.cost_model import estimate_cost
from opserve_kernels.loop_ir.instructions import Body
from opserve_kernels.loop_ir.loops import Axis, Loop, count_iterations
from opserve_kernels.schedule.memory_planning import BufferLocator

BLOCK_THREADS, WARP_THREADS = 256, 32
# About as many threads as the largest GPUs run at once. It does not depend on the device, so that
# the order of a sum's terms does not either.
SATURATING_THREADS = 1 << 18
# Unrolling a body with more estimated instructions than this costs registers and gains nothing.
MAX_UNROLLED_COST = 32
# The index of the first pointer in `ArgumentTable`, after `first_block`.
FIRST_POINTER_WORD = 1
# Smaller indices are computed in 32 bits. The margin is for a block that extends past the end.
INT32_INDEX_LIMIT = 1 << 30
# The `AxisGroup` fields of `ArgumentTable`, in order.
_AXIS_GROUPS = ("parallel", "rows", "columns", "reduction")


@dataclass(frozen=True)
class Kernel:
    """The loop `body` and the schedule choices that a kernel's code depends on.

    Each subclass names a CUDA `template`, and generates the code that the template uses.
    """

    body: Body
    template: ClassVar[str]

    def get_constants(self) -> Mapping[str, int]:
        """Return the template's compile-time constants, by name."""
        raise NotImplementedError

    def generate_definitions(self) -> Iterator[str]:
        """Yield the source of each type and device function that the template uses."""
        raise NotImplementedError

    @property
    def is_expensive(self) -> bool:
        """Whether the body has too many instructions to unroll."""
        return estimate_cost(self.body.instructions) > MAX_UNROLLED_COST


@dataclass(frozen=True)
class KernelVariant:
    """A kernel with one layout of its `ArgumentTable`: everything that determines its source."""

    kernel: Kernel
    array_lengths: tuple[tuple[str, int], ...]
    parameter_names: tuple[str, ...]
    index_bits: int

    def generate_source(self) -> str:
        """Return the complete CUDA source."""
        constants = {
            "BLOCK_THREADS": BLOCK_THREADS,
            **dict(self.array_lengths),
            **self.kernel.get_constants(),
        }
        return "\n\n".join(
            [
                "\n".join(f"constexpr int {name} = {n:d};" for name, n in constants.items()),
                f"#define INDEX i{self.index_bits}",
                f"#define PARAMETER_NAMES {', '.join(self.parameter_names) or 'unused'}",
                _read_source("common.cuh"),
                *self.kernel.generate_definitions(),
                _read_source(self.kernel.template),
            ]
        )


def _read_source(relative_path: str) -> str:
    return files("opserve_kernels.cuda").joinpath(relative_path).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    """A launch of `kernel` over `loop`, with `block_count` blocks.

    The template reads the other fields from its `ArgumentTable`: the axes of each of
    `axis_groups`, the run-time integers in `parameters` under their keys, and `extra_strides`,
    which is one more stride by access, between vector lanes or between splits of a reduction.
    """

    kernel: Kernel
    loop: Loop
    block_count: int
    axis_groups: Mapping[str, Sequence[Axis]]
    parameters: Mapping[str, int] = field(default_factory=dict)
    extra_strides: Mapping[int, int] = field(default_factory=dict)

    @property
    def variant(self) -> KernelVariant:
        array_lengths = {
            "ACCESS_COUNT": len(self.loop.accesses),
            "SCALAR_COUNT": len(self._scalar_words),
            **{f"{group.upper()}_RANK": len(self._get_axes(group)) for group in _AXIS_GROUPS},
        }
        return KernelVariant(
            self.kernel, tuple(array_lengths.items()), tuple(self.parameters), self._index_bits
        )

    def build_argument_table(
        self, locate: BufferLocator, flag_index: int
    ) -> tuple[list[int], list[int]]:
        """Return the words of `ArgumentTable`, and the index of each pointer's base address.

        A pointer's word is an offset from that base, as `locate` returns it. The first pointer is
        to NaN flag `flag_index`, whose base address is the last.
        """
        accesses = self.loop.accesses
        locations = [locate(buffer) if buffer else (0, 0) for buffer, _ in accesses]
        base_indices, byte_offsets = zip((-1, 4 * flag_index), *locations, strict=True)
        words = [0, *byte_offsets, *(offset for _, offset in accesses)]
        words += [self.extra_strides.get(access, 0) for access in range(len(accesses))]
        words += [*self._scalar_words, *(self.parameters.values() or [0])]
        index_bits = self._index_bits
        for group in _AXIS_GROUPS:
            words.append(count_iterations(self._get_axes(group)))
            for size, strides in self._get_axes(group):
                # Division by `size` as a multiplication and a shift (Granlund and Montgomery).
                shift = (size - 1).bit_length()
                multiplier = (((1 << shift) - size) << index_bits) // size + 1
                words += [size, multiplier, shift, *strides]
        return [word % 2**64 for word in words], list(base_indices)

    @property
    def _index_bits(self) -> int:
        """32 if every count and offset is below `INT32_INDEX_LIMIT`, and otherwise 64."""
        axes = self.loop.parallel_axes + self.loop.reduction_axes
        split_count = self.parameters.get("split_count", 1)
        max_offsets = (
            abs(offset)
            + abs(self.extra_strides.get(access, 0)) * split_count
            + sum(size * abs(strides[access]) for size, strides in axes)
            for access, (_, offset) in enumerate(self.loop.accesses)
        )
        group_sizes = map(count_iterations, self.axis_groups.values())
        largest = max(self.block_count, *group_sizes, *self.parameters.values(), *max_offsets)
        return 32 if largest < INT32_INDEX_LIMIT else 64

    @property
    def _scalar_words(self) -> list[int]:
        return [int.from_bytes(bits, "little") for bits in self.loop.scalars] or [0]

    def _get_axes(self, group: str) -> Sequence[Axis]:
        """Return the axes of `group`, or one of size 1, since C++ has no empty arrays."""
        return self.axis_groups.get(group) or [Axis(1, (0,) * len(self.loop.accesses))]


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int, limit: int) -> int:
    """Return the smallest power of two that is at least `value`, but no more than `limit`."""
    return min(1 << (max(value, 1) - 1).bit_length(), limit)
