"""Tensors that a request kept are freed when its response does not reach the caller."""

import asyncio
import contextlib

import pytest

import opserve
from opserve._transport.messages import StreamingResponse
from tests.support.http import make_graph, make_node
from tests.support.processes import wait_until

TWO_OUTPUTS = make_graph(
    make_node("negative", ["x"]), make_node("square", ["x"], "z"), outputs="y z"
)
KEEPING_CALLS = {
    "run": lambda client: client.options(keep=True).run(TWO_OUTPUTS, [1, 2]),
    "upload": lambda client: (client.keep_tensor([1, 2]),),
}


@pytest.fixture(scope="module")
def service():
    with opserve.local() as client:
        yield client


@pytest.fixture
def caller(service):
    with contextlib.closing(opserve.Client(service.url)) as client:
        yield client


def list_kept_names(client):
    return {tensor["name"] for tensor in client.tensors() if tensor["kept"]}


def intercept_next_call(client, intercept):
    """Replace the next `send` of `client`, other than a lease update, with `intercept`."""
    transport = client.state.transport
    send = transport.send

    def send_once(request, *arguments):
        if request.path == "/v1/leases":
            return send(request, *arguments)
        transport.send = send
        return intercept(lambda request: send(request, *arguments), request)

    transport.send = send_once


def raise_after_response(error):
    def intercept(send, request):
        assert send(request).status == 200
        raise error

    return intercept


def make_proxy_error(status):
    response = StreamingResponse(None)
    response.start_body(status)
    return response


@pytest.mark.parametrize("call", KEEPING_CALLS.values(), ids=KEEPING_CALLS)
@pytest.mark.parametrize(
    "intercept",
    [
        raise_after_response(ConnectionResetError()),
        lambda send, request: send(request) and make_proxy_error(502),
        lambda send, request: send(request) and send(request),
    ],
    ids=["reset", "proxy", "resent"],
)
def test_a_retry_leaves_only_its_own_tensors(service, caller, call, intercept):
    intercept_next_call(caller, intercept)
    refs = call(caller)
    wait_until(lambda: list_kept_names(service) == {ref.name for ref in refs})


@pytest.mark.parametrize("call", KEEPING_CALLS.values(), ids=KEEPING_CALLS)
def test_an_interrupted_call_is_released_without_another_call(service, caller, call):
    intercept_next_call(caller, raise_after_response(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        call(caller)
    wait_until(lambda: not list_kept_names(service))


def test_a_call_that_is_interrupted_while_decoding_is_released(service, caller):
    def interrupt(*_):
        raise KeyboardInterrupt

    caller.state.leases.add_lease = interrupt
    with pytest.raises(KeyboardInterrupt):
        KEEPING_CALLS["run"](caller)
    wait_until(lambda: not list_kept_names(service))


def test_a_cancelled_call_is_released(service):
    async def cancel_upload():
        async with opserve.AsyncClient(service.url) as client:
            asend = client.state.transport.asend

            async def send_and_cancel(*arguments):
                assert (await asend(*arguments)).status == 200
                asyncio.current_task().cancel()
                await asyncio.sleep(60)

            client.state.transport.asend = send_and_cancel
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(client.keep_tensor([1]))
            wait_until(lambda: not list_kept_names(service))

    asyncio.run(cancel_upload())


def test_releases_that_a_proxy_rejected_are_sent_again(service, caller):
    caller.keep_tensor([1])
    intercept_next_call(caller, lambda *_: make_proxy_error(503))
    assert caller.run("add", 1, 2) == 3
    wait_until(lambda: not list_kept_names(service))
