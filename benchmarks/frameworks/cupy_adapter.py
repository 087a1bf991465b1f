"""The CuPy adapter, for a machine without PyTorch CUDA, and the GPU's copy bandwidth."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import cupy

from benchmarks.harness.implementation import (
    Implementation,
    ImplementationFactory,
    make_timed_implementation,
    measure_elapsed_ms,
)
from benchmarks.harness.timing import measure_median_ms, to_gigabytes_per_second
from benchmarks.workloads import formulas
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.formulas import NamedFormulas
from benchmarks.workloads.library import Tensor, Tensors
from benchmarks.workloads.workload import Shape, Workload
from tests.ops.support import references


@contextmanager
def open_adapter(threads: int, device: str) -> Iterator[ImplementationFactory]:
    yield _build_implementations


def measure_copy_bandwidth(shape: Shape, rounds: int) -> float:
    """Return the GB/s, read plus written, of copying a float32 tensor of `shape` on the GPU."""
    source, target = cupy.ones(shape, "float32"), cupy.empty(shape, "float32")
    copy = partial(cupy.copyto, target, source)
    measure_ms = partial(measure_elapsed_ms, copy, cupy.cuda.runtime.deviceSynchronize)
    return to_gigabytes_per_second(
        2 * source.nbytes, min(measure_median_ms(measure_ms) for _ in range(rounds))
    )


def _build_implementations(case: BenchmarkCase) -> Iterator[Implementation]:
    cupy.get_default_memory_pool().free_all_blocks()  # opserve shares the GPU's memory.
    tensors = [cupy.asarray(x) for x in case.inputs + case.sens]
    for name, formula in _get_formulas(case.workload):
        run = partial(formula, *tensors)
        yield make_timed_implementation(
            name, run, cupy.asnumpy, cupy.cuda.runtime.deviceSynchronize
        )


def _get_formulas(workload: Workload) -> NamedFormulas:
    """Yield the formulas of `workload`. CuPy has no cdist, so it also runs the fusible ones."""
    if workload.grad:
        yield from formulas.get_gradient_formulas(cupy, workload, fused=True)
        return
    yield from formulas.get_forward_formulas(cupy, workload, fused=True)
    match workload.op:
        case "cummin":
            yield "doubling", partial(_cummin_by_doubling, workload.attrs["axis"])
        case "pad":
            yield (
                "op",
                lambda x: (references.pad(x, **workload.attrs),),
            )  # NumPy dispatches to CuPy.


def _cummin_by_doubling(axis: int, x: Tensor) -> Tensors:
    """Scan along `axis` in log2(n) passes, since CuPy scans only sums and products."""
    minima, positions = x.copy(), cupy.empty(x.shape, "int64")
    values, indices = cupy.moveaxis(minima, axis, -1), cupy.moveaxis(positions, axis, -1)
    indices[...] = cupy.arange(x.shape[axis])
    for bit in range((x.shape[axis] - 1).bit_length()):
        step = 1 << bit
        is_earlier_smaller = values[..., :-step] < values[..., step:]
        for y in (values, indices):
            y[..., step:] = cupy.where(is_earlier_smaller, y[..., :-step], y[..., step:])
    return minima, positions
