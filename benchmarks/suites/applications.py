"""Time whole programs against PyTorch, JAX and torch.compile, and then small work."""

from dataclasses import replace

from benchmarks.harness import command, report
from benchmarks.harness.frameworks import BASELINES, OPSERVE
from benchmarks.harness.timing import DEFAULT_TIMING
from benchmarks.suites import small_work
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from benchmarks.workloads.workload import Uniform, Workload

TARGETS = (2, 2, 2, 2, 1)
TIMING = replace(DEFAULT_TIMING, max_round_seconds=0.5, max_slowdown=2)
NEAR_TIE_FRACTION = 0.002


def build_suite(shrink: int) -> tuple[Workload, ...]:
    """Return the programs, with their numbers of points and examples divided by `shrink`."""
    cloud, weight = (8192 // shrink, 3), Uniform(-0.05, 0.05)
    batch, inputs, hidden, classes = 512 // shrink, 784, 1024, 10
    return (
        # A point near a tie may change clusters, which moves two centers slightly.
        Workload("k-means step", ((100_000 // shrink, 32), (64, 32)), tolerance=0.02),
        Workload(
            "nearest neighbors",
            ((1000 // shrink, 128), (200_000 // shrink, 128)),
            {"k": 10},
            tolerance=1e-5,
            mismatch_fraction=NEAR_TIE_FRACTION,
        ),
        Workload(
            "Chamfer loss and gradients",
            (cloud, cloud),
            tolerance=1e-4,
            mismatch_fraction=NEAR_TIE_FRACTION,
        ),
        Workload(
            "running drawdown",
            ((2048 // shrink, 4096),),
            ranges=(Uniform(-0.02, 0.02),),
            tolerance=1e-4,
        ),
        Workload(
            "MLP training step",
            ((batch, inputs), (batch,), (inputs, hidden), (hidden,), (hidden, classes), (classes,)),
            {"rate": 0.1},
            ranges=(None, Uniform(0, classes, "int64"), *[weight] * 4),
            tolerance=1e-5,
            mismatch_fraction=NEAR_TIE_FRACTION,
        ),
    )


def main() -> None:
    parser = command.build_parser(len(TARGETS), __doc__, BASELINES)
    parser.add_argument(
        "--shrink",
        type=int,
        choices=(1, 4, 16),
        default=1,
        help="divide the numbers of points and examples by this, for a quick check",
    )
    parser.add_argument("--no-small-work", action="store_true", help="time only the programs")
    options = parser.parse_args()
    workloads = build_suite(options.shrink)
    command.list_rows_if_requested(workloads, options)
    results = command.run_suite(workloads, options, "cpu", FLOAT64_REFERENCE, TIMING)
    print(
        report.format_results(
            results,
            [OPSERVE, *options.baselines],
            format_extra_cells=lambda result: report.format_target_cells(
                TARGETS[result.row - 1], result
            ),
        )
    )
    print(f"\n{report.format_geometric_means(results)}\n", flush=True)
    if not options.no_small_work and len(results) == len(options.rows):
        print(small_work.measure_small_work("small"))
    command.exit_unless_correct(results, options.rows)


if __name__ == "__main__":
    main()
