import copy
import inspect
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opserve
from tests.support.processes import wait_until
from tools.stubs import generate_stubs

pytestmark = pytest.mark.usefixtures("sent_requests")
X = np.float32([[3, 1, 2], [4, 2, 8]])


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_an_operator_takes_a_tensor_array_or_number_on_either_side(name):
    apply, x = getattr(operator, name), opserve.asarray(X)
    for other, numpy_operand in [
        (opserve.asarray(X[0]), X[0]),
        (X[0], X[0]),
        (2, 2),
        (X[0, 2], X[0, 2]),
    ]:
        for actual, expected in [
            (apply(x, other), apply(X, numpy_operand)),
            (apply(other, x), apply(numpy_operand, X)),
        ]:
            assert isinstance(actual, opserve.Tensor)
            assert_array_equal(actual.numpy(), expected, strict=True)


def test_methods_and_properties_follow_numpy():
    x = opserve.asarray(X)
    assert (x.shape, x.dtype, x.ndim, x.size, len(x)) == ((2, 3), np.float32, 2, 6, 2)
    assert_array_equal(-x @ x.T, -X @ X.T)
    assert_array_equal(X @ x.mT, X @ X.T)
    assert_array_equal(x.reshape(3, -1).sum(axis=0), X.reshape(3, -1).sum(0))
    assert_array_equal(x.pad(((1, -1), (0, 1))), [[0, 0, 0, 0], [3, 1, 2, 0]])
    assert_array_equal(np.concatenate([x, x]), np.concatenate([X, X]))
    assert (float(x.sum()), int(x.sum()), f"{x.sum():.1f}") == (20, 20, "20.0")
    assert_array_equal(pickle.loads(pickle.dumps(x)), X)
    assert_array_equal(copy.deepcopy(x), X)


def test_a_repr_shows_small_tensors_and_fetches_no_large_one(sent_requests):
    assert repr(opserve.asarray([1, 2])) == "Tensor([1, 2], shape=(2,), dtype=int64)"
    large = opserve.asarray(np.zeros(5000, np.float32))
    sent_requests.clear()
    assert repr(large) == "Tensor(..., shape=(5000,), dtype=float32)"
    assert not sent_requests


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda x: x + np.ones(4), r"add: shapes \(2, 3\) and \(4,\) do not broadcast"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x.reshape(4), "reshape"),
        (lambda x: x.cummin(axis=2), "axis"),
        (lambda x: x.cummin(axes=0), "axes"),
        (lambda x: x.astype("float33"), "float33"),
        (lambda x: x + 300, "300 does not fit in uint8"),
        (lambda x: x.sum(axis=x), "is a tensor"),
        (bool, "to a scalar"),
    ],
)
def test_an_invalid_call_raises_without_a_request(sent_requests, invalid_call, message):
    x = opserve.asarray(X, dtype="uint8")
    sent_requests.clear()
    with pytest.raises(opserve.RequestError, match=message):
        invalid_call(x)
    assert not sent_requests


def test_a_dropped_tensor_is_freed_without_another_op(client):
    def count_resident_tensors():
        return sum(tensor["shape"] == [7, 11] for tensor in client.tensors())

    x = opserve.asarray(np.ones((7, 11)))
    y = x + 1 + 1
    del x
    wait_until(lambda: count_resident_tensors() == 1)
    assert (y.numpy() == 3).all()
    del y
    wait_until(lambda: count_resident_tensors() == 0)


@pytest.mark.parametrize(
    "x", [X.T, X[::-1, ::2], X.astype(">f4"), np.broadcast_to(X, (2, 2, 3)), X[0, 0], X[:, :0]]
)
def test_asarray_takes_any_layout(x):
    assert_array_equal(opserve.asarray(x).numpy(), np.asarray(x, np.float32), strict=True)


@pytest.mark.parametrize("x", [[[1, 2], [3, 4]], [1, 2.5], [True], [], 3, 0.5, [2**64 - 1]])
def test_asarray_takes_lists_and_numbers(x):
    assert_array_equal(opserve.asarray(x).numpy(), np.array(x), strict=True)


@pytest.mark.parametrize("dtype", ["float16", np.int8, opserve.bfloat16, float, int, bool])
def test_asarray_converts(dtype):
    for x in (X, X.tolist(), opserve.asarray(X)):
        assert_array_equal(opserve.asarray(x, dtype=dtype).numpy(), X.astype(dtype), strict=True)


def test_asarray_casts_python_scalars_to_the_requested_dtype():
    assert opserve.asarray([(1, 2**64 - 1)], dtype="uint64").tolist() == [[1, 2**64 - 1]]
    assert opserve.asarray([10**30, 0.5], dtype="float64").tolist() == [1e30, 0.5]
    assert opserve.asarray([[], []], dtype="int8").shape == (2, 0)
    for invalid in (300, [1.5], [[1], [2, 3]]):
        with pytest.raises(opserve.RequestError):
            opserve.asarray(invalid, dtype="int8")


def test_asarray_copies():
    array = X.copy()
    x = opserve.asarray(array)
    array[:] = x.numpy()[:] = 0
    assert_array_equal(x, X)


def test_asarray_takes_dlpack():
    class Exporter:
        __dlpack__, __dlpack_device__ = X.T.__dlpack__, X.T.__dlpack_device__

    assert_array_equal(opserve.asarray(Exporter()), X.T)


def test_asarray_takes_pytorch_tensors():
    torch = pytest.importorskip("torch")
    for name in ("float32", "bfloat16"):
        x = opserve.asarray(torch.tensor(X, dtype=getattr(torch, name), requires_grad=True).T)
        assert (x.dtype.name, x.tolist()) == (name, X.T.tolist())


def test_every_op_is_a_documented_function_and_method(client):
    for op in client.ops():
        function = getattr(opserve, op["name"])
        assert function.__doc__
        assert list(inspect.signature(function).parameters)[: len(op["inputs"])] == op["inputs"]
        if op["inputs"] == ["x1", "x2"]:
            assert hasattr(opserve.Tensor, op["name"])


def test_the_stubs_are_up_to_date():
    for path, expected_text in generate_stubs().items():
        assert path.read_text() == expected_text


def test_asarray_of_a_ref_is_a_snapshot_of_the_stored_tensor(client, mode):
    ref = client.put_tensor("stored", np.float32([1, 2]))
    x, doubled = opserve.asarray(opserve.Ref("stored")), opserve.multiply(ref, 2)
    derivative = opserve.jit(opserve.grad(lambda v: opserve.multiply(v, ref)))(x)
    client.delete_tensor("stored")
    assert (x.tolist(), doubled.tolist(), derivative.tolist()) == ([1, 2], [2, 4], [1, 2])


def test_an_op_function_is_pickled_by_reference():
    assert pickle.loads(pickle.dumps(opserve.tanh)) is opserve.tanh
