"""Named inputs bind by name: in /v2, in the fields of a form, and in archives."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy

from opserve_core.ops import OPS
from opserve_core.ops.examples import parse_example
from tests.support.http import assert_ok, get_output_data, make_graph, make_node

SUBTRACT_GRAPH = make_graph(make_node("subtract", ["left", "right"]), inputs="left right")


def post_inference(http, model, inputs, **options):
    tensors = [
        {"name": name, "datatype": "FP64", "shape": np.shape(data), "data": data}
        for name, data in inputs
    ]
    return http.post(f"/v2/models/{model}/infer", json={"inputs": tensors, "parameters": options})


def post_form(http, model, inputs, **options):
    files = []
    for name, data in inputs:
        np.save(file := io.BytesIO(), np.float64(data))
        files.append((name, ("tensor.npy", file.getvalue())))
    return http.post(f"/v1/ops/{model}", files=files, data={"request": json.dumps(options)})


@pytest.fixture(params=[post_inference, post_form])
def post_named(request, http):
    return lambda *args, **options: request.param(http, *args, **options)


@pytest.mark.parametrize(
    "model, inputs, attrs, expected",
    [
        ("subtract", {"x2": [1], "x1": [10]}, {}, [9]),
        ("subtract", {"b": [1], "a": [10]}, {}, [-9]),
        ("subtract", {"a": [1], "x2": [10]}, {}, [-9]),
        ("clip", {"max": [4], "x": [1, 9]}, {}, [1, 4]),
        ("clip", {"max": [4], "min": [2], "x": [1, 9]}, {}, [2, 4]),
        ("clip", {"x": [1, 9], "max": [4], "min": [2]}, {"given": ["max", "min"]}, [2, 4]),
        ("clip", {"max": [4], "x": [1, 9]}, {"min": 2}, [2, 4]),
        ("clip", {"a": [1, 9], "max": [4]}, {"min": 2}, [2, 4]),
        ("clip", {"a": [1, 9], "max": [4]}, {"given": ["max"]}, [1, 4]),
        ("diff", {"append": [10], "x": [1, 3]}, {}, [2, 7]),
        ("concat", {f"arrays{i}": [i] for i in reversed(range(12))}, {}, [*range(12)]),
    ],
)
def test_inputs_bind_by_name_or_else_by_position(post_named, model, inputs, attrs, expected):
    assert get_output_data(post_named(model, inputs.items(), attrs=attrs)) == [expected]


@pytest.mark.parametrize(
    "model, names, attrs, fragment",
    [
        ("subtract", "x2 a", {}, "'x2' is out of order"),
        ("subtract", "a x1", {}, "'x1' is out of order"),
        ("subtract", "x1 x1", {}, "more than one input is named 'x1'"),
        ("subtract", "x2", {}, "'x1' is missing"),
        ("clip", "a max", {}, "'max' is out of order"),
        ("clip", "min max", {}, "'x' is missing"),
        ("clip", "x max", {"given": ["min"]}, "attr given is ['min']"),
        ("clip", "x min", {"min": 1}, "one input, one attr"),
        ("concat", "arrays0 arrays2", {}, "'arrays1' is missing"),
        ("negative", "x sens1", {}, "must count up from 0"),
    ],
)
def test_contradictory_names_are_rejected(post_named, model, names, attrs, fragment):
    response = post_named(model, [(name, [1]) for name in names.split()], attrs=attrs)
    assert response.status_code == 422
    assert fragment in response.json()["error"]


def test_wrt_and_in_axes_follow_the_model_order(post_named):
    inputs = [("x2", [[1], [2]]), ("x1", [10])]
    response = post_named("multiply", inputs, kind="grad", wrt=[0], vmap=[{"in_axes": [None, 0]}])
    assert get_output_data(response) == [[1, 2]]


@pytest.mark.parametrize("kind, prefix", [("grad", "sens"), ("jvp", "tangent")])
def test_seeds_bind_by_number(post_named, kind, prefix):
    inputs = [(f"arrays{i}", [0]) for i in range(12)]
    inputs += sorted((f"{prefix}{i}", [i]) for i in range(12))
    outputs = get_output_data(post_named("broadcast_arrays", inputs[::-1], kind=kind))
    assert outputs[-12:] == [[i] for i in range(12)]


def test_equal_requests_bind_to_the_current_stored_graph(client, post_named):
    for names, expected in (["left", "right"], [[1], [-1]]), (["right", "left"], [[-1], [1]]):
        client.put_graph("difference", {**SUBTRACT_GRAPH, "inputs": names})
        inputs = [("right", [1]), ("left", [10])]
        assert get_output_data(post_named("difference", inputs)) == [[9]]
        assert get_output_data(post_named("difference", inputs, kind="grad")) == expected
    client.delete_graph("difference")


def test_graph_input_may_have_the_name_of_a_seed(client, http):
    graph = make_graph(make_node("subtract", ["tangent", "sens"]), inputs="tangent sens")
    client.put_graph("seed_names", graph)
    response = post_inference(http, "seed_names", [("sens", [1]), ("tangent", [10])])
    client.delete_graph("seed_names")
    assert get_output_data(response) == [[9]]


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if op.optional_inputs or op.variadic_input]
)
def test_metadata_names_bind_in_reverse_order(http, name):
    example = parse_example(OPS[name])
    metadata = assert_ok(http.get(f"/v2/models/{name}"))["inputs"]
    tensors = [
        {"dtype": np.asarray(data).dtype.name, "shape": np.shape(data), "data": data}
        for data in example.inputs
    ]
    expected = http.post(f"/v1/ops/{name}", json={"inputs": tensors, "attrs": example.attrs})
    inputs = [
        {"name": entry["name"], "datatype": x["dtype"], "shape": x["shape"], "data": x["data"]}
        for entry, x in zip(metadata, tensors, strict=True)
    ]
    body = {"inputs": inputs[::-1], "parameters": {"attrs": example.attrs}}
    actual = http.post(f"/v2/models/{name}/infer", json=body)
    assert get_output_data(actual) == get_output_data(expected)


def test_archive_members_bind_to_an_inline_graph(http):
    np.savez(file := io.BytesIO(), right=[1], left=[10])
    request = {"request": json.dumps({"graph": SUBTRACT_GRAPH})}
    response = http.post("/v1/run", files={"file": file.getvalue()}, data=request)
    assert get_output_data(response) == [[9]]


def test_safetensors_members_sort_by_their_numbers(http):
    arrays = {f"layer{i}.row{j}": np.int64([12 * i + j]) for i in range(12) for j in range(12)}
    response = http.post("/v1/ops/concat", files={"file": safetensors.numpy.save(arrays)})
    assert get_output_data(response) == [[*range(144)]]
