"""Values and gradients against the references, on shapes that cover every path of a kernel.

Cotangents are small integers, so their sums are exact and a missing or duplicated term is detected.
"""

from math import inf

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.support.checks import check_gradients, check_values
from tests.ops.support.comparison import SUM
from tests.ops.support.dtypes import BF16, F16, F32, F64, I8, I64
from tests.ops.support.samples import MODES, make_random_sampler, make_small_integer_sampler
from tests.ops.support.strategies import broadcast_pairs, paddings, rngs, shapes, tensors
from tests.ops.table.padding import PAD_MODES

deterministic_settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
modes = st.sampled_from(MODES)
# One dtype of each width, since the width sets the number of lanes.
dtypes = st.sampled_from([F32, I8, BF16, F64])
parametrize_norms = pytest.mark.parametrize("p", [0, 1, 2, 2.5, 3, inf])


@st.composite
def cdist_shapes(draw):
    """Draw the shapes of cdist's two inputs and its output, with batch axes that broadcast."""
    batch_shapes = st.lists(st.integers(1, 3), max_size=2)
    a, b = draw(broadcast_pairs(batch_shapes))
    n, m, d = draw(shapes(ranks=[3], max_size=2**21 // int(np.prod(np.broadcast_shapes(a, b)))))
    return (*a, n, d), (*b, m, d), (*np.broadcast_shapes(a, b), n, m)


@pytest.mark.parametrize("name", ["add", "minimum", "maximum"])
@deterministic_settings
@given(data=st.data(), mode=modes, dtype=dtypes, pair=broadcast_pairs(shapes()), rng=rngs)
def test_binary_ops_and_gradients_match_reference(client, name, data, mode, dtype, pair, rng):
    client, inputs = client.options(mode=mode), [data.draw(tensors(s, dtype)) for s in pair]
    check_values(client, name, *inputs)
    if dtype != I8:
        check_gradients(
            client,
            name,
            *inputs,
            sens=make_small_integer_sampler(rng)(np.broadcast_shapes(*pair), dtype),
        )


@pytest.mark.parametrize("name", ["cummin", "cummax"])
@deterministic_settings
@given(data=st.data(), mode=modes, dtype=dtypes, shape=shapes(), rng=rngs)
def test_scans_and_gradients_match_reference(client, name, data, mode, dtype, shape, rng):
    client, x = client.options(mode=mode), data.draw(tensors(shape, dtype))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1), label="axis")
    check_values(client, name, x, axis=axis)
    if dtype != I8:
        check_gradients(
            client, name, x, sens=make_small_integer_sampler(rng)(shape, dtype), axis=axis
        )


@pytest.mark.parametrize("pad_mode", PAD_MODES)
@settings(deterministic_settings, max_examples=20)
@given(data=st.data(), mode=modes, dtype=dtypes, shape=shapes(max_size=2**19), rng=rngs)
def test_pad_and_gradient_match_reference(client, pad_mode, data, mode, dtype, shape, rng):
    client, x = client.options(mode=mode), data.draw(tensors(shape, dtype))
    attrs = {"paddings": data.draw(paddings(shape, pad_mode)), "mode": pad_mode, "value": 3}
    check_values(client, "pad", x, **attrs)
    if dtype != I8:
        padded_shape = tuple(np.sum(attrs["paddings"], axis=1) + shape)
        check_gradients(
            client, "pad", x, sens=make_small_integer_sampler(rng)(padded_shape, dtype), **attrs
        )


@parametrize_norms
@settings(deterministic_settings, max_examples=15)
@given(
    mode=modes, dtype=st.sampled_from([F32, F64, F16, I64]), call_shapes=cdist_shapes(), rng=rngs
)
def test_cdist_matches_reference(client, mode, dtype, call_shapes, p, rng):
    x1, x2 = (make_random_sampler(rng)(shape, dtype) for shape in call_shapes[:2])
    check_values(client.options(mode=mode), "cdist", x1, x2, p=p)


@parametrize_norms
@settings(deterministic_settings, max_examples=10)
@given(mode=modes, call_shapes=cdist_shapes(), rng=rngs)
def test_cdist_gradients_match_reference(client, mode, call_shapes, p, rng):
    x1, x2, sens = (make_small_integer_sampler(rng)(shape, F32) for shape in call_shapes)
    # Terms of one sign do not cancel, so even a sum of a million terms is well conditioned.
    x1, sens = x1 + 8, np.abs(sens)
    check_gradients(client.options(mode=mode), "cdist", x1, x2, sens=sens, p=p, tolerance=SUM)


@parametrize_norms
@settings(deterministic_settings, max_examples=10)
@given(mode=modes, call_shapes=cdist_shapes(), rng=rngs)
def test_cdist_grad_matches_reference(client, mode, call_shapes, p, rng):
    x1, x2, grad, dist = (
        make_small_integer_sampler(rng)(shape, F32) for shape in (*call_shapes, call_shapes[-1])
    )
    inputs = np.abs(grad), x1 + 6, x2, dist + 4
    check_values(client.options(mode=mode), "cdist_grad", *inputs, p=p)
