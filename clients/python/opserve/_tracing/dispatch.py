"""Runs or records one op on nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve._tracing.graph import Invocation, TracedValueError, evaluate_operand
from opserve._tracing.storage import run_op
from opserve._tracing.trace import create_output_nodes, is_traced, run_or_record
from opserve._tracing.type_inference import infer_output_types
from opserve_core.ir.node import Node
from opserve_core.ops import Op
from opserve_core.primitives.dynamic_size import UnresolvedSize


def dispatch_op(op: Op, operands: Sequence[Node], attrs: Mapping[str, Any]) -> list[Node]:
    """Validate a call of `op` on `operands` and `attrs`, and return its output nodes."""
    try:
        output_types = infer_output_types(op, operands, attrs)
    except UnresolvedSize:
        pass
    else:
        return run_or_record(Invocation(op.name, attrs, output_types), operands)
    return _run_dynamic_size_op(op, operands, attrs)


def _run_dynamic_size_op(op: Op, operands: Sequence[Node], attrs: Mapping[str, Any]) -> list[Node]:
    """Run `op` now, even inside a trace, because its output shapes depend on the data."""
    try:
        outputs = run_op(op.name, [evaluate_operand(x) for x in operands], attrs)
    except TracedValueError:
        raise TracedValueError(
            "dynamic_shape",
            f"{op.name}: the size of the result depends on the values, which a function does not "
            "have while it is traced by jit, by vmap, or in graph mode. Use eager mode outside jit "
            "and vmap, or keep the shape with `where`",
        ) from None
    if any(map(is_traced, operands)):  # Differentiation needs the op, not its outputs.
        return Invocation(op.name, attrs, [storage.type for storage in outputs]).record(operands)
    return create_output_nodes(outputs, operands)
