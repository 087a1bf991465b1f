"""Each op's description is generated from the op, and its example is correct."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opserve_core.ops import OPS
from tools.reference import generate_reference


@pytest.mark.parametrize("name", OPS)
def test_each_ops_example_returns_its_documented_outputs(http, name):
    example = http.get(f"/v1/ops/{name}").json()["example"]
    outputs = http.post(f"/v1/ops/{name}", json=example["request"]).json()["outputs"]
    for actual, expected in zip(outputs, example["outputs"], strict=True):
        values = np.reshape(actual["data"], actual["shape"])
        np.testing.assert_allclose(values, expected, rtol=5e-4, strict=True)


def test_the_openapi_page_has_each_op_with_its_example(http):
    paths = http.get("/openapi.json").json()["paths"]
    for op in http.get("/v1/ops").json()["ops"]:
        operation = paths[f"/v1/ops/{op['name']}"]["post"]
        assert op["doc"] in operation["description"]
        content = operation["requestBody"]["content"]["application/json"]
        assert content["example"] == op["example"]["request"]


def test_the_command_line_lists_and_describes_ops():
    def run_ops_command(*name):
        command = [sys.executable, "-m", "opserve", "ops", *name]
        return subprocess.run(command, capture_output=True, text=True)

    assert [line.split()[0] for line in run_ops_command().stdout.splitlines()] == sorted(OPS)
    assert run_ops_command("topk").stdout.startswith("topk(x, /, k, axis=-1, *, largest=True)\n")
    assert "did you mean 'topk'" in run_ops_command("top_k").stderr


def test_the_manuals_reference_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/ops.md").read_text() == generate_reference()
