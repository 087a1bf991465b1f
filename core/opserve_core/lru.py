"""A size-weighted LRU cache with an eviction callback."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable


class LRUCache[K: Hashable, V]:
    """Holds at most `max_entries` values, whose weights add up to at most `max_weight`.

    `get_weight(value)` is evaluated once, at insertion. `on_evict(key, value)` is called for each
    entry that a limit removes, but not for one that is replaced or popped. Threads and finalizers
    may share a cache, which those of `cachetools` do not allow without a lock around every lookup.
    """

    def __init__(
        self,
        max_entries: float = math.inf,
        *,
        max_weight: float = math.inf,
        get_weight: Callable[[V], int] = lambda value: 0,
        on_evict: Callable[[K, V], object] = lambda key, value: None,
    ) -> None:
        self._max_entries, self._max_weight = max_entries, max_weight
        self._get_weight, self._on_evict = get_weight, on_evict
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self.total_weight = 0
        self._lock = threading.RLock()  # Reentrant, because a finalizer may call `pop`.

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        """Return the value of `key` and mark it most recently used, or return None."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: K, value: V) -> None:
        """Store `value` under `key`, then evict the least recently used entries over the limits.

        A value that is heavier than `max_weight` evicts every entry, including itself.
        """
        weight = self._get_weight(value)
        with self._lock:
            self.pop(key)
            self._entries[key] = value, weight
            self.total_weight += weight
            while len(self._entries) > self._max_entries or self.total_weight > self._max_weight:
                self.evict_oldest()

    def evict_oldest(self) -> None:
        """Evict the least recently used entry, or raise `KeyError` if the cache is empty."""
        with self._lock:
            key, (value, weight) = self._entries.popitem(last=False)
            self.total_weight -= weight
            self._on_evict(key, value)

    def pop(self, key: K) -> V | None:
        """Remove `key` and return its value, or return None if it is absent."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self.total_weight -= entry[1]
            return entry[0]

    def clear(self) -> None:
        """Remove every entry without calling `on_evict`."""
        with self._lock:
            self._entries.clear()
            self.total_weight = 0
