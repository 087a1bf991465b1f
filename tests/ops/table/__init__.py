"""The op table, which parametrizes every generic test. Each op family has a module of rows."""

from tests.ops.table import (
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

_FAMILIES = (
    activations,
    arithmetic,
    bitwise,
    comparison,
    creation,
    cumulative,
    distance,
    transcendental,
    floating_point,
    indexing,
    concatenation,
    contraction,
    manipulation,
    normalization,
    padding,
    sets,
    sorting,
    reductions,
    subscripts,
)

OPS = tuple(op for family in _FAMILIES for op in family.ROWS)
OPS_BY_NAME = {op.name: op for op in OPS}
DIFFERENTIABLE = tuple(op for op in OPS if op.has_derivatives(op.samples[0]))
