"""Constructs the service's components, apart from HTTP, and manages their lifetime."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Collection
from importlib.util import find_spec

from opserve_core.errors import Error
from opserve_core.system import format_bytes
from opserve_service.api_keys import ApiKeys
from opserve_service.execution.executor import Executor
from opserve_service.execution.planner import Planner
from opserve_service.fair_share import FairShare
from opserve_service.memory.arena import Arena
from opserve_service.memory.incoming import IncomingBodies
from opserve_service.metrics import Metrics, ServiceStats
from opserve_service.owner_threads import OwnerThreadPools
from opserve_service.settings import Settings
from opserve_service.store.owners import Store
from opserve_service.thread_scheduler import ThreadScheduler
from opserve_service.workers.base import DeviceManager
from opserve_service.workers.local_devices import LocalDevices


class Service:
    """The memory, store, planner, workers and executor that `settings` configure."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.keys = settings, ApiKeys(settings)
        memory_limits = settings.get_owner_limits("memory_bytes", self.keys.owners)
        self.arena = Arena(settings.memory_bytes, self.keys.owners, memory_limits)
        self.thread_scheduler = ThreadScheduler()
        self.incoming_bodies = IncomingBodies(self.arena)
        self.store = Store(settings, self.arena, self.thread_scheduler, self.keys.owners)
        self.planner = Planner(settings, self.thread_scheduler, self.keys.owners)
        self.metrics = Metrics(self._collect_stats)
        self.devices = _create_device_manager(settings, self.arena, self.keys.owners)
        self.executor = Executor(self.planner, self.devices, self.metrics)
        # The runs, uploads and downloads in progress.
        queue_limits = settings.get_owner_limits("queue_length", self.keys.owners)
        self.queue_share = FairShare(settings.queue_length, self.keys.owners, queue_limits)

    def get_limits(self, owner: str) -> dict[str, int]:
        """Return the limits that apply to `owner`, by name."""
        shares = {
            "memory_bytes": self.arena.share,
            "kept_bytes": self.store.kept_share,
            "stored_bytes": self.store.stored_share,
            "queue_length": self.queue_share,
        }
        owner_limits = {name: share.get_limit(owner) for name, share in shares.items()}
        return self.settings.get_limits() | owner_limits

    @contextlib.asynccontextmanager
    async def run_components(self) -> AsyncIterator[None]:
        """Run the workers and the background tasks for the duration of the `with` block."""
        asyncio.get_running_loop().set_default_executor(OwnerThreadPools())
        async with self.devices.run_workers():
            tasks = [
                asyncio.create_task(self.store.lease_table.run_clock()),
                asyncio.create_task(self.arena.run_trim_loop()),
            ]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()

    async def format_summary(self) -> str:
        """Return the authentication mode, devices and limits, for the startup message."""
        devices = [
            f"{status.name} ({status.threads} threads)" if status.threads else status.name
            for status in await self.devices.discover_devices()
        ]
        limits = (
            f"{name} {format_bytes(value) if name.endswith('_bytes') else value}"
            for name, value in self.settings.get_limits().items()
        )
        access = "a key" if self.keys.is_required else "no key"
        return f"with {access}; devices: {', '.join(devices)}; limits: {', '.join(limits)}"

    def _collect_stats(self) -> ServiceStats:
        """Return a snapshot of the queue, memory pools, caches and workers, for the metrics."""
        arena, store, planner = self.arena, self.store, self.planner
        used_bytes = Counter(memory=arena.used_bytes)
        limit_bytes = Counter(memory=arena.limit_bytes)
        for name, share in (("kept", store.kept_share), ("stored", store.stored_share)):
            used_bytes[name], limit_bytes[name] = share.total_used, share.capacity
        ready_workers = Counter(cpu=0)
        for status in self.devices.get_statuses():
            ready_workers[status.name] += status.ready
            if status.node:
                used_bytes["nodes"] += status.used_bytes
                limit_bytes["nodes"] += status.memory_bytes
        return ServiceStats(
            active_request_count=self.queue_share.total_used,
            max_active_requests=self.settings.queue_length,
            used_bytes_by_pool=used_bytes,
            limit_bytes_by_pool=limit_bytes,
            entries_by_cache={"plans": len(planner), "graphs": len(store.graph_cache)},
            plan_cache_hit_count=planner.hit_count,
            plan_cache_miss_count=planner.miss_count,
            ready_workers_by_device=ready_workers,
            restarts_by_device=self.devices.get_restart_counts(),
        )


def _create_device_manager(
    settings: Settings, arena: Arena, owners: Collection[str]
) -> DeviceManager:
    """Return the devices of this machine or, with `settings.ray`, those of a Ray cluster."""
    if not settings.ray:
        return LocalDevices(settings, arena)
    if not find_spec("ray"):
        raise Error("no_cluster", '--ray needs Ray; in a clone, run pip install ".[ray]"')
    # Ray's handler would treat SIGTERM as a crash, and print a stack trace.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    from opserve_service.cluster.membership import ClusterDevices

    return ClusterDevices(settings, owners)
