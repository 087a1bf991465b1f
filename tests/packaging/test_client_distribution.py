"""Installs `opserve-client` alone in a virtual environment, and uses it with a running service."""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from opserve_core import __version__

ROOT_DIRECTORY = Path(__file__).parents[2]
CLIENT_DIRECTORY = ROOT_DIRECTORY / "clients/python"
PIP = [sys.executable, "-m", "pip"]


def run_command(*command, check=True, **variables):
    """Run `command` with the environment `variables`, and without the checkout on its path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def read_dependencies(project_directory):
    pyproject = tomllib.loads((project_directory / "pyproject.toml").read_text())
    return set(pyproject["project"]["dependencies"])


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The scripts of a virtual environment that has only the client wheel and its dependencies."""
    wheel_directory, environment_directory = map(tmp_path_factory.mktemp, ("wheels", "venv"))
    download = [*PIP, "download", "--no-deps", "--retries=0", "--timeout=10", "hatchling"]
    if (result := run_command(*download, f"--dest={wheel_directory}", check=False)).returncode:
        pytest.skip(f"pip cannot download packages: {result.stderr.strip()[-200:]}")

    run_command(*PIP, "wheel", "--no-deps", f"--wheel-dir={wheel_directory}", CLIENT_DIRECTORY)
    (wheel_path,) = wheel_directory.glob("opserve_client-*.whl")
    venv.create(environment_directory, symlinks=True)
    install = [*PIP, f"--python={environment_directory}", "install", "--no-compile"]
    run_command(*install, "--only-binary=:all:", wheel_path)
    return environment_directory / "bin"


@pytest.fixture
def service_variables(client):
    return {"OPSERVE_URL": client.url, "OPSERVE_API_KEY": client.api_key}


def test_the_full_distribution_has_every_dependency_of_the_client():
    assert read_dependencies(CLIENT_DIRECTORY) <= read_dependencies(ROOT_DIRECTORY)


def test_the_client_installs_no_server_package(bin_directory):
    script = """
from importlib.util import find_spec
names = "opserve opserve_core opserve_kernels opserve_service fastapi llvmlite orjson simdjson"
print(*filter(find_spec, names.split()))
"""
    result = run_command(bin_directory / "python", "-Ic", script)
    assert result.stdout.split() == ["opserve", "opserve_core"]


def test_jit_and_grad_run_against_a_service(bin_directory, service_variables):
    script = """
import opserve
compute_gradient = opserve.jit(opserve.grad(lambda x: (x * x).sum()))
print(compute_gradient(opserve.asarray([1.0, 2.5])).tolist())
print(opserve.Client().options(binary=False).run("add", [1, 2], 3).tolist())
"""
    result = run_command(bin_directory / "python", "-Ic", script, **service_variables)
    assert result.stdout.splitlines() == ["[2.0, 5.0]", "[4, 5]"]


def test_the_command_line_runs_against_a_service(bin_directory, service_variables):
    opserve = bin_directory / "opserve"
    result = run_command(opserve, "run", "add", "[1, 2]", "3", **service_variables)
    assert result.stdout.splitlines() == ["output0: int64 (2,)", "[4, 5]"]
    assert run_command(opserve, "--version").stdout.split()[-1] == __version__
    command_lines = run_command(opserve, "--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in command_lines] == ["ops", "run"]


@pytest.mark.parametrize("statement", ["opserve.local()", "opserve.asarray([1]) + 1"])
def test_starting_a_service_raises_an_error_that_names_the_package(bin_directory, statement):
    script = f"""
import opserve
try:
    {statement}
except opserve.UnavailableError as error:
    print(error.code, error)
"""
    output = run_command(bin_directory / "python", "-Ic", script).stdout
    assert output.startswith("start_failed")
    assert "install the package opserve" in output


@pytest.mark.parametrize("arguments", [["serve"], ["key"], ["run", "add", "1", "2"]], ids=" ".join)
def test_a_command_that_needs_the_service_names_the_package(bin_directory, arguments):
    result = run_command(bin_directory / "opserve", *arguments, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert "install the package opserve" in result.stderr
