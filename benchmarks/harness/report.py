"""Formats results as Markdown."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.harness.frameworks import CUPY, JAX, NUMPY, OPSERVE, TORCH, TORCH_COMPILE, Framework
from benchmarks.harness.interleaving import Result

EAGER_AND_JAX = (TORCH, JAX)
ALL_BASELINES = (TORCH, JAX, TORCH_COMPILE, CUPY, NUMPY)
BASELINE_GROUPS = {"PyTorch/JAX": EAGER_AND_JAX, "the fastest peer": ALL_BASELINES}


BaselineGroups = Mapping[str, Sequence[Framework]]


def format_results(
    results: Sequence[Result],
    frameworks: Sequence[Framework],
    baseline_groups: BaselineGroups = BASELINE_GROUPS,
    copy_bandwidth: float | None = None,
    format_extra_cells: Callable[[Result], dict[str, str]] = lambda _: {},
) -> str:
    """Return a table of `results`, with a time per framework and a speedup per baseline group.

    `copy_bandwidth` adds a column relative to a copy, and `format_extra_cells` any other columns.
    """
    return format_markdown_table(
        [
            _format_cells(result, frameworks, baseline_groups, copy_bandwidth)
            | format_extra_cells(result)
            for result in results
        ]
    )


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a table of `rows`, each of which maps headings to cells. Empty columns are omitted."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [
        headings,
        ["---"] * len(headings),
        *([row[heading] for heading in headings] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def format_geometric_means(
    results: Sequence[Result], baseline_groups: BaselineGroups = BASELINE_GROUPS
) -> str:
    """Return the mean and the lowest speedup of `results` over each of `baseline_groups`."""
    sentences = []
    for name, baselines in baseline_groups.items():
        if speedups := [
            (speedup, result) for result in results if (speedup := result.get_speedup(baselines))
        ]:
            lowest, worst = min(speedups, key=lambda pair: pair[0])
            mean = geometric_mean(speedup for speedup, _ in speedups)
            sentences.append(
                f"Over {name}, on {len(speedups)} rows: geometric mean {_format_ratio(mean)}, "
                f"lowest {_format_ratio(lowest)} (row {worst.row}, {worst.workload.op})."
            )
    return " ".join(sentences) or "No peer was timed."


def format_target_cells(target: float, result: Result) -> dict[str, str]:
    """Return cells that compare the speedup of `result` over the fastest baseline to `target`."""
    speedup = result.get_speedup(ALL_BASELINES)
    met = "" if speedup is None else "yes" if speedup >= target else "no"
    return {"Target": f"{target}x", "Met": met}


def format_progress(result: Result) -> str:
    """Return the times of `result` with each framework's fastest implementation."""
    return "; ".join(
        f"{framework.title} {_format_ms(timing.ms)} ({timing.implementation_name})"
        for framework, timing in result.timings.items()
    )


def sort_by_speedup(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.get_speedup(ALL_BASELINES) or 0)


def _format_cells(
    result: Result,
    frameworks: Sequence[Framework],
    baseline_groups: BaselineGroups,
    copy_bandwidth: float | None,
) -> dict[str, str]:
    cells = {"#": str(result.row), "Workload": result.workload.title}
    for framework in frameworks:
        timing = result.timings.get(framework)
        placeholder = "failed" if framework == OPSERVE else "n/a"
        cells[f"{framework.title}, ms"] = _format_ms(timing.ms) if timing else placeholder
    for name, baselines in baseline_groups.items():
        cells[f"Over {name}"] = _format_ratio(result.get_speedup(baselines))
    fastest = result.get_fastest(ALL_BASELINES)
    cells["Fastest peer"] = fastest.title if fastest else ""
    bandwidth = result.bandwidth
    cells["GB/s"] = f"{bandwidth:.0f}" if bandwidth else ""
    cells["Of a copy"] = f"{bandwidth / copy_bandwidth:.0%}" if bandwidth and copy_bandwidth else ""
    return cells


def _format_ms(ms: float) -> str:
    return f"{ms:.3g}" if ms < 100 else f"{ms:.0f}"


def _format_ratio(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}x"
