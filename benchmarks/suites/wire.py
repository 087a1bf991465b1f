"""Time whole calls of `minimum(a, b)` against Triton Inference Server with tritonclient."""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput

import opserve
from benchmarks.frameworks import triton_server
from benchmarks.harness import load, report
from benchmarks.harness.implementation import measure_elapsed_ms
from benchmarks.harness.timing import TimingConfig, measure_median_ms
from benchmarks.workloads.workload import Array

ELEMENTS_PER_MIB = 1 << 18  # For float32.
SIZES = {"16 elements": 16, "1 MiB": ELEMENTS_PER_MIB, "64 MiB": 64 * ELEMENTS_PER_MIB}
TARGET_SPEEDUPS = {"16 elements": 1.2, "1 MiB": 4, "64 MiB": 6}
TIMING = TimingConfig(0.4, 1.5, 0, 0)
ROUND_COUNT = 3
CONNECTION_COUNT, LOAD_SECONDS = 16, 2
BACKGROUND_LOAD_SECONDS = 5
API_KEY = secrets.token_urlsafe()

Call = Callable[[], Any]


def make_operands(element_count: int) -> tuple[Array, Array]:
    a, b = np.random.default_rng(element_count).standard_normal((2, element_count), np.float32)
    return a, b


def measure_best_ms(*calls: Call) -> list[float]:
    """Return the best median time of each of `calls`, over interleaved rounds."""
    rounds = [
        [measure_median_ms(partial(measure_elapsed_ms, call), TIMING) for call in calls]
        for _ in range(ROUND_COUNT)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]


def _make_infer_inputs(a: Array, b: Array, binary: bool) -> list[Any]:
    return [
        InferInput(name, x.shape, "FP32").set_data_from_numpy(x, binary)
        for name, x in (("x1", a), ("x2", b))
    ]


def infer_minimum(client: Any, a: Array, b: Array, binary: bool = True, **options: Any) -> Any:
    outputs = None if binary else [InferRequestedOutput("output0", binary_data=False)]
    result = client.infer("minimum", _make_infer_inputs(a, b, binary), outputs=outputs, **options)
    return result.as_numpy("output0")


def _format_row(
    workload_name: str, opserve_result: str, triton_result: str, ratio: float, target: float
) -> dict[str, str]:
    met = "yes" if ratio >= target else "no"
    cells = {
        "Work": workload_name,
        "opserve": opserve_result,
        "Triton": triton_result,
        "Over Triton": f"{ratio:.1f}x",
    }
    return cells | {"Target": f"{target}x", "Met": met}


def compare_with_triton(client: opserve.Client, address: str) -> Iterator[dict[str, str]]:
    """Yield table rows that compare `client` with the Triton server at `address`."""
    cases = [
        (f"{name}, SDK", element_count, True, TARGET_SPEEDUPS[name])
        for name, element_count in SIZES.items()
    ]
    with InferenceServerClient(address) as triton_client:
        for workload_name, element_count, binary, target in [
            *cases,
            ("JSON, 1 million floats", 10**6, False, 5),
        ]:
            a, b = make_operands(element_count)
            calls = (
                partial(client.options(binary=binary).run, "minimum", a, b),
                partial(infer_minimum, triton_client, a, b, binary),
            )
            for call in calls:
                np.testing.assert_array_equal(call(), np.minimum(a, b))
            opserve_result, triton_result = measure_best_ms(*calls)
            yield _format_row(
                workload_name,
                f"{opserve_result:.4g} ms",
                f"{triton_result:.4g} ms",
                triton_result / opserve_result,
                target,
            )
    body, header_length = InferenceServerClient.generate_request_body(
        _make_infer_inputs(*make_operands(16), True)
    )
    request = (
        f"POST /v2/models/minimum/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Authorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}\r\n"
        f"Inference-Header-Content-Length: {header_length}\r\n\r\n"
    ).encode() + body
    measure_rate = partial(
        load.measure_request_rate,
        request=request,
        connections=CONNECTION_COUNT,
        seconds=LOAD_SECONDS,
    )
    rounds = [
        (measure_rate(client.url.removeprefix("http://")), measure_rate(address))
        for _ in range(ROUND_COUNT)
    ]
    opserve_result, triton_result = map(max, zip(*rounds, strict=True))
    workload_name = f"16 elements, {CONNECTION_COUNT} connections"
    yield _format_row(
        workload_name,
        f"{opserve_result:,.0f} a second",
        f"{triton_result:,.0f} a second",
        opserve_result / triton_result,
        2,
    )


def compare_with_tcp() -> str:
    """Compare a large call with raw TCP. A new service isolates the memory that the call uses."""
    a, b = make_operands(SIZES["64 MiB"])
    existing_processes = set(psutil.Process().children(True))
    with opserve.local() as client:
        processes = set(psutil.Process().children(True)) - existing_processes
        client.run("minimum", a[:ELEMENTS_PER_MIB], b[:ELEMENTS_PER_MIB])
        initial_pss_bytes = sum(process.memory_full_info().pss for process in processes)
        with load.start_tcp_baseline(a, b) as tcp_call:
            opserve_ms, tcp_ms = measure_best_ms(partial(client.run, "minimum", a, b), tcp_call)
        # The service keeps the pages that it has touched, so this is also their peak.
        growth_bytes = (
            sum(process.memory_full_info().pss for process in processes) - initial_pss_bytes
        )
    return (
        f"A 64 MiB call takes {opserve_ms / tcp_ms:.2f}x as long as raw TCP (target: 1.5x). "
        f"The service grows by {growth_bytes / (3 * a.nbytes):.2f}x the payload (target: 1.3x)."
    )


def _run_long_kernel(client: opserve.Client) -> None:
    points = client.options(keep=True).run("ones", shape=[4096, 8192], dtype="float32")
    with contextlib.suppress(opserve.DeadlineError):
        client.options(timeout=BACKGROUND_LOAD_SECONDS, keep=True).run(
            "cdist", points, points, p=2.7
        )


def _compile_new_kernels(client: opserve.Client) -> None:
    ops = np.random.default_rng().choice(["sin", "exp", "erf"], 12)
    nodes = [{"op": op, "inputs": [f"v{i}"], "outputs": [f"v{i + 1}"]} for i, op in enumerate(ops)]
    client.grad({"inputs": ["v0"], "nodes": nodes, "outputs": ["v12"]}, np.ones(16, np.float32))


def _send_large_json(client: opserve.Client) -> None:
    client.options(binary=False).run("negative", make_operands(3_000_000)[0])


def _run_background_load(
    send_request: Callable[[opserve.Client], None], url: str, key: str
) -> None:
    end = time.monotonic() + BACKGROUND_LOAD_SECONDS
    with opserve.Client(url, api_key=key) as client:
        while time.monotonic() < end:
            send_request(client)


def measure_latency_under_load(client: opserve.Client) -> Iterator[dict[str, str]]:
    """Yield the latency of a small call while another process sends each kind of heavy request."""
    small_call = partial(client.run, "minimum", *make_operands(16))
    loads = {
        "A long kernel": _run_long_kernel,
        "Compiling": _compile_new_kernels,
        "60 MB of JSON": _send_large_json,
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(make_operands, 1).result()
        for name, send_request in loads.items():
            latencies_ms = []
            future = pool.submit(_run_background_load, send_request, client.url, API_KEY)
            while not future.done():
                latencies_ms.append(measure_elapsed_ms(small_call))
                time.sleep(0.002)
            future.result()
            p99, max_ms = float(np.percentile(latencies_ms, 99)), max(latencies_ms)
            cells = {"Beside": name, "p99 of a small call, ms": f"{p99:.1f}"}
            yield cells | {
                "Longest, ms": f"{max_ms:.0f}",
                "Under 20 ms": "yes" if p99 < 20 else "no",
            }


def measure_interfaces(client: opserve.Client, directory: Path) -> Iterator[dict[str, str]]:
    """Yield the time of a call through each interface. Input files are written to `directory`."""
    headers = {"authorization": f"Bearer {API_KEY}"}
    async_client = opserve.AsyncClient(client.url, api_key=API_KEY)

    def post_form(a: Array, b: Array) -> None:
        file_arguments = [f"-Finputs=@{path}" for path in save_operands(a, b)[:2]]
        header_arguments = [
            f"-HAuthorization: Bearer {API_KEY}",
            "-HAccept: application/octet-stream",
        ]
        url = f"{client.url}/v1/ops/minimum"
        command = ["curl", "-sf", "--noproxy", "*", *header_arguments, *file_arguments, url]
        subprocess.run([*command, "-o", os.devnull], check=True)

    def save_operands(a: Array, b: Array) -> list[str]:
        paths = [str(directory / f"{name}{a.size}.npy") for name in "aby"]
        if not Path(paths[0]).exists():
            np.save(paths[0], a)
            np.save(paths[1], b)
        return paths

    def run_cli(a: Array, b: Array) -> None:
        paths = save_operands(a, b)
        arguments = ["run", "minimum", *paths[:2], "-o", paths[2], "--url", client.url]
        environment = {**os.environ, "OPSERVE_API_KEY": API_KEY}
        subprocess.run(
            [sys.executable, "-m", "opserve", *arguments],
            check=True,
            capture_output=True,
            env=environment,
        )

    with (
        asyncio.Runner() as runner,
        InferenceServerClient(client.url.removeprefix("http://")) as v2_client,
    ):
        interfaces: dict[str, Callable[[Array, Array], Any]] = {
            "`Client`": partial(client.run, "minimum"),
            "`AsyncClient`": lambda a, b: runner.get_loop().run_until_complete(
                async_client.run("minimum", a, b)
            ),
            "`opserve.minimum(a, b).numpy()`": lambda a, b: opserve.minimum(a, b).numpy(),
            "`/v2`, by tritonclient": partial(infer_minimum, v2_client, headers=headers),
            "Multipart, by curl": post_form,
            "`opserve run --url`": run_cli,
        }
        for name, interface in interfaces.items():
            times = {
                size: measure_median_ms(
                    partial(measure_elapsed_ms, partial(interface, *make_operands(n))), TIMING
                )
                for size, n in SIZES.items()
            }
            yield {"Interface": name} | {f"{size}, ms": f"{ms:.4g}" for size, ms in times.items()}


def measure_startup() -> str:
    code = "import numpy, time; t = time.time(); import opserve; print(time.time() - t)"
    import_seconds = [
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    ]
    startup_seconds = []
    for _ in range(5):
        start = time.perf_counter()
        with opserve.local():
            startup_seconds.append(time.perf_counter() - start)
    return (
        f"`import opserve` takes {np.median(import_seconds):.2f} s beyond NumPy (target: 0.15 s), "
        f"and `opserve.local()` {np.median(startup_seconds):.2f} s (target: 1.5 s)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="a virtual environment with nvidia-pytriton")
    environment = parser.parse_args().triton
    with opserve.local(api_key=API_KEY) as client, tempfile.TemporaryDirectory() as directory:
        with triton_server.start_triton(environment) as address:
            print(
                report.format_markdown_table(list(compare_with_triton(client, address))),
                end="\n\n",
                flush=True,
            )
        print(
            report.format_markdown_table(list(measure_latency_under_load(client))),
            end="\n\n",
            flush=True,
        )
        print(
            report.format_markdown_table(list(measure_interfaces(client, Path(directory)))),
            end="\n\n",
            flush=True,
        )
    print(compare_with_tcp(), measure_startup(), sep="\n\n")


if __name__ == "__main__":
    main()
