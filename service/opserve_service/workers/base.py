"""The interfaces through which the executor uses local and cluster devices alike."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from opserve_kernels.loop_ir.plan import Plan
from opserve_service.memory.arena import Block
from opserve_service.memory.tensors import AnyBlock, BlockOwner, DeviceBlock
from opserve_service.workers.messages import JobResult


class WorkerProgram(Protocol):
    """A plan in the form that one worker runs."""

    @property
    def workspace_bytes(self) -> int:
        """The bytes of temporary memory that a run needs."""

    @property
    def nbytes(self) -> int:
        """The size of the program's pickle, which the caches of programs limit."""


class Worker:
    """The API process's handle on the device `name`. With `is_pool`, it spans a cluster."""

    name: str
    is_pool = False

    @property
    def worker_count(self) -> int:
        """The number of nodes or GPUs that could each run one shard of a request."""
        return 1

    @property
    def memory_bytes(self) -> int:
        """The most memory that one request can use on the device."""
        raise NotImplementedError

    def get_block_owners(self) -> Sequence[BlockOwner]:
        """Return the GPUs or Ray nodes on which the device stores kept outputs."""
        return ()

    def can_access(self, block: DeviceBlock) -> bool:
        """Return whether `block` can be an input without first being copied to the arena."""
        return False

    def build_program(self, plan: Plan) -> WorkerProgram:
        """Return `plan` in the form that `run_program` takes."""
        raise NotImplementedError

    def get_arena_sizes(
        self, output_sizes: Sequence[int], workspace_bytes: int, keep: bool
    ) -> list[int]:
        """Return the arena bytes that a run needs: for each output, then for any workspace.

        With `keep`, an output may stay on the device, and then needs 0 bytes.
        """
        raise NotImplementedError

    async def run_program(
        self,
        program: Any,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        """Run `program`, from `build_program`, on `inputs`, and return its outputs and timings.

        `arena_blocks` has one block for each size that `get_arena_sizes` returned. The run
        counts toward the share of `owner`.
        """
        raise NotImplementedError


class DeviceStatus(NamedTuple):
    """One entry of `/v1/devices`. Only a cluster's workers set `node` and `used_bytes`."""

    name: str
    model: str
    threads: int | None
    memory_bytes: int
    ready: bool
    node: str | None = None
    used_bytes: int = 0


class DeviceManager(Protocol):
    """Starts, finds and reports on all the workers of a service."""

    def run_workers(self) -> AbstractAsyncContextManager[None]:
        """Return a context manager that starts the workers on entry and stops them on exit."""

    async def get_worker(self, device: str) -> Worker:
        """Return the worker for `device`, which is `cpu`, `gpu` or `gpu:N`, or raise."""

    async def discover_devices(self) -> list[DeviceStatus]:
        """Wait until device discovery has finished, and return the status of every worker."""

    def get_statuses(self) -> list[DeviceStatus]:
        """Return the status of each worker that has been discovered so far."""

    def get_restart_counts(self) -> dict[str, int]:
        """Return the number of worker restarts by device name."""
