import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opserve as xp

pytestmark = pytest.mark.usefixtures("sent_requests")
X = np.array([3.0, 0.0, -1.0, 2.0, 3.0])


def double_positive_elements(x):
    x = xp.asarray(x, copy=True)
    x[x > 0] *= 2
    return x


# Each function's value at X, and the gradient of the sum of its squares.
DYNAMIC_SIZE_CASES = {
    "mask": (lambda x: x[x > 0], [3, 2, 3], [6, 0, 0, 4, 6]),
    "empty mask": (lambda x: x[x > 9], [], [0, 0, 0, 0, 0]),
    "masked write": (double_positive_elements, [6, 0, -1, 4, 6], [24, 0, -2, 16, 24]),
    "nonzero": (lambda x: x[xp.nonzero(x)], [3, -1, 2, 3], [6, 0, -2, 4, 6]),
    "unique_values": (xp.unique_values, [-1, 0, 2, 3], [6, 0, -2, 4, 0]),
    "unique_all": (lambda x: x[xp.unique_all(x).indices], [-1, 0, 2, 3], [6, 0, -2, 4, 0]),
    "repeat": (lambda x: x.repeat((x > 2).astype(xp.int8) * 2), [3] * 4, [12, 0, 0, 0, 12]),
}


@pytest.mark.parametrize("name", DYNAMIC_SIZE_CASES)
def test_a_size_may_depend_on_the_data_outside_traces(name):
    function, value, gradient = DYNAMIC_SIZE_CASES[name]
    assert function(xp.asarray(X)).tolist() == value
    with xp.context(mode="eager"):
        assert xp.grad(lambda x: xp.sum(function(x) ** 2))(X).tolist() == gradient


@pytest.mark.parametrize("name", DYNAMIC_SIZE_CASES)
def test_jit_and_vmap_reject_a_size_that_depends_on_the_data(name, mode):
    function = DYNAMIC_SIZE_CASES[name][0]
    for transformed, x in [(xp.jit(function), X), (xp.vmap(function), X[None])]:
        with pytest.raises(xp.TracedValueError, match="depends on the values") as caught:
            transformed(x)
        assert caught.value.code == "dynamic_shape"


def test_counts_whose_sum_would_wrap_are_rejected():
    with pytest.raises(xp.RequestError, match="the length"):
        xp.repeat([1, 2, 3], [2**63 - 1, 2**63 - 1, 4])


def test_a_new_axis_out_of_range_is_an_index_error():
    with pytest.raises(IndexError, match="expand_dims: axis 2"):
        xp.expand_dims(X, axis=2)


def test_a_scalar_may_be_assigned_under_a_traced_mask():
    def rectify(x):
        x[x < 0] = 0
        return x

    assert_array_equal(xp.jit(xp.vmap(rectify))(np.stack([X, -X])), np.maximum([X, -X], 0))


def test_an_earlier_optional_input_may_be_omitted(client):
    x, upper_bound = xp.asarray(X), np.arange(5.0)
    expected = np.minimum(X, upper_bound)
    assert_array_equal(xp.clip(x, max=xp.asarray(upper_bound)), expected)
    assert_array_equal(
        xp.jit(lambda x, upper_bound: x.clip(None, upper_bound))(x, upper_bound), expected
    )
    assert_array_equal(
        xp.grad(lambda upper_bound: x.clip(max=upper_bound))(upper_bound), upper_bound < X
    )
    assert_array_equal(client.run("clip", X, upper_bound, given=["max"]), expected)
    assert_array_equal(client.run("clip", X, upper_bound, min=0), np.maximum(expected, 0))
    with pytest.raises(xp.RequestError, match="one input, one attr, or omitted"):
        client.run("clip", X, upper_bound, given=["max"], max=1)


def test_result_type_and_can_cast_follow_promotion():
    assert xp.result_type(xp.int8, xp.uint8) == xp.int16
    assert xp.result_type(xp.asarray(X, dtype=xp.float32), xp.int64, 1.5) == xp.float32
    assert xp.result_type(xp.int8, 1.5) == xp.float64
    with pytest.raises(xp.RequestError):
        xp.result_type(xp.uint64, xp.int8)
    dtypes = xp.__array_namespace_info__().dtypes().values()
    for a, b in ((a, b) for a in dtypes for b in dtypes):
        assert xp.can_cast(a, b) == np.can_cast(a, b)


def test_dtypes_are_described():
    assert xp.isdtype(xp.bfloat16, "real floating")
    assert xp.isdtype(xp.uint8, ("bool", xp.uint8))
    assert not xp.isdtype(xp.bool, ("numeric", "complex floating"))
    with pytest.raises(xp.RequestError, match="real floating"):
        xp.isdtype(xp.float32, "floating")
    assert (xp.finfo(xp.bfloat16).eps, xp.finfo(xp.float16).min) == (2**-7, -65504)
    assert (xp.iinfo(xp.asarray([1])).min, xp.iinfo(xp.uint64).max) == (-(2**63), 2**64 - 1)


def test_the_namespace_describes_itself():
    x, info = xp.zeros(2), xp.__array_namespace_info__()
    assert x.__array_namespace__(api_version=xp.__array_api_version__) is xp
    with pytest.raises(ValueError, match="revision"):
        x.__array_namespace__(api_version="2019.01")
    assert info.default_dtypes()["real floating"] == x.dtype
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert "cpu" in info.devices()
    assert xp.ones((1,) * info.capabilities()["max dimensions"]).item() == 1
    assert xp.broadcast_shapes((2, 1), (), (3,)) == (2, 3)
    assert_array_equal(np.from_dlpack(xp.from_dlpack(X)), X)


@pytest.mark.parametrize("copy, is_copied", [(None, True), (True, True), (False, False)])
def test_dlpack_export_reports_a_copy(copy, is_copied):
    capsule = xp.asarray([1.0]).__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=copy)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    flags_offset, is_copied_mask = 24, 2  # From `DLManagedTensorVersioned` in dlpack.h.
    flags = ctypes.c_uint64.from_address(address + flags_offset).value
    assert bool(flags & is_copied_mask) == is_copied


def test_dlpack_export_to_another_device_raises():
    with pytest.raises(BufferError, match="dl_device"):
        xp.asarray([1.0]).__dlpack__(dl_device=(2, 0))


class GpuArray:
    """Imitates CuPy, whose arrays reach the CPU only through an explicit transfer."""

    def __init__(self, can_transfer=True):
        self.can_transfer = can_transfer

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != (1, 0) or copy is False or not self.can_transfer:
            raise BufferError("the array is on a GPU")
        return X.__dlpack__(max_version=max_version)


def test_dlpack_imports_from_another_device():
    assert_array_equal(xp.from_dlpack(GpuArray(), device="cpu").numpy(), X)
    assert_array_equal(xp.asarray(GpuArray()).numpy(), X)
    with pytest.raises(BufferError, match="on a GPU"):
        xp.from_dlpack(GpuArray(can_transfer=False))
    for error_type in (BufferError, ValueError):
        with pytest.raises(error_type, match="copied"):
            xp.from_dlpack(GpuArray(), copy=False)


def test_dlpack_without_a_copy_shares_memory():
    x = xp.asarray([1.0, 2.0])
    doubled, before = xp.jit(lambda: 2 * x), xp.asarray(x, copy=True)
    copy, shared = np.from_dlpack(x), np.from_dlpack(x, copy=False)
    assert doubled().tolist() == [2, 4]
    shared[0] = 5
    assert doubled().tolist() == [10, 4]
    x += 1
    assert [array.tolist() for array in (shared, before, copy)] == [[6, 3], [1, 2], [1, 2]]
    with pytest.raises(BufferError):
        np.from_dlpack(xp.nn.Parameter(x), copy=False)


def test_a_traced_function_may_make_tensors_from_attrs_alone(mode):
    def fill_tail(x):
        y = xp.zeros(5)
        y[1:] = x[1:] * xp.arange(4)
        return y

    assert xp.jit(fill_tail)(X).tolist() == [0, 0, -1, 4, 9]
    assert xp.vmap(xp.grad(xp.jit(fill_tail)))(X[None]).tolist() == [[0, 0, 1, 2, 3]]
    assert xp.jit(lambda: xp.eye(1))().tolist() == [[1]]
    assert xp.grad(lambda x: x * float(xp.arange(3)[2]))(1.0).item() == 2


def test_an_attr_may_be_an_integer_of_any_magnitude():
    x, huge = xp.asarray(X), 10**30
    assert not xp.eye(2, k=huge).any()
    assert_array_equal(x[-huge:huge], X)
    assert_array_equal(xp.jit(lambda x: x.roll(huge + 1))(x), np.roll(X, 1))
    assert xp.full((), huge, dtype=xp.float64).item() == 1e30
    with pytest.raises(xp.RequestError, match="fit"):
        xp.full((), huge, dtype=xp.int64)
