"""The programs in examples/jobs, run as a user runs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

JOBS = Path(__file__).parent.parent / "examples" / "jobs"


@pytest.fixture
def run_script(client, tmp_path):
    def run_script(program, script, *arguments):
        if not shutil.which(program):
            pytest.skip(f"there is no {program}")
        variables = {"OPSERVE_URL": client.url, "OPSERVE_API_KEY": client.api_key, "no_proxy": "*"}
        command = [program, JOBS / script, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)

    return run_script


def test_search(run_script, tmp_path):
    for name in ("sklearn", "matplotlib"):
        pytest.importorskip(name)
    assert "(1000000, 32)" in run_script(sys.executable, "search.py", "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_kernel_check(run_script):
    pytest.importorskip("torch")
    assert "bfloat16" in run_script(sys.executable, "kernel_check.py")


@pytest.fixture(params=["as shipped", "with decimal commas", "one column"])
def prices(request, tmp_path):
    """Return a CSV file with its peaks, drawdowns and worst drawdowns, as pandas computes them."""
    path = JOBS / "prices.csv"
    table = pytest.importorskip("pandas").read_csv(path, index_col=0, thousands=",")
    if request.param == "with decimal commas":
        table.to_csv(path := tmp_path / "p.csv", sep=";", decimal=",", encoding="utf-16")
    elif request.param == "one column":
        (table := table[["Birch"]]).to_csv(path := tmp_path / "p.csv", na_rep="#N/A")
    drawdowns = table / table.cummax() - 1
    worst_drawdowns = [
        [name, drawdowns[name].min(), table[name][:trough][::-1].idxmax(), trough]
        for name, trough in drawdowns.idxmin().items()
    ]
    return path, table.cummax(), drawdowns, worst_drawdowns


def test_drawdowns_by_curl(run_script, prices):
    if not (shutil.which("jq") and shutil.which("curl")):
        pytest.skip("there is no jq or curl")
    rows = [line.split("\t") for line in run_script("sh", "drawdown.sh", prices[0]).splitlines()]
    assert [[name, float(drawdown), *dates] for name, drawdown, *dates in rows] == prices[-1]


def test_drawdowns_by_node(run_script, prices):
    path, peaks, drawdowns, worst_drawdowns = prices
    actual = [*map(json.loads, run_script("node", "drawdown.mjs", path).splitlines())]
    assert [[x["name"], x["worst"], x["from"], x["to"]] for x in actual] == worst_drawdowns
    for name, expected in {"peak": peaks, "drawdown": drawdowns}.items():
        np.testing.assert_array_equal(np.array([x[name] for x in actual], float).T, expected)
