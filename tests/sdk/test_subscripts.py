import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opserve
from opserve import nn

pytestmark = pytest.mark.usefixtures("sent_requests")
X = np.arange(120.0).reshape(3, 4, 2, 5)


def make_random_key(rng):
    """Return a random key whose index tensors and masks select 3 elements or broadcast to 3."""
    groups, axis = [], 0
    while axis < X.ndim:
        kind, length, count = rng.integers(6), X.shape[axis], 1
        if kind == 0:
            item = int(rng.integers(-length, length))
        elif kind == 1:
            item = rng.integers(-length, length, [(3,), (2, 1), ()][rng.integers(3)])
        elif kind == 2 and np.prod(lengths := X.shape[axis : axis + rng.integers(1, 3)]) >= 3:
            item, count = rng.permutation(np.prod(lengths)).reshape(lengths) < 3, len(lengths)
        else:
            bounds = [None if rng.random() < 0.7 else int(rng.integers(-6, 6)) for _ in range(2)]
            item = slice(*bounds, [None, 2, -1, -3][rng.integers(4)])
        groups.append([item, None] if rng.random() < 0.15 else [item])
        axis += count
    start = rng.integers(len(groups) + 1)
    if rng.random() < 0.5:
        groups[start : start + rng.integers(3)] = [[...]]
    elif rng.random() < 0.5:
        del groups[start:]
    return tuple(item for group in groups for item in group)


def assign_item(x, value, key):
    x[key] = value
    return x


@pytest.mark.parametrize("seed", range(24))
def test_a_key_reads_and_writes_as_in_numpy_and_carries_gradients(seed):
    rng = np.random.default_rng(seed)
    key = make_random_key(rng)
    flat_indices = X.astype(int)[key]
    value = -1.0 - np.arange(flat_indices.size).reshape(flat_indices.shape)
    expected = assign_item(X.copy(), value, key)

    with opserve.context(mode="eager"):
        read, dx = opserve.value_and_grad(lambda x: x[key])(X, sens=value)
        assert_array_equal(read.numpy(), X[key], strict=True)
        assert_array_equal(
            dx.numpy().ravel(), np.bincount(flat_indices.ravel(), value.ravel(), X.size)
        )

        write = opserve.value_and_grad(lambda x, v: assign_item(x, v, key), argnums=(0, 1))
        actual, (dx, dvalue) = write(X, value, sens=X + 1)
    assert_array_equal(actual.numpy(), expected, strict=True)
    assert_array_equal(dx, np.where(expected >= 0, X + 1, 0))
    assert_array_equal(dvalue, np.where(expected[key] == value, flat_indices + 1, 0))


@pytest.mark.parametrize(
    "key", [3, -4, (0, 0, 0, 5), (0,) * 5, (..., ...), 1.0, "a", [3], np.ones(2, bool)]
)
def test_an_invalid_key_is_an_index_error(key):
    with pytest.raises(IndexError):
        opserve.asarray(X)[key]


def test_the_elements_of_a_small_tensor_cost_one_request_in_all(sent_requests):
    x = opserve.asarray(X) + 1
    sent_requests.clear()
    assert [float(x[index]) for index in np.ndindex(X.shape)] == (X + 1).ravel().tolist()
    assert len(sent_requests) == 1
    last = x[-1, -1, -1, -1]
    x[-1] = 0
    assert (last.shape, (last + 1).item(), x[-1, -1, -1, -1].item()) == ((), 121, 0)


def test_an_element_of_a_large_tensor_is_indexed_in_the_service(sent_requests):
    x = opserve.arange(100_000)
    sent_requests.clear()
    assert int(x[-2]) == 99_998
    assert [request.path for request in sent_requests] == ["/v1/ops/getitem"]


def test_a_write_changes_no_slice_and_no_copy():
    x = opserve.asarray([1, 2, 3])
    same, sliced, copy = opserve.asarray(x), x[:2], opserve.asarray(x, copy=True)
    x[0], sliced[1] = 7, 8
    assert [array.tolist() for array in (same, sliced, copy)] == [[7, 2, 3], [1, 8], [1, 2, 3]]


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]


@pytest.mark.parametrize("name", [*ARITHMETIC, "and", "or", "xor", "lshift", "rshift"])
def test_an_in_place_operator_keeps_the_tensor_and_its_dtype(name):
    apply = getattr(operator, f"i{name}")
    array = np.array([[7, 2], [3, 5]], np.float32 if name == "truediv" else np.int16)
    other, x = np.int8([[1, 2], [2, 1]]), opserve.asarray(array)
    assert apply(x, opserve.asarray(other)) is x
    assert_array_equal(x.numpy(), apply(array, other), strict=True)


@pytest.mark.parametrize("other", [0.5, [[1], [2]]])
def test_an_in_place_operator_rejects_another_kind_or_shape(other):
    x = opserve.asarray([1, 2])
    with pytest.raises(opserve.RequestError, match="in place"):
        x += other
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("make", [opserve.asarray, nn.Parameter])
def test_a_jitted_function_sees_writes_to_what_it_captured(make):
    w, x = make([1.0, 2.0]), opserve.ones(2)
    inner = opserve.jit(lambda x: x * w)
    functions = [inner, opserve.jit(lambda x: inner(x)), opserve.jit(opserve.grad(inner))]
    assert [f(x).tolist() for f in functions] == [[1, 2]] * 3
    w[0] = 5
    assert [f(x).tolist() for f in functions] == [[5, 2]] * 3
    operator.iadd(w, 1)
    assert [f(x).tolist() for f in functions[::-1]] == [[6, 3]] * 3


def test_a_jitted_function_sees_writes_made_in_an_enclosing_trace():
    def outer(x):
        w = opserve.asarray([1.0, 2.0])
        inner = opserve.jit(lambda x: x * w)
        before = inner(x)
        w[0] = 5
        return opserve.stack([before, inner(x)])

    assert opserve.jit(outer)(np.ones(2)).tolist() == [[1, 2], [5, 2]]


def test_a_traced_function_writes_to_no_tensor_of_its_caller():
    x = opserve.asarray([1, 2])
    assert opserve.jit(lambda x: assign_item(x, 0, 0))(x).tolist() == [0, 2]
    with pytest.raises(opserve.TracedValueError, match="copy this one first"):
        opserve.jit(lambda value: assign_item(x, value, 0))(x[1])
    assert x.tolist() == [1, 2]


def test_a_loop_over_300_rows_has_the_right_gradient(mode):
    x = np.arange(600.0).reshape(300, 2)
    gradient = opserve.grad(lambda x: sum(row[0] * row[1] for row in x))(x)
    assert_array_equal(gradient, x[:, ::-1])
