"""Edge cases of cummin and cummax."""

from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import check_gradients, check_values
from tests.ops.support.comparison import EQUAL, assert_matches
from tests.ops.support.dtypes import BF16, F32, F64, I64, U64
from tests.ops.support.samples import make_small_integer_sampler

LONG_AXIS_LENGTH = 2**20 + 3
MIN_SUBNORMAL = 2.0**-149

# Cases are written for cummin. Multiplying them by `sign` makes them valid for cummax.
parametrize_signed_ops = pytest.mark.parametrize(("name", "sign"), [("cummin", 1), ("cummax", -1)])
parametrize_ops = pytest.mark.parametrize("name", ["cummin", "cummax"])


@parametrize_signed_ops
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("row", "indices"),
    [
        pytest.param([7, 7, 8, 7, 6], [0, 1, 1, 3, 4], id="tie-selects-last"),
        pytest.param([4, nan, -inf, nan, 3], [0, 1, 1, 3, 3], id="nan-propagates"),
        pytest.param([-0.0, 0.0, 1, -0.0, 0.0], [0, 1, 1, 3, 4], id="zeros-tie"),
        pytest.param([inf, inf, 1, -inf, -inf], [0, 1, 2, 3, 4], id="infinities-tie"),
        pytest.param(
            [2 * MIN_SUBNORMAL, MIN_SUBNORMAL, 2 * MIN_SUBNORMAL, 0, MIN_SUBNORMAL],
            [0, 1, 1, 3, 3],
            id="subnormals-differ",
        ),
    ],
)
def test_value_is_element_at_returned_index(client, tile_row, name, sign, axis, row, indices):
    def tile_along_axis(values, dtype):
        rows = tile_row(values, dtype).reshape(-1, len(values))
        return rows if axis == 1 else rows.T.copy()

    row = sign * np.array(row, F64)
    actual = client.run(name, tile_along_axis(row, F32), axis=axis)
    assert_matches(actual, (tile_along_axis(row[indices], F32), tile_along_axis(indices, I64)))


@parametrize_ops
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("special_value", [nan, 0.0, -0.0], ids=str)
def test_ties_and_nans_propagate_along_long_axis(client, rng, name, dtype, special_value):
    x = np.full(LONG_AXIS_LENGTH, 1 if name == "cummin" else -1, dtype)
    x[rng.choice(LONG_AXIS_LENGTH, 6)] = [special_value, -special_value] * 3
    check_values(client, name, x)


@parametrize_ops
@pytest.mark.parametrize("dtype", [I64, U64], ids=str)
def test_64_bit_integers_compare_exactly_at_range_limits(client, tile_row, name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    check_values(client, name, tile_row([high, high - 1, high - 2, high - 1, low], dtype))
    check_values(client, name, tile_row([low, low + 1, low + 2, low + 1, high], dtype))


@parametrize_ops
def test_gradient_propagates_only_to_returned_index(mode_client, rng, tile_row, name):
    x = tile_row([1, 1, -1, -1, 0.0, -0.0, 1], F32)
    x[-2] = nan
    check_gradients(mode_client, name, x, sens=make_small_integer_sampler(rng)(x.shape, F32))


@parametrize_signed_ops
def test_infinite_cotangent_affects_only_its_source_element(mode_client, tile_row, name, sign):
    x, sens, expected = (
        tile_row(row, F32).reshape(-1, 5)
        for row in ([3, 4, 2, 5, 1], [1, inf, 2, 3, 4], [inf, 0, 5, 0, 4])
    )
    assert_matches(mode_client.grad(name, sign * x, sens=sens, axis=1), expected, EQUAL)
