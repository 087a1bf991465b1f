"""opserve's ops in NumPy, with SciPy for the functions that NumPy lacks."""

from functools import partial
from typing import Any

import numpy as np
from scipy import spatial, special  # type: ignore[import-untyped]

from benchmarks.workloads.library import Library, Tensor, Tensors, to_slices
from tests.ops.support import references


def _topk(x: Tensor, k: int, largest: bool = True) -> Tensors:
    keys = -x if largest else x
    indices = np.sort(np.argpartition(keys, k - 1)[..., :k])
    indices = np.take_along_axis(
        indices, np.argsort(np.take_along_axis(keys, indices, -1), stable=True), -1
    )
    return np.take_along_axis(x, indices, -1), indices


def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    coordinates: list[Any] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    y = x.flatten()
    np.add.at(y, np.ravel_multi_index(coordinates, x.shape).ravel(), updates.ravel())
    return y.reshape(x.shape)


def _setitem(x: Tensor, value: Tensor, key: Any) -> Tensor:
    y = x.copy()
    y[to_slices(key)] = value
    return y


def _one_hot(indices: Tensor, num_classes: int) -> Tensor:
    y = np.full((len(indices), num_classes), 0)
    y[np.arange(len(indices)), indices] = 1
    return y


def _rms_norm(x: Tensor, weight: Tensor, eps: float = 2**-23) -> Tensor:
    return x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps) * weight


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return (_logsumexp(logits) - logits[np.arange(len(targets)), targets]).mean()


def _logsumexp(x: Tensor) -> Tensor:
    row_max = x.max(-1)
    return np.log(np.exp(x - row_max[..., None]).sum(-1)) + row_max


def _segment_sum(x: Tensor, labels: Tensor, segment_count: int) -> Tensor:
    return np.stack([np.bincount(labels, column, segment_count) for column in x.T], 1)


def _cumulative_extremum(extremum: np.ufunc, x: Tensor, axis: int) -> Tensors:
    values = extremum.accumulate(x, axis)
    positions: Tensor = np.indices(x.shape, sparse=True)[axis]
    return values, np.maximum.accumulate(np.where((x == values) | np.isnan(x), positions, 0), axis)


LIBRARY = Library(
    np,
    {
        "argsort": lambda x: np.argsort(x, stable=True),
        "astype": lambda x, dtype: x.astype(dtype),
        "cross_entropy": _cross_entropy,
        "cummax": partial(_cumulative_extremum, np.maximum),
        "cummin": partial(_cumulative_extremum, np.minimum),
        "einsum": lambda *operands, subscripts: np.einsum(subscripts, *operands, optimize=True),
        "erf": special.erf,
        "gelu": lambda x: x * special.ndtr(x),
        "layer_norm": lambda x, w, b: _rms_norm(x - x.mean(-1, keepdims=True), w, 1e-5) + b,
        "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
        "log_softmax": lambda x: x - _logsumexp(x)[..., None],
        "logcumsumexp": lambda x: np.logaddexp.accumulate(x, -1),
        "logsumexp": _logsumexp,
        # In float32 for the reference too, whose step would otherwise be rounded away.
        "nextafter": lambda a, b: np.nextafter(a, b, dtype=np.float32),
        "one_hot": _one_hot,
        "pad": references.pad,
        "pdist": spatial.distance.pdist,
        "relu": lambda x: np.maximum(x, 0),
        "rms_norm": _rms_norm,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "running_max": lambda x: np.maximum.accumulate(x, -1),
        "scatter_add": _scatter_add,
        "segment_sum": _segment_sum,
        "setitem": _setitem,
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "silu": lambda x: x / (1 + np.exp(-x)),
        "softmax": lambda x, axis: special.softmax(x, axis),
        "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
        "sort": lambda x: np.sort(x, stable=True),
        "topk": _topk,
        "unique_counts": lambda x: np.unique(x, return_counts=True),
        "unique_values": np.unique,
    },
)
