"""Joins a Ray cluster, and maintains an actor for each node's CPUs and for each GPU."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opserve_core.errors import Error, RequestError, format_value
from opserve_service.cluster.actor import WorkerActor
from opserve_service.cluster.actor_handle import ActorHandle
from opserve_service.cluster.pool import ActorPool
from opserve_service.settings import Settings
from opserve_service.workers.base import DeviceStatus, Worker

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
# The delay before another attempt to start an actor that failed to start.
_RETRY_DELAY_SECONDS = 5
_CONNECT_TIMEOUT_SECONDS = 5
_ACTOR_START_TIMEOUT_SECONDS = 60
# How long the service's startup waits for the actors of all GPUs.
_GPU_START_TIMEOUT_SECONDS = 15


class _Placement(NamedTuple):
    """The node and resources of one actor. `gpu_index` is local to the node, or None for CPUs."""

    node_id: str
    gpu_index: int | None
    thread_count: int
    memory_bytes: int


class ClusterDevices:
    """The `DeviceManager` of the Ray cluster at `settings.ray`, which `owners` share."""

    def __init__(self, settings: Settings, owners: Collection[str]) -> None:
        self._settings, self._owners = settings, owners
        self._supervisor_tasks: dict[_Placement, asyncio.Task[None]] = {}
        self._actors: dict[_Placement, ActorHandle] = {}
        self._gpu_names: dict[_Placement, str] = {}
        self._pools: dict[str, ActorPool] = {}
        self._restart_counts = Counter({"cpu": 0})

    @contextlib.asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        await asyncio.to_thread(_connect_to_cluster, self._settings.ray or "")
        poll_task = None
        try:
            # A CPU actor that cannot start fails the service's startup. Later failures are logged.
            placements = await self._list_placements()
            cpu_placements = [placement for placement in placements if placement.gpu_index is None]
            await asyncio.gather(*map(self._start_actor, cpu_placements))
            await self._reconcile_actors()
            await self._wait_for_gpus()
            poll_task = asyncio.create_task(self._poll_nodes())
            yield
        finally:
            for task in filter(None, [poll_task, *self._supervisor_tasks.values()]):
                task.cancel()
            ray.shutdown()

    async def get_worker(self, device: str) -> Worker:
        if device != "cpu" and not self._get_live_actors(device):
            names = ", ".join(actor.name for actor in self._get_live_actors("gpu"))
            cause = f"the GPUs are {names}" if names else "the cluster has no GPU worker running"
            raise RequestError(
                "device_unavailable", f"device {format_value(device)} is not available: {cause}"
            )
        if device not in self._pools:
            get_live_actors = partial(self._get_live_actors, device)
            self._pools[device] = ActorPool(device, get_live_actors, self._settings.memory_bytes)
        return self._pools[device]

    async def discover_devices(self) -> list[DeviceStatus]:
        return self.get_statuses()

    def get_statuses(self) -> list[DeviceStatus]:
        statuses = (actor.status for actor in self._actors.values() if actor.is_alive)
        return sorted(statuses, key=lambda status: (status.name, status.node))

    def get_restart_counts(self) -> dict[str, int]:
        return self._restart_counts

    def _get_live_actors(self, device: str) -> list[ActorHandle]:
        """Return the live actors of `device`. The device `gpu` includes every `gpu:N`."""
        return [
            actor
            for actor in self._actors.values()
            if actor.is_alive and device in (actor.name, actor.name.partition(":")[0])
        ]

    async def _list_placements(self) -> list[_Placement]:
        """Return the placements of the actors that the cluster's live nodes should have."""
        live_nodes = (node for node in await asyncio.to_thread(ray.nodes) if node["Alive"])
        return [placement for node in live_nodes for placement in self._get_node_placements(node)]

    def _get_node_placements(self, node: dict[str, Any]) -> Iterator[_Placement]:
        resources, max_memory_bytes = node["Resources"], self._settings.memory_bytes
        memory_bytes = min(int(resources.get("memory", max_memory_bytes)), max_memory_bytes)
        if thread_count := int(resources.get("CPU", 0)):
            yield _Placement(node["NodeID"], None, thread_count, memory_bytes)
        for gpu_index in range(int(resources.get("GPU", 0))):
            yield _Placement(node["NodeID"], gpu_index, 1, memory_bytes)

    async def _wait_for_gpus(self) -> None:
        """Wait for the GPU actors, with a timeout because another job may have reserved a GPU."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GPU_START_TIMEOUT_SECONDS):
                while self._supervisor_tasks.keys() - self._actors.keys():
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS / 5)

    async def _poll_nodes(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                await self._reconcile_actors()
            except Exception as error:
                logger.error("The cluster's head node does not respond: %s", error)

    async def _reconcile_actors(self) -> None:
        """Start supervising new placements, and stop supervising those whose node has left."""
        placements = await self._list_placements()
        for placement in self._supervisor_tasks.keys() - placements:
            self._supervisor_tasks.pop(placement).cancel()
            self._gpu_names.pop(placement, None)
        for placement in placements:
            if placement not in self._supervisor_tasks:
                task = asyncio.create_task(self._supervise_actor(placement))
                self._supervisor_tasks[placement] = task

    async def _supervise_actor(self, placement: _Placement) -> None:
        """Maintain an actor at `placement` until cancelled, replacing it when it terminates."""

        def record_restarts(count: int) -> None:
            self._restart_counts["cpu" if placement.gpu_index is None else "gpu"] += count

        while True:
            try:
                actor = self._actors.get(placement) or await self._start_actor(placement)
            except Error as error:
                logger.error("%s", error)
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                continue
            try:
                await actor.poll_status(record_restarts)
            except Exception:
                logger.exception("The worker on node %s failed", placement.node_id)
            finally:
                del self._actors[placement]
                actor.kill_actor()
                record_restarts(1)
                logger.info("The %s worker on node %s terminated", actor.name, placement.node_id)

    async def _start_actor(self, placement: _Placement) -> ActorHandle:
        """Start and register an actor at `placement`, or raise `Error`."""
        node_id, is_gpu = placement.node_id, placement.gpu_index is not None
        # No CPUs are reserved, so that several services can share a node.
        actor: Any = (
            ray.remote(WorkerActor)
            .options(
                num_cpus=0,
                enable_task_events=False,
                num_gpus=int(is_gpu),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                max_concurrency=self._settings.queue_length * 2 + len(self._owners) + 100,
            )
            .remote()
        )
        try:
            async with asyncio.timeout(_ACTOR_START_TIMEOUT_SECONDS):
                node_version, service_version = await actor.get_version.remote(), version("opserve")
                if node_version != service_version:
                    raise ValueError(
                        f"it has opserve {node_version}, and this service is {service_version}"
                    )
                status = await actor.start_worker.remote(
                    is_gpu,
                    placement.thread_count,
                    placement.memory_bytes,
                    self._owners,
                    self._settings.owner_limits,
                )
        except Exception as error:
            ray.kill(actor)
            cause = _summarize_ray_error(error) or "Ray did not start it in time"
            raise Error("no_cluster", f"no worker could start on node {node_id}: {cause}") from None
        if is_gpu and placement not in self._gpu_names:
            names = map("gpu:{}".format, itertools.count())
            self._gpu_names[placement] = next(
                name for name in names if name not in self._gpu_names.values()
            )
        status = status._replace(name=self._gpu_names.get(placement, "cpu"), node=node_id)
        handle = self._actors[placement] = ActorHandle(actor, status)
        logger.info("A %s worker is running on node %s", handle.name, node_id)
        return handle


def _connect_to_cluster(address: str) -> None:
    """Join the cluster at `address`, after a TCP probe: Ray retries a wrong one for minutes."""
    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            if not port.isdecimal() or "/" in host:
                raise ValueError("expected the head node's HOST:PORT, or `auto`")
            endpoint = host.strip("[]"), int(port)
            socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, configure_logging=False, log_to_driver=False)
    except Exception as error:
        message = f"cannot join the Ray cluster at {format_value(address)}: "
        if isinstance(error, ray.exceptions.AuthenticationError):
            message += "the token is missing or wrong; set RAY_AUTH_TOKEN to the head node's. "
        message += str(error)
        raise Error("no_cluster", message) from None


def _summarize_ray_error(error: Exception) -> str:
    """Return the last line of `error`, whose message includes a whole traceback from the node."""
    return str(error).strip().rpartition("\n")[2]
