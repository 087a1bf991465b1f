"""Sorts and serializes listings of any length, in batches between which the GIL is released."""

import heapq
import itertools
from collections.abc import Iterable, Iterator

import orjson

from opserve_service.http.responses import BufferResponse

# A batch of this size holds the GIL for less than a millisecond.
_BATCH_SIZE = 1024


def sort_names(names: Iterable[str]) -> Iterator[str]:
    """Yield `names` in sorted order."""
    return heapq.merge(*map(sorted, itertools.batched(names, _BATCH_SIZE, strict=False)))


def make_list_response(entries: Iterable[object], field: str | None = None) -> BufferResponse:
    """Return `entries` as a JSON list, which is the `field` of an object if that is given."""
    batches = itertools.batched(entries, _BATCH_SIZE, strict=False)
    json_list = orjson.Fragment(b"[%b]" % b",".join(orjson.dumps(x)[1:-1] for x in batches))
    return BufferResponse([orjson.dumps({field: json_list} if field else json_list)], {})
