"""The speed targets of the GPU back end, compared with measured results."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks.harness.frameworks import TORCH, TORCH_COMPILE
from benchmarks.harness.interleaving import Result
from benchmarks.harness.report import format_markdown_table
from benchmarks.workloads.workload import Workload

PYTORCH = (TORCH, TORCH_COMPILE)
MEAN_SPEEDUP = 2
HIGH_SPEEDUP = 5
COPY_BANDWIDTH_FRACTION = 0.85


def format_targets(
    results: Sequence[Result], suite: Sequence[Workload], copy_bandwidth: float
) -> str:
    """Return a Markdown table of the targets and the `results` of `suite`."""
    return format_markdown_table(list(_format_rows(results, suite, copy_bandwidth)))


def _format_rows(
    results: Sequence[Result], suite: Sequence[Workload], copy_bandwidth: float
) -> Iterator[dict[str, str]]:
    speedups = [speedup for result in results if (speedup := result.get_speedup(PYTORCH))]
    mean = geometric_mean(speedups) if len(speedups) == len(suite) else None
    yield _format_row(
        f"Geometric mean over PyTorch, all {len(suite)} rows", mean, MEAN_SPEEDUP, "{:.2f}x"
    )
    for result in results:
        if _has_high_target(result.workload):
            speedup = result.get_speedup(PYTORCH)
            yield _format_row(f"Row {result.row} over PyTorch", speedup, HIGH_SPEEDUP, "{:.2f}x")
    for result in results:
        if result.workload.memory_bound:
            fraction = result.bandwidth and result.bandwidth / copy_bandwidth
            yield _format_row(
                f"Row {result.row}, of a copy's speed", fraction, COPY_BANDWIDTH_FRACTION, "{:.0%}"
            )


def _has_high_target(workload: Workload) -> bool:
    is_long_scan = workload.op == "cummin" and len(workload.shapes[0]) == 1
    return is_long_scan or (workload.op == "cdist" and workload.grad)


def _format_row(
    description: str, measured: float | None, target: float, number_format: str
) -> dict[str, str]:
    return {
        "Measure": description,
        "Target": number_format.format(target),
        "Result": "not measured" if measured is None else number_format.format(measured),
        "Met": "" if measured is None else "yes" if measured >= target else "no",
    }
