"""Hypothesis strategies for shapes near the boundaries of vectors, tiles and thread chunks."""

from math import inf, nan

import numpy as np
from hypothesis import strategies as st

from tests.ops.support.dtypes import FLOATS
from tests.ops.support.samples import make_random_sampler, make_small_integer_sampler

LENGTHS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1025)

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@st.composite
def shapes(draw, ranks=(1, 2, 3), max_size=2**21):
    """Draw a shape of at most about `max_size` elements, often with one long axis at any index."""
    shape, remaining_size = [], max_size
    for _ in range(draw(st.sampled_from(ranks))):
        shape.append(draw(st.sampled_from([n for n in LENGTHS if n <= remaining_size])))
        remaining_size //= shape[-1]
    multiplier = draw(
        st.sampled_from([1, remaining_size // 64, remaining_size // 8, remaining_size])
    )
    if multiplier > 1:
        shape[-1] = shape[-1] * multiplier + draw(st.integers(-1, 1))
    return tuple(draw(st.permutations(shape)))


@st.composite
def broadcast_pairs(draw, result_shapes):
    """Draw two shapes that broadcast to a shape from the strategy `result_shapes`."""
    pairs = [draw(st.sampled_from([(n, n), (n, 1), (1, n)])) for n in draw(result_shapes)]
    a, b = tuple(a for a, _ in pairs), tuple(b for _, b in pairs)
    if b[:1] == (1,) and draw(st.booleans()):
        b = b[1:]
    return a, b


@st.composite
def tensors(draw, shape, dtype):
    """Draw an array with few or many ties. Floats may have a trend and a few special values."""
    rng = draw(rngs)
    x = draw(st.sampled_from([make_random_sampler, make_small_integer_sampler]))(rng)(shape, dtype)
    if dtype in FLOATS and x.size:
        # With a trend, a scan finds new extrema up to the end of its axis.
        if trend := draw(st.sampled_from([0, -1, 1])):
            x += (trend * (np.arange(x.size) // 64 % 4096)).reshape(shape).astype(dtype)
        for special_value in draw(
            st.lists(st.sampled_from([nan, inf, -inf, 0.0, -0.0]), max_size=3)
        ):
            x.flat[rng.integers(x.size)] = special_value
    return x


@st.composite
def paddings(draw, shape, mode):
    """Draw valid pad widths for `shape` and `mode`. They may be negative or exceed a short axis."""
    pairs = []
    for n in shape:
        max_width = 40 if n == max(shape) else min(2 * n, 3)
        before = draw(st.integers(-min(n - 1, 17), max_width))
        min_after = 1 - n - min(before, 0) if mode == "wrap" else -n - before
        pairs.append([before, draw(st.integers(max(min_after, -17), max_width))])
    return pairs
