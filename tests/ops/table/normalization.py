"""Softmax, normalization layers and cross-entropy."""

from math import inf

import numpy as np

from tests.ops.support.comparison import SUM
from tests.ops.support.dtypes import ALL, F32, FLOATS, is_floating
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample, make_indices, make_mask
from tests.ops.table.common import (
    AXIS_ERRORS,
    REDUCTION_ERRORS,
    as_axes,
    compute_sum,
    widen_to_float64,
    with_float64_inputs,
)

SOFTMAX = (Sample((3, 19)), Sample((4, 3, 5), axis=[0, -1]), Sample((0, 3)), Sample((3, 0)))
LOGSUMEXP = (*SOFTMAX[:3], Sample((3, 4), axis=None, keepdims=True))
LAYER_NORM = (
    Sample((3, 19), (19,), (19,)),
    Sample((2, 3, 4), (3, 1), axis=[1, 2], eps=0.5, given=["bias"]),
    Sample((4, 3), axis=0, weight=2),
    *SOFTMAX[2:],
)
RMS_NORM = (
    Sample((3, 19), (19,), eps=1e-6),
    Sample((2, 3, 4), axis=[0, 2], eps=0.5),
    Sample((0, 3), eps=1),
    Sample((3, 0), (0,), eps=1),
)
NORM_ERRORS = (*AXIS_ERRORS, ErrorCase("weight", (3,), (2, 3)), ErrorCase("eps", (3,), eps=-1))
CROSS_ENTROPY = (
    Sample((3, 19), make_indices(19, 3), reduction="none"),
    Sample((2, 5, 3), make_indices(5, 2, 3), axis=1),
    Sample((3, 5), (3, 5), reduction="sum"),
    Sample((5,), make_indices(5)),
    Sample((0, 5), make_indices(5, 0), reduction="sum"),
)
CROSS_ENTROPY_ERRORS = (
    ErrorCase("(4,)", (3, 5), make_indices(5, 4)),
    ErrorCase("(3, 5)", np.ones((3, 5), F32), np.ones(3, F32)),
    ErrorCase("integers", (3, 5), make_mask(3)),
    ErrorCase("reduction", (3, 5), make_indices(5, 3), reduction="max"),
)


def _log_softmax(x, axis=-1):
    x = x - x.max(as_axes(axis), keepdims=True, initial=-inf)
    return x - np.log(compute_sum(np.exp(x), axis, keepdims=True))


def _softmax(x, axis=-1):
    return np.exp(_log_softmax(x, axis))


def _logsumexp(x, axis=-1, keepdims=False):
    return np.logaddexp.reduce(x, as_axes(axis), keepdims=keepdims)


def _compute_mean(x, axis):
    return compute_sum(x, axis, keepdims=True) / compute_sum(np.ones(x.shape), axis, keepdims=True)


def _rms_norm(x, weight=1, *, eps, axis=-1):
    return x / np.sqrt(_compute_mean(x * x, axis) + eps) * weight


def _layer_norm(x, *parameters, given=("weight", "bias"), axis=-1, eps=1e-5, **attrs):
    attrs |= zip(given, parameters, strict=False)
    scaled = _rms_norm(x - _compute_mean(x, axis), attrs.get("weight", 1), eps=eps, axis=axis)
    return scaled + attrs.get("bias", 0)


def _cross_entropy(logits, targets, axis=-1, reduction="mean"):
    log_probabilities = _log_softmax(widen_to_float64(logits), axis)
    if is_floating(targets):
        losses = -(targets * log_probabilities).sum(axis)
    else:
        losses = -np.take_along_axis(
            log_probabilities, np.expand_dims(targets, axis), axis
        ).squeeze(axis)
    return losses if reduction == "none" else getattr(np, reduction)(losses)


ROWS = (
    Op("softmax", ALL, SOFTMAX, with_float64_inputs(_softmax), REDUCTION_ERRORS, SUM),
    Op("log_softmax", ALL, SOFTMAX, with_float64_inputs(_log_softmax), REDUCTION_ERRORS, SUM),
    Op("logsumexp", ALL, LOGSUMEXP, with_float64_inputs(_logsumexp), REDUCTION_ERRORS, SUM),
    Op(
        "layer_norm",
        ALL,
        LAYER_NORM,
        with_float64_inputs(_layer_norm),
        NORM_ERRORS,
        SUM,
        arity=(1, 3),
    ),
    Op("rms_norm", ALL, RMS_NORM, with_float64_inputs(_rms_norm), NORM_ERRORS, SUM, arity=(1, 2)),
    Op(
        "cross_entropy",
        FLOATS,
        CROSS_ENTROPY,
        _cross_entropy,
        CROSS_ENTROPY_ERRORS,
        SUM,
        selector_indices=(1,),
    ),
)
