import asyncio
import contextlib
import inspect
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import trustme

import opserve
from opserve._transport import retry
from opserve_core.protocol.options import LEASE_HEADER
from tests.sdk.mock_server import (
    MockServer,
    drop_connection,
    freeze,
    respond_with,
    trickle_after,
    tunnel_to,
)
from tests.support.processes import start_private_service

# These are not exempt from proxies, and `resolve_to_loopback` maps them to the mock server.
HOST_NAME, HOST_ADDRESS = "api.service.test", "127.0.0.2"
NOT_FOUND = respond_with(404, b'{"code": "unknown_tensor", "error": "unknown tensor"}')
UNAVAILABLE = respond_with(503, b'{"code": "unavailable", "error": "not ready"}')


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    monkeypatch.setattr(retry, "_DEADLINE_GRACE", 0.01)
    monkeypatch.setattr(retry.RetryState, "_backoff", 0.002)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def resolve_to_loopback(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *args: resolve("127.0.0.1", *args))


@pytest.fixture(params=["http", "https"])
def server(request, monkeypatch, tmp_path):
    """Yield a mock server. Its scheme selects the socket transport or the httpx one."""
    ssl_context = None
    if request.param == "https":
        authority, ssl_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", HOST_NAME, HOST_ADDRESS).configure_cert(ssl_context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with MockServer(ssl_context) as mock_server:
        yield mock_server


@pytest.fixture(params=[opserve.Client, opserve.AsyncClient])
def client_class(request):
    return request.param


@pytest.fixture
def get_result():
    """Yield a function that returns the result of a blocking or an asynchronous call."""
    with asyncio.Runner() as runner:
        yield lambda result: runner.run(result) if inspect.iscoroutine(result) else result


def get_keepalive_flags(server_port):
    """Return SO_KEEPALIVE of each of this process's connections to `server_port`."""
    flags = []
    for connection in psutil.Process().net_connections():
        if connection.raddr and connection.raddr.port == server_port:
            with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                flags.append(bool(duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
    return flags


@pytest.mark.parametrize(
    "handler",
    [
        freeze,
        trickle_after(b"HTTP/1.1 200 OK\r\nx-padding: "),
        trickle_after(b"HTTP/1.1 200 OK\r\ncontent-length: 1000000\r\n\r\n"),
    ],
    ids=["frozen", "trickled_headers", "trickled_body"],
)
def test_a_timeout_bounds_the_response(server, client_class, get_result, handler):
    client, server.script = client_class(server.url), [handler]
    with pytest.raises(opserve.DeadlineError, match=r"within the timeout of 0\.05 s"):
        get_result(client.options(timeout=0.05).limits())
    server.script = [respond_with(200)]
    assert get_result(client.limits()) == {}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_timeout_bounds_the_handshake_and_the_upload(scheme, client_class, get_result):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = client_class(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(opserve.DeadlineError):
            get_result(client.options(timeout=0.1).keep_tensor(np.zeros(1 << 25, np.uint8)))


def test_a_timeout_bounds_name_resolution(server, client_class, get_result, monkeypatch):
    def resolve_slowly(*_, **__):
        resume_event.wait()
        raise socket.gaierror

    resume_event = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", resolve_slowly)
    client = client_class(f"{server.scheme}://{HOST_NAME}").options(timeout=0.05)
    try:
        with pytest.raises(opserve.DeadlineError):
            get_result(client.ready())
    finally:
        resume_event.set()


def test_a_timeout_bounds_all_retries(server, client_class, get_result):
    server.script = [UNAVAILABLE]
    with pytest.raises(opserve.DeadlineError):
        get_result(client_class(server.url).options(timeout=0.1).limits())


def test_a_timeout_that_prevents_a_retry_reports_the_last_failure(server):
    server.script = [
        lambda handler: handler.wfile.write(
            b"HTTP/1.1 429 X\r\nretry-after: 30\r\ncontent-length: 0\r\n\r\n"
        )
    ]
    with pytest.raises(opserve.UnavailableError, match="status 429") as caught:
        opserve.Client(server.url).options(timeout=20).limits()
    assert isinstance(caught.value, opserve.DeadlineError)


def test_a_timeout_does_not_apply_to_the_next_call(server):
    def respond_slowly(handler):
        time.sleep(0.3)
        respond_with(200)(handler)

    with opserve.Client(server.url, retry_seconds=0) as client:
        with contextlib.suppress(opserve.DeadlineError):
            client.options(timeout=0.2).limits()
        server.script = [respond_slowly]
        assert client.limits() == {}


@pytest.mark.parametrize("timeout", [0, -1, "soon", True, float("nan"), float("inf"), 1e30])
def test_an_invalid_timeout_is_rejected_by_the_service(client, timeout):
    with pytest.raises(opserve.RequestError, match="timeout"):
        client.options(timeout=timeout).run("add", 1, 2)


def test_a_timeout_bounds_the_tensor_api():
    with start_private_service() as (client, service):
        x = opserve.asarray([1.0, 2.0]) + 1
        service.suspend()
        try:
            with client.options(timeout=0.05):
                for operation in (x.tolist, lambda: x + 1):
                    with pytest.raises(opserve.DeadlineError):
                        operation()
        finally:
            service.resume()
        assert x.tolist() == [2, 3]


def test_a_frozen_service_does_not_block_interpreter_exit(server):
    def respond_with_lease(handler):
        body = b'{"ref": "a", "dtype": "int64", "shape": []}'
        handler.rfile.read(int(handler.headers["content-length"]))
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n%b: 60\r\n" % LEASE_HEADER.encode())
        handler.wfile.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))

    server.script = [respond_with_lease, freeze]
    script = (
        "import opserve, opserve._client.leases as leases; leases._CLOSE_TIMEOUT = 0.1\n"
        f"client = opserve.Client({server.url!r}); ref = client.keep_tensor(1)\n"
        "try: client.options(timeout=0.01).limits()\n"
        "except opserve.DeadlineError: pass"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (process.returncode, process.stderr) == (0, b"")


def test_connections_have_keepalive_and_accept_no_compression(server, client_class, get_result):
    client = client_class(server.url)
    get_result(client.limits())
    assert get_keepalive_flags(server.server_port) == [True]
    assert server.requests[0][1].get_all("accept-encoding") == ["identity"]


def test_the_async_client_works_in_several_event_loops(server):
    client = opserve.AsyncClient(server.url, retry_seconds=0)

    async def send_requests():
        return [await asyncio.gather(client.limits(), client.limits()) for _ in range(3)]

    results = [asyncio.run(send_requests()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        results += pool.map(lambda _: asyncio.run(send_requests()), range(2))
    asyncio.run(client.aclose())
    assert results == [[[{}, {}]] * 3] * 4
    assert not get_keepalive_flags(server.server_port)


@pytest.mark.parametrize(
    "failure", [drop_connection, *(respond_with(status, b"proxy") for status in (502, 503, 504))]
)
def test_a_retried_delete_that_may_have_run_succeeds(server, client_class, get_result, failure):
    client = client_class(server.url)
    server.script = [respond_with(200), failure, NOT_FOUND]
    get_result(client.limits())
    assert get_result(client.delete_tensor("a")) is None
    with pytest.raises(opserve.NotFoundError):
        get_result(client.delete_tensor("a"))


def test_a_delete_that_the_service_rejected_reports_a_missing_name(server):
    server.script = [UNAVAILABLE, NOT_FOUND]
    with pytest.raises(opserve.NotFoundError):
        opserve.Client(server.url).delete_graph("a")


def test_a_delete_that_was_never_sent_reports_a_missing_name(server, monkeypatch):
    def respond_and_close(handler):
        respond_with(200)(handler)
        drop_connection(handler)
        closed_event.set()

    def refuse_once(*_, **__):
        monkeypatch.setattr(socket, "create_connection", create_connection)
        raise ConnectionRefusedError

    closed_event, create_connection = threading.Event(), socket.create_connection
    client, server.script = opserve.Client(server.url), [respond_and_close, NOT_FOUND]
    client.limits()
    closed_event.wait()
    monkeypatch.setattr(socket, "create_connection", refuse_once)
    with pytest.raises(opserve.NotFoundError):
        client.delete_tensor("a")
    assert socket.create_connection is create_connection


@pytest.mark.usefixtures("resolve_to_loopback")
@pytest.mark.parametrize(
    ("host", "variable", "entry"),
    [
        (HOST_NAME, "NO_PROXY", "*"),
        (HOST_NAME, "NO_PROXY", "API.Service.test"),
        (HOST_NAME, "no_proxy", ".service.test"),
        (HOST_NAME, "NO_PROXY", "*.service.test:{port}"),
        (HOST_ADDRESS, "no_proxy", HOST_ADDRESS),
        (HOST_ADDRESS, "NO_PROXY", "127.0.0.0/8"),
    ],
)
def test_a_host_in_no_proxy_ignores_unusable_proxies(server, monkeypatch, host, variable, entry):
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    monkeypatch.setenv("http_proxy", "[garbage")
    monkeypatch.setenv("HTTPS_PROXY", "http://:x")
    monkeypatch.setenv("no_proxy", "other.test")
    monkeypatch.setenv(
        variable, f"::1, [::1],fd00::/8,[,a:b,, {entry.format(port=server.server_port)}"
    )
    assert opserve.Client(f"{server.scheme}://{host}:{server.server_port}").limits() == {}


@pytest.mark.parametrize("no_proxy", ["", "vice.test", f"{HOST_NAME}:81", "fd00::/8,[,."])
def test_other_hosts_use_the_proxy(client_class, get_result, monkeypatch, no_proxy):
    with MockServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", "unused://proxy")
        monkeypatch.setenv("NO_PROXY", no_proxy)
        client = client_class(f"http://{HOST_NAME}")
        assert get_result(client.limits()) == {}
        assert proxy.requests[0][0] == f"GET http://{HOST_NAME}/v1/limits HTTP/1.1"
        assert get_keepalive_flags(proxy.server_port) == [True]


@pytest.mark.parametrize("server", ["https"], indirect=True)
@pytest.mark.parametrize("timeout", [None, 30])
def test_https_requests_share_a_tunnel(server, client_class, get_result, monkeypatch, timeout):
    with MockServer() as proxy:
        proxy.script = [tunnel_to(server)]
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        client = client_class(f"https://{HOST_NAME}", api_key="sesame").options(timeout=timeout)
        assert [get_result(client.limits()) for _ in range(2)] == [{}, {}]
        ((request_line, proxy_headers, _),) = proxy.requests
        assert request_line == f"CONNECT {HOST_NAME}:443 HTTP/1.1"
        assert "authorization" not in proxy_headers
        assert server.requests[0][1]["authorization"] == "Bearer sesame"


def test_a_rejected_tunnel_names_the_proxy_variable(monkeypatch):
    with MockServer() as proxy:
        proxy.script = [respond_with(407)]
        monkeypatch.setenv("https_proxy", proxy.url)
        with pytest.raises(opserve.UnavailableError, match=r"407.*https_proxy"):
            opserve.Client(f"https://{HOST_NAME}").ready()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "proxy_url", ["socks://a:sesame@127.0.0.1", "http://", "127.0.0.1:x", "127.0.0.1:99999", "a b"]
)
def test_an_unusable_proxy_is_rejected_by_the_constructor(scheme, proxy_url, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", proxy_url)
    with pytest.raises(opserve.RequestError, match=r"ALL_PROXY.*NO_PROXY") as caught:
        opserve.Client(f"{scheme}://{HOST_NAME}")
    assert caught.value.code == "invalid_proxy"
    assert "sesame" not in str(caught.value)
