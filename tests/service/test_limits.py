import gzip
import socket

import numpy as np
import pytest

import opserve
from tests.support.http import (
    assert_ok,
    get_error,
    get_output_data,
    make_graph,
    make_http_client,
    make_node,
    read_response,
    send_partial_request,
    start_http_service,
)
from tests.support.processes import start_private_service, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_client():
    with opserve.local(memory_bytes=32 * MIB, json_bytes=MIB) as client:
        yield client


def test_a_result_too_large_for_memory_is_rejected_by_name(client):
    with pytest.raises(opserve.LimitError, match=r"pad: output 0: .*\(1099511627777,\).* TiB"):
        client.run("pad", np.ones(1), paddings=[(0, 2**40)])
    assert client.run("add", 1, 2) == 3


def test_inputs_and_outputs_count_together(small_client):
    x = np.ones(12 * MIB, np.int8)
    with pytest.raises(opserve.LimitError, match=r"36\.0 MiB"):
        small_client.run("add", x, x)


def test_memory_is_freed_after_successful_and_failed_requests(small_client):
    x = np.ones(10 * MIB, np.int8)
    for _ in range(8):
        assert small_client.run("add", x, x).min() == 2
        with pytest.raises(opserve.RequestError):
            small_client.run("add", x, x[:5])


def test_too_much_json_is_rejected_in_either_direction(small_client):
    as_json = small_client.options(binary=False)
    with pytest.raises(opserve.LimitError, match="binary"):
        as_json.run("add", np.arange(MIB), 1)
    with pytest.raises(opserve.LimitError, match="binary"):
        as_json.run("pad", np.ones(1), paddings=[(0, MIB)])


@pytest.mark.parametrize("mode", ["graph", "eager"])
class TestBroadcastIsNotMaterialized:
    """Each would need 256 MiB or more, in a service that has 32."""

    def test_by_the_gradient_of_minimum(self, small_client, mode):
        a, b = np.zeros((8192, 1), np.float32), np.ones(8192, np.float32)
        da, db = small_client.options(mode=mode).grad("minimum", a, b)
        assert (da == 8192).all()
        assert (db == 0).all()

    @pytest.mark.parametrize("p", [0, 1, 1.7, 2, 3, 50, np.inf])
    def test_by_cdist_or_its_derivatives(self, small_client, mode, p):
        client = small_client.options(mode=mode)
        x, y = np.random.default_rng(0).random((2, 256, 1024), np.float32)
        dist, dx, _ = client.value_and_grad("cdist", x, y, p=p)
        _, tangent = client.jvp("cdist", x, y, tangents=x, wrt=0, p=p)
        np.testing.assert_allclose(tangent.sum(dtype=float), (dx * x).sum(dtype=float), rtol=1e-3)
        second = client.grad("cdist_grad", np.ones_like(dist), x, y, dist, p=p)
        assert all(np.isfinite(gradient).all() for gradient in second)


def test_parsing_json_counts_against_memory(small_client):
    nested, flat = {"inputs": [[[[[[1]]]]] * 100_000]}, {"inputs": [[1] * 400_000]}
    with make_http_client(small_client) as http:
        for route in ("POST /v1/ops/sum", "PUT /v1/tensors/t", "PUT /v1/graphs/g"):
            response = http.request(*route.split(), json=nested)
            assert get_error(response) == (413, "too_large")
            assert "of memory to parse" in response.json()["error"]
        fill = {"inputs": [[1]], "attrs": {"paddings": [[0, 23 * MIB // 8]]}, "keep": True}
        (ref,) = assert_ok(http.post("/v1/ops/pad", json=fill))["outputs"]
        assert get_error(http.post("/v1/ops/sum", json=flat)) == (429, "busy")
        assert_ok(http.delete(f"/v1/tensors/{ref['ref']}"))
        for _ in range(3):
            assert get_output_data(http.post("/v1/ops/sum", json=flat)) == [[400_000]]


@pytest.fixture(scope="module")
def limited_http():
    limits = {"body_bytes": MIB, "json_depth": 8, "rank": 3, "vmap_depth": 1, "graph_nodes": 2}
    with start_http_service(**limits, stored_bytes=20_000, queue_length=2, stall_seconds=1) as (
        http,
        _,
    ):
        assert assert_ok(http.get("/v1/limits")).items() >= limits.items()
        yield http


THREE_NODES = make_graph(
    make_node("abs", ["x"], "a"), make_node("abs", ["a"], "b"), make_node("abs", ["b"])
)
GZIP_BOMB = {
    "content": gzip.compress(b" " * 2 * MIB, mtime=0),
    "headers": {"Content-Encoding": "gzip"},
}


@pytest.mark.parametrize(
    "route, body, option",
    [
        ("POST /v1/ops/abs", {"content": b" " * (MIB + 1)}, "body-bytes"),
        ("POST /v1/ops/abs", GZIP_BOMB, "body-bytes"),
        ("POST /v1/ops/abs", {"content": b"[" * 9 + b"]" * 9}, "json-depth"),
        ("POST /v1/ops/abs", {"json": {"inputs": [[[[[1]]]]]}}, "rank"),
        ("POST /v1/ops/stack", {"json": {"inputs": [[[[1]]]]}}, "rank"),
        ("PUT /v1/tensors/t", {"json": [[[[1]]]]}, "rank"),
        ("POST /v1/ops/abs", {"json": {"inputs": [[[1]]], "vmap": [{}, {}]}}, "vmap-depth"),
        ("POST /v1/run", {"json": {"inputs": [1], "graph": THREE_NODES}}, "graph-nodes"),
        ("PUT /v1/graphs/g", {"json": THREE_NODES}, "graph-nodes"),
    ],
)
def test_a_limit_error_names_the_setting(limited_http, route, body, option):
    response = limited_http.request(*route.split(), **body)
    assert get_error(response) == (413, "too_large")
    assert f"--{option}" in response.json()["error"]


def test_stored_bytes_are_limited_and_a_replacement_counts_once(limited_http):
    for value in (1, 2):
        assert_ok(limited_http.put("/v1/tensors/a", json=[value] * 2000))
    for name, count in (("b", 2000), ("a", 3000)):
        assert (
            get_error(limited_http.put(f"/v1/tensors/{name}", json=[3] * count))[1]
            == "too_much_stored"
        )
    assert assert_ok(limited_http.get("/v1/tensors/a"))["data"] == [2] * 2000
    assert_ok(limited_http.delete("/v1/tensors/a"))
    assert_ok(limited_http.put("/v1/tensors/b", json=[3] * 2000))


def test_a_full_queue_rejects_until_its_stalled_uploads_are_dropped(limited_http):
    def get_status():
        return limited_http.post("/v1/ops/abs", json={"inputs": [1]}).status_code

    with (
        send_partial_request(limited_http, "/v1/run", b"{}", {}),
        send_partial_request(limited_http, "/v1/run", b"{}", {}),
    ):
        # An earlier run request would take the second upload's queue slot.
        wait_until(lambda: "opserve_queue_requests 2" in limited_http.get("/metrics").text)
        assert get_status() == 429
        assert_ok(limited_http.get("/health/ready"))
        wait_until(lambda: get_status() == 200)


def test_oversized_headers_are_rejected(limited_http):
    with socket.create_connection(("127.0.0.1", limited_http.base_url.port), 20) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nLong: " + b"a" * 100_000)
        assert get_error(read_response(connection.makefile("rb"))) == (431, "too_large")


def test_planning_of_nested_derivatives_stops_at_the_timeout():
    inner = make_graph(make_node("sin", ["x"], "a"), make_node("pow", ["a", "x"]))
    for _ in range(16):
        inner = make_graph(make_node("grad", ["x"], graph=inner))
    with start_private_service() as (client, process):
        with pytest.raises(opserve.DeadlineError):
            client.options(timeout=0.5).run(inner, [0.5])
        wait_until(lambda: process.cpu_percent(0.1) < 20, 5)


def test_the_fixed_limits_are_413_too(http):
    deep, many = b"[" * 100_000, b'{"inputs": [1%b]}' % (b",1" * 100_000)
    for body in (deep, many, b'{"inputs": [%b1%b]}' % (b"[" * 65, b"]" * 65)):
        assert get_error(http.post("/v1/ops/abs", content=body)) == (413, "too_large")


def test_a_request_that_cannot_fit_with_its_resident_inputs_is_413(small_client):
    refs = [small_client.put_tensor(name, np.ones(12 * MIB, np.int8)) for name in "abc"]
    with pytest.raises(opserve.LimitError, match="named inputs"):
        small_client.run("concat", *refs)
    ref = small_client.keep_tensor(np.ones((700_000, 8), np.float32))
    with pytest.raises(opserve.LimitError):
        small_client.options(binary=False).run("sum", ref, axis=1)
