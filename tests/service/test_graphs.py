import pytest

from tests.support.http import assert_ok, get_error, get_output_data, make_graph, make_node

X = [1.0, 2.0, 3.0]
SQUARE = make_graph(make_node("multiply", ["x", "x"]))
FIRST = make_node("add", ["x", 1], "a")


def run_graph(http, graph, *inputs, **fields):
    return http.post("/v1/run", json={"graph": graph, "inputs": inputs, **fields})


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [[2, 6, 12]]),
        ({"kind": "grad", "sens": [[1, 0, 2]]}, [[3, 0, 14]]),
        ({"kind": "value_and_grad"}, [[2, 6, 12], [3, 5, 7]]),
        ({"kind": "jvp", "tangents": [[1, 0, 2]]}, [[2, 6, 12], [3, 0, 14]]),
        ({"kind": "grad", "vmap": [{}]}, [[3, 5, 7]]),
    ],
)
def test_kind_vmap_and_mode_apply_to_a_whole_graph(http, mode, fields, expected):
    one = {"dtype": "float64", "data": 1}
    product = make_graph(make_node("add", ["x", one], "a"), make_node("multiply", ["a", "x"]))
    assert get_output_data(run_graph(http, product, X, mode=mode, **fields)) == expected


def test_constants_take_every_form_and_outputs_may_repeat_or_be_inputs(http):
    nodes = make_node("add", ["x", [10, 20, 30]], "a"), make_node("minimum", ["a", "Infinity"])
    assert get_output_data(run_graph(http, make_graph(*nodes, outputs="y x y"), X)) == [
        [11, 22, 33],
        X,
        [11, 22, 33],
    ]


@pytest.mark.parametrize(
    ("invalid", "code", "fragment"),
    [
        (make_node("ad", ["a", 1]), "unknown_op", "'add'"),
        (make_node("add", ["b", 1]), "invalid_graph", "unknown name 'b'"),
        (make_node("add", ["z", 1]), "invalid_graph", "'z' is used before node 2"),
        (make_node("add", ["y", 1]), "invalid_graph", "'y' is used before node 1"),
        (make_node("add", ["a", 1], "x"), "invalid_graph", "'x' is defined twice"),
        (make_node("add", ["a"]), "input_count", "2 inputs"),
        (make_node("cummin", ["a"]), "invalid_graph", "2 outputs, not 1"),
        (make_node("add", ["a", 1], alpha=1), "unknown_attr", "alpha"),
        (make_node("pad", ["a"]), "missing_attr", "paddings"),
        (make_node("sum", ["a"], axis=3), "invalid_axis", "3"),
        (make_node("add", ["a", [1, 2]]), "shape_mismatch", "(3,) and (2,)"),
        (make_node("add", ["a", [[1], []]]), "invalid_data", "ragged"),
        (make_node("add", ["a", None]), "invalid_data", "null"),
        (
            make_node("add", ["a", {"dtype": "int8", "shape": [], "nbytes": 1}]),
            "invalid_graph",
            "data",
        ),
        (make_node("add", ["a", {"ref": "absent"}]), "unknown_tensor", "'absent'"),
        (make_node("add", ["a", {"attr": "k"}]), "unknown_attr", "'k'"),
        (make_node("grad", ["a"]), "missing_attr", "graph"),
        (make_node("grad", ["a"], graph=3), "invalid_request", "JSON object"),
        (make_node("grad", ["a"], graph=SQUARE, wrt=[4]), "invalid_wrt", "4"),
        (make_node("grad", ["a"], graph=SQUARE, aux=2), "invalid_attr", "aux is 2"),
        (make_node("grad", ["a"], "y w", graph=SQUARE), "invalid_graph", "1 output, not 2"),
        (
            make_node("grad", ["a"], graph=make_graph(make_node("add", ["a", 1]))),
            "invalid_graph",
            "node 0",
        ),
        (
            make_node("vmap", ["a"], graph=make_graph(make_node("add", ["x", {"ref": "absent"}]))),
            "unknown_tensor",
            "node 0",
        ),
        (make_node("vmap", ["a"], graph=SQUARE, in_axes=None), "invalid_vmap", "null"),
        (make_node("vmap", ["a"], graph=SQUARE, axes=0), "unknown_field", "in_axes"),
        ({"op": "add", "inputs": ["a", 1]}, "missing_field", "outputs"),
        ("add", "invalid_request", "JSON object"),
    ],
)
def test_an_invalid_graph_names_its_node(http, invalid, code, fragment):
    response = run_graph(
        http, make_graph(FIRST, invalid, make_node("add", ["a", 1], "z"), outputs="z"), X
    )
    assert get_error(response) == (404 if code in ("unknown_op", "unknown_tensor") else 422, code)
    assert "node 1" in response.json()["error"]
    assert fragment in response.json()["error"]


def test_invalid_inputs_and_outputs_of_a_graph_are_named(http):
    assert "outputs: unknown name 'y'" in run_graph(http, make_graph(FIRST), X).text
    assert (
        "inputs: the name 'x' is defined twice"
        in run_graph(http, make_graph(inputs="x x"), X, X).text
    )
    assert get_error(run_graph(http, SQUARE, X, X)) == (422, "input_count")


def test_a_graphs_attrs_have_defaults_and_serve_as_attrs_and_as_inputs(http):
    k = {"attr": "k"}
    padded = make_graph(
        make_node("multiply", ["x", k], "a"), make_node("pad", ["a"], paddings=[[k, 0]]), k=1
    )
    assert get_output_data(run_graph(http, padded, X)) == [[0, 1, 2, 3]]
    assert get_output_data(run_graph(http, padded, X, attrs={"k": 2})) == [[0, 0, 2, 4, 6]]
    assert get_error(run_graph(http, padded, X, attrs={"j": 2})) == (422, "unknown_attr")


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_transforms_nest_as_nodes_and_see_the_outer_attrs(http, mode):
    scaled = make_graph(
        make_node("multiply", ["x", {"attr": "k"}], "a"), make_node("multiply", ["a", "x"])
    )
    gradient_graph = make_graph(make_node("grad", ["x"], graph=scaled))
    jvp_graph = make_graph(make_node("jvp", ["x", "x"], "y t", graph=gradient_graph), outputs="y t")
    mapped = make_graph(make_node("vmap", ["x"], "y t", graph=jvp_graph), outputs="y t", k=5)
    assert get_output_data(run_graph(http, mapped, X, mode=mode)) == [[10, 20, 30]] * 2
    assert get_output_data(run_graph(http, mapped, X, mode=mode, kind="grad")) == [[20, 20, 20]]


def test_the_nesting_depth_of_transforms_is_limited(http):
    deep = SQUARE
    for _ in range(17):
        deep = make_graph(make_node("grad", ["x"], graph=deep))
    assert get_error(run_graph(http, deep, X)) == (413, "too_large")


def test_a_graph_can_be_sent_by_its_hash(http):
    digest = run_graph(http, SQUARE, X).headers["Opserve-Graph"]
    assert get_output_data(run_graph(http, digest, [4.0])) == [[16]]
    assert run_graph(http, make_graph(FIRST, outputs="a"), X).headers["Opserve-Graph"] != digest
    assert get_error(run_graph(http, "0" * 64, X)) == (404, "unknown_graph")


def test_a_chain_of_ten_thousand_nodes_runs(http):
    nodes = [make_node("add", [f"v{i}", 1], f"v{i + 1}") for i in range(10_000)]
    chain = make_graph(*nodes, inputs="v0", outputs="v10000")
    assert get_output_data(run_graph(http, chain, X)) == [[10_001, 10_002, 10_003]]


def test_a_stored_graph_is_listed_read_run_at_any_shape_replaced_and_deleted(http):
    assert_ok(http.put("/v1/graphs/f", json=SQUARE))
    assert {"name": "f"} in assert_ok(http.get("/v1/graphs"))["graphs"]
    assert assert_ok(http.get("/v1/graphs/f"))["nodes"] == list(SQUARE["nodes"])
    assert get_error(http.put("/v1/graphs/f", json=make_graph())) == (422, "invalid_graph")
    assert get_output_data(http.post("/v1/graphs/f", json={"inputs": [X]})) == [[1, 4, 9]]
    assert get_output_data(http.post("/v1/ops/f", json={"inputs": [[[2], [3]]]})) == [[4, 9]]
    assert_ok(http.put("/v1/graphs/f", json=make_graph(FIRST, outputs="a")))
    assert get_output_data(http.post("/v1/graphs/f", json={"inputs": [X]})) == [[2, 3, 4]]
    assert_ok(http.delete("/v1/graphs/f"))
    assert get_error(http.post("/v1/graphs/f", json={"inputs": [X]})) == (404, "unknown_graph")


@pytest.mark.parametrize("name", ["add", "grad"])
def test_a_graph_cannot_take_an_ops_name(http, name):
    assert get_error(http.put(f"/v1/graphs/{name}", json=SQUARE)) == (422, "invalid_name")


def test_refs_are_looked_up_at_each_call(http):
    assert_ok(
        http.put("/v1/graphs/biased", json=make_graph(make_node("add", ["x", {"ref": "bias"}])))
    )
    for bias, expected in [([1.0], [2, 3, 4]), ([5.0], [6, 7, 8]), (X, [2, 4, 6])]:
        assert_ok(http.put("/v1/tensors/bias", json=bias))
        assert get_output_data(http.post("/v1/graphs/biased", json={"inputs": [X]})) == [expected]
    assert_ok(http.delete("/v1/tensors/bias"))
    assert get_error(http.post("/v1/graphs/biased", json={"inputs": [X]})) == (
        404,
        "unknown_tensor",
    )
