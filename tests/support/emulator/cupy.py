"""A fake of the part of CuPy that the GPU worker uses.

Device memory comes from malloc, so a sanitizer knows its bounds. A copy is deferred for as long
as CUDA would allow, which exposes a staging buffer that is reused too early.
"""

import ctypes
import os
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

# A sanitizer must be preloaded, and only the GPU worker should have its overhead.
if "EMULATED_PRELOADED" not in os.environ:
    preload = {"LD_PRELOAD": os.environ["EMULATED_RUNTIME"], "EMULATED_PRELOADED": "1"}
    os.execvpe("setarch", ["setarch", "-R", *sys.orig_argv], os.environ | preload)
os.environ.pop("LD_PRELOAD")

import numpy as np

MEMORY_BYTES = int(os.environ.get("EMULATED_MEMORY_BYTES", 1 << 30))
# The indices of the GPUs that are too old for NVRTC.
UNSUPPORTED_GPUS = os.environ.get("EMULATED_OLD_GPUS", "").split()
# The seconds for which a matrix product keeps the GPU busy.
MATMUL_SECONDS = float(os.environ.get("EMULATED_MATMUL_SECONDS", 0))
# While this file exists, the next launch removes it and fails, as does every later call.
FAULT_FILE = Path(os.environ["EMULATED_FAULT"])

_threads_library = ctypes.CDLL(os.environ["EMULATED_THREADS"], ctypes.RTLD_GLOBAL)
_libc = ctypes.CDLL(None)
_libc.memalign.restype = ctypes.c_void_p
_state = SimpleNamespace(used_bytes=0, is_broken=False)
_stream = deque()


class CUDARuntimeError(RuntimeError):
    pass


def _drain_stream(until=None):
    """Run the queued operations, up to and including `until` if it is given."""
    if _state.is_broken:
        raise CUDARuntimeError("cudaErrorIllegalAddress")
    while _stream and (until is None or until in _stream):
        _stream.popleft()()


class _Allocation:
    def __init__(self, size):
        self.size, self.ptr = size, _libc.memalign(256, ctypes.c_size_t(size))
        ctypes.memset(self.ptr, 0xFF, size)

    def __del__(self, free=_libc.free, pointer=ctypes.c_void_p):
        free(pointer(self.ptr))


class _DeviceAllocation(_Allocation):
    def __init__(self, size):
        super().__init__(size)
        _state.used_bytes += size

    def __del__(self):
        _state.used_bytes -= self.size
        super().__del__()


class MemoryPointer:
    def __init__(self, memory, offset):
        self.mem, self.offset, self.ptr = memory, offset, memory.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.offset + offset)

    def memset_async(self, value, size):
        _stream.append(lambda: ctypes.memset(self.ptr, value, size))

    def copy_from_host_async(self, address, size):
        _stream.append(lambda: ctypes.memmove(self.ptr, address, size))

    def copy_to_host_async(self, address, size):
        _stream.append(lambda: ctypes.memmove(address, self.ptr, size))


def alloc(size):
    if _state.used_bytes + size > MEMORY_BYTES:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    return MemoryPointer(_DeviceAllocation(size), 0)


class Event:
    def __init__(self, disable_timing):
        self._marker = object()

    def record(self):
        self._marker = lambda: None
        _stream.append(self._marker)

    def synchronize(self):
        _drain_stream(self._marker)


class Device:
    mem_info = MEMORY_BYTES, MEMORY_BYTES

    def __init__(self, device_index):
        assert 0 <= device_index < cuda.runtime.getDeviceCount()
        self.compute_capability = "70" if str(device_index) in UNSUPPORTED_GPUS else "90"

    def use(self):
        pass

    def synchronize(self):
        _drain_stream()


class Module:
    def load(self, binary):
        # A new directory, since dlopen would not reload a path that it has loaded.
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory) / "kernel.so").write_bytes(binary)
            self._library = ctypes.CDLL(str(path))

    def get_function(self, name):
        assert hasattr(self._library, name)
        return self._launch

    def _launch(self, grid, block, args):
        (blocks,), (threads,), (table,) = grid, block, args
        assert 0 < blocks < 2**31
        assert table.size == 1
        assert table.nbytes == self._library.get_table_bytes() <= 32764
        if FAULT_FILE.exists():
            FAULT_FILE.unlink()
            _state.is_broken = True
        _drain_stream()
        _threads_library.launch_grid(
            self._library.run_thread, ctypes.c_void_p(table.ctypes.data), blocks, threads
        )


def ndarray(shape, dtype, pointer, strides):
    _drain_stream()
    memory = (ctypes.c_char * pointer.mem.size).from_address(pointer.ptr)
    return np.ndarray(shape, dtype, memory, 0, strides)


def matmul(a, b, out):
    """Unlike NumPy's, CuPy's does not broadcast to `out`, and is wrong for batched bfloat16."""
    assert a.dtype == b.dtype == out.dtype
    assert out.dtype in (np.float32, np.float64)
    assert os.environ.get("CUPY_TF32", "0") == "0"
    if out.shape[:-2] != np.broadcast_shapes(a.shape[:-2], b.shape[:-2]):
        raise ValueError("Output array has an invalid size")
    time.sleep(MATMUL_SECONDS)
    np.matmul(a, b, out=out)


cuda = SimpleNamespace(
    alloc=alloc,
    Device=Device,
    Event=Event,
    MemoryPointer=MemoryPointer,
    Module=Module,
    PinnedMemory=_Allocation,
    UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, size=size),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: int(os.environ.get("EMULATED_GPUS", 1)),
        getDeviceProperties=lambda device_index: {"name": b"Emulated"},
    ),
)
