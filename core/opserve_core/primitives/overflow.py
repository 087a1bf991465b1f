"""The fallback path of linear functions whose partial sums can overflow."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import NanFallback
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import is_finite, multiply, where


def guard_linear_overflow(
    function: Callable[..., Node], operands: Sequence[Node], growth_bits: int
) -> Node:
    """Return `function(*operands)`, with non-finite results recomputed from scaled-down operands.

    `function` and `growth_bits` are as for `compute_rescaled`. The result is not differentiable.
    """
    fallback = compute_rescaled(function, operands, growth_bits)
    return NanFallback()(mask_nonfinite(function(*operands)), fallback)


def mask_nonfinite(x: Node) -> Node:
    """Return `x`, with NaN for each infinity, so that `NanFallback` recomputes it."""
    return where(is_finite(x), x, math.nan)


def compute_rescaled(
    function: Callable[..., Node], operands: Sequence[Node], growth_bits: int
) -> Node:
    """Return `function(*operands)`, computed from operands that are scaled down by a power of two.

    `function` is linear, and its intermediate values are at most `2 ** growth_bits` times the
    largest element of `operands`.
    """
    scale = 2.0 ** min(growth_bits, np.finfo(operands[0].dtype.numpy).maxexp - 2)
    result = function(*(multiply(x, full_like(x, 1 / scale)) for x in operands))
    return multiply(result, full_like(result, scale))
