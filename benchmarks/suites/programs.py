"""Time whole programs through the SDK: a training loop, a fused chain, and very long graphs."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import psutil

import opserve
from benchmarks.harness.implementation import measure_elapsed_ms
from benchmarks.harness.timing import measure_median_ms
from opserve import Tensor, nn
from opserve._transport.messages import Request, StreamingResponse

MIB = 1 << 20
STEPS, WARM_STEPS = 100, 5
WIDTH, BATCH = 512, 64
CHAIN_OPS, CHAIN_BYTES = 20, 32 * MIB
ROUNDS = 3
GRAPH_SIZES = (1_000, 10_000)


@dataclass(frozen=True)
class Row:
    program: str
    result: str
    target: str = ""


@dataclass
class Traffic:
    """Counts the bytes of headers and bodies in both directions, except for lease renewals."""

    request_count: int = 0
    nbytes: int = 0

    def record_request(self, request: Request, response: StreamingResponse) -> None:
        self.request_count += 1
        self.nbytes += request.content_length + response.received_bytes
        for headers in (request.headers, response.headers):
            self.nbytes += sum(len(f"{name}: {value}\r\n") for name, value in headers.items())


class Perceptron(nn.Cell):
    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.first, self.second = map(
            nn.Parameter, rng.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH**0.5
        )

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        error = opserve.maximum(x @ self.first, 0) @ self.second - y
        return (error * error).mean()


@contextlib.contextmanager
def start_cold_service() -> Iterator[opserve.Client]:
    """Start a service with an empty kernel cache, so that no result depends on an earlier one."""
    with tempfile.TemporaryDirectory() as cache, opserve.local(cache_dir=cache) as client:
        yield client


def get_service_rss_mib() -> float:
    """Return the total RSS of the API process and its workers. A shared page counts in each."""
    services = psutil.Process().children()
    workers = [worker for service in services for worker in service.children()]
    return sum(process.memory_info().rss for process in services + workers) / MIB


def measure_training() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with start_cold_service() as client:
        net = Perceptron(rng)
        weights = net.parameters()
        x, y = map(opserve.asarray, rng.standard_normal((2, BATCH, WIDTH), np.float32))

        @opserve.jit
        def step(x: Tensor, y: Tensor, rate: float) -> Any:
            loss, gradients = opserve.value_and_grad(net, None, weights)(x, y)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.assign(weight - rate * gradient)
            return loss

        losses = [step(x, y, 0.1).item() for _ in range(WARM_STEPS)]
        initial_rss_mib, traffic = get_service_rss_mib(), Traffic()
        client.state.response_hooks.append(traffic.record_request)
        times = [
            measure_elapsed_ms(lambda: losses.append(step(x, y, 0.1).item())) for _ in range(STEPS)
        ]
        final_rss_mib = get_service_rss_mib()
    size = sum(weight.size * weight.dtype.itemsize for weight in weights)
    yield Row(
        f"{STEPS} jitted training steps",
        f"{traffic.request_count} requests of {median(times):.1f} ms; "
        f"loss {losses[WARM_STEPS]:.2f} to {losses[-1]:.2f}",
        "One request a step",
    )
    yield Row(
        "On the wire, each step",
        f"{traffic.nbytes / STEPS:,.0f} bytes, against {size:,} of weights",
        "No weights",
    )
    yield Row(
        "The service's memory",
        f"{initial_rss_mib:.1f} MiB before, {final_rss_mib:.1f} MiB after",
        "Flat",
    )


def apply_op_chain(x: Tensor, length: int) -> Tensor:
    """Apply `length` elementwise ops to `x` in a seeded order, so that kernels do not repeat."""
    ops = (opserve.add, opserve.subtract, opserve.multiply, opserve.minimum, opserve.maximum)
    operands = (0.25, 0.125, 0.75, 2.0, -2.0)
    for choice in np.random.default_rng(0).integers(len(ops), size=length):
        x = ops[choice](x, operands[choice])
    return x


def measure_fusion() -> Iterator[Row]:
    with start_cold_service(), opserve.context(mode="eager"):
        x = opserve.asarray(np.random.default_rng(0).standard_normal(CHAIN_BYTES // 4, np.float32))
        calls = [
            functools.partial(function, x, CHAIN_OPS)
            for function in (apply_op_chain, opserve.jit(apply_op_chain))
        ]
        np.testing.assert_array_equal(calls[0](), calls[1]())
        rounds = [
            [measure_median_ms(functools.partial(measure_elapsed_ms, call)) for call in calls]
            for _ in range(ROUNDS)
        ]
    eager, fused = map(median, zip(*rounds, strict=True))
    yield Row(
        f"{CHAIN_OPS} elementwise ops on {CHAIN_BYTES // MIB} MiB",
        f"{fused:.1f} ms fused, {eager:.1f} ms eager: {eager / fused:.1f}x",
        "8x",
    )


def measure_long_graphs() -> Iterator[Row]:
    first_call_ms, warm_call_ms = [], []
    for size in GRAPH_SIZES:
        with start_cold_service():
            x = opserve.asarray(np.ones(1024, np.float32)) + 1  # the compiler's start is not timed
            measure_ms = functools.partial(
                measure_elapsed_ms, functools.partial(opserve.jit(apply_op_chain), x, size)
            )
            first_call_ms.append(measure_ms())
            warm_call_ms.append(measure_median_ms(measure_ms))
    small, large = GRAPH_SIZES
    for description, (small_ms, large_ms) in [
        ("first call (trace, compile)", first_call_ms),
        ("later calls", warm_call_ms),
    ]:
        yield Row(
            f"{small:,} and {large:,} nodes, {description}",
            f"{small_ms:,.1f} and {large_ms:,.1f} ms: {large_ms / small_ms:.1f}x",
            f"Linear: {large // small}x or less",
        )


def main() -> None:
    print("| Program | Result | Target |\n|---|---|---|")
    for benchmark in (measure_training, measure_fusion, measure_long_graphs):
        for row in benchmark():
            print(f"| {row.program} | {row.result} | {row.target} |", flush=True)


if __name__ == "__main__":
    main()
