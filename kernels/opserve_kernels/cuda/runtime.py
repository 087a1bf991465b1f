"""Loads tasks and launches them on a GPU."""

import ctypes
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from opserve_kernels.cost_model import GPU
from opserve_kernels.cuda.backend import KernelTask
from opserve_kernels.cuda.device import Device, DeviceFunction
from opserve_kernels.cuda.extern.gemm import multiply_matrices
from opserve_kernels.cuda.extern.sort import sort_rows
from opserve_kernels.cuda.kernel import (
    BLOCK_THREADS,
    FIRST_POINTER_WORD,
    SATURATING_THREADS,
    KernelVariant,
)
from opserve_kernels.cuda.nvrtc import NvrtcCompiler
from opserve_kernels.loop_ir.plan import ExternFunction
from opserve_kernels.runtime.compile_pool import CompilePool
from opserve_kernels.runtime.executor import Runner, Runtime
from opserve_kernels.runtime.kernel_cache import KernelLoader
from opserve_kernels.schedule.extern_calls import ExternTask

# However long its blocks take, a launch has enough of them to fill the GPU several times.
_MIN_LAUNCH_BLOCKS = 4 * SATURATING_THREADS // BLOCK_THREADS
# CUDA's limit on a grid's first dimension.
_MAX_LAUNCH_BLOCKS = 2**31 - 1

# Each takes a CuPy array for each operand.
_EXTERN_FUNCTIONS: Mapping[ExternFunction, Callable[..., None]] = {
    ExternFunction.SORT: sort_rows,
    ExternFunction.MATMUL: multiply_matrices,
}


class CudaFrame:
    """The state of one run on a GPU. The address of its flags is the last of `base_addresses`."""

    def __init__(self, device: Device, addresses: Sequence[int], flag_count: int) -> None:
        self._device, self.addresses = device, addresses
        self._host_flags, self._are_host_flags_stale = np.zeros(flag_count, np.uint32), False
        self._device_flags = device.allocate(self._host_flags.nbytes)
        if flag_count > 1:
            device.clear(self._device_flags, self._host_flags.nbytes)
        self.base_addresses = np.array([*addresses, self._device_flags.ptr], np.uint64)
        self._enqueued_cost = 0

    def record_launch(self, cost: int) -> bool:
        """Count work of `cost` as enqueued. At the end of a time slice, wait and return True."""
        self._are_host_flags_stale = True
        self._enqueued_cost += cost
        if self._enqueued_cost < GPU.time_slice_cost // 2:
            return False
        self.synchronize()
        return True

    def read_flag(self, index: int) -> bool:
        if self._are_host_flags_stale:
            flags = self._host_flags
            self._device.download(self._device_flags, flags.ctypes.data, flags.nbytes)
            self._are_host_flags_stale = False
        return bool(self._host_flags[index])

    def clear_flags(self, indices: range) -> None:
        itemsize = self._host_flags.itemsize
        self._device.clear(self._device_flags + indices.start * itemsize, len(indices) * itemsize)
        self._host_flags[indices] = 0

    def read_bool(self, address: int) -> bool:
        value = ctypes.c_uint8()
        self._device.download(self._device.wrap_address(address, 1), ctypes.addressof(value), 1)
        return bool(value)

    def synchronize(self) -> None:
        self._device.synchronize()
        self._enqueued_cost = 0


class CudaRuntime(Runtime[KernelTask, CudaFrame]):
    """Runs tasks on `device`. Kernels compile with `compiler`, in `compile_pool`, if any."""

    def __init__(
        self, device: Device, compiler: NvrtcCompiler, compile_pool: CompilePool | None = None
    ) -> None:
        self.device = device
        self.loader = KernelLoader[KernelVariant, DeviceFunction](
            compiler.compile_kernel, device.load_kernel, compiler.cache, compile_pool
        )

    def create_frame(self, addresses: Sequence[int], flag_count: int) -> CudaFrame:
        return CudaFrame(self.device, addresses, flag_count)

    def load_kernels(self, tasks: Sequence[KernelTask]) -> Generator[None, None, Runner[CudaFrame]]:
        functions = yield from self.loader.load(task.variant for task in tasks)
        return partial(self._launch_kernels, list(zip(tasks, functions, strict=True)))

    def load_extern(self, task: ExternTask) -> Runner[CudaFrame]:
        return partial(self._call_extern, task)

    def _launch_kernels(
        self, kernels: Sequence[tuple[KernelTask, DeviceFunction]], frame: CudaFrame
    ) -> Iterator[None]:
        """Launch `kernels` in order, dividing a long one into launches of one time slice each."""
        for task, function in kernels:
            arguments = task.argument_table.copy()
            pointers = slice(FIRST_POINTER_WORD, FIRST_POINTER_WORD + len(task.base_indices))
            arguments[pointers] += frame.base_addresses[task.base_indices]
            slice_blocks = task.block_count * GPU.time_slice_cost // task.iteration_count
            slice_blocks = min(max(slice_blocks, _MIN_LAUNCH_BLOCKS), _MAX_LAUNCH_BLOCKS)
            for first_block in range(0, task.block_count, slice_blocks):
                arguments[0] = first_block
                block_count = min(slice_blocks, task.block_count - first_block)
                self.device.launch_kernel(function, block_count, arguments)
                if frame.record_launch(task.iteration_count * block_count // task.block_count):
                    yield

    def _call_extern(self, task: ExternTask, frame: CudaFrame) -> Iterator[None]:
        self.device.call_extern(_EXTERN_FUNCTIONS[task.function], task.views, frame.addresses)
        if frame.record_launch(task.cost):
            yield
