"""Memory safety of the CPU kernels, checked with guard pages in a subprocess."""

import subprocess
import sys
from pathlib import Path


def test_kernels_make_no_out_of_bounds_access():
    command = [sys.executable, "-m", "tests.ops.support.guard_pages", "0", "4"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-300:] + result.stderr
