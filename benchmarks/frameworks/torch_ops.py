"""opserve's ops in PyTorch."""

from typing import Any

import torch
from torch.nn import functional

from benchmarks.workloads.library import Library, Tensor, Tensors, to_slices


def _setitem(x: Tensor, value: Tensor, key: Any) -> Tensor:
    y = x.clone()
    y[to_slices(key)] = value
    return y


def _unique_all(x: Tensor) -> Tensors:
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    positions = torch.arange(x.numel())
    first_indices = torch.full_like(counts, x.numel()).scatter_reduce_(
        0, inverse.ravel(), positions, "amin"
    )
    return values, first_indices, inverse, counts


def _segment_sum(x: Tensor, labels: Tensor, segment_count: int) -> Tensor:
    return x.new_zeros(segment_count, x.shape[1]).index_add_(0, labels, x)


_FUNCTIONAL = ("cross_entropy", "gelu", "leaky_relu", "one_hot", "pdist", "silu", "softplus")

LIBRARY = Library(
    torch,
    {
        **{name: getattr(functional, name) for name in _FUNCTIONAL},
        "argsort": lambda x: torch.argsort(x, stable=True),
        "astype": lambda x, dtype: x.to(dtype),
        "bitwise_invert": torch.bitwise_not,
        "broadcast_arrays": torch.broadcast_tensors,
        "cummax": lambda x, axis: torch.cummax(x, axis),
        "equal": torch.eq,
        "expand_dims": lambda x, axis: x.unsqueeze(axis),
        "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        "log_softmax": lambda x: torch.log_softmax(x, -1),
        "logcumsumexp": lambda x: torch.logcumsumexp(x, -1),
        "logsumexp": lambda x: torch.logsumexp(x, -1),
        "nonzero": lambda x: torch.nonzero(x, as_tuple=True),
        "permute_dims": lambda x, axes: x.permute(axes),
        "repeat": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
        "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 2**-23),
        "running_max": lambda x: torch.cummax(x, -1)[0],
        "scatter_add": lambda x, indices, updates, axis: x.scatter_add(axis, indices, updates),
        "segment_sum": _segment_sum,
        "setitem": _setitem,
        "softmax": lambda x, axis: torch.softmax(x, axis),
        "sort": lambda x: torch.sort(x, stable=True)[0],
        "std": lambda x, axis: x.std(axis, correction=0),
        "take": lambda x, indices, axis: x.index_select(axis, indices),
        "take_along_axis": lambda x, indices, axis: x.gather(axis, indices),
        "unique_all": _unique_all,
        "unique_counts": lambda x: torch.unique(x, return_counts=True),
        "unique_inverse": lambda x: torch.unique(x, return_inverse=True),
        "unique_values": torch.unique,
        "unstack": lambda x, axis: x.unbind(axis),
        "var": lambda x, axis: x.var(axis, correction=0),
        "vecdot": torch.linalg.vecdot,
    },
)
