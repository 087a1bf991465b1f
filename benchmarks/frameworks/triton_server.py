"""Triton Inference Server on the CPU, serving `minimum` through its Python back end."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tritonclient.http import InferenceServerClient

from benchmarks.harness.frameworks import MALLOC_ENVIRONMENT

CONFIG = """
backend: "python"
input [{name: "x1" data_type: TYPE_FP32 dims: [-1]}, {name: "x2" data_type: TYPE_FP32 dims: [-1]}]
output [{name: "output0" data_type: TYPE_FP32 dims: [-1]}]
"""
MODEL = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        results = (np.minimum(*(x.as_numpy() for x in request.inputs())) for request in requests)
        return [pb.InferenceResponse([pb.Tensor("output0", y)]) for y in results]
"""
START_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def start_triton(environment: Path) -> Iterator[str]:
    """Start Triton from `environment`, a venv with nvidia-pytriton, and yield its `host:port`."""
    (root,) = environment.resolve().glob("lib/python*/site-packages/pytriton/tritonserver")
    version = root.parents[2].name.removeprefix("python")
    stub = root / "python_backend_stubs" / version / "triton_python_backend_stub"
    shutil.copy(stub, root / "backends" / "python")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    bin_directory = environment.resolve() / "bin"
    paths = {
        "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str((bin_directory / "python").resolve().parents[1] / "lib"),
    }
    with tempfile.TemporaryDirectory() as model_repository:
        (directory := Path(model_repository, "minimum", "1")).mkdir(parents=True)
        (directory / "model.py").write_text(MODEL)
        (directory.parent / "config.pbtxt").write_text(CONFIG)
        command = [
            str(root / "bin" / "tritonserver"),
            f"--model-repository={model_repository}",
            f"--backend-directory={root / 'backends'}",
            "--http-address=127.0.0.1",
            f"--http-port={port}",
            "--allow-grpc=false",
            "--allow-metrics=false",
        ]
        with subprocess.Popen(
            command,
            env=os.environ | MALLOC_ENVIRONMENT | paths,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                _wait_until_ready(address := f"127.0.0.1:{port}", process)
                yield address
            finally:
                process.terminate()  # a kill would leave its files in /dev/shm


def _wait_until_ready(address: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), InferenceServerClient(address) as client:
            if client.is_model_ready("minimum"):
                return
        time.sleep(0.2)
    raise SystemExit("Triton did not start")
