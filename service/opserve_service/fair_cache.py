"""A cache that owners share, in which one owner cannot evict all of another's entries."""

import math
from collections.abc import Callable, Hashable

from opserve_core.lru import LRUCache
from opserve_service.fair_share import GUARANTEED_FRACTION


class FairCache[K: Hashable, V]:
    """An LRU cache for each owner, with limits on their totals, as `LRUCache` describes them.

    An insertion evicts from the partition that uses most. It evicts neither the new entry nor a
    partition within its guaranteed minimum, so the totals can exceed the limits by those minimums.
    """

    def __init__(
        self,
        max_entries: float = math.inf,
        *,
        max_weight: float,
        get_weight: Callable[[V], int],
    ) -> None:
        self.max_entries, self.max_weight, self.get_weight = max_entries, max_weight, get_weight
        self._partitions: dict[str, LRUCache[K, V]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._partitions.values()))

    def get_partition(self, owner: str) -> LRUCache[K, V]:
        """Return the cache of `owner`."""
        if owner not in self._partitions:
            self._partitions[owner] = _Partition(self)
        return self._partitions[owner]

    def evict_excess(self, inserting_partition: LRUCache[K, V]) -> None:
        """Evict entries over the limits, after an insertion into `inserting_partition`."""
        partitions = self._partitions.values()
        minimum_fraction = GUARANTEED_FRACTION / len(partitions)
        while (
            len(self) > self.max_entries
            or sum(partition.total_weight for partition in partitions) > self.max_weight
        ):
            candidates = [
                partition
                for partition in partitions
                if self._get_used_fraction(partition) > minimum_fraction
                and (partition is not inserting_partition or len(partition) > 1)
            ]
            if not candidates:
                return
            max(candidates, key=self._get_used_fraction).evict_oldest()

    def _get_used_fraction(self, partition: LRUCache[K, V]) -> float:
        return max(len(partition) / self.max_entries, partition.total_weight / self.max_weight)


class _Partition[K: Hashable, V](LRUCache[K, V]):
    """One owner's entries in `cache`."""

    def __init__(self, cache: FairCache[K, V]) -> None:
        super().__init__(
            cache.max_entries, max_weight=cache.max_weight, get_weight=cache.get_weight
        )
        self._cache = cache

    def put(self, key: K, value: V) -> None:
        super().put(key, value)
        self._cache.evict_excess(self)
