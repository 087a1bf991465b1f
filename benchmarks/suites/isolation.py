"""Time one owner's small calls while another owner saturates each shared resource in turn.

Exit with status 1 if a small call fails, or if a 99th percentile exceeds the target.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import opserve
from benchmarks.harness import report
from tests.support.http import make_graph, make_node
from tests.support.processes import start_server

TARGET_P99_MS = 50
MEMORY_BYTES, STORED_BYTES = 256 << 20, 16 << 20
LOAD_KEY, PROBE_KEY = "load-key", "probe-key"
RAMP_UP_SECONDS, RETRY_DELAY_SECONDS, PROBE_INTERVAL_SECONDS = 1.0, 0.1, 0.005
SMALL = np.arange(16, dtype=np.float32)


def encode_request(route: str, document: object = None) -> bytes:
    """Return the saturating owner's HTTP request to `route`, with the JSON `document`."""
    body = b"" if document is None else json.dumps(document).encode()
    headers = f"host: x\r\nauthorization: Bearer {LOAD_KEY}\r\ncontent-length: {len(body)}\r\n"
    return f"{route} HTTP/1.1\r\n{headers}\r\n".encode() + body


def encode_graph_run(*nodes: dict[str, Any], **options: object) -> bytes:
    """Return a request that runs `nodes`, from a small input `x` to `y`, with `options`."""
    inputs = [{"dtype": "float32", "data": [0.5]}]
    document = {"graph": make_graph(*nodes), "inputs": inputs, **options}
    return encode_request("POST /v1/run", document)


def make_pad_node(nbytes: int, output: str) -> dict[str, Any]:
    attrs = {"paddings": [[0, nbytes // 4 - 1]], "mode": "edge"}
    return {"op": "pad", "inputs": ["x"], "attrs": attrs, "outputs": [output]}


def encode_sort(nbytes: int) -> bytes:
    """Return a request that holds at least `nbytes` of memory while it sorts them."""
    sort_nodes = make_node("sin", ["a"], "b"), make_node("sort", ["b"], "c")
    return encode_graph_run(make_pad_node(nbytes, "a"), *sort_nodes, make_node("sum", ["c"]))


def encode_unary_chain(seed: int, node_count: int) -> bytes:
    """Return a request to run `node_count` random unary ops, whose plan and kernels are new."""
    ops = np.random.default_rng(seed).choice(["sin", "cos", "tanh", "atan"], node_count).tolist()
    names = ["x", *(f"v{index}" for index in range(node_count - 1)), "y"]
    return encode_graph_run(*map(make_node, ops, ([name] for name in names), names[1:]))


def encode_slow_plan(index: int) -> bytes:
    """Return a request for nested derivatives, whose planning lasts until its timeout."""
    graph = make_graph(make_node("sin", ["x"], "a"), make_node("pow", ["a", "x"]))
    for _ in range(14):
        graph = make_graph(make_node("grad", ["x"], graph=graph))
    return encode_graph_run(make_node("grad", ["x"], graph=graph), timeout=2)


def encode_long_kernel(index: int) -> bytes:
    """Return a request that reduces 2**32 values that are never stored."""
    return encode_graph_run(
        make_pad_node(1 << 18, "row"),
        make_node("reshape", ["row"], "column", shape=[-1, 1]),
        make_node("atan2", ["row", "column"], "angles"),
        make_node("sum", ["angles"]),
    )


def get_varied_size(index: int) -> int:
    """Return one of the sizes from 1 KiB to 16 MiB, so that small requests fill any remainder."""
    return 1 << 24 - 2 * (index % 8)


class Scenario(NamedTuple):
    """`connection_count` clients send `encode_load(index)`, while another owner calls `probe`."""

    connection_count: int
    encode_load: Callable[[int], bytes]
    probe: Callable[[opserve.Client], object] = lambda client: client.run("add", SMALL, SMALL)


SCENARIOS = {
    "idle": Scenario(0, lambda _: b""),
    "queue": Scenario(300, lambda _: encode_request("POST /v1/ops/add", {"inputs": [1, 2]})[:-1]),
    "requests": Scenario(300, lambda _: encode_request("POST /v1/ops/add", {"inputs": [1, 2]})),
    "listings": Scenario(100, lambda _: encode_request("GET /v1/ops")),
    "memory": Scenario(64, lambda index: encode_sort(2 * get_varied_size(index))),
    "kept": Scenario(
        16,
        lambda index: encode_graph_run(make_pad_node(get_varied_size(index), "y"), keep=True),
        lambda client: client.options(keep=True).run("add", SMALL, SMALL),
    ),
    "stored": Scenario(
        16,
        lambda index: encode_request(f"PUT /v1/tensors/t{index}", [0] * (4 << index % 14)),
        lambda client: client.put_tensor("small", SMALL),
    ),
    "planning": Scenario(64, encode_slow_plan),
    "compiler": Scenario(64, lambda index: encode_unary_chain(index, 24)),
    "kernels": Scenario(240, encode_long_kernel),
}


async def send_load(name: str, port: int, seconds: float) -> Counter[int]:
    """Send the load of the scenario `name` for `seconds`, and return the count of each status."""
    scenario, indices, status_counts = SCENARIOS[name], itertools.count(), Counter[int]()

    async def send_until_rejected() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            for index in indices:
                writer.write(scenario.encode_load(index))
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                status_counts[status := int(head.split()[1])] += 1
                if status != 200:
                    return

    async def repeat_requests() -> None:
        while True:
            await send_until_rejected()
            await asyncio.sleep(RETRY_DELAY_SECONDS)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            for _ in range(scenario.connection_count):
                tasks.create_task(repeat_requests())
    return status_counts


def run_load_process(name: str, port: int, seconds: float) -> Counter[int]:
    return asyncio.run(send_load(name, port, seconds))


def measure_probes(call: Callable[[], object], seconds: float) -> tuple[list[float], Counter[str]]:
    """Repeat `call` for `seconds`, and return its latencies in ms and the count of each error."""
    latencies_ms, error_counts = [], Counter[str]()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        try:
            call()
        except opserve.Error as error:
            error_counts[error.code] += 1
        latencies_ms.append(1e3 * (time.perf_counter() - start))
        time.sleep(PROBE_INTERVAL_SECONDS)
    return latencies_ms, error_counts


def run_scenario(
    name: str, seconds: float, load_pool: ProcessPoolExecutor
) -> tuple[dict[str, str], bool]:
    """Run the scenario `name` on a new service. Return its row, and whether it meets the target."""
    options = [f"--memory-bytes={MEMORY_BYTES}", f"--stored-bytes={STORED_BYTES}"]
    options += [f"--api-key={LOAD_KEY} load,{PROBE_KEY} probe", "--log-level=error"]
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        start_server(*options, f"--cache-dir={cache_directory}") as (url, _),
        opserve.Client(url, api_key=PROBE_KEY, retry_seconds=0) as client,
    ):
        probe, port = SCENARIOS[name].probe, int(url.rpartition(":")[2])
        probe(client)
        load = load_pool.submit(run_load_process, name, port, RAMP_UP_SECONDS + seconds)
        time.sleep(RAMP_UP_SECONDS)
        latencies_ms, error_counts = measure_probes(
            partial(probe, client.options(timeout=10)), seconds
        )
        status_counts = load.result()
    p50, p99, maximum = np.percentile(latencies_ms, [50, 99, 100])
    row = {
        "Load": name,
        "Its statuses": format_counts(status_counts),
        "Small calls": str(len(latencies_ms)),
        "Failures": format_counts(error_counts),
        "p50, ms": f"{p50:.1f}",
        "p99, ms": f"{p99:.1f}",
        "Maximum, ms": f"{maximum:.1f}",
    }
    return row, not error_counts and float(p99) < TARGET_P99_MS


def format_counts(counts: Counter[Any]) -> str:
    return ", ".join(f"{key}: {count}" for key, count in sorted(counts.items())) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="the default is all")
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each scenario")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as load_pool:
        load_pool.submit(run_load_process, "idle", 0, 0).result()  # Imports the modules.
        results = [
            run_scenario(name, arguments.seconds, load_pool)
            for name in arguments.scenarios or SCENARIOS
        ]
    print(report.format_markdown_table([row for row, _ in results]))
    sys.exit(0 if all(meets_target for _, meets_target in results) else 1)


if __name__ == "__main__":
    main()
