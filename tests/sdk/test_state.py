"""Python state around traces: changes invalidate a trace, and dropped objects are freed."""

import collections
import copy
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opserve
from opserve import grad, jit, jvp, nn, vmap

pytestmark = pytest.mark.usefixtures("mode")
X = np.array([1.0, 2])


class Scale(nn.Cell):
    def __init__(self):
        self.weight = nn.Parameter(X)

    def construct(self, x):
        return x * self.weight


@dataclasses.dataclass(frozen=True)
class Pair:
    a: object
    b: object


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: np.ones(2), lambda c: c.k, lambda c: c.k.fill(3)),
        (lambda: types.SimpleNamespace(v=1), lambda c: c.k.v, lambda c: setattr(c.k, "v", 3)),
        (lambda: {"a": 1}, lambda c: c.k.get("a", 3), lambda c: setattr(c, "k", {"b": 1})),
        (set, lambda c: 3 if c.k else 1, lambda c: c.k.add("frozen")),
        (int, lambda c: 3 if hasattr(c, "z") else 1, lambda c: setattr(c, "z", None)),
        (int, lambda c: c.shared, lambda c: setattr(type(c), "shared", 3)),
    ],
)
def test_a_change_inside_an_attribute_causes_a_retrace(make, read, change):
    cell, traces = type("Net", (nn.Cell,), {"shared": 1})(), []
    cell.k = make()
    function = jit(lambda x: traces.append(1) or x * read(cell))
    assert_array_equal([function(X), function(X)], [X, X])
    change(cell)
    assert_array_equal(function(X), 3 * X)
    assert len(traces) == 2


def test_a_counter_causes_a_retrace_only_if_its_value_is_used():
    class Counter(nn.Cell):
        count = 0

        @jit
        def construct(self, x, is_used):
            self.count += 1
            return x * self.count if is_used else x

    used, unused = Counter(), Counter()
    assert_array_equal([used(X, True) for _ in range(3)], [X, 2 * X, 3 * X])
    assert_array_equal([unused(X, False) for _ in range(3)], [X] * 3)
    assert unused.count == 1


def test_a_tensor_that_is_carried_in_an_attribute_is_never_stale():
    cell = nn.Cell()
    cell.total = opserve.asarray(X)

    @jit
    def add(x):
        total = cell.total = cell.total + x
        return total

    assert_array_equal(add(X), 2 * X)
    with pytest.raises(opserve.TracedValueError, match="assign it to a Parameter"):
        add(X)


def test_a_parameter_that_was_made_in_the_first_call_can_be_replaced():
    class Lazy(nn.Cell):
        weight = None

        @jit
        def construct(self, x):
            if self.weight is None:
                self.weight = nn.Parameter(np.ones(x.shape))
            return x * self.weight

    net = Lazy()
    assert_array_equal(net(X), X)
    net.weight = nn.Parameter(X)
    assert_array_equal(net(X), X * X)


def test_a_parameter_is_not_lost_or_truncated_by_an_update():
    net, count = Scale(), nn.Parameter([1, 2])
    with pytest.raises(opserve.RequestError, match=r"weight\.assign"):
        net.weight = net.weight - 1
    with pytest.raises(opserve.RequestError, match="cannot be written in place"):
        count -= 0.5
    assert_array_equal([*net.parameters(), count], [X, X])


def test_named_parameters_omits_no_parameter():
    net = nn.Cell()
    net.k = Pair(collections.deque([Scale()]), types.SimpleNamespace(c=nn.Parameter(X)))
    assert list(net.named_parameters()) == ["k.a.0.weight", "k.b.c"]
    net.k = {1: Scale(), "1": Scale()}
    with pytest.raises(opserve.RequestError, match="two Parameters"):
        net.named_parameters()


@pytest.mark.parametrize("static", [(), 0])
def test_traces_do_not_keep_an_argument_or_its_weights_alive(static):
    net, function = Scale(), jit(lambda net, x: net(x), static_argnums=static)
    assert_array_equal(function(net, X), X * X)
    weight = weakref.ref(net.weight.variable)
    del net
    gc.collect()
    assert weight() is None


def test_a_copy_of_a_cell_has_traces_of_its_own():
    net = Scale()
    net.fast = jit(net.construct)
    net.fast(X)
    other = copy.deepcopy(net)
    other.weight += 1
    assert_array_equal([net.fast(X), other.fast(X)], [X * X, X * (X + 1)])


def test_dataclasses_nest_tensors():
    class Net(nn.Cell):
        def construct(self, pair):
            return Pair(pair.a * pair.b, pair.b)

    pair = Pair(X, 2 * X)
    for function in (Net(), jit(Net()), vmap(Net())):
        assert_array_equal(function(pair).a, 2 * X * X)
    assert_array_equal(grad(Net())(pair, sens=Pair(X, 0 * X)).b, X * X)
    assert_array_equal(jvp(Net(), (pair,), (Pair(X, None),))[1].a, 2 * X * X)


@pytest.mark.parametrize("transform", [lambda f: f, grad, vmap, jit])
def test_a_container_without_tensors_is_passed_by_reference(transform):
    class Net(nn.Cell):
        def construct(self, x, counts):
            counts["calls"] += 1
            return x

    counts = collections.defaultdict(int)
    transform(Net())(X, counts)
    assert counts == {"calls": 1}


def test_static_arguments_are_checked_and_count_from_either_end():
    def fill(x, value):
        return x.pad([(1, 0)], value=value)

    assert jit(fill, static_argnums=-1)(X, value=0.5).tolist() == [0.5, 1, 2]
    for invalid in ({"static_argnums": 2}, {"static_argnames": "valu"}):
        with pytest.raises(opserve.RequestError, match=next(iter(invalid))):
            jit(fill, **invalid)
