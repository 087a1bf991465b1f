import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import network_namespace


def test_on_a_real_cluster():
    if reason := network_namespace.get_skip_reason():
        pytest.skip(reason)
    command = network_namespace.build_isolated_command(
        "pytest", "-q", "--tb=short", "--ray", "tests/cluster/on_cluster.py"
    )
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ray_is_not_imported_without_the_ray_option():
    code = "import sys, opserve.cli, opserve_service.server; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
