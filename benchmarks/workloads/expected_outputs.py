"""Expected outputs in float64, from NumPy, or from PyTorch's autograd for other gradients."""

import numpy as np

from benchmarks.frameworks.numpy_ops import LIBRARY
from benchmarks.workloads import reference
from benchmarks.workloads.baseline_programs import PROGRAMS
from benchmarks.workloads.case import Reference
from benchmarks.workloads.workload import Arrays, Workload


def _compute_forward(workload: Workload, inputs: Arrays) -> Arrays:
    if workload.op in reference.FORWARD_OPS:
        return reference.compute_forward(workload, inputs)
    if workload.op in PROGRAMS:
        outputs = PROGRAMS[workload.op][0](LIBRARY, *inputs, **workload.attrs)
    else:
        outputs = LIBRARY.get_formula(workload)(*inputs)
    return tuple(map(np.asarray, outputs))


def _compute_gradient(workload: Workload, inputs: Arrays, sens: Arrays) -> Arrays:
    if workload.op in reference.GRADIENT_OPS:
        return reference.compute_gradient(workload, inputs, *sens)

    from benchmarks.frameworks import torch_adapter  # Only the sweep needs PyTorch in this process.

    return torch_adapter.compute_reference_gradient(workload, inputs, sens)


FLOAT64_REFERENCE = Reference(_compute_forward, _compute_gradient)
