"""Time opserve's main kernels on a GPU, against PyTorch CUDA or, without it, CuPy."""

import subprocess
import sys
from collections.abc import Mapping, Sequence

import opserve
from benchmarks.harness import command, gpu_targets, report
from benchmarks.harness.frameworks import CUPY, OPSERVE, TORCH, TORCH_COMPILE, Framework
from benchmarks.suites import kernels
from benchmarks.workloads import service_reference
from benchmarks.workloads.workload import Workload

# 256 MiB a tensor is several times a GPU's cache. More would hide a launch's cost better, but
# making and checking the data on the host is what takes the time.
MATRIX = (16384, 4096)
BROADCAST = ((96, 1, 160, 1), (1, 64, 1, 64))
IMAGES = (256, 64, 62, 62)
# Keeps the terms under 2^31, since a baseline may store them all in one tensor.
POINTS = (3840, 128)
SUITE = kernels.build_core_workloads(MATRIX, BROADCAST, IMAGES, POINTS)


def main(suite: Sequence[Workload], baselines: Mapping[str, Framework]) -> None:
    options = command.parse_options(suite, __doc__, baselines)
    with opserve.local() as client:
        try:
            name = client.options(device="gpu").call("add", [1, 2]).device
        except opserve.Error as error:
            sys.exit(str(error))
        (model,) = (device["model"] for device in client.devices() if device["name"] == name)

        from benchmarks.frameworks import (
            cupy_adapter,  # CuPy is known to be installed only at this point.
        )

        copy_bandwidth = cupy_adapter.measure_copy_bandwidth(suite[0].shapes[0], options.rounds)
        print(f"{name} is {model}. A copy on it moves {copy_bandwidth:.0f} GB/s.\n", flush=True)
        results = command.run_suite(
            suite, options, "gpu", service_reference.make_cpu_reference(client)
        )
    baseline_groups = {"the fastest peer": options.baselines}
    print(
        report.format_results(
            results, [OPSERVE, *options.baselines], baseline_groups, copy_bandwidth
        )
    )
    print(f"\n{gpu_targets.format_targets(results, suite, copy_bandwidth)}")
    command.exit_unless_correct(results, options.rows)


def _find_baselines() -> dict[str, Framework]:
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if subprocess.run(probe, capture_output=True, timeout=120).returncode:
        return {"cupy": CUPY}
    return {"torch": TORCH, "compile": TORCH_COMPILE}


if __name__ == "__main__":
    main(SUITE, _find_baselines())
