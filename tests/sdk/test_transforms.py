import itertools

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose

import opserve
from opserve import grad, jit, jvp, value_and_grad, vmap

pytestmark = pytest.mark.usefixtures("mode")
X, Y = np.array([1.0, -2, 3]), np.array([4.0, 5, 6])
# Each transform, with the order of the derivative that it takes of an elementwise function.
TRANSFORMS = {
    "grad": (grad, 1),
    "value_and_grad": (lambda f: lambda x: value_and_grad(f)(x)[1], 1),
    "jvp": (lambda f: lambda x: jvp(f, (x,), (np.ones(x.shape),))[1], 1),
    "vmap": (vmap, 0),
    "jit": (jit, 0),
}


def test_transforms_compose_three_deep_in_any_order():
    x = np.arange(8.0).reshape(2, 2, 2) - 3
    for names in itertools.product(TRANSFORMS, repeat=3):
        if "value_and_grad" in names[::2]:  # shares grad's code, so one position suffices
            continue
        function, expected = lambda x: x * x * x * x - x, Polynomial([0, -1, 0, 0, 1])
        for transform, order in map(TRANSFORMS.get, names):
            function, expected = transform(function), expected.deriv(order)
        assert_allclose(function(x), expected(x), err_msg=str(names))


def test_an_inner_derivative_does_not_confuse_its_variable_with_an_outer_one():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(3.0).item() == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0).item() == 6


def test_a_hessian_is_vmap_of_jvp_of_grad():
    gradient = grad(lambda x: (x * x).sum() * x.sum())
    hessian = vmap(lambda v: jvp(gradient, (X,), (v,))[1])(np.eye(3))
    assert_allclose(hessian, 2 * (X.sum() * np.eye(3) + X + X[:, None]))


def compute_products(tree):
    a, (b,) = tree["a"], tree["rest"]
    return {"ab": a * b, "more": (a * a, a > 0)}


def test_gradients_and_cotangents_are_nested_like_arguments_and_outputs():
    value, actual = value_and_grad(compute_products)(
        {"a": X, "rest": [Y]}, sens={"ab": Y, "more": (X, None)}
    )
    assert_allclose(value["ab"], X * Y)
    assert_allclose(actual["a"], Y * Y + 2 * X * X)
    assert isinstance(actual["rest"], list)
    assert_allclose(actual["rest"], [X * Y])


def test_tangents_are_nested_like_primals_and_outputs():
    _, actual = jvp(compute_products, ({"a": X, "rest": [Y]},), ({"rest": [None], "a": Y},))
    assert_allclose([actual["ab"], actual["more"][0]], [Y * Y, 2 * X * Y])
    assert actual["more"][1] is None


def test_axes_are_nested_like_arguments_and_outputs():
    batch = np.outer(X, [1, 2])
    mapped = vmap(compute_products, ({"a": 1, "rest": None},), {"ab": 0, "more": -1})
    actual = mapped({"a": batch, "rest": [Y]})
    assert_allclose(actual["ab"], batch.T * Y)
    assert_allclose(actual["more"][0], batch * batch)


def test_repeated_and_unused_arguments_get_their_own_gradients():
    x = opserve.asarray(X)
    assert_allclose(grad(lambda a, b, c: a * b * b, (0, 1, 2))(x, x, x), [X * X, 2 * X * X, 0 * X])


def test_aux_is_returned_and_not_differentiated():
    gradient, aux = grad(lambda x: (x * x, {"y": x * 10}), has_aux=True)(X)
    assert_allclose([gradient, aux["y"]], [2 * X, 10 * X])


def test_only_eager_mode_may_branch_under_grad(mode):
    def function(x):
        return x * x * x if x > 0 else -x

    if mode == "graph":
        with pytest.raises(opserve.TracedValueError):
            grad(function)(2.0)
        return
    assert [grad(function)(x).item() for x in (2.0, -2.0)] == [12, -1]
    assert [grad(grad(function))(x).item() for x in (2.0, -2.0)] == [12, 0]
    assert jvp(function, 2.0, 1.0)[1].item() == 12


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: grad(opserve.negative)(np.arange(3)), "must be floating"),
        (lambda: grad(opserve.negative, 1)(X), "argnums"),
        (lambda: grad(opserve.negative)(X, sens=Y[:2]), "shape"),
        (lambda: grad(opserve.negative, has_aux=True)(X), "pair"),
        (lambda: grad(lambda x: None)(X), "no tensor"),
        (lambda: jvp(opserve.add, (X, Y), (X,)), "2 entries"),
        (lambda: vmap(opserve.add)(X, Y[:2]), "vmap"),
        (lambda: vmap(opserve.negative, 1)(X), "in_axes"),
    ],
)
def test_an_invalid_transform_is_rejected_with_no_round_trip(sent_requests, invalid_call, message):
    with pytest.raises(opserve.RequestError, match=message):
        invalid_call()
    assert not sent_requests


def test_a_numpy_function_rejects_a_differentiated_tensor(client):
    with client, opserve.context(mode="eager"), pytest.raises(opserve.TracedValueError):
        opserve.grad(lambda x: np.sum(x * x))(np.ones(2))
