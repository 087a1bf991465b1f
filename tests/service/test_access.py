import json
import socket
import stat
import subprocess
import sys

import httpx
import numpy as np
import pytest
import trustme

import opserve
from opserve_service.api_keys import ApiKeys
from opserve_service.settings import Settings
from tests.support.http import assert_ok, get_error, make_auth_headers, make_graph, make_node
from tests.support.processes import start_server

ADD = {"inputs": [1, 2]}


def run_cli(*arguments):
    line = [sys.executable, "-m", "opserve", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def keyless_http():
    with start_server() as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def keyed_url():
    with start_server("--api-key", "ann-key, bob-key,old-key ops,new-key ops") as (url, _):
        yield url


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com"},
        {"Host": "localhost.example.com:8000"},
        {"Host": "["},
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_without_keys_a_web_page_is_rejected(keyless_http, headers):
    assert get_error(keyless_http.post("/v1/ops/add", json=ADD, headers=headers)) == (
        403,
        "forbidden",
    )


@pytest.mark.parametrize(
    "name",
    ["Forwarded", "X-Forwarded-For", "X-Forwarded-Prefix", "X-Real-Ip", "Via", "Cf-Connecting-Ip"],
)
def test_a_forwarded_request_needs_a_service_with_keys(keyless_http, keyed_url, name):
    response = keyless_http.post("/v1/ops/add", json=ADD, headers={name: ""})
    assert get_error(response) == (403, "forbidden")
    assert name in response.json()["error"]
    headers = {name: "proxy", **make_auth_headers("ann-key")}
    assert_ok(httpx.get(f"{keyed_url}/v1/limits", headers=headers, trust_env=False))


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:9", "app.localhost"])
def test_without_keys_loopback_and_its_own_pages_are_served(keyless_http, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert_ok(keyless_http.post("/v1/ops/add", json=ADD, headers=headers))


def test_a_public_host_without_a_key_and_invalid_keys_are_rejected():
    for host in ("0.0.0.0", "::", "", "192.0.2.1"):
        with pytest.raises(opserve.Error, match="`opserve key`"):
            ApiKeys(Settings(host=host))
    for keys in (" , ", "secret Not/An/Owner", "secret a,secret b"):
        with pytest.raises(opserve.Error) as caught:
            ApiKeys(Settings(api_key=keys))
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer ann-ke", "Basic ann-key", "ann-key"])
def test_every_route_with_data_needs_a_key(keyed_url, header):
    with httpx.Client(
        base_url=keyed_url, headers={"Authorization": header}, trust_env=False
    ) as http:
        for path in ("/v1/tensors", "/v1/ops", "/metrics", "/v2/models/add", "/nowhere"):
            assert get_error(response := http.get(path)) == (401, "unauthorized")
        assert response.headers["www-authenticate"] == "Bearer"
        for path in ("/health/live", "/health/ready", "/v2/health/ready", "/docs"):
            assert http.get(path).status_code == 200


def test_an_invalid_key_is_rejected_before_the_body_is_sent(keyed_url):
    with socket.create_connection(("127.0.0.1", httpx.URL(keyed_url).port), 20) as connection:
        connection.sendall(
            b"POST /v1/ops/add HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_each_key_sees_only_its_owners_data(keyed_url):
    double = make_graph(make_node("add", ["x", "x"]))
    with (
        opserve.Client(keyed_url, api_key="ann-key") as ann,
        opserve.Client(keyed_url, api_key="bob-key") as bob,
    ):
        ref, digest = ann.keep_tensor([1, 2]), ann.call(double, [1]).graph_hash
        ann.put_tensor("t", [3])
        ann.put_graph("g", double)
        assert bob.tensors() == bob.graphs() == []
        for call, name in [(bob.get_tensor, ref), (bob.delete_tensor, "t"), (bob.get_graph, "g")]:
            with pytest.raises(opserve.NotFoundError):
                call(name)
        headers = make_auth_headers("bob-key") | {"Opserve-Release": ref.name}
        request = {"graph": digest, "inputs": [1]}
        response = httpx.post(f"{keyed_url}/v1/run", json=request, headers=headers, trust_env=False)
        assert get_error(response) == (404, "unknown_graph")
        bob.put_tensor("t", [4])
        assert ann.run("add", ref, opserve.Ref("t")).tolist() == [4, 5]


def test_keys_of_one_owner_share_data(keyed_url):
    opserve.Client(keyed_url, api_key="old-key").put_tensor("t", [5])
    assert opserve.Client(keyed_url, api_key="new-key").get_tensor("t") == 5


def test_a_private_service_requires_its_key(client):
    assert httpx.get(f"{client.url}/v1/tensors", trust_env=False).status_code == 401
    with pytest.raises(opserve.AccessError, match="not valid"):
        opserve.Client(client.url, api_key="guess").ops()


def test_a_missing_key_file_is_created_and_its_key_never_logged(tmp_path):
    keys, log = tmp_path / "keys", tmp_path / "log"
    with log.open("w") as stderr, start_server("--key-file", keys, stderr=stderr) as (url, process):
        key = run_cli("key", "--key-file", keys).stdout.strip()
        headers = make_auth_headers(key) | {"X-Request-Id": "mine-1"}
        response = httpx.get(f"{url}/v1/tensors/a%0Ab", headers=headers, trust_env=False)
    assert (response.status_code, response.headers["x-request-id"]) == (404, "mine-1")
    assert stat.S_IMODE(keys.stat().st_mode) == 0o600
    assert key not in log.read_text() + process.first_line
    (line,) = map(json.loads, log.read_text().splitlines())
    assert (line["request_id"], line["path"], line["status"]) == ("mine-1", "/v1/tensors/a\nb", 404)


def test_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "s")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    with start_server("--ssl-certfile", tmp_path / "s") as (url, _):
        with pytest.raises(opserve.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            opserve.Client(url).ready()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
        x = np.arange(1 << 20)
        np.testing.assert_array_equal(opserve.Client(url).run("add", x, x), 2 * x)
    failed = run_cli("serve", "--port=0", "--ssl-certfile", tmp_path / "ca")
    assert (failed.returncode, "TLS" in failed.stderr) == (1, True)


def test_a_key_file_may_have_a_bom_comments_and_crlf(tmp_path):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\npass#word\tann  # new\r\n")
    api_keys = ApiKeys(Settings(key_file=keys))
    assert (api_keys.find_owner("pass#word"), api_keys.find_owner("pass")) == ("ann", None)
