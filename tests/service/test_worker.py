import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import opserve
from tests.support.processes import has_exited, start_private_service, wait_until

# Minutes of work in a small request.
LONG_RUNNING_INPUTS = np.zeros((2**21, 1), np.float32), np.ones(2**21, np.float32)


def is_busy(process):
    return process.cpu_percent(0.1) > 20


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is a temporary file")
def test_tensors_pass_through_memory_and_not_through_a_disk():
    with start_private_service() as (client, service):
        client.run("abs", np.ones(1 << 20, np.int8))
        (worker,) = service.children()
        assert sum(x.rss for x in worker.memory_maps() if "memfd:opserve" in x.path) >= 1 << 20


def test_a_killed_worker_is_replaced_and_its_request_is_retried():
    x = np.random.default_rng(0).random((3000, 256), np.float32)
    with start_private_service() as (client, service), ThreadPoolExecutor(1) as pool:
        (worker,) = service.children()
        call = pool.submit(client.run, "cdist", x, x, p=1.7)
        wait_until(lambda: is_busy(worker))
        worker.kill()
        expected = (abs(x[0] - x).astype(float) ** 1.7).sum(1) ** (1 / 1.7)
        np.testing.assert_allclose(call.result()[0], expected, rtol=1e-5)
        assert service.children() != [worker]


def test_a_long_request_yields_to_others_and_stops_at_its_timeout():
    with start_private_service() as (client, service), ThreadPoolExecutor(1) as pool:
        (worker,) = service.children()
        long_call = pool.submit(client.options(timeout=3).grad, "minimum", *LONG_RUNNING_INPUTS)
        wait_until(lambda: is_busy(worker))
        assert client.run("add", 1, 2) == 3
        assert not long_call.done()
        with pytest.raises(opserve.DeadlineError, match="timeout of 3 s"):
            long_call.result()
        wait_until(lambda: not is_busy(worker))


def test_the_worker_exits_when_the_service_is_killed():
    with start_private_service() as (_, service):
        (worker,) = service.children()
        service.kill()
        wait_until(lambda: has_exited(worker))


def test_serve_needs_no_configuration_and_exits_cleanly():
    command = [sys.executable, "-m", "opserve", "serve"]
    environment = {**os.environ, "OPSERVE_PORT": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as service:
        try:
            url = next(word for word in service.stdout.readline().split() if "://" in word)
            assert url.startswith("http://127.0.0.1:")
            with opserve.Client(url) as client:
                assert client.run("add", 1, 2) == 3
            (worker,) = psutil.Process(service.pid).children()
        finally:
            service.terminate()
    assert has_exited(worker)


def test_a_worker_that_ignores_a_timeout_is_replaced_and_other_requests_survive():
    with start_private_service() as (client, service), ThreadPoolExecutor(1) as pool:
        (worker,) = service.children()
        worker.suspend()
        other = pool.submit(client.run, "add", 1, 2)
        with pytest.raises(opserve.DeadlineError):
            client.options(timeout=0.2).run("add", 3, 4)
        assert other.result(20) == 3
        assert has_exited(worker)


def test_a_large_scatter_yields_to_other_requests():
    with start_private_service() as (client, service), ThreadPoolExecutor(1) as pool:
        (worker,) = service.children()
        slow = client.options(timeout=2)
        long_call = pool.submit(slow.grad, "pad", np.ones(2), paddings=[(0, 10**12)], mode="edge")
        wait_until(lambda: is_busy(worker))
        assert client.run("add", 1, 2) == 3
        assert isinstance(long_call.exception(), opserve.DeadlineError)
