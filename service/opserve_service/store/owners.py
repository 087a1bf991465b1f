"""Each owner's tensors and graphs, and their shares of the quotas."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from opserve_core.errors import Error
from opserve_service.fair_share import FairShare
from opserve_service.memory.arena import Arena, MemoryAccount
from opserve_service.settings import Settings, get_default_data_dir
from opserve_service.store.data_directory import EntryDirectory, open_data_dir
from opserve_service.store.graphs import RecentGraphs, StoredGraphs, create_graph_cache
from opserve_service.store.lease_table import LeaseTable
from opserve_service.store.leased_tensors import LeasedTensors
from opserve_service.store.named_tensors import NamedTensors
from opserve_service.store.quota import Quota, create_kept_share
from opserve_service.thread_scheduler import ThreadRunner, ThreadScheduler, Workload

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnerStore:
    """The tensors and graphs that the API keys of `owner` can access."""

    owner: str
    memory: MemoryAccount
    leased_tensors: LeasedTensors
    named_tensors: NamedTensors
    stored_graphs: StoredGraphs
    recent_graphs: RecentGraphs
    run_on_thread: ThreadRunner


class Store:
    """An `OwnerStore` for each of `owners`. Construction opens the data directory of `settings`."""

    def __init__(
        self, settings: Settings, arena: Arena, scheduler: ThreadScheduler, owners: Collection[str]
    ) -> None:
        self.lease_table = LeaseTable(settings.lease_seconds)
        self.kept_share = create_kept_share(settings, owners)
        self.stored_share = FairShare(
            settings.stored_bytes, owners, settings.get_owner_limits("stored_bytes", owners)
        )
        self.graph_cache = create_graph_cache(settings.memory_bytes // 64)
        root = settings.data_dir or get_default_data_dir()
        self.owner_stores: dict[str, OwnerStore] = {}
        for owner in owners:
            memory, graph_cache = arena.accounts[owner], self.graph_cache.get_partition(owner)
            disk_quota = Quota("stored", self.stored_share, owner)
            run_on_thread: ThreadRunner = partial(scheduler.run_task, owner, Workload.CONVERSION)
            self.owner_stores[owner] = OwnerStore(
                owner,
                memory,
                LeasedTensors(Quota("kept", self.kept_share, owner), self.lease_table),
                NamedTensors(
                    EntryDirectory(root, owner, "tensors", ".safetensors", disk_quota), memory
                ),
                StoredGraphs(
                    EntryDirectory(root, owner, "graphs", ".json", disk_quota),
                    graph_cache,
                    run_on_thread,
                ),
                RecentGraphs(graph_cache),
                run_on_thread,
            )
        persistent_stores = [
            store
            for owner_store in self.owner_stores.values()
            for store in (owner_store.named_tensors, owner_store.stored_graphs)
        ]
        arena.evict_caches = self._evict_tensors
        try:
            open_data_dir(root, owners)
        except Error as error:
            if settings.data_dir:
                raise
            # The default directory is optional, so that a second service on a machine can start.
            logger.warning("Named tensors and stored graphs are disabled: %s", error)
            for store in persistent_stores:
                store.directory.unavailable_reason = error.message
        else:
            for store in persistent_stores:
                store.load_index()
            _warn_about_orphaned_data(root, owners)

    def _evict_tensors(self, owner: str, nbytes: int) -> None:
        """Make `nbytes` available to `owner`: evict cached named tensors, then expired ones."""
        for owner_store in self.owner_stores.values():
            owner_store.named_tensors.evict_tensors()
        self.lease_table.reclaim_arena_memory(self.owner_stores[owner].memory, nbytes)


def _warn_about_orphaned_data(root: Path, owners: Collection[str]) -> None:
    """Log each owner directory under `root` that has entries but is not one of `owners`."""
    for directory in sorted((root / "owners").iterdir()):
        if directory.name not in owners and any(directory.glob("*/*")):
            logger.warning(
                "No key can access the data in %s; to assign it to one, write the key as `KEY %s`",
                directory,
                directory.name,
            )
