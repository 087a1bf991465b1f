"""Bookkeeping for the blocks that a GPU or a Ray node stores on behalf of the API process.

The API process assigns each block an integer key with a `RemoteBlockTracker`, and the owner stores
its memory under that key in a `RemoteBlockStore`. A key identifies either a kept output, which
exists only on the owner, or a cached copy of a block that exists elsewhere, which may be evicted.
"""

import asyncio
import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from opserve_core.errors import NotFoundError
from opserve_service.memory.arena import Block
from opserve_service.memory.tensors import AnyBlock, BlockOwner, DeviceBlock


def get_returned_sizes(
    output_sizes: Sequence[int], keep: bool, max_returned_bytes: int
) -> list[int]:
    """Return `output_sizes`, with 0 for each output that stays on its owner.

    With `keep`, those larger than `max_returned_bytes` stay. All others return to the arena.
    """
    return [0 if keep and nbytes > max_returned_bytes else nbytes for nbytes in output_sizes]


class RemoteBlockTracker:
    """The API side: assigns keys to the blocks that `owner` stores, and frees unreferenced ones.

    `send_frees` is called with their keys on the event loop, within `free_delay_seconds`.
    """

    def __init__(
        self,
        owner: BlockOwner,
        send_frees: Callable[[list[int]], object],
        free_delay_seconds: float = 0,
    ) -> None:
        self._owner, self._send_frees = owner, send_frees
        self._free_delay_seconds = free_delay_seconds
        self._copies = weakref.WeakKeyDictionary[AnyBlock, DeviceBlock]()
        self._key_counter = itertools.count()
        self._pending_frees: deque[int] = deque()
        self._loop = asyncio.get_running_loop()

    def create_outputs(
        self, output_sizes: Sequence[int], arena_blocks: Sequence[Block]
    ) -> list[AnyBlock]:
        """Return the block that each output of `output_sizes` bytes will be written to.

        That is its entry in `arena_blocks`, or a new remote block if `get_returned_sizes` gave 0.
        """
        return [
            block if block.nbytes == nbytes else self._create_block(nbytes)
            for nbytes, block in zip(output_sizes, arena_blocks, strict=True)
        ]

    def owns_block(self, block: AnyBlock) -> bool:
        """Return whether `block` is an output that the owner kept."""
        return isinstance(block, DeviceBlock) and block.owner is self._owner

    def has_copy(self, block: AnyBlock) -> bool:
        """Return whether `block` was sent to the owner, which may since have evicted the copy."""
        return block in self._copies

    def get_copy_key(self, block: AnyBlock) -> int:
        """Return the key under which the owner may cache a copy of `block` for its lifetime."""
        if block not in self._copies:
            self._copies[block] = self._create_block(block.nbytes)
        return self._copies[block].key

    def flush_frees(self) -> None:
        """Send the keys of all collected blocks now."""
        if keys := [self._pending_frees.popleft() for _ in range(len(self._pending_frees))]:
            self._send_frees(keys)

    def _create_block(self, nbytes: int) -> DeviceBlock:
        """Return a block of `nbytes` with a new key, which is freed when the block is collected."""
        block = DeviceBlock(self._owner, next(self._key_counter), nbytes)
        weakref.finalize(block, self._schedule_free, block.key)
        return block

    def _schedule_free(self, key: int) -> None:
        """Queue `key` for the next flush. The garbage collector calls this on any thread."""
        self._pending_frees.append(key)
        with contextlib.suppress(RuntimeError):  # The event loop is closed.
            self._loop.call_soon_threadsafe(
                self._loop.call_later, self._free_delay_seconds, self.flush_frees
            )


class RemoteBlockStore[T]:
    """The owner's side: kept outputs and cached copies by key. `T` is its type of memory."""

    def __init__(self) -> None:
        self._kept_outputs: dict[int, T] = {}
        self._copies: dict[int, T] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._kept_outputs or key in self._copies

    def get_block(self, key: int) -> T:
        """Return the memory of `key`. Raise `NotFoundError` if it was lost in a restart."""
        if key not in self:
            raise NotFoundError(
                "tensor_lost", "an input tensor was lost when the worker that stored it restarted"
            )
        return self._kept_outputs[key] if key in self._kept_outputs else self._copies[key]

    def keep_output(self, key: int, block: T) -> None:
        """Store `block` under `key` until it is freed."""
        self._kept_outputs[key] = block

    def cache_copy(self, key: int, block: T) -> T:
        """Cache `block` under `key` and return it, or the copy that a concurrent job cached."""
        return self._copies.setdefault(key, block)

    def evict_copies(self) -> None:
        """Drop all cached copies. Running jobs retain those that they use."""
        self._copies.clear()

    def free_blocks(self, keys: Iterable[int]) -> None:
        """Drop the memory of `keys`, ignoring unknown ones."""
        for key in keys:
            self._copies.pop(key, None)
            self._kept_outputs.pop(key, None)
