"""A baseline's functions under the names and attrs of opserve's ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from benchmarks.workloads.workload import Workload

Tensor = Any
Tensors = tuple[Tensor, ...]
Formula = Callable[..., Tensors]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Library:
    """Maps op names to functions. Each supports only the attrs that the benchmarks pass."""

    xp: ModuleType
    overrides: Mapping[str, Function]
    """The functions that are neither in `_SHARED` nor in `xp` under the op's name."""

    def __getitem__(self, op: str) -> Function:
        if op in self.overrides:
            return self.overrides[op]
        function: Function = (
            partial(_SHARED[op], self.xp) if op in _SHARED else getattr(self.xp, op)
        )
        return function

    def get_formula(self, workload: Workload) -> Formula:
        """Return a function from the inputs of `workload` to a tuple of its outputs."""
        function, attrs = self[workload.op], dict(workload.attrs)
        if "dtype" in attrs:
            attrs["dtype"] = getattr(self.xp, attrs["dtype"])

        def call_function(*inputs: Tensor) -> Tensors:
            outputs = function(*inputs, **attrs)
            return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)

        return call_function


def to_slices(key: list[list[int | None]]) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in key)


def _cdist_grad(xp: ModuleType, g: Tensor, a: Tensor, b: Tensor, dist: Tensor) -> Tensor:
    weight = xp.where(dist == 0, 0, g / dist)
    return a * weight.sum(-1)[..., None] - weight @ b


def _zeros(xp: ModuleType, shape: list[int], dtype: Any) -> Tensor:
    """Write every page of the result, which `xp.zeros` may not do."""
    return xp.full(shape, 0, dtype=dtype)


_SHARED: dict[str, Function] = {
    "arange": lambda xp, start, dtype: xp.arange(start, dtype=dtype),
    "broadcast_to": lambda xp, x, shape: xp.broadcast_to(x, shape),
    "cdist_grad": _cdist_grad,
    "clip": lambda xp, x, min, max: xp.clip(x, min, max),
    "concat": lambda xp, *arrays, axis: xp.concat(arrays, axis=axis),
    "cumulative_prod": lambda xp, x, axis: xp.cumprod(x, axis),
    "cumulative_sum": lambda xp, x, axis: xp.cumsum(x, axis),
    "einsum": lambda xp, *operands, subscripts: xp.einsum(subscripts, *operands),
    "empty": _zeros,
    "empty_like": lambda xp, x: xp.full_like(x, 0),
    "eye": lambda xp, n_rows, dtype: xp.eye(n_rows, dtype=dtype),
    "flip": lambda xp, x, axis: xp.flip(x, (axis,)),
    "full": lambda xp, shape, fill_value, dtype: xp.full(shape, fill_value, dtype=dtype),
    "getitem": lambda xp, x, key: x[to_slices(key)],
    "imag": lambda xp, x: xp.full_like(x, 0),
    "linspace": lambda xp, start, stop, num, dtype: xp.linspace(start, stop, num, dtype=dtype),
    "matrix_transpose": lambda xp, x: x.mT,
    "max": lambda xp, x, axis: xp.amax(x, axis),
    "min": lambda xp, x, axis: xp.amin(x, axis),
    "ones": lambda xp, shape, dtype: xp.ones(shape, dtype=dtype),
    "reshape": lambda xp, x, shape: x.reshape(shape),
    "roll": lambda xp, x, shift, axis: xp.roll(x, shift, axis),
    "stack": lambda xp, *arrays, axis: xp.stack(arrays, axis),
    "stop_gradient": lambda xp, x: x,
    "tensordot": lambda xp, a, b, axes: xp.tensordot(a, b, axes),
    "tile": lambda xp, x, repetitions: xp.tile(x, repetitions),
    "zeros": _zeros,
}
