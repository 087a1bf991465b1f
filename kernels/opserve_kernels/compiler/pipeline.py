"""The compiler's entry point: the ordered, named passes that turn a function into a plan."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from opserve_core.ir.function import Function
from opserve_core.ir.node import Node
from opserve_core.ir.verifier import GraphVerificationError, verify_function
from opserve_kernels.compiler import simplify
from opserve_kernels.compiler.fusion import fuse_nodes
from opserve_kernels.compiler.fusion_group import FusionGroup
from opserve_kernels.compiler.lower_fallback import build_conditional_steps
from opserve_kernels.compiler.lowering import assign_buffers, lower_groups
from opserve_kernels.cost_model import DeviceModel
from opserve_kernels.loop_ir.loops import Buffer
from opserve_kernels.loop_ir.plan import Plan, Region
from opserve_kernels.loop_ir.verifier import verify_plan


@dataclass
class Compilation:
    """The state that the passes update. The fields are in the order in which they are set."""

    device: DeviceModel
    function: Function
    materialized: Set[Node] = frozenset()
    groups: Sequence[FusionGroup] = ()
    buffers: Mapping[Node, Buffer] = field(default_factory=dict)
    group_steps: Mapping[FusionGroup, Region] = field(default_factory=dict)
    steps: Region = ()


def _simplify_primitives(state: Compilation) -> None:
    state.function = simplify.simplify_primitives(state.function)


def _decompose_primitives(state: Compilation) -> None:
    state.function = simplify.decompose_primitives(state.function)


def _eliminate_common_subexpressions(state: Compilation) -> None:
    state.function, state.materialized = simplify.eliminate_common_subexpressions(state.function)


def _separate_results(state: Compilation) -> None:
    state.function = simplify.separate_results(state.function)


def _fuse_nodes(state: Compilation) -> None:
    nonempty_results = [node for node in state.function.results if node.size]
    state.groups = fuse_nodes(nonempty_results, state.materialized, state.device)


def _assign_buffers(state: Compilation) -> None:
    state.buffers = assign_buffers(state.function, state.groups)


def _lower_groups(state: Compilation) -> None:
    state.group_steps = lower_groups(state.function, state.groups, state.buffers, state.device)


def _lower_fallbacks(state: Compilation) -> None:
    state.steps = build_conditional_steps(state.group_steps, state.buffers)


PASSES: Mapping[str, Callable[[Compilation], None]] = {
    "simplify": _simplify_primitives,
    "decompose": _decompose_primitives,
    "cse": _eliminate_common_subexpressions,
    "separate_results": _separate_results,
    "fuse": _fuse_nodes,
    "assign_buffers": _assign_buffers,
    "lower": _lower_groups,
    "lower_fallbacks": _lower_fallbacks,
}


def compile_graph(function: Function, device: DeviceModel, *, verify: bool = False) -> Plan:
    """Return the plan that computes `function` on `device`.

    Each result has a buffer of its own, and no parameter's buffer is written. With `verify`, check
    the function before and after every pass, and then the plan.
    """
    state = Compilation(device, function)
    if verify:
        verify_function(function)
    for name, run_pass in PASSES.items():
        run_pass(state)
        if verify:
            _verify_pass(name, state)
    plan = Plan(
        inputs=tuple(state.buffers[node] for node in state.function.parameters),
        outputs=tuple(state.buffers[node] for node in state.function.results),
        output_types=tuple(node.type for node in function.results),
        steps=state.steps,
    )
    if verify:
        verify_plan(plan)
    return plan


def _verify_pass(name: str, state: Compilation) -> None:
    try:
        verify_function(state.function)
    except GraphVerificationError as error:
        raise GraphVerificationError(f"after the pass {name!r}: {error}") from None
