"""Builds requests and reads responses without the SDK."""

import contextlib
import json
from http.client import HTTPConnection, parse_headers

import httpx

from tests.support.processes import start_private_service


def make_node(op, inputs, outputs="y", **attrs):
    return {"op": op, "inputs": inputs, "attrs": attrs, "outputs": outputs.split()}


def make_graph(*nodes, inputs="x", outputs="y", **attrs):
    return {"inputs": inputs.split(), "attrs": attrs, "nodes": nodes, "outputs": outputs.split()}


def assert_ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def get_output_data(response):
    return [output["data"] for output in assert_ok(response)["outputs"]]


def get_error(response):
    return response.status_code, response.json()["code"]


def read_response(stream):
    """Read one HTTP response from the binary file `stream`."""
    status = int(stream.readline().split()[1])
    length = int(parse_headers(stream)["Content-Length"])
    return httpx.Response(status, content=stream.read(length))


def make_binary_request(document, payload):
    """Return httpx keywords for a binary-framed request of the JSON `document` and `payload`."""
    header = json.dumps(document).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return {"content": header + payload, "headers": headers}


def make_auth_headers(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def make_http_client(client):
    headers = make_auth_headers(client.api_key)
    return httpx.Client(base_url=client.url, headers=headers, trust_env=False, timeout=60)


@contextlib.contextmanager
def start_http_service(**settings):
    """Start a private service with `settings`, and yield an HTTP client and the service's
    process.
    """
    with (
        start_private_service(**settings) as (client, process),
        make_http_client(client) as http,
    ):
        yield http, process


@contextlib.contextmanager
def send_partial_request(http, path, content, headers):
    """POST all of `content` but its last byte. Yield a function that sends it and reads the
    response.
    """
    with contextlib.closing(
        HTTPConnection(http.base_url.host, http.base_url.port, 60)
    ) as connection:
        headers = {"Authorization": http.headers["Authorization"], **headers}
        connection.request(
            "POST", path, content[:-1], {**headers, "Content-Length": str(len(content))}
        )

        def finish():
            connection.send(content[-1:])
            response = connection.getresponse()
            return httpx.Response(response.status, content=response.read())

        yield finish
