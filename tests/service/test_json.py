import json

import numpy as np
import pytest

from opserve_core.dtypes import DType


def make_tensor(data, dtype="float32", **fields):
    return {"dtype": dtype, "data": data, **fields}


def round_trip(http, document):
    """Return the response's encoding of the tensor `document`, passed through an identity op."""
    body = document if isinstance(document, str) else json.dumps(document)
    response = http.post("/v1/ops/maximum", content=f'{{"inputs": [{body}, {body}]}}')
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]


def test_a_response_has_flat_data_its_device_and_mode_and_timings(http):
    request = {"inputs": [[[1], [2]], [10, 20]], "mode": "PyNative", "device": "CPU"}
    response = http.post("/v1/ops/add", json=request)
    outputs = [{"dtype": "int64", "shape": [2, 2], "data": [11, 21, 12, 22]}]
    assert response.json() == {"outputs": outputs, "device": "cpu", "mode": "eager"}
    phases = {part.split(";dur=")[0] for part in response.headers["server-timing"].split(", ")}
    assert phases >= {"queue", "compile", "compute"}


@pytest.mark.parametrize(
    ("document", "dtype", "shape", "data"),
    [
        ([True, False], "bool", [2], [True, False]),
        ([[1, 2.5]], "float64", [1, 2], [1.0, 2.5]),
        ([[], []], "float64", [2, 0], []),
        (7, "int64", [], [7]),
        ("[NaN, -Infinity, 1]", "float64", [3], ["NaN", "-Infinity", 1.0]),
        (["Infinity", 1], "float64", [2], ["Infinity", 1.0]),
        (make_tensor(["9007199254740993", 2.0], "INT64"), "int64", [2], [9007199254740993, 2]),
        (make_tensor([2**64 - 1], "uint64"), "uint64", [1], [2**64 - 1]),
        (make_tensor([1, 0], "bool"), "bool", [2], [True, False]),
        (make_tensor(3, shape=[]), "float32", [], [3.0]),
        (make_tensor([[], []], shape=[2, 0, 3]), "float32", [2, 0, 3], []),
        (make_tensor([1 + 2**-8 + 2**-40], "bfloat16"), "bfloat16", [1], [1 + 2**-7]),
    ],
)
def test_each_form_of_a_tensor_is_read(http, document, dtype, shape, data):
    assert round_trip(http, document) == {"dtype": dtype, "shape": shape, "data": data}


@pytest.mark.parametrize("literal", ["-0.0", "-0"])
def test_negative_zero_keeps_its_sign(http, literal):
    assert np.signbit(round_trip(http, f'{{"dtype": "float32", "data": [{literal}]}}')["data"][0])


@pytest.mark.parametrize("dtype", [d for d in DType if d is not DType.BOOL])
def test_every_value_survives_a_round_trip(client, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(8 * 4096), dtype.numpy)
    with np.errstate(invalid="ignore"):
        x = x[x == x]
    assert client.options(binary=False).run("maximum", x, x).tobytes() == x.tobytes()


def test_a_byte_order_mark_and_null_options_change_nothing(http):
    body = '\ufeff{"inputs": [1, 2], "attrs": null, "vmap": null}'.encode()
    assert http.post("/v1/ops/add", content=body).json()["outputs"][0]["data"] == [3]


@pytest.mark.parametrize(
    ("document", "fragment"),
    [
        (make_tensor([1, 300], "uint8"), "element 1: 300 does not fit in uint8"),
        (make_tensor([-1], "uint64"), "-1 does not fit"),
        (make_tensor([1.7], "int64"), "1.7 does not fit in int64"),
        (make_tensor(["NaN"], "int32"), "does not fit in int32"),
        (make_tensor([2.0**60], "int64"), "may have been rounded"),
        (make_tensor([1e39]), "does not fit in float32"),
        (make_tensor([10**400], "float64"), "does not fit in float64"),
        (make_tensor([2], "bool"), "does not fit in bool"),
        (make_tensor([True]), "is a bool"),
        (make_tensor([1, None]), "NaN"),
        (make_tensor(["1,5"]), "'1,5' is not a number"),
        (make_tensor([1, 2, 3], shape=[2, 2]), "3 values, but shape (2, 2) needs 4"),
        (make_tensor([[1, 2, 3], [4, 5, 6]], shape=[3, 2]), "nested as (2, 3)"),
        (make_tensor([], shape=[0, 2**40, 2**40]), "too long"),
        (make_tensor([1], shape=[-1]), "shape[0]"),
        (make_tensor([1], "float"), "dtype"),
        (make_tensor([1], shap=[1]), "did you mean 'shape'"),
        ({"dtype": "int8", "shape": [1]}, "data"),
        ([[1, 2], [3]], "ragged"),
        ([[1], 2], "ragged"),
        ([2**63], "does not fit in int64"),
        (None, "NaN"),
    ],
)
def test_invalid_data_is_rejected_with_its_input_and_cause(http, document, fragment):
    response = http.post("/v1/ops/add", content=json.dumps({"inputs": [1, document]}))
    assert response.status_code == 422
    assert response.json()["error"].startswith("inputs[1]: ")
    assert fragment in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "code", "fragment"),
    [
        (b"", "invalid_json", "EOF"),
        (b'{"inputs": [1, 2]', "invalid_json", "line 1 column 17"),
        (b"[\xff]", "invalid_json", "utf-8"),
        (b"[1, 2]", "invalid_request", "JSON object"),
        (b"{}", "missing_field", "inputs"),
        (b'{"input": [1, 2]}', "unknown_field", "did you mean 'inputs'"),
        (b'{"inputs": 1}', "invalid_request", "inputs"),
        (b'{"inputs": [1]}', "input_count", "takes 2 inputs"),
        (b'{"inputs": [1, 2], "attrs": {"alpha": 2}}', "unknown_attr", "alpha"),
        (b'{"inputs": [1, 2], "kind": "backward"}', "invalid_request", "value_and_grad"),
        (b'{"inputs": [1, 2], "sens": [1]}', "invalid_request", "sens needs kind grad"),
        (b'{"inputs": [1, 2], "vmap": [{"in_axis": 0}]}', "unknown_field", "vmap[0]"),
        (b'{"inputs": [1, 2], "timeout": 0}', "invalid_request", "timeout"),
        (b'{"inputs": [1, 2], "device": "cuda:1"}', "device_unavailable", "no GPU"),
        (b'{"inputs": [1, 2], "device": "tpu"}', "unknown_device", "tpu"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_invalid_request_is_rejected_and_the_next_one_works(http, body, code, fragment):
    response = http.post("/v1/ops/add", content=body)
    assert (response.status_code, response.json()["code"]) == (422, code)
    assert fragment in response.json()["error"]
    assert round_trip(http, [1])["data"] == [1]


def test_minus_zero_is_an_integer_except_among_floats(http):
    assert round_trip(http, "[1, -0]") == {"dtype": "int64", "shape": [2], "data": [1, 0]}
    assert round_trip(http, "-0")["dtype"] == "int64"
    assert repr(round_trip(http, '[1.5, -0, "NaN"]')["data"]) == "[1.5, -0.0, 'NaN']"
    body = '{"inputs": [[2, 1]], "attrs": {"axis": -0}}'
    assert http.post("/v1/ops/cummin", content=body).json()["outputs"][0]["data"] == [2, 1]
    body = '{"inputs": [[2]], "attrs": {"paddings": [[-0, 1]], "value": -0}}'
    assert http.post("/v1/ops/pad", content=body).json()["outputs"][0]["data"] == [2, 0]


def test_a_number_inside_a_string_is_not_rewritten(http):
    response = http.post("/v1/ops/add", json={"inputs": [1, 2], "device": "[-0, 1e400]"})
    assert "'[-0, 1e400]'" in response.json()["error"]


@pytest.mark.parametrize("number", ["1e400", "-1.8E+308", "1e0400", "9" * 309 + ".0"], ids=len)
@pytest.mark.parametrize("body", ['{"inputs": [[%s]]}', '{"inputs": [1], "attrs": {"value": %s}}'])
def test_a_number_outside_the_range_of_float64_is_rejected(http, body, number):
    response = http.post("/v1/ops/pad", content=body % number)
    assert (response.status_code, response.json()["code"]) == (422, "value_out_of_range")


@pytest.mark.parametrize("field", ["in_axes", "out_axes"])
def test_null_axes_are_rejected(http, field):
    response = http.post("/v1/ops/add", json={"inputs": [[1], [2]], "vmap": [{field: None}]})
    assert (response.status_code, response.json()["code"]) == (422, "invalid_vmap")
    assert f"vmap[0]: {field} is null" in response.json()["error"]
