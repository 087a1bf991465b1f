"""Makes a GPU worker import the fakes in `emulator` instead of CuPy and NVRTC."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

EMULATOR_DIRECTORY = Path(__file__).parent / "emulator"
SANITIZERS = {"address": "libasan.so", "thread": "libtsan.so"}


def enable_gpu_emulation(patch, directory, sanitizer, **settings):
    """Set, through `patch`, the environment variables that give a new service emulated GPUs.

    The emulator is built in `directory`, and a report from `sanitizer` terminates the worker. Each
    of `settings` becomes an `EMULATED_*` variable that `emulator/cupy.py` reads.
    """
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++ 12 or newer")
    threads_library = directory / "threads.so"
    build_command = [
        "g++",
        "-O2",
        "-shared",
        "-fPIC",
        "-fcf-protection=none",
        "-o",
        threads_library,
    ]
    subprocess.run([*build_command, EMULATOR_DIRECTORY / "threads.cpp"], check=True)
    sanitizer_runtime = subprocess.check_output(
        ["g++", f"-print-file-name={SANITIZERS[sanitizer]}"], text=True
    )
    settings |= {
        "sanitizer": sanitizer,
        "runtime": sanitizer_runtime.strip(),
        "threads": threads_library,
    }
    for name, value in {"fault": directory / "fault", **settings}.items():
        patch.setenv(f"EMULATED_{name.upper()}", str(value))
    patch.setenv("PYTHONPATH", str(EMULATOR_DIRECTORY), prepend=os.pathsep)
    patch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    patch.setenv("TSAN_OPTIONS", "halt_on_error=1 ignore_noninstrumented_modules=1")
