"""An owner's graphs: stored graphs, one JSON file each, and recent graphs, looked up by hash."""

import asyncio
from collections.abc import Hashable
from functools import partial
from pathlib import Path

from opserve_core.errors import (
    Error,
    NotFoundError,
    RequestError,
    format_unknown_name,
    format_value,
)
from opserve_core.lru import LRUCache
from opserve_core.ops import OPS
from opserve_core.protocol.json_parser import parse_json
from opserve_core.transforms.registry import TRANSFORM_NAMES
from opserve_service.fair_cache import FairCache
from opserve_service.graphs.model import Graph
from opserve_service.graphs.parser import parse_graph
from opserve_service.store.data_directory import EntryDirectory, check_name, make_read_error
from opserve_service.store.file_formats import READ_ERRORS, read_graph_file, write_graph_file
from opserve_service.thread_scheduler import ThreadRunner

GraphCache = LRUCache[Hashable, Graph]


def create_graph_cache(max_json_bytes: int) -> FairCache[Hashable, Graph]:
    """Return a cache of graphs whose JSON, a tenth of their memory, fits in `max_json_bytes`.

    A larger graph is cached alone, so that the most recent graph can always be run by its hash.
    """
    return FairCache(
        max_weight=max_json_bytes, get_weight=lambda graph: min(graph.json_bytes, max_json_bytes)
    )


class StoredGraphs:
    """One owner's persistent graphs, stored in `directory` and parsed into `cache` on demand."""

    def __init__(
        self, directory: EntryDirectory, cache: GraphCache, run_on_thread: ThreadRunner
    ) -> None:
        self.directory, self._cache, self._run_on_thread = directory, cache, run_on_thread
        self._names: set[str] = set()

    def load_index(self) -> None:
        """Read the names of the stored graphs."""
        self._names = {name for name, _ in self.directory.read_entries(_read_index_entry)}

    def list_names(self) -> list[str]:
        """Return the names of the graphs, in no particular order."""
        return list(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names or self.directory.is_damaged(name)

    async def read_json(self, name: str) -> bytes:
        """Return the JSON of the graph `name` from disk."""
        async with self.directory.get_lock(name):
            return await self._read_json_locked(name)

    async def get_graph(self, name: str) -> Graph:
        """Return the graph `name`, reading and parsing it unless it is cached."""
        if graph := self._cache.get((self, name)):
            return graph
        async with self.directory.get_lock(name):
            if not (graph := self._cache.get((self, name))):
                graph_json = await self._read_json_locked(name)
                graph = await self._run_on_thread(partial(_parse_stored_graph, name, graph_json))
                self._cache.put((self, name), graph)
            return graph

    def check_name(self, name: str) -> None:
        """Raise `RequestError` unless a graph can be stored as `name`."""
        check_name(name)
        self.directory.check_available()
        if name in OPS or name in TRANSFORM_NAMES:
            raise RequestError(
                "invalid_name", f"{format_value(name)} is an op, so a graph cannot have that name"
            )

    async def put_graph(self, name: str, graph: Graph, graph_json: bytes) -> None:
        """Durably store `graph_json` as `name`, and cache `graph`, its parsed form."""
        async with self.directory.get_lock(name):
            await self.directory.write_entry(
                name, len(graph_json), lambda path: write_graph_file(path, name, graph_json)
            )
            self._names.add(name)
            self._cache.put((self, name), graph)

    async def delete_graph(self, name: str) -> None:
        """Durably delete the graph `name`, or raise `NotFoundError`."""
        async with self.directory.get_lock(name):
            if not self.directory.is_damaged(name):
                self._check_exists(name)
            await self.directory.remove_entry(name)
            self._names.discard(name)
            self._cache.pop((self, name))

    def _check_exists(self, name: str) -> None:
        if name not in self._names:
            self.directory.check_readable(name)
            raise NotFoundError("unknown_graph", format_unknown_name("graph", name, self._names))

    async def _read_json_locked(self, name: str) -> bytes:
        """Return the JSON of the graph `name`, whose lock the caller holds."""
        self._check_exists(name)
        try:
            stored_name, graph_json = await asyncio.to_thread(
                read_graph_file, self.directory.get_path(name)
            )
        except READ_ERRORS as error:
            raise make_read_error(name, error) from None
        if stored_name != name:
            raise make_read_error(name, "its name has changed")
        return graph_json


def _read_index_entry(path: Path) -> tuple[str, None, int]:
    """Return the name of the graph in `path`, no entry, and the length of its JSON."""
    name, graph_json = read_graph_file(path)
    return name, None, len(graph_json)


def _parse_stored_graph(name: str, graph_json: bytes) -> Graph:
    """Parse the `graph_json` of `name`. It was valid when stored, so an error indicates damage."""
    try:
        return parse_graph(parse_json(graph_json))
    except Error as error:
        raise make_read_error(name, error) from None


class RecentGraphs:
    """The graphs that one owner sent inline, available by digest while they are in `cache`."""

    def __init__(self, cache: GraphCache) -> None:
        self._cache = cache

    def add_graph(self, graph: Graph) -> None:
        self._cache.put((self, graph.digest), graph)

    def get_graph(self, digest: str) -> Graph:
        """Return the graph whose hash is `digest`, or raise `NotFoundError`."""
        if graph := self._cache.get((self, digest)):
            return graph
        raise NotFoundError(
            "unknown_graph",
            f"no recent graph has the hash {format_value(digest)}; send the graph itself, "
            "or run a stored one at /v1/graphs/{name}",
        )
