import subprocess

import pytest

from tests.deploy import sandbox
from tests.deploy.manifests import ROOT
from tests.support.network_namespace import build_isolated_command


def test_each_deployment_starts_and_computes():
    if reason := sandbox.get_skip_reason():
        pytest.skip(reason)
    command = build_isolated_command("pytest", "-q", "--tb=short", "tests/deploy/in_namespace.py")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
