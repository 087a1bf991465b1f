"""Each test forks in a script of its own, so that the child can exit as a program does."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import has_exited, wait_until

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SHARED_CLIENT_SCRIPT = """
import os, signal, sys, opserve

def get_local_port(client):
    client.live()
    return client.state.transport._blocking_pool[-1].socket.getsockname()[1]

client = opserve.local().__enter__()
x, parent_port = opserve.asarray([1, 2]), get_local_port(client)
for should_close in (False, True):
    child = os.fork()
    signal.alarm(60)
    assert (get_local_port(client) == parent_port) == bool(child)
    for i in range(20):
        assert (x + os.getpid()).tolist() == [1 + os.getpid(), 2 + os.getpid()]
    if not child:
        child_tensor = x + 1
        del x
        assert child_tensor.tolist() == (child_tensor + 0).tolist() == [2, 3]
        if should_close:
            client.close()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    client.run("add", 1, 2)  # also releases the tensors that this process has dropped
    assert len(client.tensors()) == 1
    assert x.tolist() == [1, 2]
"""

ORPHANED_CHILD_SCRIPT = """
import os, opserve
client = opserve.local()
if child := os.fork():
    print(child, flush=True)
os.read(0, 1)
"""


def test_a_child_has_its_own_connections_and_frees_only_its_own_tensors():
    subprocess.run([sys.executable, "-c", SHARED_CLIENT_SCRIPT], check=True, timeout=90)


def test_a_child_does_not_keep_a_killed_parents_service_running():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ORPHANED_CHILD_SCRIPT], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        (service,) = set(psutil.Process(parent.pid).children()) - {child}
        parent.kill()
        wait_until(lambda: has_exited(service))
        assert not has_exited(child)
