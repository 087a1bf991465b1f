"""Lowering: gives each stored tensor a buffer, and turns each fusion group into plan steps."""

from collections.abc import Mapping, Sequence

from opserve_core.ir.budget import iterate_with_budget
from opserve_core.ir.function import Function
from opserve_core.ir.node import Node
from opserve_kernels.compiler.fusion_group import FusionGroup
from opserve_kernels.compiler.loop_builder import LoweringContext
from opserve_kernels.compiler.lower_fallback import share_fallback_buffers
from opserve_kernels.compiler.rules import get_emitter, lower_group
from opserve_kernels.cost_model import DeviceModel
from opserve_kernels.loop_ir.loops import Buffer
from opserve_kernels.loop_ir.plan import Region


def assign_buffers(function: Function, groups: Sequence[FusionGroup]) -> dict[Node, Buffer]:
    """Return a buffer for each parameter and result of `function`, and each stored root."""
    stored_roots = (root for group in groups for root in group.stored_roots)
    nodes = (*function.parameters, *function.results, *stored_roots)
    buffers = {node: Buffer(node.type.nbytes) for node in iterate_with_budget(nodes)}
    share_fallback_buffers(groups, buffers)
    return buffers


def lower_groups(
    function: Function,
    groups: Sequence[FusionGroup],
    buffers: Mapping[Node, Buffer],
    device: DeviceModel,
) -> dict[FusionGroup, Region]:
    """Return the steps of each of `groups`, in order. Each loads what earlier groups stored."""
    stored_nodes = set(function.parameters)
    context = LoweringContext(device, buffers, stored_nodes, get_emitter)
    group_steps = {}
    for group in iterate_with_budget(groups):
        group_steps[group] = lower_group(context, group)
        stored_nodes.update(group.stored_roots)
    return group_steps
