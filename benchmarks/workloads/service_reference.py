"""Expected outputs from the service's CPU device, for sizes at which NumPy takes minutes."""

import opserve
from benchmarks.workloads.case import Reference
from benchmarks.workloads.workload import Arrays, Workload


def make_cpu_reference(client: opserve.Client) -> Reference:
    cpu = client.options(device="cpu")

    def compute_forward(workload: Workload, inputs: Arrays) -> Arrays:
        return tuple(cpu.call(workload.op, inputs, workload.attrs).outputs)

    def compute_gradient(workload: Workload, inputs: Arrays, sens: Arrays) -> Arrays:
        return tuple(cpu.call(workload.op, inputs, workload.attrs, "grad", sens=sens).outputs)

    return Reference(compute_forward, compute_gradient)
