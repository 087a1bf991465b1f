"""No op or derivative asks for a workspace far larger than its inputs and outputs."""

from itertools import product

import numpy as np
import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_core.transforms.call import Call, Kind, VmapLevel
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from opserve_kernels.cpu.backend import build_program
from tests.ops.support.samples import DynamicShapeSample, Sample, Selector, make_indices
from tests.ops.table import DIFFERENTIABLE
from tests.support.programs import NodeNamespace

# The long axes' length. A tensor that has one such axis too many exceeds the limit below.
N = 1024
# Allows a few float64 or int64 temporaries for each float32 element.
MAX_WORKSPACE_RATIO = 24
# Allows the kernels' scratch space and tiles, which do not grow with the tensors.
FIXED_WORKSPACE_BYTES = 1 << 20

STATIC_SHAPE_OPS = [
    op for op in DIFFERENTIABLE if not isinstance(op.samples[0], DynamicShapeSample)
]
SKEWED_CALLS = [
    ("take_along_axis", Sample((1, N), make_indices(N, N, 1))),
    ("take_along_axis", Sample((N, 1, 3), make_indices(N, 2, N, 1), axis=0)),
    ("take_along_axis", Sample((N, 4), make_indices(4, 1, 2))),
    ("take", Sample((N, 4), make_indices(N, 2), axis=0)),
    ("scatter_add", Sample((N, 2), make_indices(2, 1, N), (1, N))),
    ("scatter_add", Sample((N, 2), make_indices(2, 1, N), (N, 1))),
    ("scatter_add", Sample((N,), make_indices(N, 2), (2,))),
    ("scatter_add", Sample((2,), make_indices(2, N), (N,))),
    ("getitem", Sample((N, 4), make_indices(N, 2), key=["tensor"])),
    ("getitem", Sample((N, 4), make_indices(N, 2), make_indices(4, 2), key=["tensor"] * 2)),
    ("getitem", Sample((N,), key=[[None, None, N - 1]])),
    ("getitem", Sample((4, 4), key=[[None, None, 3], [None, None, 3]])),
    ("setitem", Sample((N,), (2,), make_indices(N, 2), key=["tensor"])),
    ("setitem", Sample((2, N), (), make_indices(2, N), key=["tensor"])),
    ("setitem", Sample((2, N), (N,), make_indices(2, N), key=["tensor"])),
    ("searchsorted", Sample((N,), (2,))),
    ("searchsorted", Sample((2,), (N,))),
    ("cross_entropy", Sample((2, N), make_indices(N, 2, min_index=0))),
    ("tile", Sample((4,), repetitions=[N])),
    ("repeat", Sample((4,), repeats=N)),
    ("pad", Sample((N, 2), paddings=[[0, 1 - N], [N, 0]], mode="edge")),
    ("pad", Sample((2, N), paddings=[[N, 0], [1, 1 - N]], mode="reflect")),
    ("topk", Sample((N,), k=2)),
    ("pdist", Sample((32, N))),
    ("cdist", Sample((32, N), (32, N))),
    ("cdist", Sample((1, 4, N), (N, 1, N), p=3)),
    ("cdist", Sample((2, N), (2, N), p=np.inf)),
    ("matmul", Sample((N, 1, 64), (64, 64))),
    ("matmul", Sample((1, 64, 64), (N, 64, 1))),
    ("matmul", Sample((32, 1, 2, N), (1, 32, N, 2))),
    ("matmul", Sample((64,), (64, 64))),
    ("vecdot", Sample((32, 1, N), (32, N))),
    ("tensordot", Sample((32, N), (N, 32), axes=1)),
    ("einsum", Sample((N, 2), (2, N), (N,), subscripts="ij,jk,k->i")),
    ("einsum", Sample((N,), (N,), subscripts="i,j->")),
    ("einsum", Sample((1, N), (N, 1), subscripts="ij,ij->")),
    ("einsum", Sample((N, 1), (N, N), subscripts="bi,ij->b")),
]


def make_input(specification):
    """Return a placeholder for one input of a `Sample`, with float32 as the default dtype."""
    if isinstance(specification, tuple):
        return make_placeholder(TensorType(DType.FLOAT32, specification))
    array = specification if isinstance(specification, Selector) else np.asarray(specification)
    return make_placeholder(TensorType(DType(array.dtype.name), array.shape))


def differentiate(function, inputs, kind):
    """Return `function`'s results and derivatives, with seeds that are not constants."""
    primals = inputs if kind is Kind.JVP else function(inputs)
    seeds = [x for x in primals if x.dtype.is_float]
    return Call(function, inputs, kind, seeds=seeds).build_outputs()


def check_workspace(function, inputs, description):
    outputs = function(inputs)
    program = build_program(compile_graph(Function(inputs, outputs), CPU), 2)
    tensor_bytes = sum(x.size * x.dtype.itemsize for x in (*inputs, *outputs))
    limit = MAX_WORKSPACE_RATIO * tensor_bytes + FIXED_WORKSPACE_BYTES
    assert program.workspace_bytes <= limit, description


def check_transforms(name, sample, mapped_patterns):
    """Check the op alone, and under vmap for each of `mapped_patterns`, a bool for each input."""
    examples = [make_input(x) for x in sample.inputs]

    def apply_op(inputs):
        return OPS[name].apply(inputs, sample.attrs)

    is_differentiable = any(y.dtype.is_float for y in apply_op(examples))
    for is_mapped in [[False] * len(examples), *mapped_patterns]:
        levels = [VmapLevel(tuple(0 if flag else None for flag in is_mapped))] * any(is_mapped)
        inputs = [
            make_placeholder(TensorType(x.dtype, (N,) * flag + x.shape))
            for x, flag in zip(examples, is_mapped, strict=True)
        ]

        def apply_mapped(inputs, levels=levels, kind=Kind.FORWARD):
            return Call(apply_op, inputs, kind, vmap_levels=levels).build_outputs()

        functions = {"forward": apply_mapped}
        if is_differentiable:
            functions |= {
                "grad": lambda inputs: differentiate(apply_mapped, inputs, Kind.VALUE_AND_GRAD),
                "jvp": lambda inputs: differentiate(apply_mapped, inputs, Kind.JVP),
                "vmap of grad": lambda inputs: apply_mapped(inputs, kind=Kind.VALUE_AND_GRAD),
            }
        for transform, function in functions.items():
            check_workspace(function, inputs, f"{name} {sample} {transform}, mapping {is_mapped}")


@pytest.mark.parametrize(("name", "sample"), SKEWED_CALLS, ids=str)
def test_workspace_is_proportional_on_skewed_shapes(name, sample):
    patterns = filter(any, product([False, True], repeat=len(sample.inputs)))
    check_transforms(name, sample, patterns)


@pytest.mark.parametrize("op", STATIC_SHAPE_OPS, ids=str)
def test_workspace_is_proportional_with_one_mapped_input(op):
    sample = op.samples[0]
    check_transforms(op.name, sample, np.eye(len(sample.inputs), dtype=bool).tolist())


@pytest.mark.parametrize("source_shape", [(1, N), (N, 1), ()], ids=str)
@pytest.mark.parametrize(
    "select",
    [
        lambda xp, x, indices: xp.take(x, indices, axis=0),
        lambda xp, x, indices: xp.take_along_axis(x, xp.expand_dims(indices), axis=1),
        lambda xp, x, indices: xp.getitem(x, indices, key=[[None, None, None], "tensor"]),
        lambda xp, x, indices: xp.getitem(x, key=[[None, None, 300], [None, None, 3]]),
    ],
    ids=["take", "take_along_axis", "index-tensor", "strided-slice"],
)
def test_gradient_of_selection_does_not_store_broadcast_input(source_shape, select):
    def apply_selection(inputs):
        xp = NodeNamespace()
        return [select(xp, xp.broadcast_to(inputs[0], shape=[N, N]), inputs[1])]

    check_workspace(
        lambda inputs: differentiate(apply_selection, inputs, Kind.VALUE_AND_GRAD),
        [make_input(source_shape), make_input(make_indices(N, 2))],
        "grad",
    )
