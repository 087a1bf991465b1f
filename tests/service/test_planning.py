import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from opserve_core.errors import LimitError
from opserve_core.ir.budget import current_budget
from opserve_service.execution.planning_limits import PlanningLimiter
from opserve_service.graphs.parser import parse_graph
from opserve_service.settings import Settings
from opserve_service.thread_scheduler import ThreadScheduler
from tests.service.test_memory_shares import get_metric
from tests.support.http import get_error, get_output_data, make_graph, make_node, start_http_service
from tests.support.processes import wait_until

MIB = 1 << 20


def make_chain_request(op, count, shape, **attrs):
    """Return a request that applies `op` `count` times to ones of `shape`, and sums the result."""
    nodes = [make_node("ones", [], "v0", shape=shape)]
    nodes += (make_node(op, [f"v{i}"], f"v{i + 1}", **attrs) for i in range(count))
    return {"graph": make_graph(*nodes, make_node("sum", [f"v{count}"]), inputs=""), "inputs": []}


@pytest.fixture(scope="module")
def service():
    with start_http_service(memory_bytes=64 * MIB) as (http, process):
        yield http, process


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(make_chain_request("diff", 100, [1_000_001], n=10_000), id="graph"),
        pytest.param(make_chain_request("diff", 1, [10_001], n=5000), id="compiler"),
        pytest.param(make_chain_request("diff", 1, [1] * 60 + [10_001], n=5000), id="rank"),
    ],
)
def test_a_request_that_expands_is_rejected_within_the_memory_limit(service, body):
    http, process = service
    rss_before = process.memory_info().rss
    response = http.post("/v1/run", json=body)
    assert get_error(response) == (413, "too_large")
    assert "planning exceeded its memory limit of 32.0 MiB" in response.text
    assert process.memory_info().rss - rss_before < 64 * MIB


@pytest.mark.parametrize(
    ("op_count", "graph_nodes", "expected_limit"),
    [(100, 200_000, 1_048_576), (1100, 200_000, 1_126_400), (1100, 17_000, 1_088_000)],
)
def test_the_node_limit_depends_on_the_op_count(op_count, graph_nodes, expected_limit):
    def create_nodes():
        budget = current_budget.get()
        budget.nodes += [None] * (expected_limit - 1)
        for _ in range(2):
            budget.add_node(None, 0, 0)

    graph = parse_graph(make_chain_request("abs", op_count - 2, [1])["graph"])
    limiter = PlanningLimiter(Settings(graph_nodes=graph_nodes), ThreadScheduler(), ["a"])
    with pytest.raises(LimitError, match=f"limit of {expected_limit:,} primitive nodes"):
        asyncio.run(limiter.run_planning("a", graph.node_count, create_nodes))


def test_plans_that_do_not_fit_together_all_succeed(service):
    http, _ = service
    bodies = [make_chain_request("flip", 2000, [size], axis=0) for size in range(2, 5)]
    with ThreadPoolExecutor() as pool:
        responses = pool.map(lambda body: http.post("/v1/run", json=body), bodies)
        assert list(map(get_output_data, responses)) == [[[2]], [[3]], [[4]]]


def test_equal_concurrent_requests_plan_once(service):
    http, _ = service
    metric = 'plan_cache_lookups_total{result="miss"}'
    miss_count, body = get_metric(http, metric), make_chain_request("flip", 2000, [7], axis=0)
    with ThreadPoolExecutor(4) as pool:
        responses = pool.map(lambda _: http.post("/v1/run", json=body), range(4))
        assert list(map(get_output_data, responses)) == [[[7]]] * 4
    assert get_metric(http, metric) == miss_count + 1


def test_planning_stops_at_the_timeout():
    with start_http_service() as (http, process):
        body = {**make_chain_request("diff", 100, [1_000_001], n=10_000), "timeout": 0.3}
        assert get_error(http.post("/v1/run", json=body)) == (504, "timeout")
        wait_until(lambda: process.cpu_percent(0.2) < 10, timeout=5)
