"""Runs a plan on either back end. As a script, it runs the pickled request at a path on a GPU."""

import pickle
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from opserve_kernels.cpu.jit import JitCompiler, get_host_target
from opserve_kernels.cpu.runtime import CpuRuntime
from opserve_kernels.cuda.backend import build_program
from opserve_kernels.runtime.executor import Executable
from tests.support.programs import allocate_outputs, start_on_cpu


class RunResult(NamedTuple):
    outputs: list
    loaded_task_count: int
    yield_count: int


def advance_generator(runtime, run, max_yields):
    """Advance the generator `run` until it ends or has yielded `max_yields` times.

    Return the number of kernel tasks loaded, and of yields other than those for the compiler.
    """
    yield_count, wait_count = 0, runtime.loader.wait_count
    with mock.patch.object(runtime, "load_kernels", wraps=runtime.load_kernels) as load_kernels:
        for _ in run:
            if runtime.loader.wait_count > wait_count:
                wait_count = runtime.loader.wait_count
                time.sleep(0.001)
            elif (yield_count := yield_count + 1) == max_yields:
                break
    return sum(len(call.args[0]) for call in load_kernels.call_args_list), yield_count


def run_on_cpu(plan, arrays, max_yields, cache_directory):
    runtime = CpuRuntime(JitCompiler(get_host_target(), cache_directory), 2)
    outputs, run = start_on_cpu(runtime, plan, arrays)
    return outputs, *advance_generator(runtime, run, max_yields)


def run_on_gpu(plan, arrays, max_yields, cache_directory):
    from opserve_kernels.cuda.device import Device
    from opserve_kernels.cuda.nvrtc import NvrtcCompiler
    from opserve_kernels.cuda.runtime import CudaRuntime

    device, program, outputs = Device(0), build_program(plan), allocate_outputs(plan)
    runtime = CudaRuntime(device, NvrtcCompiler(device.architecture, cache_directory))
    input_memory = [device.allocate(array.nbytes) for array in arrays]
    output_memory = [device.allocate(array.nbytes) for array in outputs]
    for memory, array in zip(input_memory, arrays, strict=True):
        device.upload(memory, array.ctypes.data, array.nbytes)
    bases = [*input_memory, *output_memory, device.allocate(program.workspace_bytes)]
    run = Executable(runtime, program).run([memory.ptr for memory in bases])
    counts = advance_generator(runtime, run, max_yields)
    for memory, array in zip(output_memory, outputs, strict=True):
        device.download(memory, array.ctypes.data, array.nbytes)
    return outputs, *counts


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(run_on_gpu(*pickle.loads(path.read_bytes()))))
