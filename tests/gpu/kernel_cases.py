"""Op calls that together cover every CUDA template, and every way of scheduling one."""

from dataclasses import dataclass, field
from math import inf

import numpy as np

from tests.ops.support.dtypes import F32, FLOATS


@dataclass(frozen=True)
class KernelCase:
    """A call of `op` with `attrs`, on inputs of `shapes`."""

    op: str
    shapes: tuple
    attrs: dict = field(default_factory=dict)

    def make_inputs(self, dtype=F32):
        """Return `dtype` inputs from a range that has ties and that every dtype represents."""
        rng = np.random.default_rng(0)
        return [rng.integers(0, 100, shape).astype(dtype) for shape in self.shapes]

    def get_call_kind(self, dtype=F32):
        return "value_and_grad" if dtype in FLOATS else "forward"


# These cover each template once, and run in every dtype.
TEMPLATE_CASES = {
    "elementwise": KernelCase("minimum", ((130, 264), (264,))),
    "reduce": KernelCase("sum", ((5, 700),), {"axis": 1}),
    "pairwise": KernelCase("cdist", ((70, 19), (33, 19)), {"p": 1}),
    "scan-and-scatter": KernelCase("cummin", ((3, 150),), {"axis": 1}),
}
SCHEDULE_CASES = {
    "elementwise-unaligned": KernelCase("add", ((131, 263), (131, 1))),
    "elementwise-masked": KernelCase("pad", ((150, 261),), {"paddings": [[2, -1], [1, 2]]}),
    "elementwise-many-axes": KernelCase(
        "permute_dims", ((3, 5, 2, 7, 4),), {"axes": [4, 2, 0, 3, 1]}
    ),
    "reduce-all": KernelCase("sum", ((70_001,),)),
    "reduce-columns": KernelCase("sum", ((3001, 37),), {"axis": 0}),
    "reduce-short-rows": KernelCase("sum", ((3001, 3),), {"axis": 1}),
    "reduce-two-axes": KernelCase("minimum", ((6, 1, 10, 1), (1, 5, 1, 33))),
    "pairwise-batched": KernelCase("cdist", ((2, 1, 17, 40), (3, 65, 40)), {"p": 2}),
    "pairwise-split": KernelCase("cdist", ((16, 300), (17, 300)), {"p": 3}),
    "pairwise-of-powers": KernelCase("cdist", ((40, 30), (35, 30)), {"p": 2.3}),
    "pairwise-of-maxima": KernelCase("cdist", ((40, 30), (35, 30)), {"p": inf}),
    "pairwise-large": KernelCase("cdist", ((400, 131), (330, 131)), {"p": 2}),
    "extern-matmul": KernelCase("matmul", ((2, 1, 33, 40), (3, 40, 35))),
    "scan-one-line": KernelCase("cummax", ((20_001,),)),
    "scan-two-levels": KernelCase("cummin", ((4400, 17),), {"axis": 0}),
    "scan-of-sums": KernelCase("cumulative_sum", ((2, 17_000),), {"axis": 1}),
    "scan-sequential": KernelCase("cumulative_prod", ((3, 21),), {"axis": 1}),
    "scan-short-rows": KernelCase("cummin", ((700, 3),), {"axis": 1}),
    "scan-outer-axis": KernelCase("cummin", ((2, 301, 40),), {"axis": 1}),
    "scan-few-columns": KernelCase("cummax", ((1501, 3),), {"axis": 0}),
    "scatter-duplicate-indices": KernelCase(
        "pad", ((3, 4),), {"paddings": [[90, 7], [0, 70]], "mode": "edge"}
    ),
}
