"""Admission control, which divides the queue and the event loop among owners."""

import asyncio
from collections import defaultdict
from collections.abc import Collection

from opserve_core.errors import BusyError
from opserve_service.fair_share import FairShare

# How many queued requests of one owner can start in one iteration of the event loop. A larger batch
# shares more system calls, and delays the other owners for longer.
_MAX_BATCH_SIZE = 8


class AdmissionControl:
    """Admits the requests of `owners`, whose slots in the queue `queue_share` accounts for."""

    def __init__(self, queue_share: FairShare, owners: Collection[str]) -> None:
        self._queue_share, self._has_several_owners = queue_share, len(owners) > 1
        self._queued_gates = {owner: asyncio.Semaphore(_MAX_BATCH_SIZE) for owner in owners}
        self._unqueued_gates = defaultdict[str | None, asyncio.Semaphore](asyncio.Semaphore)

    def acquire_slot(self, owner: str) -> bool:
        """Give `owner` a slot, or raise `BusyError`. Return whether to call `pace_queued`."""
        active_count = self._queue_share.get_used(owner)
        if not self._queue_share.get_available(owner):
            message = f"{active_count} requests are in progress, and this owner has no free slot"
            raise BusyError("queue_full", f"{message}; try again")
        self._queue_share.add_usage(owner, 1)
        return self._has_several_owners and active_count >= _MAX_BATCH_SIZE

    def release_slot(self, owner: str) -> None:
        self._queue_share.add_usage(owner, -1)

    async def pace_queued(self, owner: str) -> None:
        """Wait for an iteration of the event loop in which the batch of `owner` is not full."""
        async with self._queued_gates[owner]:
            await asyncio.sleep(0)

    async def pace_unqueued(self, owner: str | None) -> None:
        """Wait for an iteration of the event loop in which `owner` starts no other such request.

        A route that takes no slot is never rejected, and a listing can take milliseconds. `owner`
        is None for a request without a key.
        """
        async with self._unqueued_gates[owner]:
            await asyncio.sleep(0)
