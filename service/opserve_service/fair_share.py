"""Divides a limited resource among owners, so that none can starve another."""

from collections.abc import Collection, Mapping

# The owners' guaranteed minimums add up to this fraction of a resource. A larger one lets a second
# owner run larger requests beside a greedy one, and leaves less for an owner who is alone.
GUARANTEED_FRACTION = 1 / 8


class FairShare:
    """Accounts for `capacity` units of one resource that `owners` share.

    Each owner is guaranteed an equal minimum, which no other owner can use. The rest is first come,
    first served, up to the owner's entry in `owner_limits`, if any. A sole owner can use it all.
    """

    def __init__(
        self, capacity: int, owners: Collection[str], owner_limits: Mapping[str, int] | None = None
    ) -> None:
        self.capacity, self.total_used = capacity, 0
        self._minimum = max(int(capacity * GUARANTEED_FRACTION) // len(owners), 1)
        self._used = dict.fromkeys(owners, 0)
        # What is in use, plus the part of each owner's minimum that is not.
        self._committed = self._minimum * len(owners)
        max_share = max(capacity - self._committed, 0) + self._minimum
        self._limits = {
            owner: min((owner_limits or {}).get(owner, max_share), max_share) for owner in owners
        }

    def get_limit(self, owner: str) -> int:
        """Return the most that `owner` can use, when no other owner uses anything."""
        return self._limits[owner]

    def get_used(self, owner: str) -> int:
        """Return how much `owner` uses."""
        return self._used[owner]

    def get_available(self, owner: str) -> int:
        """Return how much more `owner` can use now."""
        used = self._used[owner]
        unreserved = max(self.capacity - self._committed, 0)
        return max(min(max(self._minimum - used, 0) + unreserved, self._limits[owner] - used), 0)

    def add_usage(self, owner: str, amount: int) -> None:
        """Add `amount`, which is negative for a release, to what `owner` uses, with no check."""
        previous = self._used[owner]
        self._used[owner] = previous + amount
        self.total_used += amount
        self._committed += max(previous + amount, self._minimum) - max(previous, self._minimum)
