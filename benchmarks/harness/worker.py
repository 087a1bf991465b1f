"""Runs one framework in its own process, which works only while its parent waits for it."""

import logging
import multiprocessing
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from unittest.mock import patch

from benchmarks.harness.frameworks import OPSERVE, UNSET_VARIABLES, Framework
from benchmarks.harness.implementation import Implementation
from benchmarks.harness.mapped_case import MappedCase
from benchmarks.harness.timing import TimingConfig, measure_median_ms, wait_until_idle
from benchmarks.workloads.case import BenchmarkCase

RESPONSE_TIMEOUT_SECONDS = 600  # Long enough for torch.compile to build every implementation.
EXIT_TIMEOUT_SECONDS = 5
MAX_IMPLEMENTATION_SLOWDOWN = 2  # Slower ones, relative to the best, are dropped.

log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class Timing:
    ms: float
    implementation_name: str
    overhead_ms: float | None = field(default=None, compare=False)
    """The milliseconds of the whole call that `ms` excludes, if any."""


@dataclass(frozen=True)
class Worker:
    """A framework's process. If it dies or hangs it returns no timings, and others continue."""

    framework: Framework
    pipe: Connection

    def load_case(self, mapped_case: MappedCase) -> None:
        """Start to compile and check the implementations of `mapped_case`, without waiting."""
        self._send(mapped_case)

    def measure_round(self) -> Timing | None:
        """Time the correct implementations, and return the fastest timing, if there is one."""
        self._send(None)
        return self.receive_response()

    def receive_response(self) -> Timing | None:
        """Wait for the last request to finish. Return None if the process has failed."""
        if self.pipe.closed:
            return None
        try:
            if self.pipe.poll(RESPONSE_TIMEOUT_SECONDS):
                response: Timing | None = self.pipe.recv()
                return response
            log.error("  %s took over %s s", self.framework.title, RESPONSE_TIMEOUT_SECONDS)
        except (EOFError, OSError):
            log.error("  %s's process ended", self.framework.title)
        self.pipe.close()
        return None

    def _send(self, request: MappedCase | None) -> None:
        with suppress(OSError):  # `receive_response` reports the failure.
            self.pipe.send(request)


@contextmanager
def spawn_worker(
    framework: Framework, threads: int, device: str, config: TimingConfig
) -> Iterator[Worker]:
    """Start a process that times `framework` on `device`, and stop it when the block ends."""
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=_serve, args=(framework, threads, device, config, child_end))
    # malloc reads its variables as a process starts, so the child cannot set them itself.
    with patch.dict(os.environ, framework.environment):
        for name in UNSET_VARIABLES:
            os.environ.pop(name, None)
        process.start()
    child_end.close()
    try:
        yield Worker(framework, parent_end)
    finally:
        parent_end.close()
        process.join(EXIT_TIMEOUT_SECONDS)
        process.kill()
        process.join()


def _serve(
    framework: Framework, threads: int, device: str, config: TimingConfig, pipe: Connection
) -> None:
    """Load a case for each `MappedCase` on `pipe`, and time one round for each None."""
    open_adapter = pkgutil.resolve_name(framework.entry_point)
    implementations: list[Implementation] = []
    with (
        suppress(EOFError, ConnectionError, KeyboardInterrupt),
        open_adapter(threads, device) as build_implementations,
    ):
        while True:  # Until the parent closes the pipe.
            mapped_case = pipe.recv()
            best = None
            if mapped_case is not None:
                try:
                    case = mapped_case.open()
                except FileNotFoundError:  # The parent was interrupted, and has cleaned up.
                    return
                implementations = [
                    implementation
                    for implementation in build_implementations(case)
                    if _check_implementation(framework, implementation, case)
                ]
            elif implementations:
                timings = [
                    Timing(
                        measure_median_ms(candidate.measure_ms, config),
                        candidate.name,
                        candidate.pop_overhead_ms(),
                    )
                    for candidate in implementations
                ]
                best = min(timings)
                implementations = [
                    candidate
                    for candidate, timing in zip(implementations, timings, strict=True)
                    if timing.ms <= MAX_IMPLEMENTATION_SLOWDOWN * best.ms
                ]
            wait_until_idle(config.idle_seconds)
            pipe.send(best)


def _check_implementation(
    framework: Framework, implementation: Implementation, case: BenchmarkCase
) -> bool:
    """Return whether `implementation` computes the expected outputs of `case`, and log why not."""
    try:
        mismatch = case.describe_mismatch(
            implementation.compute_outputs(), strict=framework == OPSERVE
        )
    except Exception:  # One failing implementation must not abort the suite.
        log.exception("  %s (%s) failed:", framework.title, implementation.name)
        return False
    if mismatch:
        log.warning("  %s (%s) is wrong: %s", framework.title, implementation.name, mismatch)
    return mismatch is None
