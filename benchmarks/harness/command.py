"""The command line that all suites share. Tables go to stdout, and progress to stderr."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec

from benchmarks.harness import report
from benchmarks.harness.frameworks import OPSERVE, Framework
from benchmarks.harness.interleaving import Result, run_interleaved
from benchmarks.harness.timing import DEFAULT_TIMING, TimingConfig
from benchmarks.harness.worker import spawn_worker
from benchmarks.workloads.case import Reference, build_case
from benchmarks.workloads.workload import Workload
from opserve_core.system import get_available_cpu_count


def parse_options(
    suite: Sequence[Workload], description: str, baselines: Mapping[str, Framework]
) -> argparse.Namespace:
    """Parse the command line for `suite`, offering the frameworks in `baselines`."""
    options = build_parser(len(suite), description, baselines).parse_args()
    list_rows_if_requested(suite, options)
    return options


def list_rows_if_requested(suite: Sequence[Workload], options: argparse.Namespace) -> None:
    """Print the titles of the selected rows of `suite` and exit, if `--list` was passed."""
    if options.list:
        print("\n".join(f"{row:3} {suite[row - 1].title}" for row in options.rows))
        sys.exit()


def run_suite(
    suite: Sequence[Workload],
    options: argparse.Namespace,
    device: str,
    reference: Reference,
    config: TimingConfig = DEFAULT_TIMING,
) -> list[Result]:
    """Time the selected rows of `suite` on `device`, and check outputs against `reference`.

    After an interrupt, return the rows that were finished.
    """
    frameworks, threads = [OPSERVE, *options.baselines], get_available_cpu_count()
    results = []
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        workers = [
            stack.enter_context(spawn_worker(framework, threads, device, config))
            for framework in frameworks
        ]
        for row in options.rows:
            print(f"{row}. {suite[row - 1].title}", file=sys.stderr)
            case = build_case(suite[row - 1], reference)
            results.append(run_interleaved(row, case, workers, options.rounds, config))
            print(f"  {report.format_progress(results[-1])}", file=sys.stderr)
    if not results:
        sys.exit("interrupted before any row was finished")
    return results


def exit_unless_correct(results: Sequence[Result], rows: Sequence[int]) -> None:
    """Exit with an error unless `results` has a correct opserve timing for each of `rows`."""
    failures = {
        "opserve returned no correct result on": [
            r.row for r in results if OPSERVE not in r.timings
        ],
        "interrupted before": rows[len(results) :],
    }
    if lines := [
        f"{description} rows {', '.join(map(str, indices))}"
        for description, indices in failures.items()
        if indices
    ]:
        sys.exit("\n".join(lines))


def build_parser(
    row_count: int, description: str, baselines: Mapping[str, Framework]
) -> argparse.ArgumentParser:
    """Return the parser of the shared options, for a suite of `row_count` rows."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--rows",
        type=partial(_parse_rows, row_count),
        default=f"1-{row_count}",
        help="such as 1,4-6 (default: %(default)s)",
    )
    parser.add_argument(
        "--peers",
        dest="baselines",
        type=partial(_parse_baselines, baselines),
        default=",".join(baselines),
        help="some of %(default)s, or none (default: all)",
    )
    parser.add_argument(
        "--rounds",
        type=parse_positive_integer,
        default=3,
        help="timing rounds per framework, of which the best counts (default: %(default)s)",
    )
    parser.add_argument("--list", action="store_true", help="list the rows without running them")
    return parser


def _parse_rows(row_count: int, text: str) -> list[int]:
    """Parse `text`, such as `1,4-6`, into sorted row numbers from 1 to `row_count`."""
    rows: set[int] = set()
    for span in text.split(","):
        first, dash, last = span.partition("-")
        low, high = parse_positive_integer(first), parse_positive_integer(last if dash else first)
        if not low <= high <= row_count:
            raise argparse.ArgumentTypeError(f"{span} is not a row or a range within 1-{row_count}")
        rows.update(range(low, high + 1))
    return sorted(rows)


def _parse_baselines(baselines: Mapping[str, Framework], text: str) -> list[Framework]:
    """Return the installed members of `baselines` that the comma-separated `text` names."""
    names = [] if text == "none" else text.split(",")
    for name in names:
        if name not in baselines:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(baselines)}")
        if not find_spec(package := baselines[name].package):
            raise argparse.ArgumentTypeError(f"install {package}, or leave {name} out")
    return [baseline for name, baseline in baselines.items() if name in names]


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
