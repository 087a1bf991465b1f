"""Keeps file descriptors available for new connections, whoever holds the existing ones."""

import resource
from collections import defaultdict
from collections.abc import Collection
from typing import Protocol

# The rest of the open-file limit is for stored files, workers and connections not yet counted.
_CONNECTION_FRACTION = 3 / 4
# Choosing connections to close visits them all, so this fraction of the limit is closed at once.
_CLOSED_FRACTION = 1 / 16


class Connection(Protocol):
    """A client's connection, accepted at the monotonic `accept_time`."""

    accept_time: float

    @property
    def owner(self) -> str | None:
        """The owner of the latest request, or None if there is no authenticated one."""

    @property
    def is_idle(self) -> bool:
        """Whether no request is waiting for its response."""


def select_excess_connections[T: Connection](connections: Collection[T]) -> list[T]:
    """Return those of `connections` to close, if they are near the process's open-file limit.

    They come from the owner that has the most: first the idle ones, and then the oldest.
    """
    max_count = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _CONNECTION_FRACTION)
    if not 0 < max_count < len(connections):
        return []
    groups = defaultdict[str | None, list[T]](list)
    for connection in sorted(connections, key=lambda x: (not x.is_idle, x.accept_time))[::-1]:
        groups[connection.owner].append(connection)
    excess_count = len(connections) - int(max_count * (1 - _CLOSED_FRACTION))
    return [max(groups.values(), key=len).pop() for _ in range(excess_count)]
