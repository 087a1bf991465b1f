"""Time unusual shapes, dtypes and data from a random seed against the baselines, slowest first."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.harness import command, report
from benchmarks.harness.frameworks import BASELINES, OPSERVE
from benchmarks.harness.timing import DEFAULT_TIMING
from benchmarks.suites.kernels import ROUNDING_TOLERANCE
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from benchmarks.workloads.workload import DataPattern, Shape, Workload

ELEMENTS = 4_000_000  # About a millisecond or two of memory traffic for each tensor.
TERMS = 60_000_000  # The pairs times the features of a cdist.
TIMING = replace(DEFAULT_TIMING, round_seconds=0.08, max_round_seconds=0.25, max_slowdown=2)

make_streaming_workload = partial(Workload, memory_bound=True)


class ShapeSampler(random.Random):
    def sample_length(self, length: float) -> int:
        """Return an odd length within 25% of `length`, which is prime half of the time."""
        n = round(length * self.uniform(0.75, 1.25)) | 1
        return next(filter(_is_prime, range(n, 2 * n + 2))) if self.random() < 0.5 else n

    def sample_shape(self, *lengths: int, elements: int = ELEMENTS) -> Shape:
        """Return `lengths`, with each -1 sampled so that their product is about `elements`."""
        free_length = (elements / abs(math.prod(lengths))) ** (1 / lengths.count(-1))
        return tuple(self.sample_length(free_length) if n == -1 else n for n in lengths)

    def sample_point_shapes(self, features: int, terms: int = TERMS) -> tuple[Shape, Shape]:
        n, m = self.sample_shape(-1, -1, elements=min(terms // features, ELEMENTS))
        return (n, features), (m, features)


def _is_prime(n: int) -> bool:
    return all(n % factor for factor in range(2, math.isqrt(n) + 1))


def _build_elementwise_workloads(sampler: ShapeSampler) -> Iterator[Workload]:
    yield make_streaming_workload("add", (sampler.sample_shape(-1, 3), (3,)))
    tall = sampler.sample_shape(-1, 2)
    yield make_streaming_workload("minimum", (tall, (tall[0], 1)))
    for op, dtype in [
        ("add", np.float16),
        ("minimum", ml_dtypes.bfloat16),
        ("minimum", np.int8),
        ("add", np.int64),
    ]:
        yield make_streaming_workload(op, (sampler.sample_shape(-1, -1),) * 2, dtype=dtype)
    shape = sampler.sample_shape(-1, -1)
    yield make_streaming_workload("add", (shape, shape[::-1]), transposed=True)
    yield make_streaming_workload("add", (sampler.sample_shape(-1, -1, -1),) * 2, vmap_axis=1)
    yield make_streaming_workload(
        "minimum", (sampler.sample_shape(-1, -1),) * 2, data=DataPattern.NANS
    )
    yield make_streaming_workload(
        "minimum", (sampler.sample_shape(-1, -1),) * 2, grad=True, data=DataPattern.CONSTANT
    )
    yield make_streaming_workload(
        "minimum", (sampler.sample_shape(-1, 17), (17,)), grad=True, dtype=np.float64
    )


def _build_cummin_workloads(sampler: ShapeSampler) -> Iterator[Workload]:
    cummin = partial(make_streaming_workload, "cummin")
    first, middle, last = ({"axis": axis} for axis in (0, 1, -1))
    yield cummin((sampler.sample_shape(-1, -1, -1),), middle)
    yield cummin((sampler.sample_shape(-1, 2),), last)
    yield cummin((sampler.sample_shape(-1, 3),), first)
    yield cummin((sampler.sample_shape(sampler.sample_length(5), -1),), last, dtype=np.int64)
    yield cummin((sampler.sample_shape(-1, -1),), last, data=DataPattern.DESCENDING)
    yield cummin((sampler.sample_shape(-1, -1),), last, data=DataPattern.NANS)
    yield cummin(
        (sampler.sample_shape(-1, -1),), first, data=DataPattern.CONSTANT, dtype=np.float16
    )
    yield cummin((sampler.sample_shape(-1, -1),), last, transposed=True)
    yield cummin((sampler.sample_shape(-1, -1, -1),), last, vmap_axis=1)
    yield cummin((sampler.sample_shape(-1, -1),), last, grad=True)


def _build_pad_workloads(sampler: ShapeSampler) -> Iterator[Workload]:
    images = [[0, 0], [0, 0], [1, 1], [2, 2]]
    for mode, grad in [("reflect", False), ("edge", True)]:
        attrs = {"paddings": images, "mode": mode}
        yield make_streaming_workload(
            "pad", (sampler.sample_shape(-1, -1, -1, -1),), attrs, grad=grad
        )
    attrs = {"paddings": [[2, 1], [1, 2], [0, 0]], "mode": "constant"}
    yield make_streaming_workload("pad", (sampler.sample_shape(-1, -1, 3),), attrs, dtype=np.int8)


def _build_cdist_workloads(sampler: ShapeSampler) -> Iterator[Workload]:
    cdist = partial(Workload, "cdist")
    for features, p in [(2, 2), (3, 1), (17, 2), (768, 2), (768, 1), (17, 0), (17, math.inf)]:
        yield cdist(sampler.sample_point_shapes(features), {"p": p})
    yield cdist(
        sampler.sample_point_shapes(17, TERMS // 4), {"p": 0.5}, tolerance=ROUNDING_TOLERANCE
    )
    yield cdist(sampler.sample_point_shapes(sampler.sample_length(64), TERMS // 4), {"p": 1.5})
    yield cdist(
        (sampler.sample_shape(-1, sampler.sample_length(32), 17, elements=ELEMENTS // 8),) * 2,
        {"p": 2},
    )
    yield make_streaming_workload("cdist", ((1, 127), sampler.sample_shape(-1, 127)), {"p": 2})
    yield cdist(
        sampler.sample_point_shapes(sampler.sample_length(64))[:1] * 2,
        {"p": 2},
        data=DataPattern.REPEATED,
    )
    yield cdist(
        sampler.sample_point_shapes(sampler.sample_length(64), TERMS // 2),
        {"p": 1},
        dtype=np.float64,
    )
    yield cdist(sampler.sample_point_shapes(3, TERMS // 10), {"p": 2}, grad=True)
    yield cdist(sampler.sample_point_shapes(17, TERMS // 4), {"p": 1}, grad=True)


def _build_reduction_workloads(sampler: ShapeSampler) -> Iterator[Workload]:
    rounded = partial(make_streaming_workload, tolerance=ROUNDING_TOLERANCE)
    yield rounded("softmax", (sampler.sample_shape(-1, 3),), {"axis": -1})
    yield rounded("softmax", (sampler.sample_shape(-1, -1, -1),), {"axis": 1})
    yield rounded("sum", (sampler.sample_shape(-1, 17),), {"axis": 0})
    batch, n, k, m = map(sampler.sample_length, (64, 96, 96, 96))
    yield Workload("matmul", ((batch, n, k), (batch, k, m)), tolerance=ROUNDING_TOLERANCE)


def build_suite(seed: int) -> list[Workload]:
    """Return the workloads for `seed`. Each row is the same kind of case for every seed."""
    sampler, generators = (
        ShapeSampler(seed),
        (
            _build_elementwise_workloads,
            _build_cummin_workloads,
            _build_pad_workloads,
            _build_cdist_workloads,
            _build_reduction_workloads,
        ),
    )
    return [
        replace(workload, seed=seed) for generate in generators for workload in generate(sampler)
    ]


def main() -> None:
    parser = command.build_parser(len(build_suite(0)), __doc__, BASELINES)
    parser.add_argument(
        "--seed",
        type=command.parse_positive_integer,
        default=random.randrange(1, 10**6),
        help="of the shapes and the data (default: a new one)",
    )
    options = parser.parse_args()
    workloads = build_suite(options.seed)
    print(f"Seed {options.seed}.\n", flush=True)
    command.list_rows_if_requested(workloads, options)
    results = command.run_suite(workloads, options, "cpu", FLOAT64_REFERENCE, TIMING)
    print(report.format_results(report.sort_by_speedup(results), [OPSERVE, *options.baselines]))
    print(f"\n{report.format_geometric_means(results)}")
    command.exit_unless_correct(results, options.rows)


if __name__ == "__main__":
    main()
