"""The Open Inference Protocol, through Triton's own client."""

import json

import ml_dtypes
import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from opserve_core.ops import OPS
from tests.support.http import get_output_data, make_auth_headers, make_graph, make_node

X = np.float32([[3, 1, 2], [1, 2, 0]])


@pytest.fixture
def triton(client):
    with InferenceServerClient(client.url.removeprefix("http://")) as triton:
        triton.register_plugin(
            lambda request: request.headers.update(make_auth_headers(client.api_key))
        )
        yield triton


def make_input(name, x, binary=True):
    return InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert triton.is_model_ready("add") and triton.is_model_ready("add", "1")
    assert not triton.is_model_ready("ad") and not triton.is_model_ready("add", "2")
    assert [y["datatype"] for y in triton.get_model_metadata("cummin")["outputs"]] == [
        "FP32",
        "INT64",
    ]
    inputs = triton.get_model_config("minimum")["input"]
    assert [(x["name"], x["dims"]) for x in inputs] == [("x1", [-1]), ("x2", [-1])]
    assert {model["name"] for model in triton.get_model_repository_index()} >= set(OPS)


def test_every_op_has_metadata(triton):
    for name in OPS:
        assert triton.get_model_metadata(name)["outputs"][0]["name"] == "output0"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float16", "float64"])
def test_a_tensor_round_trips(triton, dtype, binary):
    x = np.random.default_rng(0).integers(0, 200, (50, 70)).astype(dtype)
    outputs = [InferRequestedOutput("output0", binary_data=binary)]
    result = triton.infer(
        "maximum", [make_input("a", x, binary), make_input("b", x)], outputs=outputs
    )
    np.testing.assert_array_equal(result.as_numpy("output0"), x, strict=True)


def test_bfloat16_is_bf16(http):
    x = {"name": "x", "datatype": "BF16", "shape": [1], "data": [1.001]}
    (y,) = http.post("/v2/models/negative/infer", json={"inputs": [x]}).json()["outputs"]
    assert (y["datatype"], y["data"]) == ("BF16", [-float(ml_dtypes.bfloat16(1.001))])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_outputs_are_selected_ordered_and_encoded_as_requested(triton, compression):
    result = triton.infer(
        "cummin",
        [make_input("x", X)],
        model_version="1",
        outputs=[InferRequestedOutput("output1", False), InferRequestedOutput("output0", True)],
        parameters={"attrs": json.dumps({"axis": 1}), "mode": "eager"},
        request_id="mine",
        request_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "mine"
    assert result.get_response()["outputs"][0]["data"] == [0, 1, 1, 0, 0, 2]
    assert result.as_numpy("output0").tolist() == [[3, 1, 1], [1, 1, 0]]


def test_a_cotangent_may_have_any_position_among_the_inputs(triton):
    inputs = [make_input("a", X), make_input("sens0", X + 10), make_input("b", 2 * X)]
    result = triton.infer("multiply", inputs, parameters={"kind": "grad", "wrt": "[1]"})
    np.testing.assert_array_equal(result.as_numpy("output0"), X * (X + 10))


def test_a_stored_graph_is_a_model_that_can_be_mapped(client, triton):
    client.put_graph("total", make_graph(make_node("sum", ["x"])))
    assert triton.get_model_metadata("total")["inputs"][0]["name"] == "x"
    result = triton.infer("total", [make_input("x", X)], parameters={"vmap": '[{"in_axes": 0}]'})
    assert result.as_numpy("output0").tolist() == [6, 3]
    client.delete_graph("total")


@pytest.mark.parametrize(
    "model, options, fragment",
    [
        ("negativ", {}, "did you mean 'negative'"),
        ("add", {}, "takes 2 inputs"),
        ("negative", {"parameters": {"atrs": "{}"}}, "did you mean 'attrs'"),
        ("sum", {"parameters": {"attrs": "{axis: 0}"}}, "parameters.attrs: not valid JSON"),
        ("negative", {"outputs": [InferRequestedOutput("output1")]}, "did you mean 'output0'"),
    ],
)
def test_an_invalid_request_raises_with_the_services_message(triton, model, options, fragment):
    with pytest.raises(InferenceServerException, match=fragment) as caught:
        triton.infer(model, [make_input("x", X)], **options)
    assert caught.value.status() in ("404", "422")


def test_binary_payloads_follow_the_request_order(triton):
    inputs = [make_input("x2", X[0]), make_input("sens0", X + 10), make_input("x1", 5 * X)]
    result = triton.infer("subtract", inputs, parameters={"kind": "value_and_grad"})
    np.testing.assert_array_equal(result.as_numpy("output0"), 5 * X - X[0])
    np.testing.assert_array_equal(result.as_numpy("output1"), X + 10)


@pytest.mark.parametrize("row_count", [1, 1000])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_mlserver_request_with_null_for_nan_is_accepted(http, row_count, is_nested):
    parameters = {"content_type": "np", "headers": {"x-trace": "1"}}
    data = ([[1.5, None]] if is_nested else [1.5, None]) * row_count
    x = {"name": "input-0", "datatype": "FP32", "shape": [row_count, 2], "data": data}
    body = {
        "parameters": parameters,
        "inputs": [{**x, "parameters": parameters}],
        "outputs": [{"name": "output0", "parameters": parameters}],
    }
    response = http.post("/v2/models/negative/infer", json=body)
    assert get_output_data(response) == [[-1.5, "NaN"] * row_count]


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize("datatype, element", [("INT32", None), ("BOOL", None), ("FP32", "null")])
def test_null_is_only_a_floating_point_element(http, size, datatype, element):
    x = {"name": "x", "datatype": datatype, "shape": [size], "data": [element] * size}
    assert http.post("/v2/models/flip/infer", json={"inputs": [x]}).status_code == 422
