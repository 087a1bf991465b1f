import json

import numpy as np
import pytest

X = np.array([3, 1, 2], np.float16)
FRAMED = {"dtype": "float16", "shape": [3], "nbytes": 6}


def post_binary(http, request, payload, *, chunked=False, op="cummin", **headers):
    header = json.dumps(request).encode()
    headers = {"Inference-Header-Content-Length": str(len(header)), **headers}
    body = header + payload
    chunks = (body[i : i + 5] for i in range(0, len(body), 5))
    return http.post(f"/v1/ops/{op}", content=chunks if chunked else body, headers=headers)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_binary_response_is_padded_json_and_then_each_tensor(http, chunked):
    accept = "application/octet-stream"
    response = post_binary(http, {"inputs": [FRAMED]}, X.tobytes(), chunked=chunked, Accept=accept)
    length = int(response.headers["Inference-Header-Content-Length"])
    assert length % 8 == 0
    outputs = json.loads(response.content[:length])["outputs"]
    assert outputs == [FRAMED, {"dtype": "int64", "shape": [3], "nbytes": 24}]
    expected = np.float16([3, 1, 1]).tobytes() + np.int64([0, 1, 1]).tobytes()
    assert response.content[length:] == expected


def test_the_payload_has_inputs_then_sens_regardless_of_json_key_order(http):
    request = {"sens": [FRAMED], "kind": "grad", "inputs": [2.0, FRAMED]}
    response = post_binary(
        http, request, X.tobytes() + np.float16([8, 16, 32]).tobytes(), op="minimum"
    )
    assert response.json()["outputs"][0]["data"] == [0, 16, 16]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("length", "cause"), [(0, "short"), (5, "short"), (7, "long")])
def test_a_body_of_the_wrong_length_is_rejected(http, chunked, length, cause):
    response = post_binary(http, {"inputs": [FRAMED]}, bytes(length), chunked=chunked)
    assert response.status_code == 422
    assert f"too {cause}" in response.json()["error"]
    assert "inputs[0]" in response.json()["error"]
    assert post_binary(http, {"inputs": [FRAMED]}, X.tobytes()).status_code == 200


@pytest.mark.parametrize("length", ["-1", "ten", "9999"])
def test_an_invalid_header_length_is_rejected(http, length):
    headers = {"Inference-Header-Content-Length": length}
    response = post_binary(http, {"inputs": [FRAMED]}, X.tobytes(), **headers)
    assert response.status_code == 422
    assert "Inference-Header-Content-Length" in response.json()["error"]


def test_nbytes_must_match_the_shape(http):
    response = post_binary(http, {"inputs": [{**FRAMED, "nbytes": 12}]}, bytes(12))
    assert "nbytes is 12, but float16 (3,) takes 6" in response.json()["error"]


def test_nbytes_without_the_header_names_the_header(http):
    response = http.post("/v1/ops/cummin", json={"inputs": [FRAMED]})
    assert "Inference-Header-Content-Length" in response.json()["error"]


@pytest.mark.parametrize("payload", [X.tobytes(), b"\xff" * 6, b" " * 6])
def test_bytes_without_the_header_name_the_header(http, payload):
    for path, document in [("/v1/ops/cummin", {"inputs": [FRAMED]}), ("/v1/tensors", FRAMED)]:
        response = http.post(path, content=json.dumps(document).encode() + payload)
        assert (response.status_code, response.json()["code"]) == (422, "body_length")
        assert "Inference-Header-Content-Length" in response.json()["error"]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("application/octet-stream;q=0", "json"),
        ("application/octet-stream; Q=0.000, */*", "json"),
        ("application/octet-stream;q=0.5, application/json", "json"),
        ("application/octet-streams", "json"),
        ("application/json;q=0.5, Application/Octet-Stream", "octet-stream"),
    ],
)
def test_accept_honors_quality_values(http, accept, expected):
    response = post_binary(http, {"inputs": [FRAMED]}, X.tobytes(), Accept=accept)
    assert response.headers["content-type"] == f"application/{expected}"
