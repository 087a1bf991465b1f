"""Run-time assertions on tensor values, such as the bounds check of an index."""

from collections.abc import Sequence
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError
from opserve_core.ir.node import LinearPrimitive, Node, Primitive
from opserve_core.ir.traversal import topological_sort
from opserve_core.primitives import elementwise
from opserve_core.primitives.concatenate import concat
from opserve_core.primitives.constants import WeakScalar, full_like
from opserve_core.primitives.reductions import reduce_max
from opserve_core.primitives.type_rules import TypePreservingPrimitive
from opserve_core.primitives.views import reshape

# The status of an assertion that holds. Any other status is the value that violated it.
ASSERTION_PASSED = -(2**63)


@dataclass(frozen=True)
class Assert(elementwise.Elementwise):
    """Returns its first operand, an integer. The request fails unless the second is all true.

    Kernels run even then, so the graph must be memory-safe in both cases. `code` and `message`
    make the `RequestError`, and `message` has a `{}` for the invalid value.
    """

    code: str
    message: str

    def simplify(self, node: Node) -> Node:
        return node.operands[0]


@dataclass(frozen=True)
class ControlDependency(TypePreservingPrimitive, LinearPrimitive):
    """Returns its first operand. It and its derivatives keep the second's assertions reachable."""

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self(cotangent, node.operands[1])

    def batch(self, size: int) -> Primitive:
        return self

    def simplify(self, node: Node) -> Node:
        return node.operands[0]


def collect_assertions(outputs: Sequence[Node]) -> tuple[list[Assert], list[Node]]:
    """Return the assertions that `outputs` depend on, and the extra outputs that report on them.

    If there are assertions, the only extra output is an int64 vector with the status of each.
    """
    assertions, statuses = [], []
    for node in topological_sort(outputs):
        if isinstance(node.primitive, Assert) and node.size:
            x, condition = node.operands
            reported_value = elementwise.maximum(
                elementwise.convert(x, DType.INT64), ASSERTION_PASSED + 1
            )
            element_statuses = elementwise.where(condition, ASSERTION_PASSED, reported_value)
            assertions.append(node.primitive)
            statuses.append(reshape(reduce_max(element_statuses, range(x.ndim)), (1,)))
    return assertions, [concat(statuses, 0)] if statuses else []


def raise_failed_assertion(assertions: Sequence[Assert], statuses: Sequence[int]) -> None:
    """Raise `RequestError` for the first of `assertions` that failed according to `statuses`."""
    for assertion, status in zip(assertions, statuses, strict=True):
        if status != ASSERTION_PASSED:
            raise RequestError(assertion.code, assertion.message.format(status))


def assert_non_negative(x: Node, code: str, message: str) -> Node:
    """Return `x` with an `Assert(code, message)` that it is not negative.

    A weak scalar is checked immediately, so the op's name is removed from the start of `message`:
    the caller's error context adds it.
    """
    if isinstance(x.primitive, WeakScalar) and x.primitive.value < 0:
        raise RequestError(code, message.partition(": ")[2].format(x.primitive.value))
    is_non_negative = isinstance(x.primitive, WeakScalar) or not x.dtype.is_signed
    return x if is_non_negative else Assert(code, message)(x, elementwise.less_equal(0, x))


def normalize_checked_indices(op_name: str, indices: Node, length: int) -> Node:
    """Return `indices`, which range from `-length` to `length - 1`, as non-negative int64.

    An index out of that range becomes 0, and fails an assertion whose message names `op_name`.
    """
    if indices.dtype.is_float or indices.dtype is DType.BOOL:
        raise RequestError("dtype_mismatch", f"indices must be integers, not {indices.dtype}")
    if length == 0 and indices.size:
        raise RequestError("invalid_index", "no index is in range for an axis of length 0")
    if indices.dtype is DType.UINT64:
        indices = elementwise.minimum(indices, 2**63 - 1)
    indices = elementwise.convert(indices, DType.INT64)
    limit = full_like(indices, length)

    def wrap_negative(x: Node) -> Node:
        return elementwise.where(elementwise.less(x, 0), elementwise.add(x, limit), x)

    in_range = elementwise.less(
        *(elementwise.convert(x, DType.UINT64) for x in (wrap_negative(indices), limit))
    )
    message = f"{op_name}: index {{}} is out of range for length {length}"
    # The result is computed from the assertion's node, so every use of it keeps the assertion.
    checked = Assert("invalid_index", message)(indices, in_range)
    return elementwise.where(in_range, wrap_negative(checked), 0)
