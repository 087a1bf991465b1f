"""Times all frameworks on a workload in interleaved rounds, since a machine's speed drifts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.harness.frameworks import OPSERVE, Framework
from benchmarks.harness.mapped_case import write_mapped_case
from benchmarks.harness.timing import TimingConfig, to_gigabytes_per_second, wait_until_idle
from benchmarks.harness.worker import Timing, Worker
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.workload import Workload


@dataclass(frozen=True)
class Result:
    """The timings of one row. `nbytes` counts its inputs and outputs."""

    row: int
    workload: Workload
    nbytes: int
    timings: Mapping[Framework, Timing]
    """Each framework's best median. A framework with no correct result is absent."""

    @property
    def bandwidth(self) -> float | None:
        """opserve's GB/s, if the workload is memory-bound."""
        if not self.workload.memory_bound or OPSERVE not in self.timings:
            return None
        return to_gigabytes_per_second(self.nbytes, self.timings[OPSERVE].ms)

    def get_fastest(self, baselines: Iterable[Framework]) -> Framework | None:
        timed = (baseline for baseline in baselines if baseline in self.timings)
        return min(timed, key=lambda baseline: self.timings[baseline].ms, default=None)

    def get_speedup(self, baselines: Iterable[Framework]) -> float | None:
        """Return opserve's speedup over the fastest of `baselines`, if both were timed."""
        baseline = self.get_fastest(baselines)
        if baseline is None or OPSERVE not in self.timings:
            return None
        return self.timings[baseline].ms / self.timings[OPSERVE].ms


def run_interleaved(
    row: int, case: BenchmarkCase, workers: Sequence[Worker], rounds: int, config: TimingConfig
) -> Result:
    """Time `case` on each of `workers` in sequence, `rounds` times, and keep the best medians."""
    with write_mapped_case(case) as mapped_case:
        for worker in workers:
            worker.load_case(mapped_case)
        for worker in workers:
            worker.receive_response()
    wait_until_idle(config.idle_seconds)  # The reference may have used a thread pool.
    best: dict[Framework, Timing] = {}
    for _ in range(rounds):
        for worker in workers:
            if timing := worker.measure_round():
                best[worker.framework] = min(timing, best.get(worker.framework, timing))
        limit_ms = config.max_slowdown * min(
            (timing.ms for framework, timing in best.items() if framework != OPSERVE), default=0
        )
        timed = (worker for worker in workers if worker.framework in best)
        workers = [
            worker
            for worker in timed
            if worker.framework == OPSERVE or best[worker.framework].ms <= limit_ms
        ]
    return Result(row, case.workload, case.nbytes, best)
