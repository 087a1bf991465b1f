"""Measure how time and memory scale with ten times the rows, and with a second thread."""

import tempfile
from dataclasses import replace

import psutil

import opserve
from benchmarks.frameworks.opserve_adapter import prepare_resident_call
from benchmarks.harness import report
from benchmarks.harness.timing import measure_median_ms
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from benchmarks.workloads.workload import Workload

SCALE_FACTOR = 10
ROUNDS = 3
# The smaller size already exceeds the caches, so that both sizes run from main memory.
MATRIX, POINTS = (2048, 4096), (512, 128)
SUITE = (
    Workload("minimum", (MATRIX, MATRIX[1:]), grad=True),
    Workload("cummin", (MATRIX,), {"axis": 0}),
    Workload("softmax", (MATRIX,)),
    Workload("cdist", (POINTS, (2048, 128)), {"p": 3}),
    Workload("cdist", (POINTS, (2048, 128)), {"p": 1}, grad=True),
    Workload("matmul", ((512, 1024), (1024, 1024))),
)


def measure_workload(workload: Workload, threads: int, cache_directory: str) -> tuple[float, int]:
    """Return the time of `workload` on `threads`, and the worker's shared memory in bytes."""
    inputs = workload.make_inputs()
    sens = (
        workload.make_cotangents(FLOAT64_REFERENCE.forward(workload, inputs))
        if workload.grad
        else ()
    )
    with opserve.local(threads=threads, cache_dir=cache_directory) as client:
        (worker,) = (
            process
            for service in psutil.Process().children()
            for process in service.children()
            if "cpu_main" in str(process.cmdline())
        )
        call = prepare_resident_call(client, workload, inputs, sens, "grad" if sens else "forward")
        ms = min(measure_median_ms(lambda: call().timings.compute) for _ in range(ROUNDS))
        return ms, sum(
            mapping.rss for mapping in worker.memory_maps() if "memfd:opserve" in mapping.path
        )


def measure_scaling(workload: Workload, cache_directory: str) -> dict[str, str]:
    """Return the table row of `workload`, using the kernel cache in `cache_directory`."""
    (rows, *other_lengths), *other_shapes = workload.shapes
    larger = replace(workload, shapes=((SCALE_FACTOR * rows, *other_lengths), *other_shapes))
    (ms, nbytes), (larger_ms, larger_bytes) = (
        measure_workload(w, 2, cache_directory) for w in (workload, larger)
    )
    single_thread_ms, _ = measure_workload(larger, 1, cache_directory)
    return {
        "Workload": workload.title,
        f"Time at {SCALE_FACTOR}x": f"{larger_ms / ms:.1f}x",
        f"Memory at {SCALE_FACTOR}x": f"{larger_bytes / nbytes:.1f}x",
        "Two threads over one": f"{single_thread_ms / larger_ms:.2f}x",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(
            report.format_markdown_table(
                [measure_scaling(workload, directory) for workload in SUITE]
            )
        )
