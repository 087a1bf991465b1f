"""Whole programs as a user of opserve writes them."""

from collections.abc import Callable, Mapping
from typing import Any

import opserve
from opserve import Tensor

Tensors = tuple[Tensor, ...]


def _kmeans(points: Tensor, centers: Tensor) -> Tensors:
    labels = opserve.argmin(opserve.cdist(points, centers), axis=1, keepdims=True)
    sums = opserve.scatter_add(opserve.zeros_like(centers), labels, points, axis=0)
    counts = opserve.scatter_add(opserve.zeros_like(centers[:, :1]), labels, 1.0, axis=0)
    return (sums / opserve.maximum(counts, 1),)


def _nearest_neighbors(queries: Tensor, points: Tensor, *, k: int) -> Tensors:
    return tuple(opserve.topk(opserve.cdist(queries, points), k, largest=False))


def _chamfer(a: Tensor, b: Tensor) -> Tensors:
    def loss(a: Tensor, b: Tensor) -> Tensor:
        distances = opserve.cdist(a, b)
        return distances.min(axis=1).mean() + distances.min(axis=0).mean()

    value, gradients = opserve.value_and_grad(loss, (0, 1))(a, b)
    return value, *gradients


def _drawdown(returns: Tensor) -> Tensors:
    """Return the drawdown of prices whose logarithmic returns are `returns`."""
    log_prices = opserve.cumulative_sum(returns, axis=-1)
    peak, _ = opserve.cummax(log_prices, axis=-1)
    return (1 - opserve.exp(log_prices - peak),)


def _mlp(x: Tensor, labels: Tensor, *weights: Tensor, rate: float) -> Tensors:
    def loss(w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        return opserve.cross_entropy(opserve.relu(x @ w1 + b1) @ w2 + b2, labels)

    value, gradients = opserve.value_and_grad(loss, (0, 1, 2, 3))(*weights)
    return value, *(w - rate * g for w, g in zip(weights, gradients, strict=True))


PROGRAMS: dict[str, Callable[..., Tensors]] = {
    "k-means step": _kmeans,
    "nearest neighbors": _nearest_neighbors,
    "Chamfer loss and gradients": _chamfer,
    "running drawdown": _drawdown,
    "MLP training step": _mlp,
}
GRAPHS: dict[str, Mapping[str, Any]] = {
    "minimum chain": {
        "inputs": ["a", "row", "b", "g"],
        "nodes": [
            {"op": "add", "inputs": ["a", "row"], "outputs": ["shifted"]},
            {"op": "minimum", "inputs": ["shifted", "b"], "outputs": ["low"]},
            {"op": "multiply", "inputs": ["low", "g"], "outputs": ["weighted"]},
            {"op": "sum", "inputs": ["weighted"], "attrs": {"axis": 1}, "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }
}
