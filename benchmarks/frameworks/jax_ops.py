"""opserve's ops in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from benchmarks.workloads import formulas
from benchmarks.workloads.library import Library, Tensor, Tensors, to_slices

# The sizes of their outputs depend on the data.
NOT_JITTABLE = ("nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values")


def _topk(x: Tensor, k: int, largest: bool = True) -> Tensors:
    values, indices = lax.top_k(x if largest else -x, k)
    return values if largest else -values, indices


def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    coordinates: list[Any] = list(jnp.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return x.at[tuple(coordinates)].add(updates)


def _pdist(x: Tensor) -> Tensor:
    pairs = np.ravel_multi_index(np.triu_indices(len(x), 1), (len(x), len(x)))
    return jnp.sqrt(formulas.squared_distances(x, x).ravel()[pairs.astype(np.int32)])


def _rms_norm(x: Tensor, weight: Tensor, eps: float = 2**-23) -> Tensor:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return (nn.logsumexp(logits, -1) - logits[jnp.arange(len(targets)), targets]).mean()


LIBRARY = Library(
    jnp,
    {
        **{
            name: getattr(nn, name)
            for name in ("leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax")
        },
        "astype": lambda x, dtype: x.astype(dtype),
        "cross_entropy": _cross_entropy,
        "erf": lax.erf,
        "gelu": lambda x: nn.gelu(x, approximate=False),
        "isin": lambda a, b: jnp.isin(a, b, method="binary_search"),
        "layer_norm": lambda x, w, b: _rms_norm(x - x.mean(-1, keepdims=True), w, 1e-5) + b,
        "logcumsumexp": lambda x: lax.cumlogsumexp(x, x.ndim - 1),
        "logsumexp": lambda x: nn.logsumexp(x, -1),
        "nextafter": lambda a, b: (
            jnp.nextafter(*lax.stop_gradient((a, b))) + (a - lax.stop_gradient(a))
        ),
        "one_hot": lambda indices, num_classes: nn.one_hot(indices, num_classes, dtype=jnp.int64),
        "pdist": _pdist,
        "rms_norm": _rms_norm,
        "rsqrt": lax.rsqrt,
        "running_max": lambda x: lax.cummax(x, x.ndim - 1),
        "scatter_add": _scatter_add,
        "segment_sum": jax.ops.segment_sum,
        "setitem": lambda x, value, key: x.at[to_slices(key)].set(value),
        "softplus": nn.softplus,
        "topk": _topk,
    },
)
