"""One owner who saturates a shared resource cannot lock another out."""

import asyncio
import contextlib
import itertools
import resource
import socket
import threading
from http.client import HTTPConnection

import httpx
import pytest

from opserve_core.errors import Error
from opserve_service.fair_cache import FairCache
from opserve_service.owner_limits import parse_owner_limits
from opserve_service.owner_threads import OwnerThreadPools, request_owner
from opserve_service.workers import run_queue
from tests.support.http import (
    assert_ok,
    get_error,
    get_output_data,
    make_auth_headers,
    make_graph,
    make_node,
    send_partial_request,
)
from tests.support.processes import start_server, wait_until

MIB = 1 << 20
OWNERS = "ann", "bob", "cat", "dan"


@contextlib.contextmanager
def start_shared_service(*options):
    """Start a service with `options`, and yield an HTTP client for each owner and its process."""
    keys = ",".join(f"{owner}-key {owner}" for owner in OWNERS)
    with (
        start_server(f"--api-key={keys}", *options) as (url, process),
        contextlib.ExitStack() as stack,
    ):
        clients = [
            httpx.Client(
                base_url=url, headers=make_auth_headers(f"{owner}-key"), trust_env=False, timeout=60
            )
            for owner in OWNERS
        ]
        yield [*map(stack.enter_context, clients)], process


@pytest.fixture(scope="module")
def service():
    with start_shared_service(
        f"--memory-bytes={16 * MIB}",
        "--stored-bytes=320000",
        "--queue-length=32",
        f"--owner-limits=dan:memory-bytes={4 * MIB},dan:queue-length=2,dan:stored-bytes=5000",
    ) as clients_and_process:
        yield clients_and_process


@pytest.fixture
def clients(service):
    return service[0]


def run_add(http, **options):
    return http.post("/v1/ops/add", json={"inputs": [[1, 2], 3], **options})


def wait_for_queue(http, request_count):
    wait_until(lambda: f"opserve_queue_requests {request_count}.0" in http.get("/metrics").text)


def test_limits_are_those_of_the_callers_owner(clients):
    names = "memory_bytes", "kept_bytes", "stored_bytes", "queue_length"
    ann, *_, dan = ([assert_ok(x.get("/v1/limits"))[name] for name in names] for x in clients)
    assert ann == [16 * MIB * 29 // 32, 12 * MIB * 29 // 32, 290_000, 29]
    assert dan == [4 * MIB, 3 * MIB, 5000, 2]


@pytest.mark.parametrize("slot_counts", [(29, 0, 0, 0), (26, 3, 0, 2)])
def test_owners_that_fill_the_queue_leave_another_a_slot(clients, slot_counts):
    with contextlib.ExitStack() as stack:
        for http, count in zip(clients, slot_counts, strict=True):
            for _ in range(count):
                stack.enter_context(send_partial_request(http, "/v1/run", b"{}", {}))
        wait_for_queue(clients[0], sum(slot_counts))
        for http in itertools.compress(clients, slot_counts):
            assert get_error(run_add(http)) == (429, "queue_full")
        assert get_output_data(run_add(clients[2])) == [[4, 5]]
    wait_for_queue(clients[0], 0)


def fill_quota(send_request, sizes, expected_code):
    """Call `send_request` with each of `sizes` until it fails with `expected_code`."""
    for nbytes in sizes:
        responses = map(send_request, itertools.repeat(nbytes, 40))
        rejection = next(response for response in responses if response.status_code != 200)
        assert get_error(rejection) == (413, expected_code)


def delete_tensors(http):
    for entry in assert_ok(http.get("/v1/tensors"))["tensors"]:
        assert_ok(http.delete(f"/v1/tensors/{entry['name']}"))


def test_owners_that_fill_the_kept_quota_leave_another_its_minimum(clients):
    ann, bob, cat, _ = clients
    for http in ann, bob:

        def keep_bytes(nbytes, http=http):
            inputs, attrs = [{"dtype": "int8", "data": [1]}], {"paddings": [[0, nbytes - 1]]}
            return http.post("/v1/ops/pad", json={"inputs": inputs, "attrs": attrs, "keep": True})

        fill_quota(keep_bytes, [MIB, 1 << 15, 1], "too_much_kept")
    assert "other owners leave only" in run_add(bob, keep=True).json()["error"]
    assert_ok(run_add(cat, keep=True))
    delete_tensors(ann)
    assert_ok(run_add(bob, keep=True))
    delete_tensors(bob)


def test_owners_that_fill_the_stored_quota_leave_another_its_minimum(clients):
    ann, bob, cat, dan = clients
    paths = map("/v1/tensors/t{}".format, itertools.count())
    for http in ann, bob, dan:

        def store_bytes(nbytes, http=http):
            return http.put(next(paths), json={"dtype": "int8", "data": [0] * nbytes})

        fill_quota(store_bytes, [70_000, 5000, 1], "too_much_stored")
    assert_ok(cat.put("/v1/tensors/t", json=[1, 2]))
    assert_ok(cat.put("/v1/graphs/g", json=make_graph(make_node("abs", ["x"]))))


def test_data_over_its_owners_share_opens_and_leaves_another_its_minimum(tmp_path):
    values = [*range(20_000)]
    with start_shared_service(f"--data-dir={tmp_path}") as ((ann, *_), _):
        assert_ok(ann.put("/v1/tensors/large", json=values))
    with start_shared_service(f"--data-dir={tmp_path}", "--stored-bytes=64000") as (clients, _):
        ann, bob, *_ = clients
        assert assert_ok(ann.get("/v1/tensors/large"))["data"] == values
        assert get_error(ann.put("/v1/tensors/small", json=[1])) == (413, "too_much_stored")
        assert_ok(bob.put("/v1/tensors/small", json=[1]))
        assert_ok(ann.delete("/v1/tensors/large"))
        assert_ok(ann.put("/v1/tensors/small", json=[1]))


def test_one_owners_graphs_do_not_evict_anothers_recent_graph(clients):
    ann, bob, *_ = clients

    def run_graph(http, output):
        graph = make_graph(make_node("abs", ["x"], output), outputs=output)
        return http.post("/v1/run", json={"graph": graph, "inputs": [-1]})

    def run_again(http, response):
        return http.post(
            "/v1/run", json={"graph": response.headers["opserve-graph"], "inputs": [-1]}
        )

    first_responses = run_graph(ann, "y"), run_graph(bob, "y")
    for index in range(8):
        assert_ok(run_graph(ann, "y" * 30_000 + str(index)))
    assert get_error(run_again(ann, first_responses[0])) == (404, "unknown_graph")
    assert get_output_data(run_again(bob, first_responses[1])) == [[1]]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
@pytest.mark.parametrize("sends_request", [False, True])
def test_connections_near_the_file_limit_are_closed_for_the_owner_with_most(service, sends_request):
    (ann, bob, *_), process = service
    address = ann.base_url.host, ann.base_url.port
    with contextlib.ExitStack() as stack:

        def get_limits(key, connection=None):
            connection = connection or HTTPConnection(*address, timeout=20)
            stack.callback(connection.close)
            connection.request("GET", "/v1/limits", None, make_auth_headers(key))
            with connection.getresponse() as response:
                assert (response.status, bool(response.read())) == (200, True)
            return connection

        soft_limit, hard_limit = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (160, hard_limit))
        stack.callback(
            resource.prlimit, process.pid, resource.RLIMIT_NOFILE, (soft_limit, hard_limit)
        )
        idle_connection = get_limits("bob-key")
        for index in range(200):
            if sends_request or index % 10 == 0:
                get_limits("ann-key")
            else:
                stack.enter_context(socket.create_connection(address))
        get_limits("bob-key")
        get_limits("bob-key", idle_connection)
        assert_ok(run_add(bob))


def test_each_owner_gets_a_turn_however_many_long_jobs_another_has(monkeypatch):
    monkeypatch.setattr(run_queue, "_TURN_SECONDS", -1)
    queue = run_queue.RunQueue()
    for job_id in range(240):
        queue.add_job("ann", job_id)
    queue.add_job("bob", 240)

    def run_round():
        return [job_id for owner in queue.list_owners() for job_id in queue.iterate_turn(owner)]

    assert run_round() + run_round() == [0, 240, 1, 240]
    queue.remove_job("bob", 240)
    queue.remove_job("ann", 2)
    assert run_round() == [3]


def test_one_owners_blocked_threads_do_not_delay_anothers():
    async def run_both_owners():
        loop, event = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(OwnerThreadPools())
        request_owner.set("ann")
        waits = [loop.run_in_executor(None, event.wait, 10) for _ in range(40)]
        request_owner.set("bob")
        await asyncio.to_thread(event.set)
        return await asyncio.gather(*waits)

    assert all(asyncio.run(run_both_owners()))


def test_a_cache_evicts_from_the_owner_that_uses_most():
    cache = FairCache(max_weight=160, get_weight=lambda weight: weight)
    ann, bob = map(cache.get_partition, OWNERS[:2])
    for key in range(100):
        ann.put(key, 10)
    assert len(ann) == 16
    for key in range(100):
        bob.put(key, 10)
    assert (len(ann), len(bob)) == (8, 8)
    ann.put("large", 160)
    assert (len(ann), ann.get("large"), len(bob)) == (1, 160, 1)


def test_an_owners_own_limit_overrides_the_default_in_either_order():
    text = "ann:queue-length=4, *:queue-length=32,bob:queue_length=64,bob:kept-bytes=9,"
    limits = parse_owner_limits(text, OWNERS[:3])
    assert limits["queue_length"] == {"ann": 4, "bob": 64, "cat": 32}
    assert (limits["kept_bytes"], limits["memory_bytes"]) == ({"bob": 9}, {})


@pytest.mark.parametrize(
    "text, message",
    [
        ("queue-length=4", "entry 1: expected OWNER:LIMIT=INTEGER"),
        ("ann:memory-bytes=1GiB", "expected OWNER:LIMIT=INTEGER"),
        ("eve:queue-length=4", "no key has this owner; the owners are ann, bob"),
        ("ann:rank=4", "'rank' is not one of the limits memory-bytes, kept-bytes"),
        ("*:queue-length=0", "queue-length must be at least 1"),
        ("ann:kept-bytes=1,ann:kept-bytes=2", "entry 2: an earlier entry sets the same limit"),
    ],
)
def test_an_invalid_owner_limit_is_rejected_with_its_cause(text, message):
    with pytest.raises(Error, match=message):
        parse_owner_limits(text, OWNERS)
