"""Prometheus metrics. No label value comes from user input."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from opserve_core.protocol.timings import Timings

_BUCKET_BOUNDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, np.inf)
_BATCH_SIZE = 1024


@dataclass(frozen=True)
class ServiceStats:
    """A snapshot of the service's state. The keys of each mapping become label values."""

    active_request_count: int
    max_active_requests: int
    used_bytes_by_pool: Mapping[str, int]
    limit_bytes_by_pool: Mapping[str, int]
    entries_by_cache: Mapping[str, int]
    plan_cache_hit_count: int
    plan_cache_miss_count: int
    ready_workers_by_device: Mapping[str, int]
    restarts_by_device: Mapping[str, int]


class _DurationHistogram:
    """Buckets samples in batches. The library's own histogram slows a small call by a fifth."""

    def __init__(self) -> None:
        self._pending_ms: list[float] = []
        self._bucket_counts, self._total_seconds = np.zeros(len(_BUCKET_BOUNDS), int), 0.0

    def add_sample(self, duration_ms: float) -> None:
        self._pending_ms.append(duration_ms)
        if len(self._pending_ms) >= _BATCH_SIZE:
            self._flush_samples()

    def add_to_family(self, family: HistogramMetricFamily, label_value: str) -> None:
        """Add the cumulative bucket counts to `family`, as the series `label_value`."""
        self._flush_samples()
        bounds = [*map(str, _BUCKET_BOUNDS[:-1]), "+Inf"]
        buckets = [*zip(bounds, self._bucket_counts.tolist(), strict=True)]
        family.add_metric([label_value], buckets, self._total_seconds)

    def _flush_samples(self) -> None:
        seconds, self._pending_ms = np.sort(self._pending_ms) / 1e3, []
        self._bucket_counts += np.searchsorted(seconds, _BUCKET_BOUNDS, "right")
        self._total_seconds += float(seconds.sum())


class Metrics:
    """A Prometheus collector of request metrics and of the state that `get_stats` returns."""

    def __init__(self, get_stats: Callable[[], ServiceStats]) -> None:
        self._get_stats = get_stats
        self._request_counts: Counter[tuple[str, int]] = Counter()
        self._route_durations = defaultdict[str, _DurationHistogram](_DurationHistogram)
        self._phase_durations = [_DurationHistogram() for _ in Timings._fields]

    def record_response(self, route: str, status: int, duration_ms: float) -> None:
        """Count a response with the HTTP `status` to `route`, ready after `duration_ms`."""
        self._request_counts[route, status] += 1
        self._route_durations[route].add_sample(duration_ms)

    def record_timings(self, timings: Timings) -> None:
        """Add each phase of one run's `timings` to its histogram."""
        for histogram, duration_ms in zip(self._phase_durations, timings, strict=True):
            histogram.add_sample(duration_ms)

    def render_text(self) -> bytes:
        """Return all metrics, with those of the process, in the Prometheus text format."""
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families; `prometheus_client` calls this."""
        requests = CounterMetricFamily("opserve_requests", "Responses", labels=["route", "status"])
        for (route, status), count in self._request_counts.items():
            requests.add_metric([route, str(status)], count)
        yield requests
        yield _build_histogram_family(
            "request", "Time until the response is ready", "route", self._route_durations
        )
        phases = dict(zip(Timings._fields, self._phase_durations, strict=True))
        yield _build_histogram_family("phase", "The phases of Server-Timing", "phase", phases)
        yield from _build_state_families(self._get_stats())


def _build_state_families(stats: ServiceStats) -> Iterator[Metric]:
    """Yield the gauges and counters that report `stats`."""
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    yield gauge("opserve_queue_requests", "Active requests", stats.active_request_count)
    yield gauge("opserve_queue_limit", "Maximum active requests", stats.max_active_requests)
    lookups = {"hit": stats.plan_cache_hit_count, "miss": stats.plan_cache_miss_count}
    yield _build_family(gauge, "memory_bytes", "Bytes in use", "pool", stats.used_bytes_by_pool)
    yield _build_family(
        gauge, "memory_limit_bytes", "Memory limit in bytes", "pool", stats.limit_bytes_by_pool
    )
    yield _build_family(
        gauge, "cache_entries", "Entries in each cache", "cache", stats.entries_by_cache
    )
    yield _build_family(counter, "plan_cache_lookups", "Plan cache lookups", "result", lookups)
    yield _build_family(
        gauge, "workers_ready", "Ready workers", "device", stats.ready_workers_by_device
    )
    yield _build_family(
        counter, "worker_restarts", "Worker restarts", "device", stats.restarts_by_device
    )


def _build_histogram_family(
    name: str, description: str, label: str, histograms: Mapping[str, _DurationHistogram]
) -> Metric:
    """Return `opserve_{name}_seconds`, with each key of `histograms` as a value of `label`."""
    family = HistogramMetricFamily(f"opserve_{name}_seconds", description, labels=[label])
    for label_value, histogram in histograms.items():
        histogram.add_to_family(family, label_value)
    return family


def _build_family(
    family_type: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    """Return `opserve_{name}`, with each key of `values` as a value of `label`."""
    family = family_type(f"opserve_{name}", description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
