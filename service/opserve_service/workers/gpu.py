"""The API process's handle on a GPU worker, and discovery of the machine's GPUs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec

from opserve_core.errors import RequestError, format_value
from opserve_kernels.loop_ir.plan import Plan
from opserve_service.memory.arena import Arena, Block, MemoryAccount, check_memory_limit
from opserve_service.memory.device_share import DeviceShare
from opserve_service.memory.tensors import AnyBlock, BlockOwner, DeviceBlock
from opserve_service.settings import Settings
from opserve_service.workers.base import Worker
from opserve_service.workers.messages import DeviceBufferRef, FreeBlocks, JobResult
from opserve_service.workers.remote_blocks import RemoteBlockTracker, get_returned_sizes
from opserve_service.workers.serialization import SerializedProgram
from opserve_service.workers.supervisor import Supervisor

# An output of one element is copied to the arena even if it is kept, since callers usually read it.
_MAX_COPIED_OUTPUT_BYTES = 8
# This is long because a library call cannot be interrupted, and a restart loses every caller's
# tensors on the GPU.
_CANCEL_TIMEOUT_SECONDS = 60


class GpuWorker(Worker):
    """Runs programs on the GPU `device_index`, in a supervised process.

    A block of `arena` is uploaded once, and its copy is cached until the GPU runs out of memory.
    """

    def __init__(self, device_index: int, settings: Settings, arena: Arena) -> None:
        self.name = f"gpu:{device_index}"
        module = "opserve_service.workers.gpu_main"
        self.supervisor = Supervisor(module, device_index, settings, arena, _CANCEL_TIMEOUT_SECONDS)
        self._owners = arena.accounts.keys()
        self._shares_by_generation: dict[int, DeviceShare] = {}
        self._tracker = RemoteBlockTracker(
            self, lambda keys: self.supervisor.send_message(FreeBlocks(keys))
        )

    @property
    def generation(self) -> int:
        return self.supervisor.generation

    @property
    def memory_bytes(self) -> int:
        return self.supervisor.device_info.memory_bytes

    def get_block_owners(self) -> Sequence[BlockOwner]:
        return [self]

    def can_access(self, block: DeviceBlock) -> bool:
        return self._tracker.owns_block(block)

    def build_program(self, plan: Plan) -> SerializedProgram:
        # Imported here so that a service without GPUs starts without loading this backend.
        from opserve_kernels.cuda.backend import build_program

        return SerializedProgram(build_program(plan))

    def get_arena_sizes(
        self, output_sizes: Sequence[int], workspace_bytes: int, keep: bool
    ) -> list[int]:
        device_bytes = sum(output_sizes) + workspace_bytes
        check_memory_limit(device_bytes, "the request", self.memory_bytes, self.name)
        return get_returned_sizes(output_sizes, keep, _MAX_COPIED_OUTPUT_BYTES)

    async def run_program(
        self,
        program: SerializedProgram,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        outputs = self._tracker.create_outputs(output_sizes, arena_blocks)
        if kept_blocks := [block for block in outputs if isinstance(block, DeviceBlock)]:
            self._get_share().charge_blocks(owner, kept_blocks)
        buffers = [*map(self._make_buffer_ref, inputs)], [*map(self._make_buffer_ref, outputs)]
        self._tracker.flush_frees()
        result = await self.supervisor.run_job(program, buffers, (inputs, outputs), owner)
        for block in kept_blocks:
            # Set only now, because a restarted process may have retried the job.
            block.generation = self.generation
        return outputs, result

    async def fetch_block(self, block: DeviceBlock, memory: MemoryAccount) -> Block:
        (copy,) = memory.allocate([block.nbytes])
        buffer_ref = DeviceBufferRef(block.key, block.nbytes, copy.offset)
        await self.supervisor.run_job(None, ((), [buffer_ref]), (block, copy), None)
        return copy

    def _get_share(self) -> DeviceShare:
        """Return the accounting of kept outputs, which is reset when a restart loses them."""
        if (generation := self.generation) not in self._shares_by_generation:
            self._shares_by_generation = {generation: DeviceShare(self.memory_bytes, self._owners)}
        return self._shares_by_generation[generation]

    def _make_buffer_ref(self, block: AnyBlock) -> DeviceBufferRef:
        if isinstance(block, DeviceBlock):
            return DeviceBufferRef(block.key, block.nbytes, None)
        return DeviceBufferRef(self._tracker.get_copy_key(block), block.nbytes, block.offset)


class GpuManager:
    """Starts a worker for each GPU in the background. Only requests for a GPU wait for that."""

    def __init__(self, settings: Settings, arena: Arena) -> None:
        self._settings, self._arena = settings, arena
        self._workers: dict[str, GpuWorker] = {}
        self._unavailable_reason = 'CuPy is not installed; in a clone, run pip install ".[gpu]"'
        self._device_errors: list[str] = []
        self._discovery_task: asyncio.Task[None]

    @contextlib.asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        """Start discovery on entry, and stop it and all workers on exit."""
        async with contextlib.AsyncExitStack() as stack:
            self._discovery_task = asyncio.create_task(self._start_workers(stack))
            try:
                yield
            finally:
                self._discovery_task.cancel()
                await asyncio.wait([self._discovery_task])

    @property
    def workers(self) -> list[GpuWorker]:
        """The workers that have started so far."""
        return list(self._workers.values())

    async def wait_for_discovery(self) -> None:
        await asyncio.shield(self._discovery_task)

    async def get_worker(self, device: str) -> GpuWorker:
        """Return the worker for `device`, which is `gpu` or `gpu:N`, or raise `RequestError`."""
        await self.wait_for_discovery()
        name = next(iter(self._workers), device) if device == "gpu" else device
        if worker := self._workers.get(name):
            return worker
        causes = [f"the GPUs are {', '.join(self._workers)}"] if self._workers else []
        cause = (
            "; ".join(causes + self._device_errors)
            or f"this service has no GPU: {self._unavailable_reason}"
        )
        raise RequestError(
            "device_unavailable", f"device {format_value(device)} is not available: {cause}"
        )

    async def _start_workers(self, stack: contextlib.AsyncExitStack) -> None:
        """Start a worker on each GPU in turn, and register its shutdown with `stack`."""
        device_index, device_count = 0, int(find_spec("cupy") is not None)
        while device_index < device_count:
            worker = GpuWorker(device_index, self._settings, self._arena)
            try:
                await stack.enter_async_context(worker.supervisor.run_in_background())
            except OSError as error:
                self._unavailable_reason = reason = str(error)
                if reason.startswith(worker.name):  # Only this GPU failed, so try the next.
                    self._device_errors.append(reason)
                    device_count = max(device_count, device_index + 2)
            else:
                self._workers[worker.name] = worker
                device_count = worker.supervisor.device_info.device_count
            device_index += 1
