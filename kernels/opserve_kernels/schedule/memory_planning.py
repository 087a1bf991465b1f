"""Memory planning: the lifetimes of temporary buffers, and their offsets in the workspace."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opserve_core.ir.budget import iterate_with_budget
from opserve_kernels.allocator import OffsetAllocator
from opserve_kernels.loop_ir.loops import Buffer


class BufferLocation(NamedTuple):
    """The index of one of a program's base addresses, and an offset from it."""

    base_index: int
    byte_offset: int


type BufferLocator = Callable[[Buffer], BufferLocation]


@dataclass(frozen=True)
class RepeatedUses:
    """The buffer uses of a loop body, which runs any number of times."""

    uses: Sequence["BufferUse"]


# The buffers that one task accesses, or the uses within a loop. The branches of a conditional are
# listed one after the other, so a buffer that only one of them uses is dead in the other.
type BufferUse = Sequence[Buffer] | RepeatedUses


class MemoryPlan(NamedTuple):
    """The location of every buffer, and the size of the workspace that holds the temporaries."""

    locations: dict[Buffer, BufferLocation]
    workspace_bytes: int


def plan_memory(external_buffers: Sequence[Buffer], uses: Sequence[BufferUse]) -> MemoryPlan:
    """Return a location for each buffer in `uses`, which are in program order.

    Each of `external_buffers` has its own base address. The others are allocated in the workspace,
    whose base address follows those, and share memory where their lifetimes do not overlap.
    """
    locations = {buffer: BufferLocation(index, 0) for index, buffer in enumerate(external_buffers)}
    starting: dict[int, list[Buffer]] = defaultdict(list)
    ending: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first_use, last_use) in _compute_lifetimes(uses).items():
        if buffer not in locations:
            starting[first_use].append(buffer)
            ending[last_use].append(buffer)

    allocator, workspace_bytes = OffsetAllocator(), 0
    for position in sorted(starting.keys() | ending.keys()):
        for buffer in iterate_with_budget(starting[position]):
            offset = allocator.allocate(buffer.nbytes)
            locations[buffer] = BufferLocation(len(external_buffers), offset)
        workspace_bytes = max(workspace_bytes, allocator.end_offset)
        for buffer in iterate_with_budget(ending[position]):
            allocator.free(locations[buffer].byte_offset, buffer.nbytes)
    return MemoryPlan(locations, workspace_bytes)


def _compute_lifetimes(uses: Sequence[BufferUse]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and last position, in the flattened `uses`, at which each buffer is live.

    A buffer that is used both inside and outside a loop is live throughout that loop, because it
    must survive the next iteration. One that is used only inside is written before it is read in
    each iteration, so it needs no extension.
    """
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    loop_spans: list[tuple[int, int]] = []
    _record_uses(uses, 0, lifetimes, loop_spans)
    for loop_start, loop_end in loop_spans:
        for buffer, (first_use, last_use) in iterate_with_budget(lifetimes.items()):
            if first_use < loop_start <= last_use or first_use <= loop_end < last_use:
                lifetimes[buffer] = min(first_use, loop_start), max(last_use, loop_end)
    return lifetimes


def _record_uses(
    uses: Sequence[BufferUse],
    position: int,
    lifetimes: dict[Buffer, tuple[int, int]],
    loop_spans: list[tuple[int, int]],
) -> int:
    """Add `uses`, from `position` on, to `lifetimes` and `loop_spans`. Return the next position."""
    for use in iterate_with_budget(uses):
        if isinstance(use, RepeatedUses):
            loop_start, position = position, _record_uses(use.uses, position, lifetimes, loop_spans)
            loop_spans.append((loop_start, position - 1))
            continue
        for buffer in use:
            lifetimes[buffer] = lifetimes.get(buffer, (position,))[0], position
        position += 1
    return position
