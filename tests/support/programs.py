"""Compiles op graphs in this process, and inspects or runs the resulting programs."""

import numpy as np

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_core.transforms.call import Call, Kind
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from opserve_kernels.cpu.backend import build_program
from opserve_kernels.cpu.task import KernelTask
from opserve_kernels.runtime.executor import Executable
from opserve_kernels.schedule.program import RowTileTask, iterate_tasks


class NodeNamespace:
    """Has a function for each op, like `opserve`, but on graph nodes."""

    def __getattr__(self, op):
        def apply_op(*inputs, **attrs):
            outputs = OPS[op].apply(inputs, attrs)
            return outputs[0] if len(outputs) == 1 else outputs

        return apply_op


def make_op_function(op, **attrs):
    """Return the function, as `compile_plan` takes it, that applies `op` with `attrs`."""
    return lambda xp, *inputs: getattr(xp, op)(*inputs, **attrs)


def describe_array(*shape, dtype=np.float32):
    """Return an array of `shape` and `dtype` that takes no memory, for a plan that is not run."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def compile_plan(function, *arrays, kind="forward", device=CPU):
    """Return the verified plan of `function(xp, *inputs)`, for inputs of the types of `arrays`."""

    def build_outputs(nodes):
        outputs = function(NodeNamespace(), *nodes)
        return outputs if isinstance(outputs, tuple | list) else [outputs]

    inputs = [make_placeholder(TensorType(DType(x.dtype.name), x.shape)) for x in arrays]
    outputs = Call(build_outputs, inputs, Kind(kind)).build_outputs()
    return compile_graph(Function(inputs, outputs), device, verify=True)


def compile_cpu_program(function, *arrays, kind="forward"):
    """Return the program that a CPU worker with two threads runs for `function` on `arrays`."""
    return build_program(compile_plan(function, *arrays, kind=kind), 2)


def find_tasks(program, task_class):
    """Return the tasks of `task_class` in `program`, including nested ones."""
    return [task for task in iterate_tasks(program.tasks) if isinstance(task, task_class)]


def find_cpu_kernels(program, kernel_class=object):
    """Return the kernels of `kernel_class` in the CPU `program`, including nested ones."""
    kernels = (task.kernel for task in find_tasks(program, KernelTask))
    return [kernel for kernel in kernels if isinstance(kernel, kernel_class)]


def find_row_tiles(program):
    return find_tasks(program, RowTileTask)


def allocate_outputs(plan):
    return [np.empty(output.shape, output.dtype.numpy) for output in plan.output_types]


def start_on_cpu(runtime, plan, arrays):
    """Return the output arrays of `plan` on `arrays`, and the generator that computes them."""
    program, outputs = build_program(plan, runtime.pool.thread_count), allocate_outputs(plan)

    def run_program():
        buffers = [*arrays, *outputs, np.empty(program.workspace_bytes, np.uint8)]
        yield from Executable(runtime, program).run([buffer.ctypes.data for buffer in buffers])

    return outputs, run_program()
