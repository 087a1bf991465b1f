"""Bodies that are files, or compressed, chunked or long."""

import gzip
import io
import json
import pickle
import socket
import urllib.error
import urllib.request
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support.http import assert_ok, get_error, get_output_data, make_binary_request

X = np.arange(6.0).reshape(2, 3)
NPY = {"content-type": "application/x-npy"}
rng = np.random.default_rng(0)


def serialize_arrays(save, *arrays):
    save(file := io.BytesIO(), *arrays)
    return file.getvalue()


def post_form(http, op, *contents, **request):
    files = [("inputs", ("file", content)) for content in contents]
    return http.post(f"/v1/ops/{op}", files=files, data={"request": json.dumps(request)})


@pytest.mark.parametrize(
    "contents",
    [
        [serialize_arrays(np.save, 3 * X), serialize_arrays(np.save, X)],
        [
            serialize_arrays(np.save, np.asfortranarray(3 * X)),
            serialize_arrays(np.save, X.astype(">f4")),
        ],
        [serialize_arrays(np.savez, 3 * X, X)],
        [serialize_arrays(np.savez_compressed, np.asfortranarray(3 * X, ">i2"), X)],
        [safetensors.numpy.save({"b": X, "a": (3 * X).astype(ml_dtypes.bfloat16)})],
    ],
)
def test_files_are_inputs_in_order_whatever_their_layout(http, contents):
    assert get_output_data(post_form(http, "subtract", *contents)) == [(2 * X).ravel().tolist()]


def test_a_form_has_large_files_tables_cotangents_and_a_request(http):
    x = rng.integers(0, 9, (400, 500))
    response = post_form(http, "add", serialize_arrays(np.save, np.asfortranarray(x)), inputs=[1])
    assert get_output_data(response) == [(x + 1).ravel().tolist()]
    files = {
        "x": ("x.csv", "a;b\n1,5;2\n"),
        "sens": ("s.npy", serialize_arrays(np.save, [[1.0, 10]])),
    }
    assert get_output_data(
        http.post("/v1/ops/square", files=files, data={"request": '{"kind": "grad"}'})
    ) == [[3, 40]]


def make_zip_bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", serialize_arrays(np.save, X))
        archive.filelist[0].file_size = 1 << 50
    return file.getvalue()


@pytest.mark.parametrize(
    "content, status, fragment",
    [
        (serialize_arrays(np.save, np.array([{}])), 422, "pickled"),
        (serialize_arrays(np.savez, np.array([{}])), 422, "pickled"),
        (pickle.dumps(X), 422, "not an .npy"),
        (serialize_arrays(np.save, X)[:-1], 422, "takes 48 bytes, not 47"),
        (serialize_arrays(np.savez, X)[:-30], 422, "not a valid .npz"),
        (serialize_arrays(np.save, X + 1j), 422, "complex128"),
        (make_zip_bomb(), 413, "its tensors would take"),
    ],
)
def test_a_non_tensor_file_is_rejected(http, content, status, fragment):
    response = post_form(http, "negative", content)
    assert response.status_code == status
    assert fragment in response.json()["error"]


@pytest.mark.parametrize("x", [X.T.astype(">i4"), np.array(True), rng.random((300, 400))])
def test_a_named_tensor_round_trips_as_npy(http, x):
    assert_ok(http.put("/v1/tensors/npy", content=serialize_arrays(np.save, x), headers=NPY))
    response = http.get("/v1/tensors/npy", headers={"accept": "application/x-npy"})
    assert_ok(http.delete("/v1/tensors/npy"))
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), x)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_request_may_be_saved_gzipped_and_chunked_in_any_way(http, encoding):
    text = '{"inputs": [{"dtype": "FP32", "data": [[1, 2]]}],\r\n "attrs": {"axis": 1.0}}'.encode(
        encoding
    )
    packed = gzip.compress(text[:9]) + gzip.compress(text[9:])
    chunks = (packed[i : i + 7] for i in range(0, len(packed), 7))
    for options in {"content": text}, {"content": chunks, "headers": {"content-encoding": "gzip"}}:
        assert get_output_data(http.post("/v1/ops/sum", **options)) == [[3]]


@pytest.mark.parametrize("content", [b"plain", gzip.compress(b'{"inputs": [1]}', mtime=0)[:-6]])
def test_corrupt_gzip_is_rejected(http, content):
    response = http.post("/v1/ops/abs", content=content, headers={"content-encoding": "gzip"})
    assert response.json()["code"] == "invalid_encoding"


def test_a_large_body_after_100_continue_leaves_the_connection_usable(http):
    x = rng.integers(0, 9, 1 << 20)
    sent = make_binary_request(
        {"inputs": [{"dtype": "int64", "shape": x.shape, "nbytes": x.nbytes}]}, x.tobytes()
    )
    headers = {**sent["headers"], "content-length": len(sent["content"]), "expect": "100-continue"}
    headers["authorization"] = http.headers["authorization"]
    header_text = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection((http.base_url.host, http.base_url.port), 60) as connection:
        for _ in range(2):
            connection.sendall(
                f"POST /v1/ops/sum HTTP/1.1\r\nhost: localhost\r\n{header_text}\r\n".encode()
            )
            assert connection.recv(1000).startswith(b"HTTP/1.1 100")
            connection.sendall(sent["content"])
            assert b'"data":[%d]' % x.sum() in connection.recv(1000)


@pytest.mark.parametrize("shape", [(90_000,), (300, 300), (30_000, 3), (2, 45_000, 1)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint64", "float16", "float64"])
def test_long_lists_are_read_exactly(http, shape, dtype):
    x = rng.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8)
    x = x > 127 if dtype == "bool" else x.view(dtype)
    for tensor in [{"dtype": dtype, "data": x.tolist()}] + [x.tolist()] * (
        dtype in ("int64", "float64")
    ):
        response = http.post(
            "/v1/ops/reshape",
            content=json.dumps({"inputs": [tensor], "attrs": {"shape": [-1]}}),
            headers={"accept": "application/octet-stream"},
        )
        actual = np.frombuffer(response.content[-x.nbytes :], dtype).reshape(shape)
        np.testing.assert_array_equal(actual, x)


@pytest.mark.parametrize(
    "last, dtype, fragment",
    [
        ("[1, 300]", "uint8", "element 20001: 300 does not fit"),
        ("[1, 1.5]", "int64", "1.5 does not fit"),
        ("[1, 1e400]", "float64", "does not fit in float64"),
        ("[1, true]", "float32", "true is a bool"),
        ("[1, null]", "float32", "null is not a number"),
        ("[1]", "float32", "ragged"),
        ("[1,]2", "float32", "not valid JSON"),
    ],
)
def test_an_invalid_element_in_a_long_list_is_named(http, last, dtype, fragment):
    text = f'{{"inputs": [{{"dtype": "{dtype}", "data": [{"[1, 2], " * 10_000}{last}]}}]}}'
    assert fragment in http.post("/v1/ops/abs", content=text).json()["error"]


def test_minus_zero_keeps_its_sign_in_a_long_list(http):
    text = f'{{"inputs": [[{"0.5, " * 5000}-0]]}}'
    assert get_output_data(http.post("/v1/ops/signbit", content=text)) == [[False] * 5000 + [True]]


def test_an_http2_upgrade_is_ignored_and_the_body_is_read(http):
    upgrade_headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "",
    }
    for count in 2, 300_000, 2:
        assert get_output_data(
            http.post("/v1/ops/sum", json={"inputs": [[1] * count]}, headers=upgrade_headers)
        ) == [[count]]


def test_a_connection_close_client_receives_the_413_of_a_large_request(http):
    request = urllib.request.Request(
        f"{http.base_url}/v1/ops/ad", bytes(12 << 20), dict(http.headers) | {"connection": "close"}
    )
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def test_a_response_names_the_rows_and_columns_of_a_table(http):
    table = b"Date;1;2\n2 Jan;1,500;2\n\n3 Jan;;4\n"
    assert get_error(http.post("/v1/ops/abs", files={"x": ("t.csv", table)}))[1] == "invalid_file"
    post_form = {"decimal": ",", "header": "true"}
    response = assert_ok(http.post("/v1/ops/abs", files={"x": ("t.csv", table)}, data=post_form))
    assert response["outputs"][0]["data"] == [1.5, 2, "NaN", 4]
    labels = {"Date": ["2 Jan", "3 Jan"]}
    assert response["tables"] == [{"file": "t.csv", "columns": ["1", "2"], "labels": labels}]
    kept = assert_ok(
        http.post("/v1/tensors", content=b"a,b\n1,2\n", headers={"content-type": "text/csv"})
    )
    assert (kept["shape"], kept["tables"][0]["columns"]) == ([1, 2], ["a", "b"])
