"""Sorting at every length and dtype width: it is stable, NaN is last, and signed zeros tie."""

from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.comparison import EQUAL, assert_matches
from tests.ops.support.dtypes import BF16, BOOL, F32, F64, FLOATS, I8, I64, U64, upcast_to_float64
from tests.ops.support.samples import make_random_sampler

parametrize_dtypes = pytest.mark.parametrize("dtype", [F32, F64, BF16, I8, I64, U64], ids=str)
parametrize_shapes = pytest.mark.parametrize("shape", [(3, 19), (2**18 + 3,), (301, 1031)], ids=str)


def sample_with_ties(rng, shape, dtype):
    """Return an array of few distinct values: edge values of `dtype`, and pairs one ulp apart."""
    if dtype in FLOATS:
        one = np.ones(1, dtype)
        adjacent_floats = [*np.nextafter(one, one + one), *np.nextafter(one - one, -one)]
        values = [nan, -nan, inf, -inf, 0.0, -0.0, 1, -1, *adjacent_floats]
    else:
        min_value, max_value = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [
            min_value,
            min_value + 1,
            0,
            1,
            max_value // 2,
            max_value // 2 + 1,
            max_value - 1,
            max_value,
        ]
    return rng.choice(np.array(values, dtype), shape)


@parametrize_shapes
@parametrize_dtypes
@pytest.mark.parametrize("descending", [False, True], ids=["ascending", "descending"])
def test_sort_is_stable(client, rng, shape, dtype, descending):
    x = sample_with_ties(rng, shape, dtype)
    check_values(client, "sort", x, descending=descending)
    check_values(client, "argsort", x, descending=descending)


@pytest.mark.parametrize("dtype", [F32, F64, I64, BOOL], ids=str)
def test_long_columns_of_random_values_are_sorted(mode_client, rng, dtype):
    check_values(mode_client, "sort", make_random_sampler(rng)((70_001, 3), dtype), axis=0)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(F32, True), (F64, False), (U64, True), (I8, False)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((3, 19), 19),
        ((2**18 + 3,), 1),
        ((2**18 + 3,), 1000),
        ((2**18 + 3,), 2**17),
        ((301, 1031), 5),
    ],
    ids=str,
)
def test_topk_is_prefix_of_stable_sort(client, rng, shape, k, dtype, largest):
    random_values = make_random_sampler(rng)(shape, dtype)
    ascending, constant = (
        np.sort(random_values),
        np.full(shape, random_values.min() if largest else random_values.max()),
    )
    for x in (
        sample_with_ties(rng, shape, dtype),
        random_values,
        ascending,
        ascending[..., ::-1],
        constant,
    ):
        check_values(client, "topk", x, k=k, largest=largest)


def test_gradient_of_ties_follows_stable_permutation(mode_client, rng):
    x, sens = sample_with_ties(rng, (4099,), F32), np.arange(4099, dtype=F32)
    expected = np.argsort(np.argsort(x, kind="stable")).astype(F32)
    assert_matches(mode_client.grad("sort", x, sens=sens), expected, EQUAL)


@pytest.mark.parametrize("side", ["left", "right"])
class TestSearchsorted:
    @parametrize_dtypes
    def test_ties_and_nan_use_requested_side(self, client, rng, dtype, side):
        sorted_values = sample_with_ties(rng, (19,), dtype)
        sorted_values = sorted_values[np.argsort(upcast_to_float64(sorted_values))]
        check_values(
            client,
            "searchsorted",
            sorted_values,
            sample_with_ties(rng, (2**17 + 1,), dtype),
            side=side,
        )

    @pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 1024, 2**18 + 3])
    def test_every_insertion_index(self, client, length, side):
        sorted_values, values = 2 * np.arange(length), np.arange(-1, 2 * length + 1)
        check_values(client, "searchsorted", sorted_values, values, side=side)


@pytest.mark.parametrize("shape", [(3, 19), (2**17 + 1,)], ids=str)
@pytest.mark.parametrize("dtype", [F32, I64], ids=str)
def test_set_ops_merge_equal_values_but_not_nans(client, rng, shape, dtype):
    x = sample_with_ties(rng, shape, dtype)
    check_values(client, "unique_all", x)
    check_values(client, "unique_counts", x)
    check_values(client, "isin", x, x.ravel()[:6])
