"""The shared-memory arena that stores tensors. The API process owns it, and workers map it.

The arena is one sparse anonymous file, so it uses no space in /dev/shm and cannot outlive a crash.
Pages stay mapped after first use, because faulting in new pages takes longer than most kernels.
"""

import asyncio
import ctypes
import gc
import mmap
import os
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_core.errors import BusyError, LimitError
from opserve_core.system import format_bytes
from opserve_kernels.allocator import OffsetAllocator, align_size
from opserve_service.fair_share import FairShare

# Copying a block of up to this size is faster than pinning it.
_MAX_COPY_BYTES = 1 << 14
# Pages return to the operating system after they are unused for one to two such intervals.
_TRIM_INTERVAL_SECONDS = 15
# The shared address space is this many times the limit, for fragmentation and for the ranges of
# bytes that have not arrived. Unused address space takes no memory.
_ADDRESS_SPACE_FACTOR = 6
_MFD_CLOEXEC = 1


def check_memory_limit(
    nbytes: int, subject: str, limit_bytes: int, limit_owner: str = "the service"
) -> None:
    """Raise `LimitError` if `nbytes` exceeds `limit_bytes`, so that a retry cannot succeed.

    In the message, `subject` names what needs the memory and `limit_owner` what has the limit.
    """
    if nbytes > limit_bytes:
        raise LimitError(
            "too_large",
            f"{subject} would take {format_bytes(nbytes)} of memory, "
            f"and {limit_owner}'s limit is {format_bytes(limit_bytes)}",
        )


class _PinnedArray(np.ndarray[Any, Any]):
    """A view of the bytes of `block` that keeps the block alive."""

    block: "Block"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Block:
    """An allocated range of the arena, freed when this object is garbage-collected.

    Until then, `charged_bytes` count against `account`.
    """

    account: "MemoryAccount"
    offset: int
    nbytes: int
    charged_bytes: int = 0

    @property
    def bytes(self) -> memoryview:
        """A writable view of the range, valid only while this block is alive."""
        return self.account.arena.bytes[self.offset : self.offset + self.nbytes]

    def pin_bytes(self) -> memoryview:
        """Return the contents in a view that stays valid without another reference to the block."""
        if self.nbytes <= _MAX_COPY_BYTES:
            return memoryview(self.bytes.tobytes())
        array = np.frombuffer(self.bytes, np.uint8).view(_PinnedArray)
        array.block = self
        return array.data

    def __del__(self) -> None:
        if self.nbytes:
            self.account.arena.pending_frees.append(
                (self.account, self.offset, self.nbytes, self.charged_bytes)
            )


class MemoryAccount:
    """Allocates blocks of `arena`, and charges them to the share of `owner`.

    `limit_bytes` is the most that the owner can use, when no other owner uses anything.
    """

    def __init__(self, arena: "Arena", owner: str) -> None:
        self.arena, self.owner, self._share = arena, owner, arena.share
        self.limit_bytes = self._share.get_limit(owner)
        # What an error message calls the holder of `limit_bytes`.
        self.limit_owner = "the service" if self.limit_bytes == arena.limit_bytes else "this owner"

    @property
    def available_bytes(self) -> int:
        """The bytes that the owner can allocate now, without an eviction."""
        self.arena.apply_pending_frees()
        return self._share.get_available(self.owner)

    def check_size(self, nbytes: int, subject: str) -> None:
        """Raise `LimitError`, naming `subject`, if `nbytes` exceeds `limit_bytes`."""
        check_memory_limit(nbytes, subject, self.limit_bytes, self.limit_owner)

    def allocate(self, sizes: Sequence[int]) -> list[Block]:
        """Return one block for each of `sizes`, or raise without allocating any."""
        aligned_sizes = list(map(align_size, sizes))
        total_bytes = sum(aligned_sizes)
        if total_bytes > self.available_bytes:
            self.reclaim_memory(total_bytes)
        blocks = self.arena.create_blocks(self, sizes)
        for block, charged_bytes in zip(blocks, aligned_sizes, strict=True):
            block.charged_bytes = charged_bytes
        self._share.add_usage(self.owner, total_bytes)
        return blocks

    def reclaim_memory(self, nbytes: int) -> None:
        """Evict caches and collect garbage until `nbytes` are available, or raise `BusyError`."""
        self.check_size(nbytes, "the request")
        self.arena.evict_caches(self.owner, nbytes)
        if nbytes > self.available_bytes:
            self.arena.collect_garbage()
        if nbytes > (available_bytes := self.available_bytes):
            raise BusyError(
                "busy",
                f"the request needs {format_bytes(nbytes)} of memory, and "
                f"{format_bytes(available_bytes)} of {format_bytes(self.limit_bytes)} is "
                "available; try again",
            )


class Arena:
    """Shared memory of `limit_bytes`, which each of `owners` allocates through `accounts`.

    `owner_limits` has the limits of individual owners. Allocate only on the event loop's thread; a
    block may be garbage-collected on any thread. `evict_caches(owner, nbytes)` is called when an
    allocation does not fit, and should free blocks until `nbytes` are available to `owner`.
    """

    def __init__(
        self,
        limit_bytes: int,
        owners: Collection[str],
        owner_limits: Mapping[str, int] | None = None,
    ) -> None:
        self.limit_bytes, self.share = limit_bytes, FairShare(limit_bytes, owners, owner_limits)
        self.accounts = {owner: MemoryAccount(self, owner) for owner in owners}
        # The address space has one region that all owners use, and then a private one for each,
        # which it uses only if fragmentation leaves no range in the first.
        self._shared_end = _align_to_page(_ADDRESS_SPACE_FACTOR * limit_bytes)
        self._private_bytes = _align_to_page(limit_bytes // len(owners))
        self._private_regions = {
            owner: (self._shared_end + index * self._private_bytes, OffsetAllocator())
            for index, owner in enumerate(owners)
        }
        capacity = self._shared_end + len(owners) * self._private_bytes
        self.descriptor = _create_anonymous_file()
        os.ftruncate(self.descriptor, capacity)
        self._mapping = mmap.mmap(self.descriptor, capacity)
        self.bytes = memoryview(self._mapping)
        # The account, offset, size and charged bytes of each garbage-collected block.
        self.pending_frees: deque[tuple[MemoryAccount, int, int, int]] = deque()
        self.evict_caches: Callable[[str, int], None] = lambda owner, nbytes: None
        # Returns the uncharged ranges of blocks, whose pages may be resident from an earlier use.
        self.pop_unwritten_ranges: Callable[[], list[tuple[int, int]]] = list
        self._allocator = OffsetAllocator()
        self._has_collected_garbage = False
        # The end of the range that may have resident pages, and the highest allocated offset
        # since the last trim.
        self._resident_end = self._high_water_mark = 0

    @property
    def used_bytes(self) -> int:
        self.apply_pending_frees()
        return self.share.total_used

    def create_blocks(self, account: MemoryAccount, sizes: Sequence[int]) -> list[Block]:
        """Return an uncharged block of `account` for each of `sizes`, or raise `BusyError`."""
        allocator, blocks = self._allocator, []
        for nbytes in sizes:
            offset = nbytes and allocator.allocate(nbytes)
            if allocator.end_offset > self._shared_end:
                allocator.free(offset, nbytes)
                offset = self._allocate_private_range(account.owner, nbytes)
            blocks.append(Block(account, offset, nbytes))
        if (end := allocator.end_offset) > self._high_water_mark:
            self._high_water_mark, self._resident_end = end, max(self._resident_end, end)
        if self._resident_end > self.limit_bytes:
            self._release_pages(allocator.get_free_ranges(self._resident_end))
            self._release_pages(self.pop_unwritten_ranges())
            self._resident_end = self._high_water_mark = end
        return blocks

    def apply_pending_frees(self) -> None:
        """Make the ranges and the charges of all garbage-collected blocks available again."""
        while self.pending_frees:
            account, offset, nbytes, charged_bytes = self.pending_frees.popleft()
            self.share.add_usage(account.owner, -charged_bytes)
            if offset < self._shared_end:
                self._allocator.free(offset, nbytes)
            else:
                start, allocator = self._private_regions[account.owner]
                allocator.free(offset - start, nbytes)
                self._release_pages([(offset, offset + nbytes)])

    def collect_garbage(self) -> None:
        """Free the blocks that only reference cycles hold, such as a failed request's traceback.

        A collection blocks the event loop, so at most one runs in each trim interval.
        """
        if not self._has_collected_garbage:
            self._has_collected_garbage = True
            gc.collect()

    async def run_trim_loop(self) -> None:
        """Periodically return unused pages to the operating system, until cancelled."""
        while True:
            await asyncio.sleep(_TRIM_INTERVAL_SECONDS)
            self._has_collected_garbage = False
            self.apply_pending_frees()
            self._release_pages([(self._high_water_mark, self._resident_end)])
            self._resident_end, self._high_water_mark = (
                self._high_water_mark,
                self._allocator.end_offset,
            )

    def _release_pages(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Return the whole pages within each `(start, end)` of `ranges` to the operating system."""
        for start, end in ranges:
            start, end = _align_to_page(start), end - end % mmap.PAGESIZE
            if start < end and hasattr(mmap, "MADV_REMOVE"):
                self._mapping.madvise(mmap.MADV_REMOVE, start, end - start)

    def _allocate_private_range(self, owner: str, nbytes: int) -> int:
        """Return the offset of `nbytes` in the private region of `owner`, or raise `BusyError`."""
        start, allocator = self._private_regions[owner]
        offset = allocator.allocate(nbytes)
        if allocator.end_offset > self._private_bytes:
            allocator.free(offset, nbytes)
            message = f"no contiguous range of {format_bytes(nbytes)} of memory is free; try again"
            raise BusyError("busy", message)
        return start + offset


def _align_to_page(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


def _create_anonymous_file() -> int:
    """Return the descriptor of a new file that has no path.

    This calls the C library, because portable builds of Python omit `os.memfd_create`.
    """
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (descriptor := int(memfd_create(b"opserve", _MFD_CLOEXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
