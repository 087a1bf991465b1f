"""The higher-order ops: transforms that a graph applies by name to a subgraph."""

from collections.abc import Sequence

from opserve_core.ir.function import GraphBuilder
from opserve_core.ir.node import Node
from opserve_core.transforms.batching import VmapObserver
from opserve_core.transforms.call import Call, Kind, VmapLevel

TRANSFORM_NAMES = ("grad", "value_and_grad", "jvp", "vmap")


def apply_transform(
    name: str,
    function: GraphBuilder,
    arity: int,
    operands: Sequence[Node],
    vmap_observer: VmapObserver | None = None,
    *,
    wrt: Sequence[int] | None = None,
    aux: int = 0,
    in_axes: int | tuple[int | None, ...] = 0,
    out_axes: int | tuple[int, ...] = 0,
) -> list[Node]:
    """Apply the transform `name` to `function`, and return the outputs on `operands`.

    The first `arity` operands are the inputs of `function`, and any others are cotangents or
    tangents. `wrt`, `aux`, `in_axes` and `out_axes` are the attrs of the graph's node. A vmap
    is reported to `vmap_observer`.
    """
    inputs, seeds = operands[:arity], operands[arity:]
    if name == "vmap":
        levels = [VmapLevel(in_axes, out_axes)]
        return Call(
            function, inputs, vmap_levels=levels, vmap_observer=vmap_observer
        ).build_outputs()
    return Call(function, inputs, Kind(name), wrt, seeds or None, aux_count=aux).build_outputs()
