"""Loops that run one row tile at a time. Each test also checks the CPU program for its tiles."""

import numpy as np
import pytest

import opserve
from opserve_kernels.schedule.extern_calls import ExternTask
from opserve_kernels.schedule.program import IfTask
from tests.support.programs import compile_cpu_program, find_row_tiles, find_tasks, make_op_function

rng = np.random.default_rng(0)


def compute_softmax(x, axis):
    exponentials = np.exp(x.astype(float) - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def compute_softmax_gradient(probabilities, sens, axis):
    return probabilities * (sens - (sens * probabilities).sum(axis, keepdims=True))


def run_jitted(function, *arrays):
    return opserve.jit(lambda *tensors: function(opserve, *tensors))(*arrays)


def count_last_tile_rows(program, x):
    """Return the rows in the last tile of `program`, whose first input is `x`."""
    last_tile_start = find_row_tiles(program)[-1].views[0][1]
    return len(x) - last_tile_start // x[0].nbytes


@pytest.mark.parametrize("shape", [(4099, 1031), (4096, 1024), (200_003, 7), (37, 5, 9001)])
def test_softmax_and_its_gradient_run_in_cache_resident_tiles(client, shape):
    x, sens = rng.standard_normal((2, *shape), np.float32)
    program = compile_cpu_program(make_op_function("softmax"), x, kind="value_and_grad")
    assert {tiles.is_cache_resident for tiles in find_row_tiles(program)} == {True}

    y, dx = client.value_and_grad("softmax", x, sens=sens)
    expected = compute_softmax(x, -1)
    np.testing.assert_allclose(y, expected, rtol=1e-5)
    np.testing.assert_allclose(dx, compute_softmax_gradient(expected, sens, -1), atol=1e-6)


def test_a_loop_that_reads_other_rows_runs_after_all_tiles(client):
    def combine_rows(xp, x):
        centered = xp.subtract(x, xp.sum(x, axis=1, keepdims=True))
        row_max = xp.max(centered, axis=1, keepdims=True)
        scaled = xp.multiply(xp.flip(row_max, axis=0), centered)
        rolled = xp.roll(centered, shift=1, axis=0)
        return xp.add(xp.add(scaled, rolled), xp.matrix_transpose(centered))

    x = rng.integers(-9, 9, (1500, 1500))
    program = compile_cpu_program(combine_rows, x)
    row_tiles = find_row_tiles(program)
    assert program.tasks[0] is row_tiles[0]
    assert program.tasks[-1] is not row_tiles[-1]

    with client:
        np.testing.assert_array_equal(run_jitted(combine_rows, x), combine_rows(np, x))


@pytest.mark.parametrize("has_zero_distances", [False, True])
def test_cache_resident_tiles_run_their_nan_fallback(client, has_zero_distances):
    def find_min_distances(xp, x, y):
        return xp.min(xp.cdist(x, y), axis=1)

    x, y = rng.standard_normal((20_001, 5), np.float32), rng.standard_normal((100, 5), np.float32)
    if has_zero_distances:
        x[::777] = y[3]
    tiles = find_row_tiles(compile_cpu_program(find_min_distances, x, y))[0]
    assert tiles.is_cache_resident
    assert find_tasks(tiles.program, IfTask)

    expected = np.linalg.norm(x[:, None].astype(float) - y, axis=-1).min(1)
    with client:
        np.testing.assert_allclose(run_jitted(find_min_distances, x, y), expected, rtol=1e-6)


def test_a_nearest_neighbor_search_never_stores_all_distances():
    def find_neighbors(xp, x, y):
        return xp.topk(xp.cdist(x, y), k=5, largest=False)

    x, y = rng.standard_normal((1001, 8), np.float32), rng.standard_normal((200_000, 8), np.float32)
    row_tiles = find_row_tiles(compile_cpu_program(find_neighbors, x, y))
    assert {tiles.is_cache_resident for tiles in row_tiles} == {False}

    with opserve.local(memory_bytes=400 << 20):  # The distances alone take twice that.
        _, indices = run_jitted(find_neighbors, x, y)
        for row in (0, 500, 1000):
            expected = np.linalg.norm(x[row].astype(float) - y, axis=1).argsort()[:5]
            assert indices[row].tolist() == expected.tolist()


def test_cross_row_reductions_never_store_all_distances():
    def summarize_distances(xp, x, y):
        distances = xp.cdist(x, y, p=1)
        return xp.min(distances, axis=0), xp.max(distances, axis=1), xp.mean(distances)

    x = rng.standard_normal((12_001, 2), np.float32)
    y = rng.standard_normal((11_000, 2), np.float32)
    assert find_row_tiles(compile_cpu_program(summarize_distances, x, y))

    with opserve.local(memory_bytes=200 << 20):  # The distances alone take 500 MiB.
        column_min, row_max, mean = map(np.asarray, run_jitted(summarize_distances, x, y))
    sample = slice(None, None, 500)
    np.testing.assert_array_equal(column_min[sample], abs(x[:, None] - y[sample]).sum(-1).min(0))
    np.testing.assert_array_equal(row_max[sample], abs(x[sample, None] - y).sum(-1).max(1))
    total = sum(abs(chunk[:, None] - y).sum(dtype=float) for chunk in np.array_split(x, 100))
    np.testing.assert_allclose(mean, total / len(x) / len(y), rtol=1e-6)


def test_a_last_tile_of_one_row_is_sorted_too(client):
    def find_max_distances(xp, x, y):
        return xp.topk(xp.cdist(x, y, p=1), k=5)[0]

    x, y = rng.random((8193, 1), np.float32), rng.random((4096, 1), np.float32)
    program = compile_cpu_program(find_max_distances, x, y)
    assert count_last_tile_rows(program, x) == 1
    assert find_tasks(find_row_tiles(program)[-1].program, ExternTask)

    with client:
        actual = run_jitted(find_max_distances, x, y)
        np.testing.assert_array_equal(actual[-2:], -np.sort(-abs(x[-2:] - y.T))[:, :5])


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((32769, 10, 3), "forward"),
        ((2017, 16, 16), "forward"),
        ((2017, 16, 16), "grad"),
        ((17761, 17, 3), "grad"),
    ],
)
def test_a_last_tile_may_have_a_single_row(client, shape, kind):
    x, sens = rng.standard_normal((2, *shape), np.float32)
    program = compile_cpu_program(make_op_function("softmax", axis=1), x, kind=kind)
    assert count_last_tile_rows(program, x) == 1

    probabilities = compute_softmax(x, 1)
    if kind == "forward":
        np.testing.assert_allclose(client.run("softmax", x, axis=1), probabilities, rtol=1e-5)
    else:
        (dx,) = client.call("softmax", [x], {"axis": 1}, "grad", sens=[sens]).outputs
        np.testing.assert_allclose(dx, compute_softmax_gradient(probabilities, sens, 1), atol=1e-5)


def test_a_softmax_over_columns_is_not_tiled_and_stores_no_third_tensor():
    x = np.ones((2048, 2048), np.float32)
    assert not find_row_tiles(compile_cpu_program(make_op_function("softmax", axis=0), x))

    with opserve.local(memory_bytes=40 << 20) as client:
        np.testing.assert_array_equal(client.run("softmax", x, axis=0), 1 / 2048)
