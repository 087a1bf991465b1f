"""Starts a private service as a child of this process."""

import importlib.util
import os
import secrets
import subprocess
import sys
import weakref
from typing import Any

from opserve._client.clients import Client
from opserve._client.state import local_service_keys
from opserve_core.errors import UnavailableError

_STOP_TIMEOUT = 5
# These variables configure a shared service, so a private one does not inherit them.
_EXCLUDED_VARIABLES = {
    f"OPSERVE_{name}" for name in ("DATA_DIR", "KEY_FILE", "SSL_CERTFILE", "SSL_KEYFILE", "RAY")
}
_service_processes: weakref.WeakSet[subprocess.Popen[str]] = weakref.WeakSet()


def check_service_installed() -> None:
    """Raise `UnavailableError` if only the `opserve-client` distribution is installed."""
    if importlib.util.find_spec("opserve_service") is None:
        raise UnavailableError(
            "start_failed",
            "the package opserve-client does not include the service; set OPSERVE_URL to a "
            "running service, or uninstall opserve-client and install the package opserve",
        )


def local(**settings: Any) -> Client:
    """Start a private service on loopback and return its client. Only this process has its key.

    The service stops when the client is closed or this process exits, even by a crash. `settings`
    are the options of `opserve serve`, such as `threads=4`; None selects an option's default.
    """
    if sys.platform == "win32":
        raise UnavailableError(
            "start_failed", "the service runs on Linux and macOS; set OPSERVE_URL to one that does"
        )
    check_service_installed()
    settings = {name: value for name, value in settings.items() if value is not None}
    # The service cannot outlive this process, so leases need not expire, as they would while the
    # process is paused in a debugger.
    settings = {"lease_seconds": 10**9, "log_level": "warning", **settings}
    settings |= {"host": "127.0.0.1", "port": 0}
    # The key goes in the environment, because other users can read a command line.
    api_key = settings.pop("api_key", None) or secrets.token_hex(24)
    environment = {
        name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES
    }
    environment["OPSERVE_API_KEY"] = f"{api_key} default"
    environment["OPENBLAS_NUM_THREADS"] = "1"  # Idle BLAS threads spin while the service starts.
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "opserve", "serve", "--private", *options],
        stdin=subprocess.PIPE,  # The service exits when this pipe is closed.
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,  # Ctrl-C in a notebook or a shell must not stop the service.
    )
    _service_processes.add(process)
    assert process.stdout
    try:
        if not (url := process.stdout.readline().strip()):
            raise UnavailableError(
                "start_failed", "the private service did not start; see standard error for details"
            )
        local_service_keys[url] = api_key
        client = Client(url)
    except BaseException:
        _stop_service(process)
        raise
    client.state.exit_stack.callback(_stop_service, process)
    client.state.exit_stack.callback(local_service_keys.pop, url, None)
    return client


def _stop_service(process: subprocess.Popen[str]) -> None:
    with process:
        process.terminate()
        try:
            process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()


def _close_pipes_after_fork() -> None:
    """Close a forked child's pipes, which would keep services running after the parent died."""
    for process in _service_processes:
        assert process.stdin
        process.stdin.close()
        process.poll()  # Finds that this is not its parent, which prevents a ResourceWarning.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_pipes_after_fork)
