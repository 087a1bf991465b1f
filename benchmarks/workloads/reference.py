"""Adapts the tests' NumPy references of the main kernels to the sizes that are benchmarked."""

from collections.abc import Iterator

import numpy as np

from benchmarks.workloads.workload import Array, Arrays, Workload
from tests.ops.support import references
from tests.ops.support.reference_gradients import compute_expected_gradients

FORWARD_OPS = ("cummin", "pad", "cdist")
GRADIENT_OPS = ("minimum", "cummin", "pad", "cdist")
# A cdist reference holds several arrays of pairwise differences. This many elements fit the cache.
_BLOCK_ELEMENTS = 1 << 17


def compute_forward(workload: Workload, inputs: Arrays) -> Arrays:
    """Return the outputs of `workload`, whose op is in `FORWARD_OPS`, for `inputs`."""
    if workload.op != "cdist":
        outputs = getattr(references, workload.op)(*inputs, **workload.attrs)
        return outputs if isinstance(outputs, tuple) else (outputs,)
    a, b = inputs
    blocks = [references.cdist(a[..., rows, :], b, **workload.attrs) for rows in _split_rows(a, b)]
    return (np.concat(blocks, axis=-2),)


def compute_gradient(workload: Workload, inputs: Arrays, sens: Array) -> Arrays:
    """Return the gradients of `workload`, whose op is in `GRADIENT_OPS`, for cotangent `sens`."""
    if workload.op != "cdist":
        return tuple(compute_expected_gradients(workload.op, inputs, sens, **workload.attrs))
    a, b = inputs
    da, db = np.empty_like(a), np.zeros_like(b)
    for rows in _split_rows(a, b):
        da[..., rows, :], db_block = compute_expected_gradients(
            "cdist", (a[..., rows, :], b), sens[..., rows, :], **workload.attrs
        )
        db += db_block
    return da, db


def _split_rows(a: Array, b: Array) -> Iterator[slice]:
    """Yield slices of the rows of `a` whose differences with `b` fill about one block."""
    row_count = max(_BLOCK_ELEMENTS // b.size, 1)
    return (slice(start, start + row_count) for start in range(0, a.shape[-2], row_count))
