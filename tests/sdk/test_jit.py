import numpy as np
import pytest
from numpy.testing import assert_allclose

import opserve
from opserve.nn import Parameter

pytestmark = pytest.mark.usefixtures("mode")
X = np.float32([1, 2, 3])


def test_a_function_is_traced_once_for_each_signature():
    traces = []

    @opserve.jit
    def scale(x, factor):
        traces.append((x.shape, x.dtype.name))
        return x * factor

    for x, factor in [(X, 2), (X[:2], 2), (X.astype(int), 2), (X, 3)] * 2:
        assert scale(x, factor).tolist() == (x * factor).tolist()
    assert traces == [((3,), "float32"), ((2,), "float32"), ((3,), "int64"), ((3,), "float32")]


def test_a_float_is_a_weak_input_unless_it_is_static():
    traces = []

    def scale(x, factor):
        traces.append(factor)
        return x * (factor * 2)

    for function, count in [
        (opserve.jit(scale), 1),
        (opserve.jit(scale, static_argnames="factor"), 2),
    ]:
        traces.clear()
        for factor in (0.5, 1.5, 0.5):
            np.testing.assert_array_equal(function(X, factor).numpy(), X * factor * 2, strict=True)
        assert len(traces) == count


def test_a_call_with_nested_transforms_is_one_request(sent_requests):
    inner = opserve.jit(lambda x: x * x)
    function = opserve.jit(lambda d: {"g": opserve.grad(inner)(d["x"]), "rest": [d["x"] + X, None]})
    for _ in range(2):
        sent_requests.clear()
        actual = function({"x": X})
        assert len(sent_requests) == 1
        assert actual["g"].tolist() == actual["rest"][0].tolist() == [2, 4, 6]
        assert actual["rest"][1] is None


def test_arguments_and_constants_may_be_returned_unchanged():
    actual = opserve.jit(lambda x, unused: (x, x, X * 2, 7))(X, X)
    assert_allclose(actual[:3], [X, X, X * 2])
    assert actual[3] == 7


@pytest.mark.parametrize(
    ("transform", "expected"), [(lambda f: f, X), (opserve.grad, 1), (opserve.vmap, X)]
)
def test_a_parameter_is_read_at_each_call(transform, expected):
    weight = Parameter(np.float32(2))
    function = opserve.jit(transform(opserve.jit(lambda x: x * weight)))
    assert_allclose(function(X), 2 * expected)
    weight.assign(5)
    assert_allclose(function(X), 5 * expected)


def test_an_assignment_is_visible_in_the_trace_and_committed_only_on_success():
    total = Parameter(X)

    @opserve.jit
    def accumulate(x):
        before = +total
        total.assign(total * 2)
        return before, total + x

    accumulate(X)
    assert_allclose(accumulate(X), [2 * X, 5 * X])
    with pytest.raises(opserve.RequestError):
        accumulate(X[:2])
    assert_allclose(total, 4 * X)


@pytest.mark.parametrize("concretize", [bool, float, np.asarray, opserve.Tensor.numpy])
@pytest.mark.parametrize("transform", [opserve.jit, opserve.vmap])
def test_concretizing_a_traced_value_is_an_error(transform, concretize):
    with pytest.raises(opserve.TracedValueError, match="To branch on it, use eager mode"):
        transform(lambda x: concretize(x.sum() > 0))(X)


def test_a_tensor_that_escaped_its_trace_has_no_value():
    escaped = []
    opserve.jit(lambda x: escaped.append(x + 1))(X)
    assert "<traced>" in repr(escaped[0])
    with pytest.raises(opserve.TracedValueError):
        escaped[0] + 1


def test_an_opaque_mutable_argument_is_rejected():
    with pytest.raises(opserve.RequestError, match="static_argnames"):
        opserve.jit(lambda x: x)(object())
