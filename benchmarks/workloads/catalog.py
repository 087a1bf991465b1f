"""One workload per op, and one per gradient, at each size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.workloads.workload import Shape, Uniform, Workload
from opserve_core.ops import OPS

TOLERANCE = 5e-5


@dataclass(frozen=True)
class Size:
    side: int
    """The side of an op's square input, or of its output if that is larger."""
    product_side: int
    features: int
    k: int


SIZES = {"small": Size(4, 4, 4, 2), "large": Size(2048, 1024, 32, 10)}

POSITIVE = Uniform(0.5, 4)
NEAR_ONE = Uniform(0.99, 1.01)
BOOL = Uniform(0, 2, "bool")
BITS = Uniform(0, 2**20, "int32")


def build_workloads(size: Size) -> list[Workload]:
    """Return the workloads at `size`. Exit unless they cover exactly the registered ops."""
    workloads = [workload for generate in _GENERATORS for workload in generate(size)]
    if differing_ops := OPS.keys() ^ {workload.op for workload in workloads}:
        raise SystemExit(
            f"the sweep and the op registry differ in: {', '.join(sorted(differing_ops))}"
        )
    return workloads


def _make_forward(
    ops: str, *shapes: Shape, ranges: tuple[Uniform | None, ...] = (), **attrs: Any
) -> Iterator[Workload]:
    """Yield a workload for each of `ops`, which are exact and have no nonzero gradient."""
    return (Workload(op, shapes, attrs, ranges=ranges) for op in ops.split())


def _make_exact_with_grad(ops: str, *shapes: Shape, **options: Any) -> Iterator[Workload]:
    for workload in _make_forward(ops, *shapes, **options):
        yield workload
        yield replace(workload, grad=True, tolerance=TOLERANCE)


def _make_inexact_with_grad(ops: str, *shapes: Shape, **options: Any) -> Iterator[Workload]:
    return (
        replace(workload, tolerance=TOLERANCE)
        for workload in _make_exact_with_grad(ops, *shapes, **options)
    )


def _build_elementwise_workloads(size: Size) -> Iterator[Workload]:
    x = (size.side, size.side)
    yield from _make_exact_with_grad("relu negative positive abs square real conj", x)
    yield from _make_exact_with_grad("clip", x, min=-1.0, max=1.0)
    yield from _make_inexact_with_grad("leaky_relu sigmoid silu softplus gelu exp expm1 erf", x)
    yield from _make_inexact_with_grad("sin cos tan atan sinh cosh tanh asinh", x)
    yield from _make_forward("sign imag stop_gradient floor ceil trunc round", x)
    yield from _make_forward("isnan isinf isfinite signbit", x)
    yield from _make_exact_with_grad(
        "add subtract multiply minimum maximum copysign nextafter", x, x
    )
    yield from _make_inexact_with_grad("atan2 hypot logaddexp", x, x)
    yield from _make_forward("equal not_equal less less_equal greater greater_equal", x, x)
    yield from _make_inexact_with_grad("divide remainder", x, x, ranges=(None, POSITIVE))
    yield from _make_forward("floor_divide", x, x, ranges=(None, POSITIVE))
    yield from _make_inexact_with_grad("pow", x, x, ranges=(POSITIVE,))
    yield from _make_inexact_with_grad(
        "reciprocal sqrt rsqrt log log1p log2 log10", x, ranges=(POSITIVE,)
    )
    yield from _make_inexact_with_grad("asin acos atanh", x, ranges=(Uniform(-0.95, 0.95),))
    yield from _make_inexact_with_grad("acosh", x, ranges=(Uniform(1.1, 10),))
    yield from _make_forward("bitwise_and bitwise_or bitwise_xor", x, x, ranges=(BITS, BITS))
    yield from _make_forward("bitwise_invert", x, ranges=(BITS,))
    counts = Uniform(0, 10, "int32")
    yield from _make_forward("bitwise_left_shift bitwise_right_shift", x, x, ranges=(BITS, counts))
    yield from _make_forward("logical_and logical_or logical_xor", x, x, ranges=(BOOL, BOOL))
    yield from _make_forward("logical_not", x, ranges=(BOOL,))
    yield from _make_exact_with_grad("where", x, x, x, ranges=(BOOL,))


def _build_creation_workloads(size: Size) -> Iterator[Workload]:
    n = size.side
    yield from _make_forward("zeros ones empty", shape=[n, n], dtype="float32")
    yield from _make_forward("full", shape=[n, n], fill_value=7.0, dtype="float32")
    yield from _make_forward("zeros_like ones_like empty_like", (n, n))
    yield from _make_forward("full_like", (n, n), fill_value=7.0)
    yield from _make_forward("arange", start=n * n, dtype="int64")
    spacing = {"start": 0.0, "stop": 1.0, "num": n * n, "dtype": "float32"}
    yield Workload("linspace", (), spacing, tolerance=TOLERANCE)
    yield from _make_forward("eye", n_rows=n, dtype="float32")
    yield from _make_exact_with_grad("tril triu", (n, n))
    yield from _make_exact_with_grad("meshgrid", (n,), (n,), indexing="ij")
    yield from _make_forward("one_hot", (n,), ranges=(Uniform(0, n, "int64"),), num_classes=n)


def _build_reduction_workloads(size: Size) -> Iterator[Workload]:
    n = size.side
    x = (n, n)
    yield from _make_exact_with_grad("cummin cummax diff max min", x, axis=-1)
    yield from _make_inexact_with_grad("cumulative_sum sum mean var std softmax", x, axis=-1)
    yield from _make_inexact_with_grad("logcumsumexp log_softmax logsumexp", x)
    yield from _make_forward("argmax argmin", x, axis=-1)
    yield from _make_inexact_with_grad("layer_norm", x, (n,), (n,))
    yield from _make_inexact_with_grad("rms_norm", x, (n,))
    yield from _make_inexact_with_grad(
        "cross_entropy", x, (n,), ranges=(None, Uniform(0, n, "int64"))
    )
    yield from _make_inexact_with_grad("cumulative_prod prod", x, ranges=(NEAR_ONE,), axis=-1)
    # The inputs prevent a baseline from short-circuiting at a row's first element.
    yield from _make_forward("any", x, ranges=(Uniform(0, 1 + 1 / n, "bool"),), axis=-1)
    yield from _make_forward("all", x, ranges=(Uniform(1 - 1 / n, 2, "bool"),), axis=-1)
    yield from _make_forward("count_nonzero", x, ranges=(BOOL,), axis=-1)


def _build_contraction_workloads(size: Size) -> Iterator[Workload]:
    n, square = size.side, (size.product_side, size.product_side)
    points = (n, size.features)
    yield from _make_inexact_with_grad("cdist", points, points, p=2)
    yield from _make_inexact_with_grad(
        "cdist_grad", (n, n), points, points, (n, n), ranges=(*[None] * 3, POSITIVE)
    )
    yield from _make_inexact_with_grad("pdist", points)
    yield from _make_inexact_with_grad("matmul", square, square)
    yield from _make_inexact_with_grad("tensordot", square, square, axes=1)
    yield from _make_inexact_with_grad("einsum", square, square, subscripts="ij,kj->ik")
    yield from _make_inexact_with_grad("vecdot", (n, n), (n, n))


def _build_manipulation_workloads(size: Size) -> Iterator[Workload]:
    n, half = size.side, size.side // 2
    x, cube = (n, n), (half, 2, n)
    yield from _make_exact_with_grad("concat stack", (half, n), (half, n), axis=0)
    yield from _make_exact_with_grad("unstack", (4, n * n // 4), axis=0)
    yield from _make_forward("astype", x, dtype="int32")
    yield from _make_exact_with_grad("reshape", x, shape=[half, 2 * n])
    yield from _make_exact_with_grad("expand_dims", x, axis=0)
    yield from _make_exact_with_grad("squeeze", (1, n, n), axis=0)
    yield from _make_exact_with_grad("permute_dims", cube, axes=[2, 1, 0])
    yield from _make_exact_with_grad("moveaxis", cube, source=0, destination=-1)
    yield from _make_exact_with_grad("matrix_transpose", x)
    yield from _make_exact_with_grad("broadcast_to", (n,), shape=[n, n])
    yield from _make_exact_with_grad("broadcast_arrays", (n, 1), (n,))
    yield from _make_exact_with_grad("flip", x, axis=-1)
    yield from _make_exact_with_grad("roll", x, shift=3, axis=-1)
    yield from _make_exact_with_grad("tile", (half, half), repetitions=[2, 2])
    yield from _make_exact_with_grad("repeat", (n, half), repeats=2, axis=-1)
    yield from _make_exact_with_grad("pad", x, paddings=[[1, 1], [2, 2]], mode="constant")
    yield from _make_exact_with_grad("getitem", x, key=[[1, None, None], [None, None, 2]])
    yield from _make_exact_with_grad("setitem", x, (half, n), key=[[None, None, 2]])


def _build_indexing_workloads(size: Size) -> Iterator[Workload]:
    n = size.side
    x, index = (n, n), Uniform(0, n, "int64")
    yield from _make_exact_with_grad("take", x, (n,), ranges=(None, index), axis=0)
    yield from _make_exact_with_grad("take_along_axis", x, x, ranges=(None, index), axis=-1)
    yield from _make_inexact_with_grad("scatter_add", x, x, x, ranges=(None, index), axis=-1)
    yield from _make_exact_with_grad("sort", x)
    yield from _make_forward("argsort", x)
    yield from _make_exact_with_grad("topk", x, k=size.k)
    yield from _make_forward("searchsorted", (n,), x, ranges=(Uniform(-3, 3, ascending=True),))
    yield from _make_forward("nonzero", x, ranges=(BOOL,))
    ids = Uniform(0, 4 * n, "int32")
    yield from _make_forward(
        "unique_all unique_counts unique_inverse unique_values", x, ranges=(ids,)
    )
    yield from _make_forward("isin", x, (n,), ranges=(ids, ids))


_GENERATORS = (
    _build_elementwise_workloads,
    _build_creation_workloads,
    _build_reduction_workloads,
    _build_contraction_workloads,
    _build_manipulation_workloads,
    _build_indexing_workloads,
)
