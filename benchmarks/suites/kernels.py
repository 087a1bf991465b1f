"""Time opserve's main kernels against PyTorch, JAX and torch.compile."""

import math
import sys
from collections.abc import Sequence
from functools import partial

from benchmarks.harness import command, flops, report
from benchmarks.harness.frameworks import BASELINES, OPSERVE
from benchmarks.harness.interleaving import Result
from benchmarks.harness.timing import measure_copy_bandwidth
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from benchmarks.workloads.workload import Shape, Workload
from opserve_core.system import get_available_cpu_count

MATRIX = (4096, 2048)
BROADCAST = ((48, 1, 80, 1), (1, 32, 1, 64))
IMAGES = (32, 64, 62, 62)
POINTS = (1024, 128)
PAD_AND_CROP = {"paddings": [[0, 0], [0, 0], [1, 1], [2, -1]], "mode": "constant"}
SQUARE = (1024, 1024)
ROUNDING_TOLERANCE = 1e-5  # The tolerance of a float32 result that takes many roundings.

# The target speedup over the fastest baseline, for each row.
TARGETS = (1, 1.2, 2, 1.5, 15, 1.3, 1, 1.4, 2, 2, 5, 2, 6, 1.3, 1.1, 0.9)
ROWS_IN_MEANS = 13
MAX_OVERHEAD_MS = 0.5


def build_core_workloads(
    matrix: Shape, broadcast: tuple[Shape, Shape], images: Shape, points: Shape
) -> tuple[Workload, ...]:
    """Return the rows shared with the GPU suite. Append new ones, to keep the row numbers."""
    return (
        Workload("add", (matrix, matrix), memory_bound=True),
        Workload("minimum", (matrix, matrix), grad=True, memory_bound=True),
        Workload("minimum", broadcast, grad=True),
        Workload("cummin", (matrix,), {"axis": -1}, memory_bound=True),
        Workload("cummin", (matrix,), {"axis": 0}, memory_bound=True),
        Workload("cummin", ((math.prod(matrix),),), {"axis": -1}, memory_bound=True),
        Workload("pad", (images,), PAD_AND_CROP, memory_bound=True),
        *(Workload("cdist", (points, points), {"p": p}) for p in (1, 2, 3)),
        *(Workload("cdist", (points, points), {"p": p}, grad=True) for p in (1, 2, 3)),
    )


SUITE = (
    *build_core_workloads(MATRIX, BROADCAST, IMAGES, POINTS),
    Workload("softmax", (MATRIX,), {"axis": -1}, memory_bound=True, tolerance=ROUNDING_TOLERANCE),
    Workload(
        "minimum chain",
        (MATRIX, MATRIX[1:], MATRIX, MATRIX),
        memory_bound=True,
        tolerance=ROUNDING_TOLERANCE,
    ),
    Workload("matmul", (SQUARE, SQUARE), tolerance=ROUNDING_TOLERANCE),
)


def main() -> None:
    options = command.parse_options(SUITE, __doc__, BASELINES)
    results = command.run_suite(SUITE, options, "cpu", FLOAT64_REFERENCE)
    threads = get_available_cpu_count()
    copy_bandwidth, peak_gflops = (
        measure_copy_bandwidth(threads, options.rounds),
        flops.get_peak_gflops(results),
    )
    format_cells = partial(_format_extra_cells, peak_gflops)
    print(
        report.format_results(
            results,
            [OPSERVE, *options.baselines],
            copy_bandwidth=copy_bandwidth,
            format_extra_cells=format_cells,
        )
    )
    print(f"\nA copy on {threads} threads moves {copy_bandwidth:.0f} GB/s.")
    if peak_gflops:
        print(f"The best matmul, which stands for peak arithmetic, does {peak_gflops:.0f} GFLOP/s.")
    if core_results := [result for result in results if result.row <= ROWS_IN_MEANS]:
        print(f"Rows 1 to {ROWS_IN_MEANS}. {report.format_geometric_means(core_results)}")
    if slow_rows := _format_slow_rows(results):
        print(f"Failed: a whole call takes over {MAX_OVERHEAD_MS} ms more on rows {slow_rows}.")
    command.exit_unless_correct(results, options.rows)
    sys.exit(bool(slow_rows))


def _format_extra_cells(peak_gflops: float | None, result: Result) -> dict[str, str]:
    gflops = None if result.workload.memory_bound else flops.get_gflops(result, OPSERVE)
    overhead = _get_overhead_ms(result)
    return {
        "Of peak": f"{gflops / peak_gflops:.0%}" if gflops and peak_gflops else "",
        **report.format_target_cells(TARGETS[result.row - 1], result),
        "Rest of the call, ms": "" if overhead is None else f"{overhead:.2f}",
    }


def _get_overhead_ms(result: Result) -> float | None:
    return result.timings[OPSERVE].overhead_ms if OPSERVE in result.timings else None


def _format_slow_rows(results: Sequence[Result]) -> str:
    return ", ".join(str(r.row) for r in results if (_get_overhead_ms(r) or 0) > MAX_OVERHEAD_MS)


if __name__ == "__main__":
    main()
