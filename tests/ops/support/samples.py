"""Specifications of sample calls, and the samplers that generate their input data."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np

from tests.ops.support.dtypes import BOOL, FLOATS, I64, is_tensor

MODES = ("graph", "eager")

# Exact in bfloat16 and never an integer, so no value equals a Python scalar in a sample.
_GRID = np.array([n / 64 for n in range(-255, 256) if n % 64])


@dataclass(frozen=True)
class Selector:
    """A specification of a random index tensor or mask, which has its own fixed dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: range

    def __str__(self):
        return f"{self.dtype}{list(self.shape)}"

    def generate_array(self):
        rng = np.random.default_rng([len(self.values), *self.shape])
        return np.asarray(rng.choice(self.values, self.shape)).astype(self.dtype)


def make_indices(length, *shape, min_index=None):
    """Return a `Selector` of indices from `min_index` (default: `-length`) to `length - 1`."""
    return Selector(shape, I64, range(-length if min_index is None else min_index, length))


def make_mask(*shape):
    return Selector(shape, BOOL, range(2))


class Sample:
    """The inputs and attrs of a call.

    Each input is a shape to fill with random data, a `Selector`, or a value to send unchanged.
    """

    def __init__(self, *inputs, **attrs):
        self.inputs = inputs
        self.attrs = attrs

    def __str__(self):
        inputs = [f"{x.dtype}{list(x.shape)}" if is_tensor(x) else str(x) for x in self.inputs]
        attrs = [f"{name}={value}" for name, value in self.attrs.items()]
        return ",".join(inputs + attrs).replace(" ", "")

    def make_inputs(self, sampler, dtypes):
        """Return the inputs, with `sampler(shape, dtype)` for each shape, cycling over `dtypes`."""
        dtype_cycle = cycle(dtypes)
        inputs = [x.generate_array() if isinstance(x, Selector) else x for x in self.inputs]
        return [sampler(x, next(dtype_cycle)) if isinstance(x, tuple) else x for x in inputs]


class DynamicShapeSample(Sample):
    """A call whose output shapes depend on its input values, so vmap rejects it."""


class ErrorCase(Sample):
    """An invalid call, and a lowercase `fragment` of its expected error message."""

    def __init__(self, fragment, *inputs, **attrs):
        super().__init__(*inputs, **attrs)
        self.fragment = fragment


def make_random_sampler(rng):
    """Return a sampler of full-precision normal floats, and of integers over their full range."""

    def sample_array(shape, dtype):
        if dtype in FLOATS:
            return rng.standard_normal(shape).astype(dtype)
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return rng.integers(low, high, shape, dtype, endpoint=True)

    return sample_array


def make_distinct_sampler(rng):
    """Return a sampler of distinct floats, up to 504 in total.

    They are far enough apart that a finite-difference step crosses no non-differentiable point.
    """
    values = iter(rng.permutation(_GRID))

    def sample_array(shape, dtype):
        return np.fromiter(values, float, np.prod(shape, dtype=int)).reshape(shape).astype(dtype)

    return sample_array


def make_small_integer_sampler(rng):
    """Return a sampler of small integers, which tie often and sum exactly in any order."""
    return lambda shape, dtype: rng.integers(-4, 5, shape, np.int8).astype(dtype)


def sample_like(sampler, arrays):
    return [sampler(x.shape, x.dtype) for x in arrays]
