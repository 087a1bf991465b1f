"""The NumPy adapter. It has only those gradients that `formulas` has in closed form."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks.frameworks.numpy_ops import LIBRARY
from benchmarks.harness.implementation import (
    Implementation,
    ImplementationFactory,
    make_timed_implementation,
    materialize_outputs,
)
from benchmarks.workloads import formulas
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.library import Tensor
from benchmarks.workloads.workload import Arrays


@contextmanager
def open_adapter(threads: int, device: str) -> Iterator[ImplementationFactory]:
    yield _build_implementations


def _build_implementations(case: BenchmarkCase) -> Iterator[Implementation]:
    workload = case.workload
    tensors = tuple(np.array(x) for x in case.inputs + case.sens)
    if workload.grad:
        named_formulas = formulas.get_gradient_formulas(np, workload, fused=False)
    elif workload.op == "cdist":
        named_formulas = formulas.get_forward_formulas(np, workload, fused=False)
    else:
        named_formulas = iter([("op", LIBRARY.get_formula(workload))])
    for name, formula in named_formulas:
        run = materialize_outputs(
            partial(formula, *tensors), partial(_is_view, tensors), np.ndarray.copy
        )
        yield make_timed_implementation(name, run, np.asarray)


def _is_view(inputs: Arrays, y: Tensor) -> bool:
    return not y.flags.c_contiguous or any(np.may_share_memory(x, y) for x in inputs)
