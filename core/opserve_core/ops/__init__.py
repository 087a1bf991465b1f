"""The public ops. Each is a typed, documented function that builds a graph of primitives."""

from opserve_core.ops import (  # noqa: F401 (importing a module registers its ops)
    activations,
    arithmetic,
    bitwise,
    comparison,
    concatenation,
    contraction,
    creation,
    cumulative,
    distance,
    floating_point,
    indexing,
    manipulation,
    normalization,
    padding,
    reductions,
    sets,
    sorting,
    subscripts,
    transcendental,
)
from opserve_core.ops.registry import OPS, Op, lookup_op

__all__ = ["OPS", "Op", "lookup_op"]
