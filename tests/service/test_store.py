import hashlib
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import opserve
from opserve_core.dtypes import DType
from tests.support.http import (
    assert_ok,
    get_error,
    get_output_data,
    make_binary_request,
    make_graph,
    make_node,
    send_partial_request,
    start_http_service,
)
from tests.support.processes import has_exited, wait_until


def put_tensor(http, name, x):
    descriptor = {"dtype": x.dtype.name, "shape": x.shape, "nbytes": x.nbytes}
    assert_ok(http.put(f"/v1/tensors/{name}", **make_binary_request(descriptor, x.tobytes())))


def get_tensor(http, name):
    response = http.get(f"/v1/tensors/{name}", headers={"Accept": "application/octet-stream"})
    assert response.status_code == 200, response.text
    length = int(response.headers["Inference-Header-Content-Length"])
    descriptor = json.loads(response.content[:length])
    return descriptor["dtype"], tuple(descriptor["shape"]), response.content[length:]


def get_entry_path(root, kind, name):
    suffix = {"tensors": ".safetensors", "graphs": ".json"}[kind]
    return root / "owners/default" / kind / (hashlib.sha256(name.encode()).hexdigest() + suffix)


def test_every_tensor_and_graph_survives_a_restart_and_deleted_ones_stay_deleted(tmp_path):
    tensors = {
        f"{dtype}.{len(shape)}": np.arange(1, 1 + math.prod(shape))
        .astype(dtype.numpy)
        .reshape(shape)
        for dtype in DType
        for shape in [(), (2, 3), (2, 0, 3)]
    }
    pad = make_node("pad", ["x"], paddings=[[1, 0]], value=math.nan)
    text = json.dumps(make_graph(pad, make_node("multiply", ["y", [1.5, 7]], "z"), outputs="z"))
    with start_http_service(data_dir=tmp_path) as (http, _):
        for name, x in tensors.items():
            put_tensor(http, name, x)
        assert_ok(http.put("/v1/graphs/f", content=text.replace("7", "-0")))
        for path, body in [("/v1/tensors/gone", [1]), ("/v1/graphs/gone", make_graph(outputs="x"))]:
            assert_ok(http.put(path, json=body))
            assert_ok(http.delete(path))
        assert_ok(http.post("/v1/tensors", json=[1]))
    with start_http_service(data_dir=tmp_path) as (http, _):
        assert [t["name"] for t in assert_ok(http.get("/v1/tensors"))["tensors"]] == sorted(tensors)
        assert assert_ok(http.get("/v1/graphs"))["graphs"] == [{"name": "f"}]
        for name, x in tensors.items():
            assert get_tensor(http, name) == (x.dtype.name, x.shape, x.tobytes())
        assert (
            repr(get_output_data(http.post("/v1/graphs/f", json={"inputs": [[2.0]]})))
            == "[['NaN', -0.0]]"
        )


def test_a_kill_during_writes_leaves_the_last_acknowledged_version_or_the_next_intact(tmp_path):
    acknowledged, length = [], 1 << 20

    def write(http):
        for version in range(1000):
            put_tensor(http, "w", np.full(length, version))
            acknowledged.append(version)

    with start_http_service(data_dir=tmp_path) as (http, process), ThreadPoolExecutor() as pool:
        writer = pool.submit(write, http)
        wait_until(lambda: len(acknowledged) > 1 and any((tmp_path / "opserve.partial").iterdir()))
        process.kill()
        assert isinstance(writer.exception(60), httpx.TransportError)
        wait_until(lambda: has_exited(process))
    with start_http_service(data_dir=tmp_path) as (http, _):
        last = acknowledged[-1]
        assert get_tensor(http, "w")[2] in [np.full(length, v).tobytes() for v in (last, last + 1)]
        assert not any((tmp_path / "opserve.partial").iterdir())


def test_a_directory_of_format_1_opens_despite_corrupt_files(tmp_path):
    w = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"__metadata__": {"dtype": "float32"}, "w": w}).encode()
    biased = make_graph(make_node("add", ["x", {"ref": "w"}]))
    files = {
        ("tensors", "w"): struct.pack("<Q", len(header)) + header + struct.pack("<2f", 1, 2),
        ("graphs", "f"): json.dumps({"name": "f", "graph": biased}).encode(),
        ("tensors", "torn"): b"\x40",
        ("graphs", "torn"): b'{"name"',
        ("graphs", "misplaced"): json.dumps({"name": "g", "graph": biased}).encode(),
    }
    for key, content in files.items():
        get_entry_path(tmp_path, *key).parent.mkdir(parents=True, exist_ok=True)
        get_entry_path(tmp_path, *key).write_bytes(content)
    (tmp_path / "opserve.format").write_text("1\n")
    with start_http_service(data_dir=tmp_path) as (http, _):
        assert get_output_data(http.post("/v1/graphs/f", json={"inputs": [10]})) == [[11, 12]]
        assert assert_ok(http.get("/v1/graphs"))["graphs"] == [{"name": "f"}]
    assert all(
        get_entry_path(tmp_path, *key).read_bytes() == content for key, content in files.items()
    )


def test_an_unknown_format_is_rejected_and_not_modified(tmp_path, capfd):
    (tmp_path / "opserve.format").write_text("2\n")
    with pytest.raises(opserve.Error):
        opserve.local(data_dir=tmp_path)
    assert "has format '2', and this release reads format 1" in capfd.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"opserve.format", "opserve.lock"}


def test_a_second_service_cannot_take_the_same_directory(tmp_path, capfd):
    with start_http_service(data_dir=tmp_path) as (http, _):
        with pytest.raises(opserve.Error):
            opserve.local(data_dir=tmp_path)
        assert "another service is using it" in capfd.readouterr().err
        assert_ok(http.put("/v1/tensors/w", json=[1]))


@pytest.mark.parametrize("kind", ["tensors", "graphs"])
@pytest.mark.parametrize(
    "name", ["", "%2E%2E", "..%2Fw", "a/b", "a%5Cb", "a%00", "a%0A", "_a", "é", "a" * 129]
)
def test_an_invalid_name_is_rejected(http, kind, name):
    body = [1] if kind == "tensors" else make_graph(outputs="x")
    assert get_error(http.put(f"/v1/{kind}/{name}", json=body)) == (422, "invalid_name")
    assert http.get(f"/v1/{kind}/{name}").status_code == 404
    assert http.delete(f"/v1/{kind}/{name}").status_code == 404


def test_names_that_would_collide_as_filenames_are_distinct(http):
    names = ["case", "CASE", "case.", "case..", "NUL", "a" * 128]
    for index, name in enumerate(names):
        assert_ok(http.put(f"/v1/tensors/{name}", json=index))
    assert [assert_ok(http.get(f"/v1/tensors/{n}"))["data"][0] for n in names] == list(
        range(len(names))
    )


def test_replacing_or_deleting_a_tensor_does_not_affect_a_running_request(http):
    lease = assert_ok(http.post("/v1/tensors", json=[100]))["ref"]
    assert_ok(http.put("/v1/tensors/busy", json=[10]))
    total = make_graph(
        make_node("add", ["x", {"ref": "busy"}], "a"), make_node("add", ["a", {"ref": lease}])
    )
    # More than the sockets can hold, so the request has begun by the time this much is sent.
    x = np.zeros(8 << 20, np.int64)
    descriptor = {"dtype": "int64", "shape": x.shape, "nbytes": x.nbytes}
    request = {"graph": total, "inputs": [descriptor], "keep": True}
    with send_partial_request(
        http, "/v1/run", **make_binary_request(request, x.tobytes())
    ) as finish:
        assert_ok(http.put("/v1/tensors/busy", json=[20]))
        assert_ok(http.delete("/v1/tensors/busy"))
        assert_ok(http.delete(f"/v1/tensors/{lease}"))
        assert_ok(http.put("/v1/tensors/other", json=[30]))
        (output,) = assert_ok(finish())["outputs"]
    assert (np.frombuffer(get_tensor(http, output["ref"])[2], np.int64) == 110).all()
    assert_ok(http.delete(f"/v1/tensors/{output['ref']}"))
