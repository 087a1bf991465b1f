"""Floating-point operation counts of workloads, and the machine's peak rate."""

import math
from collections.abc import Sequence

import numpy as np

from benchmarks.harness.frameworks import Framework
from benchmarks.harness.interleaving import Result
from benchmarks.workloads.workload import Workload


def count_flops(workload: Workload) -> int | None:
    """Return the operation count of `workload`, or None if it has no formula.

    `cdist` counts as one matmul of its size for any `p`, and as three with its gradients.
    """
    shapes = workload.shapes
    match workload.op:
        case "matmul":
            return 2 * math.prod(shapes[0]) * shapes[1][-1]
        case "cdist":
            return (6 if workload.grad else 2) * math.prod(shapes[0]) * shapes[1][-2]
        case "minimum" if workload.grad:  # A comparison and an addition for each input.
            return 4 * math.prod(np.broadcast_shapes(*shapes))
    return None


def get_gflops(result: Result, framework: Framework) -> float | None:
    """Return the GFLOP/s that `framework` reached in `result`, if it was timed."""
    flop_count, timing = count_flops(result.workload), result.timings.get(framework)
    return flop_count / timing.ms / 1e6 if flop_count and timing else None


def get_peak_gflops(results: Sequence[Result]) -> float | None:
    """Return the GFLOP/s of the fastest matmul in `results`, by any framework."""
    matmul_results = (result for result in results if result.workload.op == "matmul")
    return max(
        filter(
            None,
            (
                get_gflops(result, framework)
                for result in matmul_results
                for framework in result.timings
            ),
        ),
        default=None,
    )
