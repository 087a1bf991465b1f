"""Starts services and waits for their processes."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time

import psutil

import opserve


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def start_private_service(**settings):
    """Start a private service with `settings`, and yield its client and its API process."""
    existing_children = set(psutil.Process().children())
    with opserve.local(**settings) as client:
        (process,) = set(psutil.Process().children()) - existing_children
        yield client, process


@contextlib.contextmanager
def start_server(*options, port=0, **popen):
    """Run `opserve serve` with `options`, as an operator would, and yield its URL and process."""
    command = [sys.executable, "-m", "opserve", "serve", f"--port={port}", *map(str, options)]
    with tempfile.TemporaryDirectory() as directory:
        popen.setdefault("stderr", subprocess.DEVNULL)
        environment = popen.pop("env", {**os.environ, "OPSERVE_DATA_DIR": directory})
        with psutil.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, **popen
        ) as process:
            try:
                process.first_line = process.stdout.readline()
                yield re.search(r"https?://\S+", process.first_line)[0], process
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()


@contextlib.contextmanager
def start_server_without_store(directory):
    """Yield the URL of a server whose default data directory, under `directory`, is unusable."""
    (home := directory / "not_a_directory").touch()
    environment = {**os.environ, "HOME": str(home), "XDG_DATA_HOME": str(home)}
    del environment["OPSERVE_DATA_DIR"]
    with start_server(env=environment) as (url, _):
        yield url
