"""Time each op on 16 elements, and its first call's compilation with a cold and a warm cache."""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from statistics import median

import opserve
from benchmarks.frameworks.opserve_adapter import prepare_resident_call
from benchmarks.harness import report
from benchmarks.workloads import catalog
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from benchmarks.workloads.workload import Workload
from opserve._client.base import Reply

CALL_COUNT = 30
COMPUTE_US = 30
COMPILE_MS = 300


def measure_small_work(compiled_size: str) -> str:
    """Return a report of compute times, and of compile times for inputs of `compiled_size`.

    Ops share one service, so an op that reuses an earlier op's kernel does not compile it.
    """
    # An op's gradient, where it has one, follows its forward workload and replaces it.
    compiled_workloads = {
        workload.op: workload for workload in catalog.build_workloads(catalog.SIZES[compiled_size])
    }
    with tempfile.TemporaryDirectory() as cache:
        with opserve.local(cache_dir=cache) as client:
            cold = _measure_compile_ms(client, compiled_workloads)
        with opserve.local(cache_dir=cache) as client:
            warm = _measure_compile_ms(client, compiled_workloads)
            small = catalog.build_workloads(catalog.SIZES["small"])
            compute = {
                workload.op: _measure_compute_us(client, workload)
                for workload in small
                if not workload.grad
            }
    return "\n\n".join(
        [
            f"## Compute on 16 elements\n\n{_format_table({'Compute, us': compute})}",
            _format_summary(compute, COMPUTE_US, "us"),
            f"## Compiling each op with its gradient, on {compiled_size} inputs",
            _format_table({"First call, ms": cold, "After a restart, ms": warm}),
            _format_summary(cold, COMPILE_MS, "ms"),
            f"After a restart: median {median(warm.values()):.1f} ms, "
            f"maximum {max(warm.values()):.1f} ms.",
        ]
    )


def _prepare_call(client: opserve.Client, workload: Workload) -> Callable[[], Reply]:
    inputs = workload.make_inputs()
    sens = (
        workload.make_cotangents(FLOAT64_REFERENCE.forward(workload, inputs))
        if workload.grad
        else ()
    )
    return prepare_resident_call(
        client, workload, inputs, sens, "value_and_grad" if sens else "forward"
    )


def _measure_compile_ms(
    client: opserve.Client, workloads: Mapping[str, Workload]
) -> dict[str, float]:
    client.run("add", [[[1]]], 1)  # Excludes the compiler's startup from the timings.
    return {
        op: _prepare_call(client, workload)().timings.compile for op, workload in workloads.items()
    }


def _measure_compute_us(client: opserve.Client, workload: Workload) -> float:
    call = _prepare_call(client, workload)
    return 1e3 * median(call().timings.compute for _ in range(CALL_COUNT))


def _format_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """Return one row per op of `columns`, in descending order of the first column."""
    first = next(iter(columns.values()))
    ops = sorted(first, key=first.__getitem__, reverse=True)
    return report.format_markdown_table(
        [{"Op": op} | {name: f"{values[op]:.1f}" for name, values in columns.items()} for op in ops]
    )


def _format_summary(values: Mapping[str, float], target: float, unit: str) -> str:
    missed_count = sum(value >= target for value in values.values())
    return (
        f"Median {median(values.values()):.0f} {unit}, maximum {max(values.values()):.0f} {unit}. "
        f"{missed_count} of {len(values)} ops miss the target of under {target} {unit}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", choices=catalog.SIZES, default="small", help="of the calls that are compiled"
    )
    print(measure_small_work(parser.parse_args().size))
