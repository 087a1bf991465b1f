"""Shares a GPU's memory among the owners of the tensors that are kept on it."""

import weakref
from collections import deque
from collections.abc import Collection, Sequence

from opserve_core.errors import LimitError
from opserve_core.system import format_bytes
from opserve_service.fair_share import FairShare
from opserve_service.memory.tensors import DeviceBlock


class DeviceShare:
    """Charges the blocks on a device of `memory_bytes` to `owners`."""

    def __init__(self, memory_bytes: int, owners: Collection[str]) -> None:
        self._share = FairShare(memory_bytes, owners)
        # The owner and size of each garbage-collected block. Any thread may append to it.
        self._pending_frees: deque[tuple[str, int]] = deque()

    def charge_blocks(self, owner: str, blocks: Sequence[DeviceBlock]) -> None:
        """Charge `owner` for `blocks` until they are garbage-collected, or raise `LimitError`."""
        while self._pending_frees:
            block_owner, nbytes = self._pending_frees.popleft()
            self._share.add_usage(block_owner, -nbytes)
        nbytes = sum(block.nbytes for block in blocks)
        if nbytes > (available_bytes := self._share.get_available(owner)):
            raise LimitError(
                "out_of_memory",
                f"{blocks[0].owner.name} has too little free memory: the request keeps "
                f"{format_bytes(nbytes)}, and {format_bytes(available_bytes)} is available; "
                "delete unused tensors",
            )
        self._share.add_usage(owner, nbytes)
        for block in blocks:
            weakref.finalize(block, self._pending_frees.append, (owner, block.nbytes))
