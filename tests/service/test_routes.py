import re

import pytest


def test_an_op_describes_its_inputs_and_attrs(client):
    pad = client.op("pad")
    assert pad in client.ops()
    assert pad["inputs"] == ["x"]
    attrs = [(attr["name"], attr["required"], attr["default"]) for attr in pad["attrs"]]
    assert attrs == [("paddings", True, None), ("mode", False, "constant"), ("value", False, 0)]
    assert "reflect" in pad["attrs"][1]["schema"]["enum"]


def test_the_cpu_is_listed_and_the_service_is_healthy(client):
    assert [(d["name"], d["ready"]) for d in client.devices()] == [("cpu", True)]
    assert client.live()
    assert client.ready()


def test_an_unknown_op_gets_the_nearest_names(http):
    for response in (http.get("/v1/ops/cumin"), http.post("/v1/ops/cumin", json={"inputs": []})):
        assert (response.status_code, response.json()["code"]) == (404, "unknown_op")
        assert "did you mean 'cummin'" in response.json()["error"]


def test_invalid_routes_and_methods_have_the_same_error_shape(http):
    assert "did you mean '/v1/devices'" in http.get("/v1/device").json()["error"]
    response = http.delete("/v1/ops")
    assert (response.status_code, response.json()["code"]) == (405, "method_not_allowed")


@pytest.mark.parametrize(
    ("path", "methods"),
    [
        ("/v1/tensors", "GET, HEAD, POST"),
        ("/v1/tensors/absent", "DELETE, GET, HEAD, PUT"),
        ("/v1/graphs/absent", "DELETE, GET, HEAD, POST, PUT"),
        ("/v1/ops/add", "GET, HEAD, POST"),
        ("/v2/models/add/versions/1/infer", "POST"),
        ("/", "GET, HEAD"),
        ("/openapi.json", "GET, HEAD"),
        ("/static/main.js", "GET, HEAD"),
    ],
)
def test_a_405_lists_every_allowed_method(http, path, methods):
    response = http.patch(path)
    assert (response.status_code, response.headers["allow"]) == (405, methods)
    for method in ("DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT"):
        assert (http.request(method, path).status_code != 405) == (method in methods)


def test_the_openapi_document_defines_its_schemas_and_its_example_runs(http):
    assert "openapi.json" in http.get("/docs").text
    response = http.get("/openapi.json")
    document = response.json()
    schema_names = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
    assert schema_names <= document["components"]["schemas"].keys()
    content = document["paths"]["/v1/ops/{op}"]["post"]["requestBody"]["content"]
    (example,) = content["application/json"]["schema"]["examples"]
    assert http.post("/v1/ops/add", json=example).json()["outputs"][0]["data"] == [3.5, 4.5]


def test_query_parameters_are_rejected_with_a_hint_to_use_the_body(http):
    for path in ("/v1/ops/add", "/v1/run", "/v1/graphs/f", "/v1/tensors"):
        response = http.post(path, params={"kind": "grad"}, json={"inputs": [1, 2]})
        assert response.status_code == 422
        assert re.search("kind=grad.*JSON body", response.json()["error"])
    assert http.get("/health/live?probe=1").status_code == 200


def test_a_trailing_slash_is_not_redirected(http):
    response = http.post("/v1/run/", json={})
    assert response.status_code == 404
    assert "did you mean '/v1/run'" in response.json()["error"]
