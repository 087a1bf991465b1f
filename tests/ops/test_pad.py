"""Edge cases of pad."""

from itertools import product
from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import check_gradients, check_values
from tests.ops.support.comparison import assert_matches
from tests.ops.support.dtypes import BF16, BOOL, F16, F32, F64, I8, I64, U64
from tests.ops.support.rows import require_nonempty
from tests.ops.support.samples import make_small_integer_sampler
from tests.ops.table.padding import PAD_MODES


@pytest.mark.parametrize(
    ("mode", "widths", "expected_row"),
    [
        ("constant", [3, -4], [0, 0]),
        ("reflect", [3, -2], [6, 7, 6, 5]),
        ("reflect", [0, 6], [5, 6, 7, 6, 5, 6, 7, 6, 5]),
        ("symmetric", [-2, 5], [7, 7, 6, 5, 5, 6]),
        ("edge", [3, -4], [5, 5]),
        ("wrap", [3, -1], [6, 5, 6, 5, 6]),
    ],
    ids=str,
)
def test_padding_precedes_cropping_except_in_wrap_mode(
    client, tile_row, mode, widths, expected_row
):
    x, expected = (tile_row(row, F32).reshape(-1, len(row)) for row in ([5, 6, 7], expected_row))
    assert_matches(client.run("pad", x, paddings=[[0, 0], widths], mode=mode), expected)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("length", [1, 2, 3])
def test_valid_width_pairs_on_short_axis(client, rng, mode, length):
    x = np.arange(1, length + 1, dtype=F32)

    def is_valid(widths):
        before, after = widths
        cropped_length = length + min(before, 0) + min(after, 0)
        return length + before + after >= 0 and (mode != "wrap" or cropped_length > 0)

    candidates = product([-4, -2, -1, 0, 1, 3, 8], repeat=2)
    for before, after in require_nonempty(filter(is_valid, candidates)):
        size = length + before + after
        attrs = {"paddings": [[before, after]], "mode": mode}
        check_values(client, "pad", x, **attrs)
        check_gradients(client, "pad", x, sens=make_small_integer_sampler(rng)(size, F32), **attrs)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_unpadded_empty_axis_is_accepted(mode_client, mode):
    actual = mode_client.run("pad", np.ones((0, 3), F32), paddings=[[0, 0], [1, 2]], mode=mode)
    assert_matches(actual, np.ones((0, 6), F32))


@pytest.mark.parametrize("mode", PAD_MODES)
def test_special_values_are_copied_unchanged(client, tile_row, mode):
    x = tile_row([-0.0, nan, 2.0**-149, -inf, 0.0], F32)
    check_values(client, "pad", x, paddings=[[x.size + 2, 3]], mode=mode)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (BOOL, True),
        (I8, -128),
        (I64, 2**53 + 1),
        (I64, -(2**63)),
        (U64, 2**64 - 1),
        (F16, 0.1),
        (BF16, 0.1),
        *((F32, value) for value in (0.1, -0.0, 2.0**-149, -inf, nan)),
        (F64, 0.1),
    ],
    ids=str,
)
def test_fill_value_is_exact_for_integers_and_rounded_for_floats(client, tile_row, dtype, value):
    x, fill = tile_row([0, 1, 0], dtype), tile_row([value], dtype)
    actual = client.run("pad", x, paddings=[[fill.size, 0]], value=value)
    assert_matches(actual, np.concatenate([fill, x]))


@pytest.mark.parametrize("mode", PAD_MODES[1:])
def test_value_is_ignored_outside_constant_mode(client, mode):
    check_values(client, "pad", np.arange(3, dtype=F32), paddings=[[2, 2]], mode=mode, value=9)


def test_non_finite_cotangents_of_fill_elements_are_discarded(mode_client, tile_row):
    x, border = tile_row([1, 2], F32), tile_row([inf, nan], F32)
    sens = np.concatenate([border, x, border])
    assert_matches(mode_client.grad("pad", x, sens=sens, paddings=[[x.size, x.size]], value=nan), x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("paddings", [[(1, 0), (2, 3), (4, 1)], [(0, 1), (3, 1), (0, 0)]])
@pytest.mark.parametrize("dtype", [np.bool, np.int8, np.float16, np.float64])
def test_large_tensor_has_bit_exact_values_and_gradient(client, mode, paddings, dtype):
    rng = np.random.default_rng(0)
    x = -rng.integers(0, 3, (70, 101, 5)).astype(float) * (1 if dtype != np.bool else -1)
    x = x.astype(dtype)
    actual = client.run("pad", x, paddings=paddings, mode=mode)
    assert actual.tobytes() == np.pad(x, paddings, mode).tobytes()
    if dtype == np.float64:
        source_ids = np.pad(np.arange(1, x.size + 1).reshape(x.shape), paddings, mode)
        sens = rng.integers(-9, 9, actual.shape).astype(float)
        expected = np.bincount(source_ids.ravel(), sens.ravel())[1:].reshape(x.shape)
        gradient = client.grad("pad", x, sens=sens, paddings=paddings, mode=mode)
        np.testing.assert_array_equal(gradient, expected)
