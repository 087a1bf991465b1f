"""Time every op and its gradient against NumPy, eager PyTorch and jitted JAX, slowest first."""

import argparse

from benchmarks.harness import command, report
from benchmarks.harness.frameworks import JAX, NUMPY, OPSERVE, TORCH
from benchmarks.harness.timing import QUICK_TIMING
from benchmarks.workloads import catalog
from benchmarks.workloads.expected_outputs import FLOAT64_REFERENCE
from opserve_core.ops import OPS

BASELINES = {"numpy": NUMPY, "torch": TORCH, "jax": JAX}
BASELINE_GROUPS = {"the fastest peer": tuple(BASELINES.values())}
KINDS = {"forward": False, "gradient": True}


def main() -> None:
    cases = [
        (name, w) for name, size in catalog.SIZES.items() for w in catalog.build_workloads(size)
    ]
    sizes, suite = zip(*cases, strict=True)
    parser = command.build_parser(len(suite), __doc__, BASELINES)
    parser.add_argument(
        "--ops", type=_parse_ops, default=set(OPS), help="such as exp,sort (default: all)"
    )
    parser.add_argument("--size", choices=catalog.SIZES, help="(default: both)")
    parser.add_argument("--kind", choices=KINDS, help="(default: both)")
    parser.set_defaults(rounds=2)
    options = parser.parse_args()
    options.rows = [
        row
        for row, (size, workload) in enumerate(cases, 1)
        if row in options.rows
        and workload.op in options.ops
        and options.size in (None, size)
        and KINDS.get(options.kind) in (None, workload.grad)
    ]
    if not options.rows:
        parser.error("no row matches all of these options")
    command.list_rows_if_requested(suite, options)

    results = command.run_suite(suite, options, "cpu", FLOAT64_REFERENCE, QUICK_TIMING)
    for size in catalog.SIZES:
        if size_results := [result for result in results if sizes[result.row - 1] == size]:
            table = report.format_results(
                report.sort_by_speedup(size_results), [OPSERVE, *options.baselines], BASELINE_GROUPS
            )
            print(f"## {size.title()} inputs\n\n{table}\n")
            print("All.", report.format_geometric_means(size_results, BASELINE_GROUPS))
            for kind, grad in KINDS.items():
                if kind_results := [r for r in size_results if r.workload.grad == grad]:
                    means = report.format_geometric_means(kind_results, BASELINE_GROUPS)
                    print(f"{kind.title()}. {means}")
            print()
    command.exit_unless_correct(results, options.rows)


def _parse_ops(text: str) -> set[str]:
    names = set(text.split(","))
    if unknown := names - OPS.keys():
        raise argparse.ArgumentTypeError(f"there is no op {min(unknown)!r}")
    return names


if __name__ == "__main__":
    main()
