"""The adapter for PyTorch, eager or through `torch.compile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import ml_dtypes
import numpy as np
import torch

from benchmarks.frameworks.torch_ops import LIBRARY
from benchmarks.harness.implementation import (
    Implementation,
    ImplementationFactory,
    make_timed_implementation,
    materialize_outputs,
)
from benchmarks.workloads import formulas
from benchmarks.workloads.case import BenchmarkCase
from benchmarks.workloads.formulas import NamedFormulas
from benchmarks.workloads.library import Formula, Tensor, Tensors
from benchmarks.workloads.workload import Array, Arrays, Workload


@contextmanager
def open_adapter(
    threads: int, device: str, *, fused: bool = False
) -> Iterator[ImplementationFactory]:
    torch.set_num_threads(threads)
    yield partial(_build_implementations, device="cuda" if device == "gpu" else device, fused=fused)


open_compiled_adapter = partial(open_adapter, fused=True)


def compute_reference_gradient(workload: Workload, inputs: Arrays, sens: Arrays) -> Arrays:
    tensors = [torch.from_numpy(x) for x in inputs + sens]
    return tuple(map(_to_numpy, _autograd(LIBRARY.get_formula(workload), len(inputs), *tensors)))


def _build_implementations(
    case: BenchmarkCase, *, device: str, fused: bool
) -> Iterator[Implementation]:
    workload = case.workload
    torch.cuda.empty_cache()  # The other frameworks share the GPU's memory.
    synchronize = torch.cuda.synchronize if device == "cuda" else None
    tensors = [_to_torch(x).to(device) for x in case.inputs + case.sens]
    if fused:
        torch.compiler.reset()  # Otherwise the workloads exceed the recompilation limit.

    def apply_transforms(formula: Formula) -> Formula:
        if workload.transposed:
            formula = formulas.transpose_first_input(formula)
        if workload.vmap_axis is not None:
            formula = torch.vmap(formula, in_dims=workload.vmap_axis)
        if fused:
            formula = torch.compile(
                _make_outputs_contiguous(formula), dynamic=False, fullgraph=True
            )
        return formula

    def make_implementation(name: str, formula: Formula) -> Implementation:
        run = materialize_outputs(partial(formula, *tensors), partial(_is_view, tensors), _copy)
        return make_timed_implementation(name, run, _to_numpy, synchronize)

    for name, formula in _get_forward_formulas(workload, fused):
        if workload.grad:
            yield make_implementation(
                f"{name}, autograd", partial(_autograd, apply_transforms(formula), len(case.inputs))
            )
        else:
            yield make_implementation(name, apply_transforms(formula))
    if workload.grad:
        for name, formula in _get_gradient_formulas(workload, fused):
            yield make_implementation(name, apply_transforms(formula))


def _get_forward_formulas(workload: Workload, fused: bool) -> NamedFormulas:
    yield from formulas.get_forward_formulas(torch, workload, fused=fused)
    attrs = workload.attrs
    match workload.op:
        case "cummin":
            yield "op", lambda x: tuple(torch.cummin(x, attrs["axis"]))
            if attrs["axis"] != -1:
                yield "transposed", partial(_cummin_transposed, attrs["axis"])
        case "pad":
            amounts = _get_pad_amounts(workload)
            mode = "replicate" if attrs["mode"] == "edge" else attrs["mode"]
            yield "op", lambda x: (torch.nn.functional.pad(x, amounts, mode),)
        case "cdist" if not fused:
            yield "op", lambda a, b: (torch.cdist(a, b, attrs["p"]),)
            if attrs["p"] == 2:
                yield "direct", lambda a, b: (torch.cdist(a, b, 2, "donot_use_mm_for_euclid_dist"),)
        case _:
            yield from formulas.get_library_formulas(LIBRARY, workload)


def _get_gradient_formulas(workload: Workload, fused: bool) -> NamedFormulas:
    yield from formulas.get_gradient_formulas(torch, workload, fused=fused)
    if workload.op == "pad" and workload.attrs["mode"] in ("reflect", "edge"):
        kind = "reflection" if workload.attrs["mode"] == "reflect" else "replication"
        amounts = _get_pad_amounts(workload)
        backward = getattr(torch.ops.aten, f"{kind}_pad{len(amounts) // 2}d_backward")
        yield "backward op", lambda x, g: (backward(g, x, amounts),)


def _autograd(formula: Formula, input_count: int, *tensors: Tensor) -> Tensors:
    """Return the gradients of `formula`. `tensors` is `input_count` inputs, then cotangents."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[:input_count]]
    outputs = [y for y in formula(*inputs) if y.is_floating_point()]
    wrt = [x for x in inputs if x.requires_grad]
    return tuple(torch.autograd.grad(outputs, wrt, tensors[input_count:]))


def _is_view(inputs: list[Tensor], y: Tensor) -> bool:
    input_pointers = {x.untyped_storage().data_ptr() for x in inputs}
    return (
        not y.is_contiguous()
        or y._is_zerotensor()
        or y.untyped_storage().data_ptr() in input_pointers
    )


def _copy(y: Tensor) -> Tensor:
    return y.clone(memory_format=torch.contiguous_format)


def _make_outputs_contiguous(formula: Formula) -> Formula:
    return lambda *tensors: tuple(y.contiguous() for y in formula(*tensors))


def _cummin_transposed(axis: int, x: Tensor) -> Tensors:
    return tuple(y.movedim(-1, axis) for y in torch.cummin(x.movedim(axis, -1).contiguous(), -1))


def _get_pad_amounts(workload: Workload) -> list[int]:
    """Return PyTorch's amounts: last axis first, and no leading axes, which some modes reject."""
    paddings = workload.attrs["paddings"]
    first = next(i for i, pair in enumerate(paddings) if any(pair))
    return [amount for pair in reversed(paddings[first:]) for amount in pair]


def _to_torch(x: Array) -> Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.tensor(x.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(x)


def _to_numpy(y: Tensor) -> Array:
    return np.asarray((y.float() if y.dtype == torch.bfloat16 else y).cpu())
