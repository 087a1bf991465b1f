"""The leases of all owners in order of last use, and the eviction of the expired ones."""

import asyncio
import copy
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from opserve_service.fair_share import FairShare
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import AnyBlock, BlockOwner, ResidentTensor
from opserve_service.store.quota import ENTRY_OVERHEAD_BYTES

# A lease lasts for this many ticks, and a suspension of the service counts as at most one. More
# ticks make expiry more precise, and wake the event loop more often.
_TICKS_PER_LEASE = 40


@dataclass(eq=False, slots=True)
class Lease:
    """The `tensor` that `owner` keeps as `ref`. `on_evict(ref)` deletes it."""

    ref: str
    owner: str
    keep_id: str
    tensor: ResidentTensor[AnyBlock]
    on_evict: Callable[[str], None]
    # The sequence number of the last use.
    last_use: int = 0

    @property
    def location(self) -> BlockOwner | None:
        """The GPU or Ray node that stores the tensor, or None for the arena."""
        block = self.tensor.block
        return None if isinstance(block, Block) else block.owner

    @property
    def arena_bytes(self) -> int:
        block = self.tensor.block
        return block.charged_bytes if isinstance(block, Block) else 0

    @property
    def quota_bytes(self) -> int:
        """The kept quota that the tensor uses. Memory outside the arena is not charged."""
        block = self.tensor.block
        return ENTRY_OVERHEAD_BYTES + (block.nbytes if isinstance(block, Block) else 0)


class LeaseTable:
    """Orders the leases at each location by last use. One expires after `lease_seconds` unused."""

    def __init__(self, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._leases_by_location: dict[BlockOwner | None, OrderedDict[Lease, None]] = {}
        self._sequence = itertools.count(1)
        # The sequence number at each recent tick. A lease last used before the first has expired.
        self._ticks = deque([0] * (_TICKS_PER_LEASE + 1), _TICKS_PER_LEASE + 1)

    async def run_clock(self) -> None:
        """Advance the time by which leases expire, until cancelled."""
        while True:
            await asyncio.sleep(self.lease_seconds / _TICKS_PER_LEASE)
            self._ticks.append(next(self._sequence))

    def add_lease(self, lease: Lease) -> None:
        if (location := lease.location) not in self._leases_by_location:
            self._leases_by_location[location] = OrderedDict()
        self._leases_by_location[location][lease] = None
        lease.last_use = next(self._sequence)

    def renew_lease(self, lease: Lease) -> None:
        self._leases_by_location[lease.location].move_to_end(lease)
        lease.last_use = next(self._sequence)

    def remove_lease(self, lease: Lease) -> None:
        leases = self._leases_by_location[location := lease.location]
        del leases[lease]
        if not leases:
            del self._leases_by_location[location]

    def reclaim_quota(self, share: FairShare, owner: str, nbytes: int) -> None:
        """Evict expired tensors if that makes `nbytes` of the kept `share` available to `owner`.

        Those outside the arena go last, since they free little quota.
        """
        devices = filter(None, self._leases_by_location)
        candidates = itertools.chain(self._iterate_expired([None]), self._iterate_expired(devices))
        _evict_for_share(share, owner, nbytes, candidates, attrgetter("quota_bytes"))

    def reclaim_arena_memory(self, memory: MemoryAccount, nbytes: int) -> None:
        """Evict expired tensors if that makes `nbytes` of `memory` available."""
        share, owner, get_bytes = memory.arena.share, memory.owner, attrgetter("arena_bytes")
        # An eviction frees nothing while a request or another lease references the same block.
        # A variable for the iterator would be such a reference.
        while nbytes > memory.available_bytes:
            if not _evict_for_share(share, owner, nbytes, self._iterate_expired([None]), get_bytes):
                return

    def reclaim_device_memory(self, location: BlockOwner, nbytes: int, owner: str | None) -> bool:
        """Evict expired tensors at `location` until `nbytes` are freed, or none remains.

        Only those of `owner` are evicted, unless it is None. Return whether any was evicted.
        """
        victims = []
        for lease in self._iterate_expired([location]):
            if owner in (None, lease.owner):
                victims.append(lease)
                if (nbytes := nbytes - lease.tensor.block.nbytes) <= 0:
                    break
        for lease in victims:
            lease.on_evict(lease.ref)
        return bool(victims)

    def _iterate_expired(self, locations: Iterable[BlockOwner | None]) -> Iterator[Lease]:
        """Return the expired leases at `locations`, least recently used first."""
        queues = (self._leases_by_location.get(location, ()) for location in locations)
        leases = heapq.merge(*queues, key=attrgetter("last_use"))
        return itertools.takewhile(lambda lease: lease.last_use < self._ticks[0], leases)


def _evict_for_share(
    share: FairShare,
    owner: str,
    nbytes: int,
    candidates: Iterable[Lease],
    get_bytes: Callable[[Lease], int],
) -> bool:
    """Evict the first `candidates` that make `nbytes` of `share` available to `owner`.

    Each frees `get_bytes(lease)`. Return False, and evict nothing, if they do not suffice.
    """
    if nbytes > share.get_limit(owner):
        return False
    projected_share, victims = copy.deepcopy(share), []
    for lease in candidates:
        previous_bytes = projected_share.get_available(owner)
        projected_share.add_usage(lease.owner, -get_bytes(lease))
        available_bytes = projected_share.get_available(owner)
        if available_bytes == previous_bytes and not (lease.owner == owner and get_bytes(lease)):
            projected_share.add_usage(lease.owner, get_bytes(lease))
            continue
        victims.append(lease)
        if available_bytes >= nbytes:
            for victim in victims:
                victim.on_evict(victim.ref)
            return True
    return False
