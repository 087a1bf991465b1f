"""The NumPy references that the closed-form gradients also use, each named after its op.

Every other reference is defined next to its row in the table.
"""

import numpy as np


def sum_to(x, shape):
    """Sum `x` over the axes along which `shape` was broadcast."""
    aligned_shape = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, length in enumerate(aligned_shape) if length == 1)
    # NumPy sums along an outer axis sequentially, which is too inaccurate for a float64 reference.
    return np.reshape(x.sum(axes, np.longdouble).astype(x.dtype), shape)


def minimum(a, b):
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def maximum(a, b):
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def cummin(x, axis=0):
    return _scan_extremum(np.minimum, x, axis)


def cummax(x, axis=0):
    return _scan_extremum(np.maximum, x, axis)


def _scan_extremum(extremum, x, axis):
    x = np.moveaxis(x, axis, -1)
    is_extremum = (x == extremum.accumulate(x, axis=-1)) | np.isnan(x)
    indices = np.maximum.accumulate(
        np.where(is_extremum, np.arange(x.shape[-1], dtype=np.int64), 0), axis=-1
    )
    return np.moveaxis(np.take_along_axis(x, indices, -1), -1, axis), np.moveaxis(indices, -1, axis)


def pad(x, paddings, mode="constant", value=0):
    if x.ndim == 0:
        return x
    widths = np.maximum(paddings, 0)
    if mode == "wrap":
        return np.pad(_crop(x, paddings), widths, mode)
    fill = {"constant_values": np.array(value, x.dtype)} if mode == "constant" else {}
    return _crop(np.pad(x, widths, mode, **fill), paddings)


def _crop(x, paddings):
    slices = [
        slice(max(-before, 0), n + min(after, 0))
        for n, (before, after) in zip(x.shape, paddings, strict=True)
    ]
    return x[tuple(slices)]


def cdist(x1, x2, p=2):
    differences = _compute_absolute_difference(x1[..., :, None, :], x2[..., None, :, :])
    if p == 0:
        return np.sign(differences).sum(-1)
    max_difference = differences.max(-1, initial=0)
    if p == np.inf:
        return max_difference
    # After scaling by the largest difference, no significant power overflows or underflows.
    scale = np.where(np.isfinite(max_difference) & (max_difference > 0), max_difference, 1)
    return scale * ((differences / scale[..., None]) ** p).sum(-1) ** (1 / p)


def _compute_absolute_difference(a, b):
    if a.dtype.kind == "f":
        return np.abs(a - b)
    # The distance between any two integers of one dtype fits uint64.
    high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
    return (high - low).astype(np.float64)


def cdist_grad(grad, x1, x2, dist, p=2):
    differences, dist = x1[..., :, None, :] - x2[..., None, :, :], dist[..., None]
    if p == np.inf:
        is_tied = np.abs(differences) == dist
        derivatives = is_tied / np.maximum(is_tied.sum(-1, keepdims=True), 1)
    else:
        derivatives = (np.abs(differences) / dist) ** (p - 1)
    is_skipped = (differences == 0) | (dist == 0) | (p == 0)
    terms = np.where(is_skipped, 0, grad[..., None] * np.sign(differences) * derivatives)
    return sum_to(terms.sum(-2), x1.shape)
