"""Memory, transfers and launches on one GPU, through CuPy. All work uses the default stream."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from opserve_core.dtypes import Array
from opserve_kernels.cuda.kernel import BLOCK_THREADS
from opserve_kernels.schedule.extern_calls import StridedView

# Pinned memory is scarce, so transfers alternate between two staging buffers of this size.
_STAGING_BYTES = 8 << 20
# (exception class, status) pairs. cuBLAS reports "not initialized" if it cannot allocate a handle.
_OUT_OF_MEMORY_ERRORS = {("CUDADriverError", 2), ("CUBLASError", 1), ("CUBLASError", 3)}

# CuPy has no type annotations.
type DeviceMemory = Any
type DeviceArray = Any
type DeviceFunction = Any


def get_device_count() -> int:
    """Return the number of GPUs that the driver reports."""
    return int(cupy.cuda.runtime.getDeviceCount())


@contextlib.contextmanager
def _translate_out_of_memory() -> Iterator[None]:
    """Raise a failed allocation of the driver or cuBLAS as `MemoryError`.

    They allocate outside CuPy's pool, so the pool's free blocks are released for a retry.
    """
    try:
        yield
    except RuntimeError as error:
        if (type(error).__name__, getattr(error, "status", None)) not in _OUT_OF_MEMORY_ERRORS:
            raise
        cupy.get_default_memory_pool().free_all_blocks()
        raise MemoryError(str(error)) from None


class Device:
    """The GPU at `device_index`. A failed allocation raises `MemoryError` and leaves it usable."""

    def __init__(self, device_index: int) -> None:
        self._device_index, self._device = device_index, cupy.cuda.Device(device_index)
        self._device.use()
        self.name: str = cupy.cuda.runtime.getDeviceProperties(device_index)["name"].decode()
        self.memory_bytes: int = self._device.mem_info[1]
        self.architecture: str = self._device.compute_capability
        # Each buffer has an event that marks the end of its latest copy.
        self._staging_buffers = [
            (cupy.cuda.PinnedMemory(_STAGING_BYTES), cupy.cuda.Event(disable_timing=True))
            for _ in range(2)
        ]

    def allocate(self, nbytes: int) -> DeviceMemory:
        """Return `nbytes` of CuPy's pool, at address `ptr`. They are freed with the result."""
        return cupy.cuda.alloc(nbytes)

    def wrap_address(self, address: int, nbytes: int) -> DeviceMemory:
        """Return the `nbytes` of device memory at `address`, without taking ownership."""
        memory = cupy.cuda.UnownedMemory(address, nbytes, None, self._device_index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def clear(self, memory: DeviceMemory, nbytes: int) -> None:
        """Enqueue zeroing the first `nbytes` of `memory`."""
        memory.memset_async(0, nbytes)

    def upload(self, memory: DeviceMemory, host_address: int, nbytes: int) -> None:
        """Copy `nbytes` from `host_address` to `memory`. The source is reusable on return."""
        for index, start in enumerate(range(0, nbytes, _STAGING_BYTES)):
            staging, copied = self._staging_buffers[index % 2]
            chunk_bytes = min(nbytes - start, _STAGING_BYTES)
            copied.synchronize()
            ctypes.memmove(staging.ptr, host_address + start, chunk_bytes)
            (memory + start).copy_from_host_async(staging.ptr, chunk_bytes)
            copied.record()
        self._staging_buffers.reverse()

    def download(self, memory: DeviceMemory, host_address: int, nbytes: int) -> None:
        """Copy `nbytes` from `memory` to `host_address`, after all the work enqueued so far."""
        starts = range(0, nbytes, _STAGING_BYTES)
        chunks = [(start, min(nbytes - start, _STAGING_BYTES)) for start in starts]
        for index in range(len(chunks) + 1):
            if index < len(chunks):
                staging, copied = self._staging_buffers[index % 2]
                start, chunk_bytes = chunks[index]
                (memory + start).copy_to_host_async(staging.ptr, chunk_bytes)
                copied.record()
            if index:
                staging, copied = self._staging_buffers[(index - 1) % 2]
                start, chunk_bytes = chunks[index - 1]
                copied.synchronize()
                ctypes.memmove(host_address + start, staging.ptr, chunk_bytes)

    @_translate_out_of_memory()
    def load_kernel(self, binary: bytes) -> DeviceFunction:
        """Load the cubin `binary`, and return its kernel."""
        module = cupy.cuda.Module()
        module.load(binary)
        return module.get_function("run")

    def launch_kernel(self, function: DeviceFunction, block_count: int, arguments: Array) -> None:
        """Enqueue `block_count` blocks of `function`, with the argument table `arguments`."""
        # CuPy passes an array of one element by value.
        argument = arguments.view(np.dtype((np.void, arguments.nbytes)))
        function((block_count,), (BLOCK_THREADS,), (argument,))

    @_translate_out_of_memory()
    def call_extern(
        self, function: Callable[..., None], views: Sequence[StridedView], addresses: Sequence[int]
    ) -> None:
        """Call `function` with a CuPy array for each of `views`, which refer to `addresses`."""
        arrays = []
        for view in views:
            address = addresses[view.base_index] + view.byte_offset
            memory = self.wrap_address(address, view.extent_bytes)
            arrays.append(cupy.ndarray(view.shape, view.dtype.numpy, memory, view.strides))
        function(*arrays)

    def synchronize(self) -> None:
        """Wait for all enqueued work."""
        self._device.synchronize()

    def is_broken(self) -> bool:
        """Return whether a sticky CUDA error makes every call fail until the process exits."""
        try:
            self.synchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            return True
        return False
