"""`parameters`, `save` and `load` cover every Parameter that a Cell references."""

import collections
import functools
import logging.handlers
import types
import weakref

import numpy as np
import pytest

import opserve
from opserve import nn


@pytest.fixture(autouse=True)
def current_client(client):
    with client:
        yield


class Model(nn.Cell):
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Holder:
    def __init__(self, weight):
        self.weight = weight

    def scale(self, x):
        return self.weight * x


class SlotsHolder:
    __slots__ = ("unset", "weight")

    def __init__(self, weight):
        self.weight = weight


@pytest.mark.parametrize(
    "wrap, expected_path",
    [
        (Holder, "part.weight"),
        (SlotsHolder, "part.weight"),
        (lambda w: Holder([Model(inner=SlotsHolder(w))]), "part.weight.0.inner.weight"),
        (lambda w: {w}, "part.item"),
        (lambda w: frozenset([Holder(w)]), "part.item.weight"),
        (lambda w: lambda x: w * x, "part.w"),
        (lambda w: lambda x, weight=w: weight * x, "part.0"),
        (lambda w: opserve.jit(lambda x: w * x), "part.function.w"),
        (lambda w: functools.partial(opserve.add, x2=w), "part.x2"),
        (lambda w: Holder(w).scale, "part.self.weight"),
        (lambda w: types.MappingProxyType({"w": w}), "part.w"),
        (lambda w: {"w": w}.values(), "part.0"),
        (lambda w: collections.OrderedDict(w=w).items(), "part.0.1"),
        (lambda w: collections.UserDict(w=w), "part.data.w"),
        (lambda w: type("Shared", (nn.Cell,), {"w": w})(), "part.w"),
    ],
)
def test_indirect_parameter_is_saved_and_loaded(wrap, expected_path, tmp_path):
    source, target = nn.Parameter([1.0, 2.0]), nn.Parameter(np.zeros(2))
    model = Model(part=wrap(source), logger=logging.getLogger(__name__), library=np)
    assert list(model.named_parameters()) == [expected_path]
    assert model.parameters()[0] is source
    model.save(tmp_path / "model.safetensors")
    Model(part=wrap(target)).load(tmp_path / "model.safetensors")
    assert target.tolist() == [1, 2]


def test_shared_parameter_keeps_its_direct_path():
    a, b = nn.Parameter(1.0), nn.Parameter(2.0)
    model = Model(frozen={a, b}, holder=Holder(a), layers=[a], other=Holder(b))
    model.holder.owner = model
    assert list(model.named_parameters()) == ["layers.0", "other.weight"]


def test_parameters_in_a_set_need_names_to_be_saved(tmp_path):
    named = Model(weights={nn.Parameter(1.0, "a"), nn.Parameter(2.0, "b")})
    assert list(named.named_parameters()) == ["weights.a", "weights.b"]
    unnamed = Model(weights={nn.Parameter(1.0), nn.Parameter(2.0)})
    assert [weight.item() for weight in unnamed.parameters()] == [1, 2]
    with pytest.raises(opserve.RequestError, match="distinct names"):
        unnamed.save(tmp_path / "model.safetensors")


def test_logged_parameter_does_not_belong_to_the_model():
    logger = logging.Logger("training")
    logger.addHandler(logging.handlers.BufferingHandler(capacity=10))
    logger.warning("%s", nn.Parameter(1.0))
    model = Model(weight=nn.Parameter(2.0), logger=logging.LoggerAdapter(logger))
    assert list(model.named_parameters()) == ["weight"]


def test_deep_container_and_dead_proxy_are_accepted():
    history = None
    for step in range(2000):
        history = (step, history)
    holder = Holder(weakref.proxy(Holder(None)))
    model = Model(weight=nn.Parameter(2.0), history=Holder(history), holder=holder)
    assert list(model.named_parameters()) == ["weight"]
