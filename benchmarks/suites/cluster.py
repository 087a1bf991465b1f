"""Time Ray clusters of one and two single-core nodes, against a service without Ray."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import opserve
from benchmarks.harness import load, report
from benchmarks.harness.implementation import measure_elapsed_ms
from benchmarks.harness.timing import TimingConfig, measure_median_ms
from tests.support.cluster import start_cluster

TIMING = TimingConfig(1, 3, 0, 0)
CLIENT_COUNT, REQUEST_COUNT = 4, 40
POINTS = np.random.default_rng(0).random((8, 512, 512), np.float32)
LARGE = np.ones(1 << 24, np.float32)


def measure_service(client: opserve.Client) -> dict[str, float]:
    """Return the latencies and request rates of the service of `client`, by row title."""

    def run_cdist(_: int) -> None:
        client.run("cdist", POINTS[0], POINTS[1], p=1.7)

    def measure_ms(call: partial[object]) -> float:
        return measure_median_ms(partial(measure_elapsed_ms, call), TIMING)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_cdist, range(2 * CLIENT_COUNT)))
        start = time.perf_counter()
        list(pool.map(run_cdist, range(REQUEST_COUNT)))
        rate = REQUEST_COUNT / (time.perf_counter() - start)
    small_request = (
        f"POST /v1/ops/add HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {client.api_key}\r\n"
        'content-length: 16\r\n\r\n{"inputs":[1,2]}'
    )
    address = client.url.removeprefix("http://")
    return {
        "A small call, ms": measure_ms(partial(client.run, "add", LARGE[:16], LARGE[:16])),
        "Small calls a second": load.measure_request_rate(address, small_request.encode(), 16, 3),
        "64 MiB in and out, ms": measure_ms(partial(client.run, "abs", LARGE)),
        "`cdist` calls a second": rate,
        "One large vmap, ms": measure_ms(
            partial(client.vmap().run, "cdist", POINTS, POINTS, p=1.7)
        ),
    }


def main() -> None:
    with opserve.local(threads=1) as client:
        columns = {"No cluster": measure_service(client)}
    with start_cluster(1) as nodes, opserve.local(ray=nodes.address) as client:
        columns["One node"] = measure_service(client)
        nodes.add_node(1)
        while len(client.devices()) < 2:
            time.sleep(0.1)
        columns["Two nodes"] = measure_service(client)
    rows = [
        {"Work": workload_name}
        | {name: f"{measurements[workload_name]:.4g}" for name, measurements in columns.items()}
        for workload_name in columns["No cluster"]
    ]
    print(report.format_markdown_table(rows))


if __name__ == "__main__":
    main()
