"""The emulator detects the kinds of bug that it exists to find."""

import os
import subprocess
import sys

import pytest

from tests.support.gpu_emulation import enable_gpu_emulation

# Runs a sum whose CUDA source has the first argument replaced by the second.
MUTATED_SUM_SCRIPT = """
import sys
import cupy
from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import GPU
from opserve_kernels.cuda.backend import build_program
from opserve_kernels.cuda.device import Device
from opserve_kernels.cuda.kernel import KernelVariant
from opserve_kernels.cuda.nvrtc import NvrtcCompiler
from opserve_kernels.cuda.runtime import CudaRuntime
from opserve_kernels.runtime.executor import Executable

generate_source = KernelVariant.generate_source
KernelVariant.generate_source = lambda self: generate_source(self).replace(*sys.argv[1:])
x = make_placeholder(TensorType(DType.FLOAT32, (700,)))
program = build_program(compile_graph(Function([x], OPS["sum"].apply([x], {})), GPU))
device = Device(0)
allocations = [device.allocate(nbytes) for nbytes in (2800, 4, program.workspace_bytes)]
executable = Executable(CudaRuntime(device, NvrtcCompiler("90", None)), program)
list(executable.run([allocation.ptr for allocation in allocations]))
"""


def run_mutated_sum(original, replacement):
    command = [sys.executable, "-c", MUTATED_SUM_SCRIPT, original, replacement]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ, timeout=120)


@pytest.mark.parametrize(
    ("sanitizer", "original", "replacement", "expected_report"),
    [
        ("thread", "__syncthreads();", "", "data race"),
        ("address", "__syncthreads();", "if (thread) __syncthreads();", "never reach"),
        ("address", "args.reduction.count)", "args.reduction.count + 1)", "heap-buffer-overflow"),
        ("address", "states[BLOCK_THREADS]", "states[BLOCK_THREADS - 1]", "global-buffer-overflow"),
    ],
)
def test_an_injected_bug_is_reported(
    monkeypatch, tmp_path, sanitizer, original, replacement, expected_report
):
    enable_gpu_emulation(monkeypatch, tmp_path, sanitizer)
    process = run_mutated_sum(original, replacement)
    assert process.returncode
    assert expected_report in process.stderr
