"""One framework's implementation of a benchmark case, and how it is timed.

Each adapter has a context manager `open_adapter(threads, device)`, which yields an
`ImplementationFactory`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.workload import Array, Arrays


@dataclass(frozen=True)
class Implementation:
    """One formulation of a workload in one framework."""

    name: str
    compute_outputs: Callable[[], Arrays]
    measure_ms: Callable[[], float]
    """Runs once and returns the milliseconds that are compared."""
    pop_overhead_ms: Callable[[], float | None] = lambda: None
    """Returns the median milliseconds outside `measure_ms`, over the runs since its last call."""


ImplementationFactory = Callable[[BenchmarkCase], Iterable[Implementation]]


def make_timed_implementation(
    name: str,
    run: Callable[[], Sequence[Any]],
    to_numpy: Callable[[Any], Array],
    synchronize: Callable[[], object] | None = None,
) -> Implementation:
    """Return an implementation that times `run` by the wall clock.

    `to_numpy` converts an output for checking, and is not timed. `synchronize` is as in
    `measure_elapsed_ms`.
    """
    return Implementation(
        name, lambda: tuple(map(to_numpy, run())), lambda: measure_elapsed_ms(run, synchronize)
    )


def materialize_outputs(
    run: Callable[[], Sequence[Any]], is_view: Callable[[Any], bool], copy: Callable[[Any], Any]
) -> Callable[[], Sequence[Any]]:
    """Wrap `run` to `copy` each output for which `is_view` is true on the first call.

    Every framework must write new contiguous outputs, as opserve does.
    """
    view_flags: list[bool] = []

    def run_and_copy() -> Sequence[Any]:
        outputs = run()
        if not view_flags:
            view_flags.extend(map(is_view, outputs))
        if True not in view_flags:
            return outputs
        return [
            copy(y) if is_aliased else y for y, is_aliased in zip(outputs, view_flags, strict=True)
        ]

    return run_and_copy


def measure_elapsed_ms(
    run: Callable[[], object], synchronize: Callable[[], object] | None = None
) -> float:
    """Return the milliseconds of `run`, plus `synchronize`, which waits for queued GPU work."""
    start = perf_counter()
    run()
    if synchronize:
        synchronize()
    return (perf_counter() - start) * 1e3
