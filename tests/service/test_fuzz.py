"""Mutated requests never cause a 500, crash or hang. FUZZ_CASES and FUZZ_SEED extend the run."""

import copy
import io
import json
import os
import random
import resource
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from tests.support.http import (
    assert_ok,
    make_binary_request,
    make_graph,
    make_http_client,
    make_node,
)
from tests.support.processes import start_private_service

CASE_COUNT, SEED = int(os.environ.get("FUZZ_CASES", 400)), int(os.environ.get("FUZZ_SEED", 0))
X = np.arange(6, dtype=np.float32).reshape(2, 3)
EDGE_VALUES = [
    None,
    True,
    0,
    -1,
    2,
    64,
    2**31,
    2**63,
    -(2**63),
    10**30,
    0.5,
    1e308,
    "",
    "x",
    "y",
    "NaN",
]
EDGE_VALUES += [
    "grad",
    "int8",
    "\0",
    "\ud800",
    [],
    [[]],
    [0],
    [-1, 2**40],
    {},
    {"ref": "x"},
    {"attr": "k"},
]
INNER = make_graph(make_node("sin", ["x"], "s"), make_node("sum", ["s"], axis={"attr": "k"}))
GRAPH = make_graph(
    make_node("grad", ["x"], "g", graph=INNER, wrt=[0]),
    make_node("vmap", ["g"], "v", graph=make_graph(make_node("cummin", ["x"], "y at")), in_axes=0),
    make_node("add", ["v", {"dtype": "float32", "shape": [1], "data": [1]}]),
    k=0,
)


@pytest.fixture(scope="module")
def fuzz_http():
    with (
        start_private_service(memory_bytes=64 << 20) as (client, process),
        make_http_client(client) as http,
    ):
        if hasattr(resource, "prlimit"):
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        workers = process.children()
        yield http
        assert_ok(http.get("/health/ready"))
        assert process.children() == workers


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        patch = [
            b"",
            rng.randbytes(1),
            b"\xff" * 4,
            bytes(4),
            b"9" * 12,
            b"-",
            data[offset // 2 : offset],
        ]
        data[offset : offset + rng.choice([0, 1, 1, 4, 50])] = rng.choice(patch)
    return bytes(data)


def mutate_json(document, rng):
    document, locations = json.loads(json.dumps(document)), []
    pending = [document]
    for container in pending:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        locations += [(container, key) for key in keys]
        pending += [container[key] for key in keys if isinstance(container[key], dict | list)]
    for container, key in rng.sample(locations, min(rng.randint(1, 2), len(locations))):
        other, other_key = rng.choice(locations)
        container[key] = copy.deepcopy(rng.choice([*EDGE_VALUES, other[other_key]]))
    return document


def assert_no_server_error(response, request_body):
    assert response.status_code < 500 or response.json()["code"] == "timeout", (
        request_body,
        response.text,
    )


def serialize_array(save):
    save(file := io.BytesIO(), X)
    return file.getvalue()


def test_the_binary_framing(fuzz_http):
    rng, tensor = random.Random(SEED), {"dtype": "float32", "shape": [2, 3], "nbytes": 24}
    named = {
        "name": "x",
        "datatype": "FP32",
        "shape": [2, 3],
        "parameters": {"binary_data_size": 24},
    }
    routes = {
        "/v1/ops/minimum": {
            "inputs": [tensor, 2],
            "kind": "grad",
            "wrt": [0],
            "vmap": [{"in_axes": 0}],
        },
        "/v1/tensors": tensor,
        "/v2/models/abs/infer": {
            "inputs": [named],
            "outputs": [{"name": "output0"}],
            "parameters": {"attrs": "{}"},
        },
    }
    for _ in range(CASE_COUNT):
        path, document = rng.choice(list(routes.items()))
        request = make_binary_request(
            mutate_json(document, rng) if rng.random() < 0.6 else document, X.tobytes()
        )
        if rng.random() < 0.4:
            request["content"] = mutate_bytes(request["content"], rng)
        assert_no_server_error(fuzz_http.post(path, **request), request)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "z.npz", "x.safetensors", "x.csv"])
def test_the_file_readers(fuzz_http, name):
    rng = random.Random(SEED)
    content = {
        "x.npy": serialize_array(np.save),
        "x.npz": serialize_array(np.savez),
        "z.npz": serialize_array(np.savez_compressed),
        "x.safetensors": safetensors.numpy.save({"x": X}),
        "x.csv": b'day;a;"b c"\r\n2020-01-01;1,5;2\r\n2020-01-02;;4e3\r\n',
    }[name]
    assert_ok(fuzz_http.post("/v1/ops/abs", files={"inputs": (name, content)}))
    for _ in range(CASE_COUNT):
        request_body = mutate_bytes(content, rng)
        assert_no_server_error(
            fuzz_http.post("/v1/ops/abs", files={"inputs": (name, request_body)}), request_body
        )


def test_the_graph_parser(fuzz_http):
    rng, request = random.Random(SEED), {"inputs": [X.tolist()], "timeout": 5}
    assert_ok(fuzz_http.post("/v1/run", json={"graph": GRAPH, **request}))
    for _ in range(CASE_COUNT):
        request_body = mutate_json(GRAPH, rng)
        assert_no_server_error(
            fuzz_http.post("/v1/run", content=json.dumps({"graph": request_body, **request})),
            request_body,
        )
        assert_no_server_error(
            fuzz_http.put("/v1/graphs/g", content=json.dumps(request_body)), request_body
        )


def test_the_attrs_and_inputs_of_every_op(fuzz_http):
    rng, ops = random.Random(SEED), assert_ok(fuzz_http.get("/v1/ops"))["ops"]
    for op in rng.choices(ops, k=CASE_COUNT):
        attrs = {attr["name"]: attr["default"] for attr in op["attrs"]}
        example = op["example"]["request"]
        request_body = mutate_json({**example, "attrs": attrs | example.get("attrs", {})}, rng)
        request_body |= {"kind": rng.choice(["forward", "grad"]), "timeout": 2}
        assert_no_server_error(
            fuzz_http.post(f"/v1/ops/{op['name']}", content=json.dumps(request_body)),
            (op["name"], request_body),
        )


def test_schemathesis_finds_no_server_error(fuzz_http, tmp_path):
    options = [
        *("--checks", "not_a_server_error", "--phases", "fuzzing", "--exclude-tag", "ops"),
        *("--max-examples", str(CASE_COUNT // 20), "--seed", str(SEED), "--request-timeout", "30"),
        *("--header", f"Authorization: {fuzz_http.headers['authorization']}"),
        *("--suppress-health-check", "all"),
    ]
    schema = str(fuzz_http.base_url.join("/openapi.json"))
    command = [sys.executable, "-m", "schemathesis.cli", "run", schema, *options]
    environment = {**os.environ, "NO_PROXY": "127.0.0.1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr
