"""Clients that close their sending side after a request."""

import contextlib
import json
import socket
import time

import pytest

from tests.service.test_metrics import get_metric_samples
from tests.support.http import get_output_data, make_http_client, read_response
from tests.support.processes import start_private_service, wait_until

LARGE_LENGTH = 8 << 20
SMALL_REQUEST = {"inputs": [[1]], "attrs": {"paddings": [[0, 1]]}}
LARGE_REQUEST = {"inputs": [[1]], "attrs": {"paddings": [[0, LARGE_LENGTH - 1]]}}
ENDLESS_REQUEST = {
    "inputs": [[1.0]],
    "kind": "grad",
    "attrs": {"paddings": [[0, 10**12]], "mode": "edge"},
}


@pytest.fixture(scope="module")
def service():
    """A service that has compiled the kernels of the requests that finish."""
    with start_private_service() as (client, _), make_http_client(client) as http:
        for request in (SMALL_REQUEST, LARGE_REQUEST):
            http.post("/v1/ops/pad", json=request).raise_for_status()
        yield client


def encode_request(client, request, padding_bytes=0):
    body = json.dumps(request) + " " * padding_bytes
    return (
        f"POST /v1/ops/pad HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {client.api_key}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


@contextlib.contextmanager
def send_and_half_close(client, content):
    """Send `content`, shut down the sending side, and yield the receiving side as a file."""
    port = int(client.url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), 20) as connection:
        connection.sendall(content)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            yield stream


def get_used_bytes(client):
    return get_metric_samples(client)["opserve_memory_bytes", "memory"]


@pytest.mark.parametrize("padding_bytes", [0, 4 << 20])
@pytest.mark.parametrize("count", [1, 3])
def test_every_request_gets_its_response_and_the_connection_closes(service, count, padding_bytes):
    content = encode_request(service, SMALL_REQUEST, padding_bytes) * count
    with send_and_half_close(service, content) as stream:
        for _ in range(count):
            assert get_output_data(read_response(stream)) == [[1, 0]]
        assert stream.read() == b""


def test_a_large_response_may_be_read_after_the_grace_period(service):
    content = encode_request(service, LARGE_REQUEST) + encode_request(service, SMALL_REQUEST)
    with send_and_half_close(service, content) as stream:
        stream.peek(1)
        time.sleep(1.2)
        assert len(get_output_data(read_response(stream))[0]) == LARGE_LENGTH
        assert get_output_data(read_response(stream)) == [[1, 0]]


def test_a_truncated_request_does_not_affect_the_one_before_it(service):
    content = encode_request(service, SMALL_REQUEST)
    with send_and_half_close(service, content + content[:-1]) as stream:
        assert get_output_data(read_response(stream)) == [[1, 0]]
        assert stream.read() == b""


@pytest.mark.parametrize("count", [1, 2])
def test_work_that_outlasts_the_grace_period_is_canceled(service, count):
    with send_and_half_close(service, encode_request(service, ENDLESS_REQUEST) * count) as stream:
        assert stream.read() == b""
    wait_until(lambda: get_metric_samples(service)["opserve_queue_requests",] == 0)
    wait_until(lambda: get_used_bytes(service) == 0)


def test_a_disconnect_during_the_response_frees_its_memory(service):
    with send_and_half_close(service, encode_request(service, LARGE_REQUEST)) as stream:
        stream.peek(1)
    wait_until(lambda: get_used_bytes(service) == 0)
