"""Runs CPU kernels on random shapes, with a guard page at one end of every buffer.

An out-of-bounds access kills the process, so this module runs as a program:
`python -m tests.ops.support.guard_pages SEED ROUNDS`.
"""

import ctypes
import mmap
import sys
import time

import numpy as np

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_core.transforms.call import Call, Kind
from opserve_kernels.allocator import align_size
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from opserve_kernels.cpu.backend import build_program
from opserve_kernels.cpu.jit import JitCompiler, get_host_target
from opserve_kernels.cpu.runtime import CpuRuntime
from opserve_kernels.runtime.executor import Executable

PAGE, CANARY, THREAD_COUNT = mmap.PAGESIZE, 0xA5, 2
LENGTHS = [1, 2, 3, 5, 15, 16, 17, 31, 33, 64, 65, 127, 200, 257]
DTYPES = [DType(x) for x in ("float32", "float32", "float64", "float16", "int8", "int64")]
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedBuffer:
    """A buffer between two guard pages, aligned like the service's buffers.

    It adjoins the trailing guard page if `at_end`, and the leading one otherwise. The unused bytes
    of its pages hold a canary value.
    """

    def __init__(self, nbytes, at_end):
        accessible_bytes = nbytes + -nbytes % PAGE
        self.pages = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * PAGE), np.uint8)
        self.pages[:] = CANARY
        start = PAGE + (accessible_bytes - align_size(nbytes) if at_end else 0)
        self.bytes, self.address = (
            self.pages[start : start + nbytes],
            self.pages.ctypes.data + start,
        )
        self._padding = self.pages[PAGE:start], self.pages[start + nbytes : -PAGE]
        for offset in (0, PAGE + accessible_bytes):
            assert mprotect(self.pages.ctypes.data + offset, PAGE, 0) == 0

    def write_and_protect(self, array):
        """Copy `array` into the buffer and make the buffer read-only."""
        self.bytes[:] = array.reshape(-1).view(np.uint8)
        accessible_bytes = len(self.pages) - 2 * PAGE
        assert mprotect(self.pages.ctypes.data + PAGE, accessible_bytes, mmap.PROT_READ) == 0

    def is_canary_intact(self):
        return all((padding == CANARY).all() for padding in self._padding)


def generate_calls(rng):
    """Yield `(op, input_specs, attrs)` for random calls. An input spec is a shape or an array."""

    def draw_length():
        return int(rng.choice(LENGTHS))

    def draw_3d_shape():
        return tuple(
            rng.permutation([draw_length() % 7 + 1, draw_length(), draw_length()]).tolist()
        )

    def draw_axis():
        return {"axis": int(rng.integers(3))}

    shape, feature_count = draw_3d_shape(), draw_length()
    yield "minimum", [shape, tuple(length if rng.random() < 0.5 else 1 for length in shape)], {}
    for op in ("sum", "max", "argmin", "cummin", "cumulative_sum", "softmax", "sort", "flip"):
        yield op, [draw_3d_shape()], draw_axis()
    yield "topk", [shape], {"k": min(*shape, 3), **draw_axis()}
    yield "permute_dims", [draw_3d_shape()], {"axes": rng.permutation(3).tolist()}
    yield "concat", [shape, shape], draw_axis()
    yield "take", [shape, rng.integers(-min(shape), min(shape), draw_length())], draw_axis()
    for mode in ("constant", "edge", "wrap"):
        paddings = [
            [int(rng.integers(-(length // 2), 9)), int(rng.integers(9))] for length in shape
        ]
        yield "pad", [shape], {"paddings": paddings, "mode": mode}
    yield (
        "cdist",
        [(draw_length(), feature_count), (draw_length(), feature_count)],
        {"p": float(rng.choice([1, 2, 2.5, np.inf]))},
    )
    yield "matmul", [(2, draw_length(), feature_count), (feature_count, draw_length())], {}


def run_guarded(runtime, rng, op, input_specs, attrs):
    """Compile one call and run it with its buffers at each end of their pages in sequence."""
    dtype = DTYPES[rng.integers(3 if op in ("softmax", "cdist") else len(DTYPES))]
    arrays = [
        rng.integers(0, 99, x).astype(dtype.numpy) if type(x) is tuple else x for x in input_specs
    ]
    print(op, dtype, [x.shape for x in arrays], attrs, flush=True)
    inputs = [make_placeholder(TensorType(DType.from_array(x), x.shape)) for x in arrays]
    kind = Kind.VALUE_AND_GRAD if dtype.is_float and op != "argmin" else Kind.FORWARD
    outputs = Call(lambda x: OPS[op].apply(x, attrs), inputs, kind).build_outputs()
    program = build_program(
        compile_graph(Function(inputs, outputs), CPU, verify=True), THREAD_COUNT
    )
    sizes = [*(x.type.nbytes for x in inputs + outputs), program.workspace_bytes]
    for at_end in (True, False):
        buffers = [GuardedBuffer(nbytes, at_end) for nbytes in sizes]
        for buffer, array in zip(buffers, arrays, strict=False):
            buffer.write_and_protect(array)
        for _ in Executable(runtime, program).run([buffer.address for buffer in buffers]):
            time.sleep(1e-4)  # a yield point may be waiting for the compiler thread
        assert all(buffer.is_canary_intact() for buffer in buffers)


if __name__ == "__main__":
    seed, round_count = map(int, sys.argv[1:])
    rng, runtime = (
        np.random.default_rng(seed),
        CpuRuntime(JitCompiler(get_host_target(), None), THREAD_COUNT),
    )
    for _ in range(round_count):
        for call in generate_calls(rng):
            run_guarded(runtime, rng, *call)
