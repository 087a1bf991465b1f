"""In eager mode, a conversion either keeps the derivative or raises."""

import cmath
import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve import nn


@pytest.fixture(autouse=True)
def eager_mode(client):
    with client, opserve.context(mode="eager"):
        yield


def differentiate_argument(function):
    return opserve.grad(function)(np.array(3.0)).item()


def differentiate_forward(function):
    return opserve.jvp(function, np.array(3.0), np.array(1.0))[1].item()


def differentiate_weight(function):
    weight = nn.Parameter(3.0)
    return opserve.grad(lambda: function(weight), argnums=None, weights=weight)().item()


@pytest.fixture(params=[differentiate_argument, differentiate_forward, differentiate_weight])
def differentiate(request):
    return request.param


@pytest.mark.parametrize(
    "convert",
    [
        float,
        complex,
        math.exp,
        cmath.exp,
        lambda x: math.fsum([x * 2]),
        lambda x: "%f" % x,  # noqa: UP031
        pickle.dumps,
        np.float64,
        np.float32,
        lambda x: np.array([x, x]),
        lambda x: np.from_dlpack(x),
        lambda x: opserve.grad(lambda y: y * float(x))(1.0),
    ],
)
def test_implicit_conversion_raises(differentiate, convert):
    with pytest.raises(opserve.TracedValueError, match="derivative would be lost"):
        differentiate(lambda x: (convert(x), x)[1])


def test_op_in_another_thread_raises(client, differentiate):
    def square(x):
        with client:
            return x * x

    with ThreadPoolExecutor(1) as pool, pytest.raises(opserve.TracedValueError, match="thread"):
        differentiate(lambda x: pool.submit(square, +x).result())


@pytest.mark.parametrize(
    "convert",
    [
        copy.copy,
        lambda x: copy.deepcopy({"x": [x]})["x"][0],
        lambda x: opserve.asarray([x, x * 2])[0],
        lambda x: opserve.asarray([[x, 1.0]], dtype=opserve.float32)[0, 0],
        opserve.from_dlpack,
        nn.Parameter,
    ],
)
def test_copy_keeps_the_derivative(differentiate, convert):
    assert differentiate(lambda x: x * convert(x)) == 6


@pytest.mark.parametrize(
    "fetch",
    [
        lambda x: x.item(),
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: float(f"{x:.1f}"),
        lambda x: 3 if x > 0 and "3." in f"{x}" else 0,
        int,
        math.floor,
        math.ceil,
        lambda x: float(opserve.stop_gradient(x)),
        lambda x: float((x > 0) * 3.0),
        lambda x: float(opserve.asarray(1.5) * 2),
        lambda x: float(nn.Parameter(1.5) * 2),
    ],
)
def test_constants_can_be_fetched(differentiate, fetch):
    assert differentiate(lambda x: x * fetch(x)) == 3


def test_tensor_converts_after_differentiation():
    intermediates = []
    differentiate_argument(lambda x: intermediates.append(x * 2) or x)
    assert float(intermediates[0]) == 6
