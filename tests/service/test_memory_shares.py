import contextlib
import gc
import gzip
import io
import json
import re
from http.client import HTTPConnection
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from opserve_core.errors import BusyError, LimitError
from opserve_service.memory.arena import Arena
from opserve_service.memory.device_share import DeviceShare
from opserve_service.memory.incoming import IncomingBodies, IncomingBody
from opserve_service.memory.tensors import DeviceBlock
from tests.support.http import (
    get_error,
    get_output_data,
    make_auth_headers,
    make_binary_request,
)
from tests.support.processes import start_server, wait_until

MIB = 1 << 20
MEMORY_BYTES = 32 * MIB
KEYS = {owner: owner * 32 for owner in "abc"}
BINARY = {"Accept": "application/octet-stream"}


@pytest.fixture(scope="module")
def http():
    """A client of owner a."""
    api_key = ",".join(f"{key} {owner}" for owner, key in KEYS.items())
    options = f"--memory-bytes={MEMORY_BYTES}", f"--owner-limits=c:memory-bytes={4 * MIB}"
    with (
        start_server("--api-key", api_key, *options) as (url, _),
        httpx.Client(base_url=url, headers=make_auth_headers(KEYS["a"]), trust_env=False) as http,
    ):
        http.timeout = 60
        yield http


def get_metric(http, name):
    return float(
        re.search(rf"^opserve_{re.escape(name)} (\S+)", http.get("/metrics").text, re.M)[1]
    )


def get_used_bytes(http, pool="memory"):
    return get_metric(http, f'memory_bytes{{pool="{pool}"}}')


@pytest.fixture
def connections(http):
    """Closes its connections after the test, and checks that their memory is freed."""
    with contextlib.ExitStack() as stack:
        yield stack
    wait_until(lambda: get_metric(http, "queue_requests") == get_used_bytes(http) == 0)


def start_request(connections, http, route, request, sent_bytes):
    """Send the first `sent_bytes` of the content of `request`, and return the connection."""
    connection = HTTPConnection(http.base_url.host, http.base_url.port, 20)
    connections.callback(connection.close)
    content = request["content"]
    headers = {**make_auth_headers(KEYS["a"]), **BINARY, **request["headers"]}
    headers["Content-Length"] = str(len(content))
    connection.request(*route.split(), content[:sent_bytes], headers)
    return connection


def describe_input(nbytes):
    return {"dtype": "int8", "shape": [nbytes], "nbytes": nbytes}


def make_payload(nbytes):
    return np.random.default_rng(0).integers(-100, 100, nbytes, np.int8)


def make_run_request(nbytes, **options):
    document = {"inputs": [describe_input(nbytes)], **options}
    return make_binary_request(document, make_payload(nbytes).tobytes())


def run_negative(http, owner, nbytes):
    request = make_run_request(nbytes)
    request["headers"] |= BINARY | make_auth_headers(KEYS[owner])
    return http.post("/v1/ops/negative", **request)


def make_request(form, nbytes):
    """Return the route and the request that send a tensor of `nbytes` in the body form `form`."""
    payload, file = make_payload(nbytes), io.BytesIO()
    np.save(file, payload)
    match form:
        case "binary" | "keep":
            return "POST /v1/ops/negative", make_run_request(nbytes, keep=form == "keep")
        case "gzip":
            request = make_run_request(nbytes)
            request["content"] = gzip.compress(request["content"], 0)
            request["headers"]["Content-Encoding"] = "gzip"
            return "POST /v1/ops/negative", request
        case "v2":
            tensor = {"name": "x", "datatype": "INT8", "shape": [nbytes]}
            tensor["parameters"] = {"binary_data_size": nbytes}
            document = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
            return "POST /v2/models/negative/infer", make_binary_request(document, bytes(payload))
        case "put" | "post":
            route = "PUT /v1/tensors/t" if form == "put" else "POST /v1/tensors"
            return route, make_binary_request(describe_input(nbytes), bytes(payload))
        case "npy":
            headers = {"Content-Type": "application/x-npy"}
            return "PUT /v1/tensors/t", {"content": file.getvalue(), "headers": headers}
        case "multipart":
            part = b'--b\r\nContent-Disposition: form-data; name="inputs"; filename="x.npy"\r\n\r\n'
            content = part + file.getvalue() + b"\r\n--b--\r\n"
            headers = {"Content-Type": "multipart/form-data; boundary=b"}
            return "POST /v1/ops/negative", {"content": content, "headers": headers}


@pytest.mark.parametrize(
    "form", ["binary", "keep", "gzip", "v2", "put", "post", "npy", "multipart"]
)
def test_incomplete_bodies_hold_only_the_bytes_that_arrived(http, connections, form):
    route, request = make_request(form, 10 * MIB)
    for _ in range(8):  # Together, they exceed the address space that bodies may reserve.
        start_request(connections, http, route, request, 10_000)
    wait_until(lambda: get_used_bytes(http) > 8 * 9000)
    assert get_used_bytes(http) <= 8 * 10_000
    assert get_used_bytes(http, "kept") == get_used_bytes(http, "stored") == 0
    response = run_negative(http, "a", 14 * MIB)
    assert response.content.endswith(bytes(-make_payload(14 * MIB)))


def test_a_request_that_can_never_fit_is_rejected_before_its_payload(http, connections):
    request = make_run_request(20 * MIB)
    connection = start_request(connections, http, "POST /v1/ops/negative", request, 1000)
    assert connection.getresponse().status == 413


@pytest.mark.parametrize(("form", "nbytes"), [("npy", 3 * MIB), ("multipart", 3 * MIB // 2)])
@pytest.mark.usefixtures("connections")
def test_a_file_that_can_never_fit_beside_its_tensors_is_413(http, form, nbytes):
    route, request = make_request(form, nbytes)
    request["headers"] |= BINARY | make_auth_headers(KEYS["c"])
    assert get_error(http.request(*route.split(), **request)) == (413, "too_large")


def test_an_owners_limit_is_413(http):
    response = run_negative(http, "c", 3 * MIB)
    assert get_error(response) == (413, "too_large")
    assert "this owner's limit is 4.0 MiB" in response.json()["error"]


def test_unread_responses_do_not_starve_another_owner(http, connections):
    document = {"inputs": [[1]], "attrs": {"paddings": [[0, (29 * MIB) // 8]]}}
    request = {"content": json.dumps(document).encode(), "headers": {}}
    start_request(connections, http, "POST /v1/ops/pad", request, None)
    wait_until(lambda: get_used_bytes(http) > 29 * MIB)
    assert get_error(run_negative(http, "a", MIB // 2)) == (429, "busy")
    assert run_negative(http, "b", MIB // 2).status_code == 200


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
def test_one_of_two_uploads_that_do_not_fit_together_succeeds(http, connections, connection_header):
    request = make_run_request(20 * MIB)
    request["headers"]["Connection"] = connection_header
    first, second = (
        start_request(connections, http, "POST /v1/ops/max", request, 12 * MIB) for _ in range(2)
    )
    wait_until(lambda: get_used_bytes(http) > 23 * MIB)
    for connection, expected_status in (first, 429), (second, 200):
        connection.send(request["content"][12 * MIB :])
        assert connection.getresponse().status == expected_status
    assert get_output_data(http.post("/v1/ops/abs", json={"inputs": [-1]})) == [[1]]


def test_a_rejected_body_transfers_its_memory_to_the_most_advanced_one():
    arena = Arena(1000, ["a"])
    incoming, memory = IncomingBodies(arena), arena.accounts["a"]
    with IncomingBody(incoming, memory, 900) as leader:
        leader.add_received_bytes(500)
        for _ in range(2):
            with pytest.raises(BusyError), IncomingBody(incoming, memory, 900) as other:
                for _ in range(9):
                    other.add_received_bytes(100)
        assert arena.used_bytes == 900
    assert arena.used_bytes == 0


def test_fragmentation_does_not_reject_a_request_within_the_minimum():
    arena = Arena(MIB, ["a", "b"])
    blocks = arena.create_blocks(arena.accounts["a"], [MIB // 64] * 64 * 6)
    del blocks[::2]
    for _ in range(20):
        (block,) = arena.accounts["b"].allocate([MIB // 16])
        block.bytes[:] = bytes(block.nbytes)
        assert block.offset > blocks[-1].offset
        del block
    assert arena.used_bytes == 0


def test_failed_allocations_collect_garbage_once(monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))
    memory = Arena(MIB, ["a"]).accounts["a"]
    blocks = memory.allocate([MIB])
    for _ in range(10):
        with pytest.raises(BusyError):
            memory.allocate([blocks[0].nbytes])
    assert len(collections) == 1


def test_kept_gpu_tensors_leave_another_owners_minimum():
    share, gpu = DeviceShare(1600, ["a", "b"]), SimpleNamespace(name="gpu:0")
    blocks = [DeviceBlock(gpu, 0, 1500)]
    share.charge_blocks("a", blocks)
    with pytest.raises(LimitError, match="gpu:0 has too little free memory"):
        share.charge_blocks("a", [DeviceBlock(gpu, 1, 1)])
    share.charge_blocks("b", [DeviceBlock(gpu, 2, 100)])
    blocks.clear()
    share.charge_blocks("b", [DeviceBlock(gpu, 3, 1500)])
