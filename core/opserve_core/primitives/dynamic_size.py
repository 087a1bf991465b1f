"""Output sizes that depend on tensor values.

Such an op interrupts graph construction in `SizeResolver.resolve_size`. The service computes the
size, and then builds the graph again.
"""

from collections.abc import Iterable, Sequence

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.primitives import elementwise
from opserve_core.primitives.broadcast import reduce_sum
from opserve_core.primitives.cumulative import CumulativeSum
from opserve_core.primitives.indexing import ScatterAdd, broadcast_iota

# A computed size, and the nodes that stand for the tensors that were computed with it.
type SizeResolution = tuple[int, Sequence[Node]]


class UnresolvedSize(Exception):
    """Requests that `outputs` be computed: a size, followed by the tensors carried with it."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = outputs


class SizeResolver:
    """Supplies `resolutions`, in order, to the ops of one construction of a graph."""

    def __init__(self, resolutions: Iterable[SizeResolution] = ()) -> None:
        self._resolutions = iter(resolutions)

    def resolve_size(self, size: Node, *carried: Node) -> SizeResolution:
        """Return the value of the int64 scalar `size`, and replacements for the `carried` nodes.

        `carried` are tensors without a derivative that would otherwise be computed twice. Raise
        `UnresolvedSize` if no resolution remains.
        """
        if resolution := next(self._resolutions, None):
            return resolution
        raise UnresolvedSize([size, *carried])


def find_true_indices(
    size_resolver: SizeResolver, mask: Node, *carried: Node
) -> tuple[Node, Sequence[Node]]:
    """Return the indices at which the bool vector `mask` is true, and the resolved `carried`."""
    true_count = reduce_sum(elementwise.convert(mask, DType.INT64), [0])
    size, (mask, *resolved) = size_resolver.resolve_size(true_count, mask, *carried)
    cumulative_counts = CumulativeSum(0)(elementwise.convert(mask, DType.INT64))
    ranks = elementwise.maximum(elementwise.subtract(cumulative_counts, 1), 0)
    indices = elementwise.where(mask, broadcast_iota(mask.shape, 0), 0)
    return ScatterAdd(0, size)(indices, ranks), resolved
