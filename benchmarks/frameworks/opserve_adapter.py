"""The opserve adapter. Inputs are resident, and the time is the service's reported compute time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import opserve
from benchmarks.harness.implementation import Implementation, ImplementationFactory
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.opserve_programs import GRAPHS, PROGRAMS
from benchmarks.workloads.workload import Arrays, Workload, is_floating
from opserve._client.base import Reply, Target
from opserve_core.protocol import timings


@contextmanager
def open_adapter(threads: int, device: str) -> Iterator[ImplementationFactory]:
    """Start a private service, which sizes its thread pool to the available cores."""
    with opserve.local() as client:
        yield partial(_build_implementations, client.options(device=device))


def prepare_resident_call(
    client: opserve.Client, workload: Workload, inputs: Arrays, sens: Arrays, kind: str
) -> Callable[[], Reply]:
    """Upload `inputs` and `sens`, and return a call of `workload` that keeps its outputs remote."""
    refs, sens_refs = ([*map(client.keep_tensor, arrays)] for arrays in (inputs, sens))
    keep_client = client.options(keep=True)
    if workload.vmap_axis is not None:
        keep_client = keep_client.vmap(in_axes=workload.vmap_axis, out_axes=0)
    wrt = [i for i, x in enumerate(inputs) if is_floating(x)] if sens else None
    target, attrs = _get_target(workload)
    return partial(keep_client.call, target, refs, attrs, kind, sens=sens_refs or None, wrt=wrt)


def _build_implementations(client: opserve.Client, case: BenchmarkCase) -> Iterator[Implementation]:
    yield (
        _build_jit_implementation if case.workload.op in PROGRAMS else _build_request_implementation
    )(client, case)


def _build_request_implementation(client: opserve.Client, case: BenchmarkCase) -> Implementation:
    kind = "grad" if case.workload.grad else "forward"
    call = prepare_resident_call(client, case.workload, case.inputs, case.sens, kind)
    overheads: list[float] = []

    def measure_ms() -> float:
        start = perf_counter()
        reply = call()
        overheads.append((perf_counter() - start) * 1e3 - reply.timings.compute)
        return reply.timings.compute

    def pop_overhead_ms() -> float:
        overhead_ms = median(overheads)
        overheads.clear()
        return overhead_ms

    return Implementation(
        "service",
        lambda: tuple(map(client.get_tensor, call().outputs)),
        measure_ms,
        pop_overhead_ms,
    )


def _build_jit_implementation(client: opserve.Client, case: BenchmarkCase) -> Implementation:
    program = opserve.jit(partial(PROGRAMS[case.workload.op], **case.workload.attrs))
    call = partial(program, *map(opserve.asarray, case.inputs))

    def measure_ms() -> float:
        headers: list[str | None] = []
        hooks = client.state.response_hooks
        hooks.append(
            lambda _, reply: headers.append(reply.headers.get(timings.SERVER_TIMING_HEADER))
        )
        try:
            call()
        finally:
            hooks.pop()
        return sum(timings.Timings.from_header(header).compute for header in headers if header)

    return Implementation("jit", lambda: tuple(map(np.asarray, call())), measure_ms)


def _get_target(workload: Workload) -> tuple[Target, dict[str, Any]]:
    """Return the op or graph that `workload` calls, and the request's attrs."""
    attrs = dict(workload.attrs)
    if not workload.transposed:
        return GRAPHS.get(workload.op, workload.op), attrs
    first, *others = inputs = [f"x{i}" for i in range(len(workload.shapes))]
    outputs = ["y", "indices"] if workload.op == "cummin" else ["y"]
    nodes = [
        {"op": "matrix_transpose", "inputs": [first], "outputs": ["view"]},
        {"op": workload.op, "inputs": ["view", *others], "attrs": attrs, "outputs": outputs},
    ]
    return {"inputs": inputs, "nodes": nodes, "outputs": outputs}, {}
