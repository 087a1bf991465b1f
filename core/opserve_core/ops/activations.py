"""Elementwise activation functions for neural networks."""

from typing import Literal

from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import transcendental
from opserve_core.primitives.constants import WeakScalar
from opserve_core.primitives.elementwise import (
    convert,
    less,
    less_equal,
    multiply,
    select_branch,
    where,
)
from opserve_core.primitives.promotion import apply_floating, as_tensor
from opserve_core.primitives.validation import check_numeric


@op
def relu(x: Node, /) -> Node:
    """Return `x` where it is positive or NaN, and 0 elsewhere. The derivative at 0 is 0.

    >>> relu([-1.0, 2.0])
    [0.0, 2.0]
    """
    x = convert(x, check_numeric(x.dtype))
    return select_branch(less_equal(x, 0), 0, x)


@op
def leaky_relu(x: Node, /, negative_slope: float = 0.01) -> Node:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere.

    >>> leaky_relu([-1.0, 2.0], negative_slope=0.1)
    [-0.1, 2.0]
    """
    return apply_floating(
        lambda x, slope: where(less(0, x), x, multiply(x, slope)),
        as_tensor(x),
        WeakScalar(negative_slope)(),
    )


@op
def sigmoid(x: Node, /) -> Node:
    """Return `1 / (1 + exp(-x))`.

    >>> sigmoid([0.0, 2.0])
    [0.5, 0.8808]
    """
    return apply_floating(transcendental.sigmoid, x)


@op
def silu(x: Node, /) -> Node:
    """Return `x * sigmoid(x)`.

    >>> silu([-1.0, 2.0])
    [-0.2689, 1.762]
    """
    return apply_floating(transcendental.silu, x)


@op
def softplus(x: Node, /) -> Node:
    """Return `log(1 + exp(x))`, without intermediate overflow.

    >>> softplus([0.0, 1000.0])
    [0.6931, 1000.0]
    """
    return apply_floating(transcendental.softplus, x)


@op
def gelu(x: Node, /, approximate: Literal["none", "tanh"] = "none") -> Node:
    """Return `x * cdf(x)`, where `cdf` is the standard normal distribution function.

    With `approximate="tanh"`, `cdf(x)` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.

    >>> gelu([-1.0, 2.0])
    [-0.1587, 1.954]
    """
    return apply_floating(
        transcendental.gelu if approximate == "none" else transcendental.tanh_gelu, x
    )
