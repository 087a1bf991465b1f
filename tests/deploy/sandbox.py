"""Runs a `Container` under bubblewrap, inside the caller's loopback-only network namespace.

As in the image, the root is read-only and the user has no home directory. Each container has its
own `/tmp` and PID namespace, so killing bubblewrap also kills the daemons that Ray leaves.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.deploy.manifests import ROOT
from tests.support import network_namespace
from tests.support.cluster import RAY_ISOLATION_VARIABLES, disable_metadata_probes
from tests.support.processes import wait_until

HOSTNAMES = ["localhost", "opserve", "ray-head", "opserve-head-svc", "HEAD"]
_BUBBLEWRAP_COMMAND = [
    *["bwrap", "--unshare-user", "--uid", "10001", "--gid", "10001", "--unshare-pid"],
    *["--die-with-parent", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"],
]
_RAY_SCRIPT = '#!/bin/sh\nexec {python} -m tests.deploy.ray_command "$@"\n'


def get_skip_reason():
    """Return the reason why containers cannot run on this machine, or None if they can."""
    if reason := network_namespace.get_skip_reason():
        return reason
    if missing_programs := [name for name in ("bwrap", "openssl") if not shutil.which(name)]:
        return f"{' and '.join(missing_programs)} must be installed"
    command = [*network_namespace.UNSHARE_COMMAND, *_BUBBLEWRAP_COMMAND, "true"]
    result = subprocess.run(command, capture_output=True, text=True)
    return f"bubblewrap cannot start: {result.stderr}" if result.returncode else None


class Sandbox(contextlib.ExitStack):
    """Runs containers whose volumes are in `directory`, and kills them on exit."""

    def __init__(self, directory):
        assert network_namespace.is_isolated(), "run this through tests.support.network_namespace"
        super().__init__()
        self._directory, self._processes = directory, []
        (directory / "hosts").write_text(f"127.0.0.1 {' '.join(HOSTNAMES)} {os.uname().nodename}\n")
        for name in ("home", "bin"):
            (directory / name).mkdir()
        disable_metadata_probes(directory / "home")
        (directory / "bin/ray").write_text(_RAY_SCRIPT.format(python=sys.executable))
        (directory / "bin/ray").chmod(0o755)

    def start_container(self, container):
        """Start `container` in the background, and wait until its health command passes."""
        command = self._build_command(container, container.entrypoint + container.command)
        process = self.enter_context(subprocess.Popen(command))
        self.callback(process.kill)
        self._processes.append(process)
        if container.health_command:
            self.wait_until(lambda: not self.run(container, container.health_command).returncode)

    def run(self, container, command):
        """Run `command` with the environment and volumes of `container`, and return its result."""
        command = self._build_command(container, command)
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def wait_until(self, condition):
        """Wait until `condition` returns true, and fail as soon as a container exits."""

        def check_condition():
            assert all(process.poll() is None for process in self._processes), "a container exited"
            return condition()

        wait_until(check_condition, 120)

    def _build_command(self, container, command):
        temporary_directory = tempfile.mkdtemp(dir=self._directory)
        disable_metadata_probes(temporary_directory)  # The Ray image's HOME is /tmp.
        options = ["--bind", temporary_directory, "/tmp", "--tmpfs", "/var/lib", "--chdir", "/"]
        # These may be under /tmp.
        for path in (ROOT, sys.prefix, self._directory / "home", self._directory / "bin"):
            options += ["--ro-bind", path, path]
        options += ["--ro-bind", self._directory / "hosts", "/etc/hosts"]
        for mount_point, volume in container.volumes.items():
            name, _, mode = volume.partition(":")
            (source := Path(self._directory, "volumes", name)).mkdir(parents=True, exist_ok=True)
            options += ["--ro-bind" if mode == "ro" else "--bind", source, mount_point]
        options += ["--remount-ro", "/var/lib", "--clearenv"]
        environment = {
            "HOME": self._directory / "home",  # Read-only, so it is as unusable as a missing one.
            **container.environment,
            **RAY_ISOLATION_VARIABLES,
            "RAY_OVERRIDE_RESOURCES": '{"TPU": 0}',
            "PATH": f"{self._directory / 'bin'}:{container.environment['PATH']}",
            "PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}",
        }
        for name, value in environment.items():
            options += ["--setenv", name, value]
        return [*_BUBBLEWRAP_COMMAND, *options, *command]
