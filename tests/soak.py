"""Sends mixed requests from many clients, while a worker is killed every few seconds."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil

import opserve
from tests.support.http import make_graph, make_node
from tests.support.processes import start_private_service

CLIENT_COUNT = 16


def check_random_call(client, rng, name):
    x = rng.integers(-99, 99, (rng.choice([1, 7, 300]), 33)).astype(np.float32)
    match rng.integers(8):
        case 0:
            actual, expected = client.run("add", x, x), 2 * x
        case 1:
            actual, expected = client.options(binary=False).run("sum", x, axis=0), x.sum(0)
        case 2:
            actual, expected = client.grad("minimum", x, 0.5), x < 0.5
        case 3:
            actual, expected = client.vmap().run("cummin", x)[0], np.minimum.accumulate(x, 1)
        case 4:
            actual, expected = client.run("cdist", x, x[:1], p=1)[:, 0], abs(x - x[0]).sum(1)
        case 5:
            actual, expected = client.get_tensor(client.options(keep=True).run("abs", x)), abs(x)
        case 6:
            shift = make_graph(make_node("add", ["x", opserve.Ref(name)]))
            actual, expected = client.run(shift, x), x + int(name)
        case _:
            try:
                actual, expected = client.run("add", x, x[:, :2]), None
            except opserve.RequestError as error:
                actual, expected = error.code, "shape_mismatch"
    assert np.array_equal(actual, expected)


def run_client(url, client_index, request_count):
    rng = np.random.default_rng(client_index)
    with contextlib.closing(opserve.Client(url, retry_seconds=0).options(timeout=60)) as client:
        client.put_tensor(str(client_index), np.float32(client_index))
        for _ in range(request_count):
            check_random_call(client, rng, str(client_index))


def run_with_faults(url, request_count, inject_fault, interval_seconds):
    """Send `request_count` requests to `url`, and call `inject_fault` every `interval_seconds`.

    Raise if a request fails or returns a wrong result.
    """
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = [
            pool.submit(run_client, url, i, request_count // CLIENT_COUNT)
            for i in range(CLIENT_COUNT)
        ]
        while wait(clients, interval_seconds).not_done:
            inject_fault()
    for client in clients:
        client.result()


def run_soak(request_count, interval_seconds):
    """Return the service's RSS and file descriptor count, sampled before each worker is killed."""
    usage_samples = []

    def kill_workers():
        usage_samples.append((service.memory_info().rss, service.num_fds()))
        for worker in service.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    with start_private_service() as (client, service):
        run_with_faults(client.url, request_count, kill_workers, interval_seconds)
    return usage_samples


def is_usage_stable(usage_samples):
    (memory, descriptors), last_sample = usage_samples[len(usage_samples) // 4], usage_samples[-1]
    return last_sample[0] < 1.15 * memory and last_sample[1] <= descriptors + CLIENT_COUNT


if __name__ == "__main__":
    start, samples = time.monotonic(), run_soak(100_000, 3)
    print(f"No failure in {time.monotonic() - start:.0f} s, with {len(samples)} workers killed.")
    print("MiB and descriptors:", *(f"{rss >> 20}/{files}" for rss, files in samples))
    sys.exit(0 if is_usage_stable(samples) else "Memory or descriptor usage grew.")
