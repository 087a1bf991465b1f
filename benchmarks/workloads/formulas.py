"""Ops and gradients written once for all baselines. `xp` is `torch`, `jax.numpy` or `cupy`.

A formula takes the inputs, then a gradient's cotangent, then the attrs, and returns a tuple.
"""

import math
from collections.abc import Iterator
from functools import partial
from types import ModuleType

from benchmarks.workloads.baseline_programs import PROGRAMS
from benchmarks.workloads.library import Formula, Library, Tensor, Tensors
from benchmarks.workloads.workload import Shape, Workload

NamedFormulas = Iterator[tuple[str, Formula]]


def get_forward_formulas(xp: ModuleType, workload: Workload, *, fused: bool) -> NamedFormulas:
    """Yield the named formulas of `workload`. Those with a huge intermediate require `fused`."""
    match workload.op:
        case "add":
            yield "op", lambda a, b: (a + b,)
        case "minimum":
            yield "op", lambda a, b: (xp.minimum(a, b),)
        case "cdist":
            p = workload.attrs["p"]
            if fused:
                yield "broadcast", partial(_cdist, xp, p)
                yield "transposed", partial(_cdist_transposed, xp, p)
            if p == 2:
                yield "matmul", partial(_cdist_by_matmul, xp)


def get_library_formulas(library: Library, workload: Workload) -> NamedFormulas:
    """Yield the variants of a program, or the function of `library` for an op with no formula."""
    if workload.op in PROGRAMS:
        for index, program in enumerate(PROGRAMS[workload.op], 1):
            yield f"variant {index}", partial(program, library, **workload.attrs)
    elif workload.op not in ("add", "minimum", "cdist"):
        yield "op", library.get_formula(workload)


def transpose_first_input(formula: Formula) -> Formula:
    return lambda first, *others: formula(first.mT, *others)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :] - (2 * a) @ b.mT


def get_gradient_formulas(xp: ModuleType, workload: Workload, *, fused: bool) -> NamedFormulas:
    """Yield the closed-form gradients of `workload`. `fused` is as in `get_forward_formulas`."""
    match workload.op:
        case "minimum":
            yield "formula", partial(_minimum_grad, xp)
        case "cdist":
            p = workload.attrs["p"]
            if fused:
                yield "formula", partial(_cdist_grad, xp, p)
            if p == 2:
                yield "matmul formula", partial(_cdist_grad_by_matmul, xp)


def _minimum_grad(xp: ModuleType, a: Tensor, b: Tensor, g: Tensor) -> Tensors:
    split_cotangent = xp.where(a == b, g / 2, g)
    da, db = xp.where(a > b, 0, split_cotangent), xp.where(a < b, 0, split_cotangent)
    return _sum_to(da, a.shape), _sum_to(db, b.shape)


def _cdist(xp: ModuleType, p: float, a: Tensor, b: Tensor) -> Tensors:
    return (_norm(xp, _pairwise_differences(a, b), p, -1),)


def _cdist_transposed(xp: ModuleType, p: float, a: Tensor, b: Tensor) -> Tensors:
    """Vectorize over the rows of `b`, so that no sum crosses vector lanes."""
    columns = b.mT.flatten().reshape(b.mT.shape)
    return (_norm(xp, a[..., None] - columns[..., None, :, :], p, -2),)


def _cdist_by_matmul(xp: ModuleType, a: Tensor, b: Tensor) -> Tensors:
    return (xp.sqrt(xp.clip(squared_distances(a, b), 0, None)),)


def _cdist_grad(xp: ModuleType, p: float, a: Tensor, b: Tensor, g: Tensor) -> Tensors:
    differences = _pairwise_differences(a, b)
    if p == 1:
        terms = g[..., None] * xp.sign(differences)
    else:
        dist = _norm(xp, differences, p, -1)
        weight = xp.where(dist == 0, 0, g / _power(dist, p - 1))
        terms = weight[..., None] * (
            differences * _power(abs(differences), p - 2)
            if p >= 2
            else xp.sign(differences) * _power(abs(differences), p - 1)
        )
    return terms.sum(-2), -terms.sum(-3)


def _cdist_grad_by_matmul(xp: ModuleType, a: Tensor, b: Tensor, g: Tensor) -> Tensors:
    (dist,) = _cdist_by_matmul(xp, a, b)
    weight = xp.where(dist == 0, 0, g / dist)
    return a * weight.sum(-1)[..., None] - weight @ b, b * weight.sum(-2)[..., None] - weight.mT @ a


def _pairwise_differences(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :, None, :] - b[..., None, :, :]


def _norm(xp: ModuleType, differences: Tensor, p: float, axis: int) -> Tensor:
    if p == 0:
        return (differences != 0).sum(axis, dtype=differences.dtype)
    if p == math.inf:
        return xp.amax(abs(differences), axis)
    total = _power(differences if p == 2 else abs(differences), p).sum(axis)
    return _power(total, 1 / p)


def _power(x: Tensor, p: float) -> Tensor:
    """Return `x ** p`, by multiplications and a square root if possible, which is far faster."""
    integer_part, fraction = divmod(p, 1)
    if fraction not in (0, 0.5) or p < 0:
        return x**p
    result = x**0.5 if fraction else 1
    for _ in range(int(integer_part)):
        result = result * x
    return result


def _sum_to(x: Tensor, shape: Shape) -> Tensor:
    aligned = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(i for i, n in enumerate(aligned) if n == 1)
    return x.sum(axes).reshape(shape) if axes else x
