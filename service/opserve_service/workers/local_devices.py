"""The `DeviceManager` of a single machine."""

import contextlib
from collections.abc import AsyncIterator

from opserve_service.memory.arena import Arena
from opserve_service.settings import Settings
from opserve_service.workers.base import DeviceStatus, Worker
from opserve_service.workers.cpu import CpuWorker
from opserve_service.workers.gpu import GpuManager, GpuWorker


class LocalDevices:
    """One CPU worker and a worker for each GPU, all of which share `arena`."""

    def __init__(self, settings: Settings, arena: Arena) -> None:
        self._cpu_worker = CpuWorker(settings, arena)
        self._gpu_manager = GpuManager(settings, arena)
        self._thread_count = settings.threads
        self._cpu_worker.supervisor.prestart_process()

    @contextlib.asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        async with self._gpu_manager.run_workers(), self._cpu_worker.supervisor.run_in_background():
            yield

    async def get_worker(self, device: str) -> Worker:
        return self._cpu_worker if device == "cpu" else await self._gpu_manager.get_worker(device)

    async def discover_devices(self) -> list[DeviceStatus]:
        await self._gpu_manager.wait_for_discovery()
        return self.get_statuses()

    def get_statuses(self) -> list[DeviceStatus]:
        return [get_worker_status(worker, self._thread_count) for worker in self._list_workers()]

    def get_restart_counts(self) -> dict[str, int]:
        return {worker.name: worker.supervisor.generation for worker in self._list_workers()}

    def _list_workers(self) -> list[CpuWorker | GpuWorker]:
        return [self._cpu_worker, *self._gpu_manager.workers]


def get_worker_status(worker: CpuWorker | GpuWorker, thread_count: int) -> DeviceStatus:
    """Return the status of `worker`. `thread_count` is reported only for a CPU worker."""
    return DeviceStatus(
        name=worker.name,
        model=worker.supervisor.device_info.model,
        threads=thread_count if isinstance(worker, CpuWorker) else None,
        memory_bytes=worker.memory_bytes,
        ready=worker.supervisor.is_ready,
    )
