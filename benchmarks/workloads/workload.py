"""The description of a timed computation: an op, its gradient or a program, with its inputs."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Arrays = tuple[Array, ...]
Shape = tuple[int, ...]

NAN_FRACTION = 0.01


class DataPattern(enum.Enum):
    RANDOM = ""
    DESCENDING = "descending"
    """Along the op's axis."""
    CONSTANT = "constant"
    NANS = "with NaNs"
    REPEATED = "against itself"
    """Every input has the values of the first."""


@dataclass(frozen=True)
class Uniform:
    """A uniform distribution from `low` to `high`, in place of the standard normal."""

    low: float
    high: float
    dtype: str = "float32"
    ascending: bool = False


@dataclass(frozen=True)
class Workload:
    op: str
    shapes: tuple[Shape, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    dtype: DTypeLike = np.float32
    grad: bool = False
    """Whether to time the gradients of the float inputs, with one cotangent per float output."""
    vmap_axis: int | None = None
    """The axis of every input to map a forward call over. The outputs have it in front."""
    transposed: bool = False
    """Whether a forward call reads its first input with the last two axes swapped."""
    data: DataPattern = DataPattern.RANDOM
    ranges: tuple[Uniform | None, ...] = ()
    """The distributions of the leading inputs. None is the standard normal."""
    seed: int = 0
    memory_bound: bool = False
    """Whether the time is that of moving each input and output once, so GB/s is meaningful."""
    tolerance: float = 0
    """If nonzero, replaces ulps: a fraction of each element's magnitude plus the mean one."""
    mismatch_fraction: float = 0
    """The fraction of elements that may differ, because rounding decides near ties."""

    @property
    def title(self) -> str:
        parts = [
            f"{self.op} gradient" if self.grad else self.op,
            " with ".join("x".join(map(str, shape)) for shape in dict.fromkeys(self.shapes)),
            *(f"{name}={value}" for name, value in self.attrs.items()),
            "" if self.dtype == np.float32 else np.dtype(self.dtype).name,
            "" if self.vmap_axis is None else f"vmap over axis {self.vmap_axis}",
            "first input transposed" if self.transposed else "",
            self.data.value,
        ]
        return ", ".join(filter(None, parts))

    def make_inputs(self) -> Arrays:
        ranges = dict(enumerate(self.ranges))
        arrays = [self._make_input(i, shape, ranges.get(i)) for i, shape in enumerate(self.shapes)]
        return (arrays[0],) * len(arrays) if self.data is DataPattern.REPEATED else tuple(arrays)

    def make_cotangents(self, outputs: Arrays) -> Arrays:
        """Return a seeded random cotangent for each floating-point array in `outputs`."""
        return tuple(
            _sample_array(y.shape, np.dtype(self.dtype), None, (self.seed, i))
            for i, y in enumerate(filter(is_floating, outputs), len(self.shapes))
        )

    def _make_input(self, index: int, shape: Shape, distribution: Uniform | None) -> Array:
        x = _sample_array(shape, np.dtype(self.dtype), distribution, (self.seed, index))
        match self.data:
            case DataPattern.DESCENDING:
                return -np.sort(-x, axis=self.attrs["axis"])
            case DataPattern.CONSTANT:
                return np.ones_like(x)
            case DataPattern.NANS:
                samples = np.random.default_rng((self.seed, index, 1)).random(shape)
                return np.where(samples < NAN_FRACTION, np.nan, x).astype(x.dtype)
        return x


def is_floating(x: Array) -> bool:
    return x.dtype.kind not in "biu"


@lru_cache(maxsize=6)  # Adjacent workloads mostly have the same inputs.
def _sample_array(
    shape: Shape, dtype: np.dtype[Any], distribution: Uniform | None, seed: tuple[int, int]
) -> Array:
    rng = np.random.default_rng(seed)
    if distribution is None:
        x = rng.integers(-60, 60, shape) if dtype.kind == "i" else rng.standard_normal(shape)
        return np.asarray(x, dtype)
    x = rng.uniform(distribution.low, distribution.high, shape)
    if distribution.dtype != "float32":
        x = np.floor(x)
    return np.asarray(np.sort(x) if distribution.ascending else x, distribution.dtype)
