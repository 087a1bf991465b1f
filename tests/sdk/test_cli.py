import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from opserve.cli import main
from tests.support.http import make_graph, make_node

X = np.float32([[3, 1, 2], [1, 2, 0]])


@pytest.fixture
def run_cli(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSERVE_API_KEY", client.api_key)
    np.save("x.npy", np.asfortranarray(X, ">f4"))
    return lambda line, **options: CliRunner().invoke(
        main, ["run", "--url", client.url, *line.split()], **options
    )


def test_run_without_a_url_starts_a_service_and_writes_every_output(run_cli):
    line = "run cummin x.npy --attr axis=1 -o out.npz"
    subprocess.run([sys.executable, "-m", "opserve", *line.split()], check=True)
    with np.load("out.npz") as actual:
        assert actual["output0"].tolist() == [[3, 1, 1], [1, 1, 0]]
        assert actual["output1"].tolist() == [[0, 1, 1], [0, 0, 2]]


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "csv", "json"])
def test_an_output_file_can_be_read_as_an_input(run_cli, suffix):
    assert run_cli(f"divide x.npy 4 -o y.{suffix}").exit_code == 0
    (actual,) = json.loads(run_cli(f"multiply y.{suffix} 4 --json").stdout)["outputs"]
    assert (actual["shape"], actual["data"]) == ([2, 3], X.ravel().tolist())


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "json"])
def test_twelve_outputs_are_read_back_in_order(run_cli, suffix):
    np.save("rows.npy", np.arange(12).reshape(12, 1))
    assert run_cli(f"unstack rows.npy -o rows.{suffix}").exit_code == 0
    (actual,) = json.loads(run_cli(f"concat rows.{suffix} --json").stdout)["outputs"]
    assert actual["data"] == [*range(12)]


@pytest.mark.parametrize("target", ["clip", "graph.json", "upper_bound"])
def test_archive_members_bind_by_name(run_cli, client, tmp_path, target):
    graph = make_graph(make_node("clip", ["x", -5, "max"]), inputs="x max")
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    client.put_graph("upper_bound", graph)
    np.savez("inputs.npz", max=[4], x=[-1, 9])
    result = run_cli(f"{target} inputs.npz --json")
    client.delete_graph("upper_bound")
    assert json.loads(result.stdout)["outputs"][0]["data"] == [-1, 4]


def test_run_prints_gradients_of_a_table_from_stdin(run_cli):
    result = run_cli("minimum - 2 --grad --sens [10,20] --dtype float32", input="a\n1\n3\n")
    assert result.stdout == "output0: float32 (2,)\n[10.,  0.]\n"


def test_an_attr_that_is_not_json_is_a_string(run_cli):
    assert "[1, 1, 2]" in run_cli("pad [1,2] -a paddings=[[1,0]] -a mode=edge").stdout


@pytest.mark.parametrize(
    "line, status, fragment",
    [
        ("cumin x.npy", 1, "did you mean 'cummin'"),
        ("sum y.npy", 1, "'y.npy': No such file"),
        ("sum x.npy -a axes=0", 1, "did you mean 'axis'"),
        ("cummin x.npy -a axis=0 -o x.npy", 1, "there are 2 outputs"),
        ("sum x.npy -a axis", 2, "NAME=VALUE"),
        ("sum x.npy -o y.txt", 2, "must end in"),
    ],
)
def test_a_failure_has_a_message_and_an_exit_code_and_modifies_no_file(
    run_cli, tmp_path, line, status, fragment
):
    result = run_cli(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert fragment in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
    np.testing.assert_array_equal(np.load("x.npy"), X)
