"""The entry point of the CPU worker process, which runs kernels directly on the arena."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from opserve_kernels.cpu.jit import JitCompiler, get_host_target
from opserve_kernels.cpu.runtime import CpuFrame, CpuRuntime
from opserve_kernels.cpu.task import KernelTask
from opserve_kernels.runtime.compile_pool import CompilePool
from opserve_kernels.runtime.executor import Executable
from opserve_kernels.runtime.fork_server import ForkServer
from opserve_kernels.schedule.program import Program
from opserve_service.workers.job_loop import WorkerBackend, run_worker_process
from opserve_service.workers.messages import WorkerReady


class _CpuBackend(WorkerBackend):
    """Runs kernels on `thread_count` threads, on the arena that is mapped at `arena_address`."""

    def __init__(
        self, compile_pool: CompilePool, arena_address: int, cache_dir: Path, thread_count: int
    ) -> None:
        target = get_host_target()
        self._arena_address = arena_address
        self._runtime = CpuRuntime(JitCompiler(target, cache_dir), thread_count, compile_pool)
        self.device_info, self.loader = WorkerReady(target.cpu), self._runtime.loader

    def load_program(self, program: Program[KernelTask]) -> Executable[KernelTask, CpuFrame]:
        return Executable(self._runtime, program)

    def run_executable(
        self, executable: Executable[KernelTask, CpuFrame], buffers: Sequence[int]
    ) -> Iterator[None]:
        return executable.run([self._arena_address + offset for offset in buffers])


if __name__ == "__main__":
    fork_server = ForkServer(["opserve_kernels.cpu.backend", "opserve_kernels.cpu.jit"])
    run_worker_process(partial(_CpuBackend, CompilePool(fork_server)))
