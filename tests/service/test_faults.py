"""Faults around a service: restarts, full disks, stalled clients and overload."""

import asyncio
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import opserve
from tests.service.test_metrics import get_metric_samples
from tests.service.test_worker import LONG_RUNNING_INPUTS, is_busy
from tests.soak import is_usage_stable, run_soak
from tests.support.http import make_binary_request, make_http_client, send_partial_request
from tests.support.processes import has_exited, start_private_service, start_server, wait_until

MIB = 1 << 20


def test_a_hung_worker_is_replaced_and_kept_tensors_survive():
    with start_private_service() as (client, service):
        ref, (worker,) = client.options(keep=True).run("add", [1, 2], 1), service.children()
        worker.suspend()
        assert client.run("sum", ref) == 5
        assert has_exited(worker)


def test_a_request_that_crashes_its_worker_does_not_fail_other_requests():
    x = np.random.default_rng(0).random((2000, 256), np.float32)
    with start_private_service() as (client, service), ThreadPoolExecutor(2) as pool:
        expected = client.run("cdist", x, x, p=1.7)
        crashing_call = pool.submit(client.grad, "minimum", *LONG_RUNNING_INPUTS)
        wait_until(lambda: is_busy(service.children()[0]))
        concurrent_call = pool.submit(client.run, "cdist", x, x, p=1.7)
        wait_until(lambda: get_metric_samples(client)["opserve_queue_requests",] == 2)
        for crash_index in range(3):  # twice with the other request, then in isolation
            wait_until(lambda: crashing_call.done() or client.devices()[0]["ready"])
            if not crashing_call.done():
                service.children()[0].kill()
                wait_until(
                    lambda n=crash_index: (
                        get_metric_samples(client)["opserve_worker_restarts_total", "cpu"] > n
                    )
                )
        assert crashing_call.exception(20).code == "worker_failed"
        np.testing.assert_array_equal(concurrent_call.result(20), expected)


def test_a_client_survives_a_restart(tmp_path):
    with start_server("--data-dir", tmp_path) as (url, _):
        client = opserve.Client(url)
        ref = client.put_tensor("t", [1, 2])
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.run, "sum", ref)
        with start_server("--data-dir", tmp_path, port=httpx.URL(url).port):
            assert call.result(30) == 3


def test_sigterm_drains_requests_until_the_drain_timeout():
    with start_private_service(drain_seconds=3) as (client, service), ThreadPoolExecutor(1) as pool:
        non_retrying_client = opserve.Client(client.url, retry_seconds=0)
        long_call = pool.submit(non_retrying_client.grad, "minimum", *LONG_RUNNING_INPUTS)
        with (
            make_http_client(client) as http,
            send_partial_request(http, "/v1/ops/abs", b'{"inputs":[-2]}', {}) as finish_request,
        ):
            wait_until(lambda: get_metric_samples(client)["opserve_queue_requests",] == 2)
            (worker,) = service.children()
            service.terminate()
            assert finish_request().json()["outputs"][0]["data"] == [2]
        assert isinstance(long_call.exception(20), opserve.UnavailableError)
        wait_until(lambda: has_exited(service) and has_exited(worker))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_failed_write_keeps_the_old_value(tmp_path):
    with start_private_service(data_dir=tmp_path) as (client, service):
        client.put_tensor("t", [1])
        resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(opserve.LimitError, match="'t' was not stored"):
            client.put_tensor("t", np.ones(MIB))
        assert client.get_tensor("t").tolist() == [1]
        assert not list((tmp_path / "opserve.partial").iterdir())
    with opserve.local(data_dir=tmp_path) as client:
        assert client.get_tensor("t").tolist() == [1]


@pytest.mark.parametrize("client_kind", ["uploader", "reader", "disconnecting"])
def test_a_stalled_or_disconnected_client_frees_its_memory(client_kind):
    large_tensor = {"dtype": "int8", "shape": [64 * MIB], "nbytes": 64 * MIB}
    op, request = {
        "uploader": ("abs", {"inputs": [large_tensor]}),
        "reader": ("pad", {"inputs": [[1]], "attrs": {"paddings": [[0, 8 * MIB]]}}),
        "disconnecting": (
            "pad",
            {
                "inputs": [[1.0]],
                "kind": "grad",
                "attrs": {"paddings": [[0, 10**12]], "mode": "edge"},
            },
        ),
    }[client_kind]
    text = make_binary_request(request, b"")["content"]
    length = len(text) + (64 * MIB if client_kind == "uploader" else 0)
    with opserve.local(stall_seconds=1) as client:
        header_text = (
            f"POST /v1/ops/{op} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {client.api_key}\r\n"
            f"Accept: application/octet-stream\r\nContent-Length: {length}\r\n"
            f"Inference-Header-Content-Length: {len(text)}\r\n\r\n"
        )
        with socket.create_connection(("127.0.0.1", httpx.URL(client.url).port)) as connection:
            payload = bytes(1000 if client_kind == "uploader" else 0)
            connection.sendall(header_text.encode() + text + payload)
            wait_until(lambda: get_metric_samples(client)["opserve_memory_bytes", "memory"] > 0)
            if client_kind == "disconnecting":
                connection.close()
            wait_until(lambda: get_metric_samples(client)["opserve_memory_bytes", "memory"] == 0)


def test_an_overloaded_service_sheds_load_stays_healthy_and_recovers():
    async def send_overload(client):
        async with opserve.AsyncClient(client.url, retry_seconds=0) as async_client:
            timeout_client = async_client.options(timeout=2)
            calls = [
                timeout_client.grad("pad", [1.0], paddings=[(0, 10**12)], mode="edge")
                for _ in range(40)
            ]
            outcomes = asyncio.gather(*calls, return_exceptions=True)
            while not outcomes.done():
                assert await async_client.ready()
                await asyncio.sleep(0.05)
            return [error.status for error in outcomes.result()]

    with opserve.local(queue_length=4) as client:
        assert sorted(asyncio.run(send_overload(client))) == [429] * 36 + [504] * 4
        with ThreadPoolExecutor(12) as pool:  # these retry until they are admitted
            assert list(pool.map(lambda i: client.run("add", i, 1), range(12))) == [*range(1, 13)]


def test_a_short_soak_run_has_stable_resource_usage():
    assert is_usage_stable(run_soak(8000, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a socket's unsent bytes")
def test_a_slow_but_steady_reader_is_not_dropped():
    with opserve.local(stall_seconds=1) as client, make_http_client(client) as http:
        client.put_tensor("t", np.ones(30 * MIB, np.int8))
        with http.stream(
            "GET", "/v1/tensors/t", headers={"Accept": "application/x-npy"}
        ) as response:
            received_bytes = 0
            for chunk in response.iter_raw(1 << 16):
                received_bytes += len(chunk)
                time.sleep(0.1 if received_bytes < 2 * MIB else 0)
        assert received_bytes > 30 * MIB
