"""The limit on the compilation that one request may need."""

from opserve_core.errors import LimitError
from opserve_kernels.cost_model import estimate_cost
from opserve_kernels.loop_ir.loops import Loop
from opserve_kernels.loop_ir.plan import Plan, iterate_operations

# In basic instructions. Each takes about a millisecond to compile, so this is several minutes.
MAX_COMPILE_COST = 250_000
# The cost of a kernel's prologue and loops, whatever its body.
_KERNEL_OVERHEAD_COST = 25


def check_compile_cost(plan: Plan) -> None:
    """Raise `LimitError` if the distinct kernels of `plan` cost more than `MAX_COMPILE_COST`.

    Cached kernels count too, so that the outcome does not depend on earlier requests.
    """
    bodies = {loop.body for loop in iterate_operations(plan.steps) if isinstance(loop, Loop)}
    cost = sum(_KERNEL_OVERHEAD_COST + estimate_cost(body.instructions) for body in bodies)
    if cost > MAX_COMPILE_COST:
        raise LimitError(
            "too_large",
            f"this request compiles {len(bodies):,} kernels with {cost:,} instructions, "
            f"and the limit is {MAX_COMPILE_COST:,} instructions; split it into several requests",
        )
