"""The adapter for jitted JAX. Its indices stay int32, which saves it some memory traffic."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.frameworks.jax_ops import LIBRARY, NOT_JITTABLE
from benchmarks.harness.implementation import (
    Implementation,
    ImplementationFactory,
    make_timed_implementation,
)
from benchmarks.workloads import formulas
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.formulas import NamedFormulas
from benchmarks.workloads.library import Formula, Tensor, Tensors
from benchmarks.workloads.workload import Workload


@contextmanager
def open_adapter(threads: int, device: str) -> Iterator[ImplementationFactory]:
    """Yield the factory, for the CPU only. XLA sizes its thread pool to the available cores."""
    yield _build_implementations


def _build_implementations(case: BenchmarkCase) -> Iterator[Implementation]:
    workload = case.workload
    tensors = [jnp.array(x) for x in case.inputs + case.sens]
    for name, formula in (
        _get_gradient_formulas(workload) if workload.grad else _get_forward_formulas(workload)
    ):
        if workload.transposed:
            formula = formulas.transpose_first_input(formula)
        if workload.vmap_axis is not None:
            formula = jax.vmap(formula, in_axes=workload.vmap_axis)
        jitted = jax.jit(partial(_copy_aliased_outputs, formula))
        yield make_timed_implementation(name, partial(_run_blocking, jitted, *tensors), np.asarray)


def _copy_aliased_outputs(formula: Formula, *tensors: Tensor) -> Tensors:
    """Apply `formula`, and copy any output that is one of `tensors`, which jit would alias."""
    return tuple(jnp.copy(y) if any(y is x for x in tensors) else y for y in formula(*tensors))


def _run_blocking(formula: Formula, *tensors: Tensor) -> Tensors:
    return tuple(y.block_until_ready() for y in formula(*tensors))


def _get_forward_formulas(workload: Workload) -> NamedFormulas:
    yield from formulas.get_forward_formulas(jnp, workload, fused=True)
    attrs = workload.attrs
    match workload.op:
        case "cummin" | "cummax":
            yield "two scans", partial(_extremum_by_two_scans, workload.op, attrs["axis"])
            yield "loop", partial(_extremum_by_loop, workload.op, attrs["axis"])
        case "pad" if attrs["mode"] == "constant":
            config = [(before, after, 0) for before, after in attrs["paddings"]]
            yield "op", lambda x: (lax.pad(x, jnp.zeros((), x.dtype), config),)
        case "pad":
            yield "op", lambda x: (jnp.pad(x, attrs["paddings"], attrs["mode"]),)
        case op if op not in NOT_JITTABLE:
            yield from formulas.get_library_formulas(LIBRARY, workload)


def _get_gradient_formulas(workload: Workload) -> NamedFormulas:
    yield from formulas.get_gradient_formulas(jnp, workload, fused=True)
    for name, formula in _get_forward_formulas(workload):
        if workload.op in ("cummin", "cummax"):
            formula = partial(_gather_extremum, formula, workload.attrs["axis"])
        yield f"{name}, vjp", partial(_vjp, formula, len(workload.shapes))


def _vjp(formula: Formula, input_count: int, *tensors: Tensor) -> Tensors:
    """Return the gradients of `formula`. `tensors` is `input_count` inputs, then cotangents."""
    _, pullback = jax.vjp(
        lambda *inputs: _select_floating(formula(*inputs)), *tensors[:input_count]
    )
    return _select_floating(pullback(tensors[input_count:]))


def _select_floating(tensors: Tensors) -> Tensors:
    return tuple(x for x in tensors if jnp.issubdtype(x.dtype, jnp.floating))


def _extremum_by_two_scans(op: str, axis: int, x: Tensor) -> Tensors:
    axis %= x.ndim
    extremum = getattr(lax, op)(x, axis)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return extremum, lax.cummax(jnp.where((x == extremum) | jnp.isnan(x), positions, 0), axis)


def _extremum_by_loop(op: str, axis: int, x: Tensor) -> Tensors:
    compare = jnp.less_equal if op == "cummin" else jnp.greater_equal

    def step(extremum: Tensors, item: Tensors) -> tuple[Tensors, Tensors]:
        is_new_extremum = compare(item[0], extremum[0]) | jnp.isnan(item[0])
        extremum = tuple(
            jnp.where(is_new_extremum, new, old) for new, old in zip(item, extremum, strict=True)
        )
        return extremum, extremum

    x = jnp.moveaxis(x, axis, 0)
    first: Tensors = (x[0], jnp.zeros(x.shape[1:], jnp.int32))
    items: Tensors = (x, jnp.arange(len(x), dtype=jnp.int32))
    _, outputs = lax.scan(step, first, items)
    return tuple(jnp.moveaxis(y, 0, axis) for y in outputs)


def _gather_extremum(scan: Formula, axis: int, x: Tensor) -> Tensors:
    """Gather at the reported indices, because `lax.cummin` splits its gradient among ties."""
    _, indices = scan(lax.stop_gradient(x))
    return (jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"),)
