"""Compile processes: they are shared among owners, and end with their requests and their worker."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import opserve
from opserve_kernels.runtime.compile_pool import SHARED_PROCESS_COUNT
from tests.service.test_metrics import get_metric_samples
from tests.support.http import (
    get_error,
    make_auth_headers,
    make_graph,
    make_http_client,
    make_node,
)
from tests.support.processes import has_exited, start_private_service, start_server, wait_until

OTHER_KEY = "other-key"
# The kernel of a chain this long takes several seconds to compile.
SLOW_OP_COUNT = 90


def make_chain_request(op_count, **fields):
    """Return a request for the sum of a chain of `op_count` transcendental ops."""
    nodes = [
        make_node("linspace", [], "row", start=0, stop=1, num=256),
        make_node("reshape", ["row"], "column", shape=[256, 1]),
        make_node("multiply", ["column", "x"], "scaled"),
        make_node("subtract", ["scaled", "row"], "v0"),
    ]
    ops = itertools.cycle([("tan", []), ("pow", ["row"])])
    for index, (op, operands) in zip(range(op_count), ops, strict=False):
        nodes.append(make_node(op, [f"v{index}", *operands], f"v{index + 1}"))
    nodes.append(make_node("sum", [f"v{op_count}"], axis=1))
    return {"graph": make_graph(*nodes), "inputs": [0.5], **fields}


class Service:
    """A service with two owners, whose `client` and `other_client` it holds."""

    def __init__(self, client, process, http, pool):
        self.client, self.http, self._pool = client, http, pool
        self.other_client = opserve.Client(client.url, api_key=OTHER_KEY)
        (self.worker,) = process.children()
        (self.fork_server,) = self.worker.children()

    def submit_chain(self, op_count, api_key=None, **fields):
        request, headers = make_chain_request(op_count, **fields), make_auth_headers(api_key)
        return self._pool.submit(self.http.post, "/v1/run", json=request, headers=headers)

    def wait_for_processes(self, count):
        """Return the compile processes, once there are `count` of them."""
        wait_until(lambda: len(self.fork_server.children()) == count)
        return self.fork_server.children()

    def wait_for_requests(self, count):
        wait_until(lambda: get_metric_samples(self.client)["opserve_queue_requests",] == count)


@pytest.fixture
def service(tmp_path):
    (key_file := tmp_path / "keys").write_text(f"first-key first\n{OTHER_KEY} other\n")
    options = f"--cache-dir={tmp_path}", f"--key-file={key_file}", "--drain-seconds=0"
    with (
        ThreadPoolExecutor(8) as pool,
        start_server(*options) as (url, process),
        opserve.Client(url, api_key="first-key") as client,
        make_http_client(client) as http,
    ):
        yield Service(client, process, http, pool)


def test_a_compilation_is_killed_when_its_last_request_times_out(service):
    short_call = service.submit_chain(SLOW_OP_COUNT, timeout=1)
    long_call = service.submit_chain(SLOW_OP_COUNT, OTHER_KEY, timeout=2.5)
    (process,) = service.wait_for_processes(1)
    assert short_call.result().status_code == 504
    assert service.fork_server.children() == [process]
    assert process.nice() > service.worker.nice()
    assert long_call.result().status_code == 504
    wait_until(lambda: has_exited(process), timeout=2)
    assert not has_exited(service.worker)


def test_another_owner_compiles_while_one_owner_has_queued_compilations(service):
    calls = [service.submit_chain(SLOW_OP_COUNT + index) for index in range(5)]
    service.wait_for_requests(len(calls))
    processes = service.wait_for_processes(SHARED_PROCESS_COUNT)
    for process in processes:
        process.suspend()
    try:
        assert service.other_client.run("subtract", [1, 2], 3).tolist() == [-2, -1]
        assert not any(call.done() for call in calls)
    finally:
        for process in processes:
            process.resume()
    descendants = service.worker.children(recursive=True)
    service.worker.parent().kill()
    wait_until(lambda: all(map(has_exited, descendants)), timeout=2)


def test_a_crashed_compile_process_fails_only_its_request(service):
    call = service.submit_chain(SLOW_OP_COUNT)
    (process,) = service.wait_for_processes(1)
    process.kill()
    assert get_error(call.result()) == (500, "worker_failed")
    assert "crashed or ran out of memory" in call.result().text
    assert service.client.run("add", 1, 2) == 3

    for process in service.worker.children(recursive=True):
        process.kill()
        wait_until(lambda process=process: has_exited(process))
    assert service.client.run("multiply", 2, 3) == 6
    assert not has_exited(service.worker)


def test_a_kernel_in_the_disk_cache_needs_no_compile_process(service, tmp_path):
    assert service.client.run("add", 1, 2) == 3
    (idle_process,) = service.fork_server.children()
    with start_private_service(cache_dir=tmp_path) as (client, process):
        assert client.run("add", 1, 2) == 3
        (_, fork_server) = process.children(recursive=True)
        assert not fork_server.children()
    wait_until(lambda: has_exited(idle_process))


def test_a_request_over_the_compile_limit_is_rejected(client):
    with make_http_client(client) as http:
        response = http.post("/v1/run", json=make_chain_request(200, kind="grad"))
    assert get_error(response) == (413, "too_large")
    assert "kernels" in response.text
