"""A fake NVRTC. Its "cubin" is a shared library for this machine, built by g++."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

SANITIZER = os.environ["EMULATED_SANITIZER"]
HEADER = Path(__file__).parents[2] / "cuda_on_cpu.h"
ENTRY_POINTS = b"""
extern "C" void run_thread(const ArgumentTable* table) { run(*table); }
extern "C" int get_table_bytes() { return sizeof(ArgumentTable); }
"""
# A misaligned vector is harmless here, but would be a fault on a GPU.
SANITIZER_CHECKS = {
    "address": "address,alignment,shift-exponent,integer-divide-by-zero",
    "thread": "thread",
}


def nvrtcVersion():
    return 0, "emulated", SANITIZER


def nvrtcGetSupportedArchs():
    return 0, [75, 80, 90]


def nvrtcCreateProgram(source, name, header_count, headers, header_names):
    return 0, SimpleNamespace(source=source)


def nvrtcCompileProgram(program, count, options):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory) / "kernel.so"
        command = ["g++", "-xc++", "-", "-std=c++17", "-shared", "-fPIC", "-fno-exceptions", "-w"]
        command += ["-ffp-contract=off", "-nostdlib", "-include", HEADER, "-o", library]
        command += [
            f"-fsanitize={SANITIZER_CHECKS[SANITIZER]}",
            "-fsanitize-undefined-trap-on-error",
        ]
        process = subprocess.run(command, input=program.source + ENTRY_POINTS, capture_output=True)
        program.log, program.cubin = (
            process.stderr,
            b"" if process.returncode else library.read_bytes(),
        )
    return (process.returncode,)


def nvrtcGetProgramLogSize(program):
    return 0, len(program.log)


def nvrtcGetProgramLog(program, destination):
    destination[:] = program.log
    return (0,)


def nvrtcGetCUBINSize(program):
    return 0, len(program.cubin)


def nvrtcGetCUBIN(program, destination):
    destination[:] = program.cubin
    return (0,)


def nvrtcDestroyProgram(program):
    return (0,)
