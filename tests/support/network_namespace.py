"""Runs a Python module in a network namespace whose only interface is loopback.

Ray listens on every interface and opens outbound connections by default, so start it only here:
`python -m tests.support.network_namespace MODULE ARGUMENTS...`
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import psutil

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_isolated():
    return psutil.net_if_stats().keys() == {"lo"}


def get_skip_reason():
    """Return the reason why such a namespace cannot be created, or None if it can."""
    if not shutil.which("unshare"):
        return "`unshare` is required to create a network namespace"
    code = "import socket; assert len(socket.if_nameindex()) == 1, 'it has other interfaces'"
    result = subprocess.run(
        [*UNSHARE_COMMAND, sys.executable, "-c", code], capture_output=True, text=True
    )
    return (
        f"cannot create a loopback-only namespace: {result.stderr[-200:]}"
        if result.returncode
        else None
    )


def build_isolated_command(*arguments):
    """Return the command that runs `python -m` with `arguments` in a new namespace."""
    return [*UNSHARE_COMMAND, sys.executable, "-m", __spec__.name, "--inside", *arguments]


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        if reason := get_skip_reason():
            print(f"Skipped: {reason}")
            sys.exit()
        os.execvp(UNSHARE_COMMAND[0], build_isolated_command(*sys.argv[1:]))
    assert is_isolated()
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[2:]])
