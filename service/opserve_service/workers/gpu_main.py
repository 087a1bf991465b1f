"""The entry point of a GPU worker process, which runs kernels and stores tensors on one GPU."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opserve_core.errors import Error, LimitError
from opserve_kernels.runtime.compile_pool import CompilePool
from opserve_kernels.runtime.executor import Executable
from opserve_kernels.runtime.fork_server import ForkServer
from opserve_kernels.schedule.program import Program
from opserve_service.workers.job_loop import WorkerBackend, run_worker_process
from opserve_service.workers.messages import DeviceBufferRef, StartupFailed, WorkerReady
from opserve_service.workers.remote_blocks import RemoteBlockStore

if TYPE_CHECKING:
    from opserve_kernels.cuda.runtime import CudaRuntime


class _GpuBackend(WorkerBackend):
    """Runs kernels with `runtime`, copying tensors to and from the arena at `arena_address`."""

    def __init__(self, arena_address: int, runtime: "CudaRuntime", device_count: int) -> None:
        self._arena_address, self._runtime, self._device = arena_address, runtime, runtime.device
        self.device_info = WorkerReady(self._device.name, self._device.memory_bytes, device_count)
        self.loader = self._runtime.loader
        self._blocks = RemoteBlockStore[Any]()

    def load_program(self, program: Program[Any]) -> Executable[Any, Any]:
        return Executable(self._runtime, program)

    def run_executable(
        self,
        executable: Executable[Any, Any] | None,
        buffers: tuple[Sequence[DeviceBufferRef], Sequence[DeviceBufferRef]],
    ) -> Iterator[None]:
        """If memory runs out, evict the cached copies and retry once."""
        input_refs, output_refs = buffers
        if executable is None:
            allocations = [self._blocks.get_block(ref.key) for ref in output_refs]
            self._download_outputs(output_refs, allocations)
            return
        try:
            yield from self._run_once(executable, input_refs, output_refs)
            return
        except MemoryError:
            self._blocks.evict_copies()
        yield from self._run_once(executable, input_refs, output_refs)

    def free_blocks(self, keys: Sequence[int]) -> None:
        self._blocks.free_blocks(keys)

    def convert_error(self, error: Exception) -> Error:
        if self._device.is_broken():
            raise error
        if isinstance(error, MemoryError):
            message = f"the GPU has too little free memory for this request: {error}"
            return LimitError("out_of_memory", message)
        return super().convert_error(error)

    def _run_once(
        self,
        executable: Executable[Any, Any],
        input_refs: Sequence[DeviceBufferRef],
        output_refs: Sequence[DeviceBufferRef],
    ) -> Iterator[None]:
        outputs = [self._device.allocate(ref.nbytes) for ref in output_refs]
        workspace = self._device.allocate(executable.program.workspace_bytes)
        allocations = [*map(self._resolve_input, input_refs), *outputs, workspace]
        yield from executable.run([allocation.ptr for allocation in allocations])
        self._download_outputs(output_refs, outputs)
        for ref, allocation in zip(output_refs, outputs, strict=True):
            if ref.offset is None:
                self._blocks.keep_output(ref.key, allocation)
            else:
                self._blocks.cache_copy(ref.key, allocation)

    def _resolve_input(self, ref: DeviceBufferRef) -> Any:
        """Return the device memory of `ref`, uploading it from the arena unless it is stored."""
        if ref.offset is None or ref.key in self._blocks:
            return self._blocks.get_block(ref.key)
        allocation = self._device.allocate(ref.nbytes)
        self._device.upload(allocation, self._arena_address + ref.offset, ref.nbytes)
        return self._blocks.cache_copy(ref.key, allocation)

    def _download_outputs(
        self, refs: Sequence[DeviceBufferRef], allocations: Sequence[Any]
    ) -> None:
        """Copy each of `allocations` to the arena, if its entry in `refs` has an offset."""
        for ref, allocation in zip(refs, allocations, strict=True):
            if ref.offset is not None:
                self._device.download(allocation, self._arena_address + ref.offset, ref.nbytes)


def _configure_cupy(cache_dir: Path) -> None:
    """Set the variables that CuPy reads on import. Its cache defaults to `cupy` in `cache_dir`."""
    os.environ["CUPY_TF32"] = "0"  # TF32 would round the factors of a float32 matmul to 11 bits.
    if os.environ.get("CUPY_CACHE_DIR"):
        return
    directory = cache_dir / "cupy"
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(directory, os.W_OK | os.X_OK):
        os.environ["CUPY_CACHE_DIR"] = str(directory)
    else:
        # CuPy requires an existing directory even if its cache is in memory.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)


def _create_backend(
    compile_pool: CompilePool, arena_address: int, cache_dir: Path, device_index: int
) -> WorkerBackend | StartupFailed:
    """Return the backend of the GPU `device_index`, or the reason why it cannot be used.

    A reason that applies only to this GPU starts with its name, which `GpuManager` relies on.
    """
    _configure_cupy(cache_dir)
    try:
        from opserve_kernels.cuda import device, nvrtc, runtime
    except ModuleNotFoundError as error:
        return StartupFailed(
            f'a GPU package is missing; in a clone, run pip install ".[gpu]": {error}'
        )
    except Exception as error:
        return StartupFailed(f"a GPU package did not load: {type(error).__name__}: {error}")
    try:
        if device_index >= (device_count := device.get_device_count()):
            return StartupFailed(f"NVIDIA's driver finds {device_count} GPUs")
    except Exception as error:
        return StartupFailed(
            f"CUDA did not start; is NVIDIA's driver, 580 or newer, installed? {error}"
        )
    try:
        gpu = device.Device(device_index)
        compiler = nvrtc.NvrtcCompiler(gpu.architecture, cache_dir)
        gpu_runtime = runtime.CudaRuntime(gpu, compiler, compile_pool)
        return _GpuBackend(arena_address, gpu_runtime, device_count)
    except Exception as error:
        return StartupFailed(f"gpu:{device_index} cannot be used: {error}")


if __name__ == "__main__":
    fork_server = ForkServer(["opserve_kernels.cuda.backend", "opserve_kernels.cuda.nvrtc"])
    run_worker_process(partial(_create_backend, CompilePool(fork_server)))
