"""Accounts for request bodies that are still arriving, so that absent bytes take no memory."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

from opserve_core.errors import BusyError
from opserve_kernels.allocator import align_size
from opserve_service.fair_share import FairShare
from opserve_service.memory.arena import Arena, Block, MemoryAccount

# The ranges that are reserved for incoming bytes total at most this many times the arena's limit.
_RESERVED_RANGE_FACTOR = 2
# A body is charged in advance for at most this many times the bytes that it has received. A larger
# factor ends contention sooner, and lets a slow client hold more memory.
_MAX_ADVANCE_FACTOR = 8


class IncomingBodies:
    """The bodies that are arriving in `arena`, and their owners' shares of its address space."""

    def __init__(self, arena: Arena) -> None:
        self.address_share = FairShare(_RESERVED_RANGE_FACTOR * arena.limit_bytes, arena.accounts)
        self.bodies: set[IncomingBody] = set()
        arena.pop_unwritten_ranges = lambda: [
            unwritten for body in self.bodies for unwritten in body.pop_unwritten_ranges()
        ]

    def transfer_memory(self, nbytes: int) -> None:
        """Charge up to `nbytes`, which a rejected body has freed, to the most advanced body.

        Otherwise, clients that retry could keep filling the memory before any of them finishes.
        """
        if self.bodies:
            max(self.bodies, key=lambda body: body.received_bytes).charge_in_advance(nbytes)


class IncomingBody:
    """Charges `memory` for a body of `incoming` as it arrives, within a `with` block.

    `required_bytes` is the memory that its request needs once the body is complete.
    """

    def __init__(
        self, incoming: IncomingBodies, memory: MemoryAccount, required_bytes: int
    ) -> None:
        self._incoming, self._memory, self._required_bytes = incoming, memory, required_bytes
        self.received_bytes = self._charged_bytes = self._reserved_bytes = 0
        self._blocks: Sequence[Block] = ()
        self._has_stale_pages = False

    def __enter__(self) -> Self:
        self._incoming.bodies.add(self)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Refund the charge. Without an error, the reserved blocks are then charged in full."""
        self._incoming.bodies.discard(self)
        self._incoming.address_share.add_usage(self._memory.owner, -self._reserved_bytes)
        if error is None:
            self.charge_up_to(sum(align_size(block.nbytes) for block in self._blocks))
            for block in self._blocks:
                block.charged_bytes = align_size(block.nbytes)
                self._charged_bytes -= block.charged_bytes
        self._blocks = ()
        self._add_charge(-self._charged_bytes)

    def can_reserve(self, remaining_bytes: int) -> bool:
        """Return whether there is address space for `remaining_bytes` that have not arrived."""
        return remaining_bytes <= self._incoming.address_share.get_available(self._memory.owner)

    def reserve_blocks(self, sizes: Sequence[int]) -> list[Block]:
        """Return an uncharged block for each of `sizes`, once `can_reserve` is true.

        Fill them in order, and call `add_received_bytes` for all that is written.
        """
        self._blocks = blocks = self._memory.arena.create_blocks(self._memory, sizes)
        self._has_stale_pages = True
        self._reserved_bytes = max(sum(sizes) - self.received_bytes, 0)
        self._incoming.address_share.add_usage(self._memory.owner, self._reserved_bytes)
        return blocks

    def add_received_bytes(self, nbytes: int) -> None:
        """Charge for `nbytes` more of the body, or raise as `charge_up_to` does."""
        self.received_bytes += nbytes
        self.charge_up_to(self.received_bytes)

    def charge_up_to(self, total_bytes: int) -> None:
        """Raise the charge to `total_bytes`. If they do not fit, refund it all and raise."""
        nbytes, memory = total_bytes - self._charged_bytes, self._memory
        if nbytes <= 0:
            return
        if nbytes > memory.available_bytes:
            # The refund is immediate, so that the other bodies do not fail in the same iteration
            # of the event loop.
            freed_bytes, nbytes = self._charged_bytes, total_bytes
            self._add_charge(-freed_bytes)
            try:
                memory.reclaim_memory(total_bytes)
            except BusyError:
                self._incoming.bodies.discard(self)
                self._incoming.transfer_memory(freed_bytes)
                raise
        self._add_charge(nbytes)

    def charge_in_advance(self, max_bytes: int) -> None:
        """Charge for up to `max_bytes` of the memory that the request has yet to use."""
        max_charge = min(self._required_bytes, _MAX_ADVANCE_FACTOR * self.received_bytes)
        nbytes = min(max_bytes, max_charge - self._charged_bytes, self._memory.available_bytes)
        self._add_charge(max(nbytes, 0))

    def pop_unwritten_ranges(self) -> list[tuple[int, int]]:
        """Return the (start, end) offsets of the bytes that have not arrived, on the first call."""
        ranges, written_bytes = [], self.received_bytes
        for block in self._blocks if self._has_stale_pages else ():
            ranges.append((block.offset + max(written_bytes, 0), block.offset + block.nbytes))
            written_bytes -= block.nbytes
        self._has_stale_pages = False
        return ranges

    def _add_charge(self, nbytes: int) -> None:
        self._charged_bytes += nbytes
        self._memory.arena.share.add_usage(self._memory.owner, nbytes)
