"""Each owner's quotas of kept and stored bytes."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from opserve_core.errors import LimitError
from opserve_core.system import format_bytes
from opserve_service.fair_share import FairShare
from opserve_service.settings import Settings

# The approximate size of one entry's metadata. Charging it also bounds the number of empty entries.
ENTRY_OVERHEAD_BYTES = 1024


@dataclass
class Quota:
    """The bytes of `share` that `owner` uses. `name`, `kept` or `stored`, is part of an error."""

    name: str
    share: FairShare
    owner: str

    @property
    def limit_bytes(self) -> int:
        return self.share.get_limit(self.owner)

    @property
    def available_bytes(self) -> int:
        """How much more the owner can use now, given what the other owners use."""
        return self.share.get_available(self.owner)

    @property
    def used_bytes(self) -> int:
        return self.share.get_used(self.owner)

    @used_bytes.setter
    def used_bytes(self, nbytes: int) -> None:
        self.share.add_usage(self.owner, nbytes - self.used_bytes)

    @contextlib.contextmanager
    def reserve_bytes(self, nbytes: int) -> Iterator[None]:
        """Add `nbytes` to `used_bytes` for the duration of the `with` block.

        Raise `LimitError` if `nbytes` exceeds `available_bytes`. A negative `nbytes` counts as 0.
        """
        nbytes = max(nbytes, 0)
        if nbytes > self.available_bytes:
            raise self._make_exceeded_error(nbytes)
        self.used_bytes += nbytes
        try:
            yield
        finally:
            self.used_bytes -= nbytes

    def _make_exceeded_error(self, nbytes: int) -> LimitError:
        usage = f"{format_bytes(self.used_bytes)} of {format_bytes(self.limit_bytes)} in use"
        if self.used_bytes + nbytes <= self.limit_bytes:
            usage += f", and other owners leave only {format_bytes(self.available_bytes)} available"
        return LimitError(
            f"too_much_{self.name}",
            f"quota {self.name!r} exceeded: {format_bytes(nbytes)} requested, {usage}; "
            "delete unused entries",
        )


def create_kept_share(settings: Settings, owners: Collection[str]) -> FairShare:
    """Return the accounting of the kept tensors of `owners`, within the limits of `settings`."""
    limits = settings.get_owner_limits("kept_bytes", owners)
    for owner, memory_bytes in settings.get_owner_limits("memory_bytes", owners).items():
        limits[owner] = min(limits.get(owner, memory_bytes), _get_max_kept_bytes(memory_bytes))
    return FairShare(_get_max_kept_bytes(settings.memory_bytes), owners, limits)


def _get_max_kept_bytes(memory_bytes: int) -> int:
    """Return the part of `memory_bytes` that kept tensors may use.

    A quarter is left for requests, so that kept tensors can always be read and used.
    """
    return memory_bytes * 3 // 4
