"""Median times of warm calls, idle detection between rounds, and copy bandwidth."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median_low
from time import perf_counter, process_time, sleep

import numpy as np

from benchmarks.harness.implementation import measure_elapsed_ms

MIN_CALLS = 5
MAX_CALLS = 500
LONG_CALL_MS = 400  # A shorter first call may be mostly page faults, so it never counts.


@dataclass(frozen=True)
class TimingConfig:
    """A longer round has a more stable median, but more drift between frameworks."""

    round_seconds: float
    max_round_seconds: float
    """Ends a round even if it has made fewer than `MIN_CALLS` calls."""
    idle_seconds: float
    """How long a process must stay idle after its round."""
    max_slowdown: float
    """A baseline this many times slower than the fastest is dropped from later rounds."""


DEFAULT_TIMING = TimingConfig(0.2, 1.5, 0.02, math.inf)
QUICK_TIMING = TimingConfig(0.015, 0.04, 0.01, 1.5)


def measure_median_ms(
    measure_ms: Callable[[], float], config: TimingConfig = DEFAULT_TIMING
) -> float:
    """Return the median of `measure_ms`, called repeatedly for one round of `config`."""
    first_ms = (
        measure_ms()
    )  # Wakes the threads and refills the caches after another framework's round.
    if first_ms > max(LONG_CALL_MS, 2e3 * config.max_round_seconds):
        return first_ms
    samples: list[float] = []
    start = perf_counter()
    for calls in range(1, MAX_CALLS + 1):
        samples.append(measure_ms())
        limit_seconds = config.round_seconds if calls >= MIN_CALLS else config.max_round_seconds
        if (
            calls > 1 and perf_counter() - start > limit_seconds
        ):  # A heap may grow on the second call too.
            break
    return median_low(samples)


def wait_until_idle(idle_seconds: float) -> None:
    """Wait until this process uses almost no CPU time for `idle_seconds`.

    Thread pools spin before they sleep. Raise `TimeoutError` after about 5 seconds.
    """
    for _ in range(round(5 / idle_seconds)):
        start_cpu_seconds = process_time()
        sleep(idle_seconds)
        if process_time() - start_cpu_seconds < idle_seconds / 20:
            return
    raise TimeoutError("idle threads keep spinning, which would slow the other frameworks")


def to_gigabytes_per_second(nbytes: int, ms: float) -> float:
    return nbytes / ms / 1e6


def measure_copy_bandwidth(threads: int, rounds: int) -> float:
    """Return the GB/s, read plus written, of copying a 4096x2048 float32 tensor on `threads`."""
    repeats = 8  # Hides the cost of dispatching to Python's threads.
    source = np.ones(4096 * 2048, np.float32)
    sources, targets = np.array_split(source, threads), np.array_split(source.copy(), threads)

    def copy_chunk(index: int) -> None:
        for _ in range(repeats):
            np.copyto(targets[index], sources[index])

    with ThreadPoolExecutor(threads) as pool:

        def measure_ms() -> float:
            return measure_elapsed_ms(lambda: list(pool.map(copy_chunk, range(threads)))) / repeats

        return to_gigabytes_per_second(
            2 * source.nbytes, min(measure_median_ms(measure_ms) for _ in range(rounds))
        )
