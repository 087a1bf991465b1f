"""Edge cases of minimum and maximum."""

from math import inf, nan

import ml_dtypes
import pytest

from tests.ops.support.comparison import EQUAL, assert_matches
from tests.ops.support.dtypes import BF16, F32, FLOATS

# Cases are written for minimum. Multiplying them by `sign` makes them valid for maximum.
pytestmark = pytest.mark.parametrize(("name", "sign"), [("minimum", 1), ("maximum", -1)])


@pytest.fixture
def tile_signed(tile_row, sign):
    return lambda values, dtype: tile_row([sign * float(x) for x in values], dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
class TestValues:
    def test_nan_propagates_from_either_operand(self, client, tile_signed, name, dtype):
        a, b = (
            tile_signed([nan, -inf, nan, 2, inf], dtype),
            tile_signed([-inf, nan, nan, 3, 4], dtype),
        )
        assert_matches(client.run(name, a, b), tile_signed([nan, nan, nan, 2, 4], dtype))

    def test_negative_zero_is_less_than_positive_zero(self, client, tile_signed, name, dtype):
        a, b = tile_signed([0.0, -0.0, 0.0], dtype), tile_signed([-0.0, 0.0, 0.0], dtype)
        assert_matches(client.run(name, a, b), tile_signed([-0.0, -0.0, 0.0], dtype))

    def test_subnormals_are_ordered_and_preserved(self, client, tile_signed, name, dtype):
        min_subnormal = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        a, b = (
            tile_signed([min_subnormal, 2 * min_subnormal, 0], dtype),
            tile_signed([2 * min_subnormal, min_subnormal, -min_subnormal], dtype),
        )
        assert_matches(
            client.run(name, a, b),
            tile_signed([min_subnormal, min_subnormal, -min_subnormal], dtype),
        )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("a", "b", "sens", "expected_da", "expected_db"),
    [
        pytest.param([3, -0.0, inf], [3, 0, inf], [2, 6, 8], [1, 3, 4], [1, 3, 4], id="tie-halves"),
        pytest.param([nan, 7, nan], [7, nan, nan], [4, 6, 8], [4, 6, 8], [4, 6, 8], id="nan-both"),
        pytest.param(
            [0, 9, 0],
            [9, 0, 9],
            [-inf, inf, nan],
            [-inf, 0, nan],
            [0, inf, 0],
            id="unselected-zero",
        ),
    ],
)
def test_cotangent_propagates_to_selected_tied_and_unordered_operands(
    mode_client, tile_row, tile_signed, name, dtype, a, b, sens, expected_da, expected_db
):
    gradients = mode_client.grad(
        name, tile_signed(a, dtype), tile_signed(b, dtype), sens=tile_row(sens, dtype)
    )
    assert_matches(gradients, (tile_row(expected_da, dtype), tile_row(expected_db, dtype)), EQUAL)


def test_tangents_follow_same_rules_as_cotangents(mode_client, tile_row, tile_signed, name):
    a, b = tile_signed([0, 9, 3, -0.0, nan], F32), tile_signed([9, 0, 3, 0, 1], F32)
    tangents = tile_row([2, inf, 2, 2, 2], F32), tile_row([nan, 8, 8, 8, 8], F32)
    _, tangent = mode_client.jvp(name, a, b, tangents=tangents)
    assert_matches(tangent, tile_row([2, 8, 5, 5, 10], F32))
