import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opserve
from opserve import nn

pytestmark = pytest.mark.usefixtures("sent_requests")
X = np.float32([1, 2, 3])


class Scale(nn.Cell):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight, name="weight")

    def construct(self, x):
        return x * self.weight


class Chain(nn.Cell):
    def __init__(self, *weights):
        super().__init__()
        self.layers = [Scale(weight) for weight in weights]

    def construct(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_parameters_are_named_by_path_and_listed_once():
    net = Chain(X, X)
    net.more = {"tied": net.layers[0], "bias": nn.Parameter(X), "owner": net}
    assert list(net.named_parameters()) == ["layers.0.weight", "layers.1.weight", "more.bias"]


def test_one_cell_is_one_request_in_graph_mode_and_one_for_each_op_in_eager_mode(sent_requests):
    net, x = Chain(X, X, X), opserve.asarray(X)
    for mode, count in [("graph", 1), ("eager", 3), ("graph", 1)]:
        sent_requests.clear()
        with opserve.context(mode=mode):
            y = net(x)
        assert len(sent_requests) == count
        assert_allclose(y, X**4)


def test_gradients_are_for_inputs_weights_or_both(mode):
    net = Chain(2 * X, 3 * X)
    assert_allclose(opserve.grad(net)(X), 6 * X * X)
    dx, dw = opserve.grad(net, weights=net.parameters())(X, sens=X)
    assert_allclose([dx, *dw], np.outer([6, 3, 2], X**3))
    named = opserve.grad(net, None, net.named_parameters())(X)
    assert_allclose(named["layers.1.weight"], 2 * X * X)


def test_a_jitted_training_step_is_one_request_that_transfers_no_weights(sent_requests):
    net, x = Scale(np.ones(10_000, np.float32)), opserve.asarray(np.ones(10_000, np.float32))

    @opserve.jit
    def step(x, rate):
        loss, (dw,) = opserve.value_and_grad(lambda: net(net(x)).sum(), None, net.parameters())()
        net.weight -= rate * dw
        return loss

    sent_requests.clear()
    assert [step(x, 0.25).item() for _ in range(3)] == [10_000, 2500, 625]
    assert [request.body_buffers[1:] for request in sent_requests] == [[]] * 3


def test_a_jitted_cell_sees_replaced_attributes(mode):
    net = Chain(X)
    function = opserve.jit(net)
    assert_allclose(function(X), X**2)
    net.layers.append(Scale(X))
    assert_allclose(function(X), X**3)
    net.layers[0].weight = nn.Parameter(2 * X)
    assert_allclose(function(X), 2 * X**3)


def test_assign_keeps_the_dtype_the_shape_and_earlier_results():
    weight = nn.Parameter(X)
    before = +weight
    assert_array_equal(weight.assign(np.arange(3)).numpy(), X - 1, strict=True)
    assert_array_equal(before, X)
    with pytest.raises(opserve.RequestError, match=r"has shape \(3,\)"):
        weight.assign([1, 2])


@pytest.mark.parametrize("weight", [X, X.astype(opserve.bfloat16), X[0], np.ones((2, 0))])
def test_save_and_load_round_trip(tmp_path, weight):
    Chain(weight).save(tmp_path / "net.safetensors")
    net = Chain(np.zeros_like(weight))
    net.load(tmp_path / "net.safetensors")
    assert_array_equal(net.parameters()[0].numpy(), weight, strict=True)


def test_loading_a_mismatched_file_changes_no_parameter(tmp_path):
    net, path = Chain(X, X), tmp_path / "net.safetensors"
    Chain(2 * X, X[:2]).save(path)
    with pytest.raises(opserve.RequestError, match=r"layers\.1\.weight"):
        net.load(path)
    path.write_text("something else")
    with pytest.raises(opserve.RequestError, match="not safetensors"):
        net.load(path)
    assert_array_equal(net.parameters(), [X, X])
