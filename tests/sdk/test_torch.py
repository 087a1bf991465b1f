import numpy as np
import pytest

import opserve
from tests.support.http import make_graph, make_node

torch = pytest.importorskip("torch")
SCALED = make_graph(
    make_node("sin", ["x"], "s"), make_node("multiply", ["s", {"attr": "k"}]), k=1.0
)


def make_leaf_tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    "call, shapes",
    [
        (lambda x, y: opserve.torch.run("cdist", x, y, p=3), [(3, 2), (2, 2)]),
        (lambda x: opserve.torch.run("cummin", x, axis=1)[0], [(2, 3)]),
        (lambda x: opserve.torch.run("pow", x.T, 3), [(2, 3)]),
        (lambda x: opserve.torch.run("take", x, torch.tensor([0, 0, 2])), [(3,)]),
        (lambda x: opserve.torch.run("multiply", np.arange(3.0), x), [()]),
        (lambda x: opserve.torch.run(SCALED, x, k=2.5), [(3,)]),
        (lambda x: opserve.torch.run("scaled", x, k=2.5), [(3,)]),
    ],
)
def test_first_and_second_derivatives_match_finite_differences(client, mode, call, shapes):
    client.put_graph("scaled", SCALED)
    assert torch.autograd.gradcheck(call, make_leaf_tensors(*shapes))
    assert torch.autograd.gradgradcheck(call, make_leaf_tensors(*shapes))


def test_dtypes_are_kept_and_indices_have_no_gradient(mode):
    x = torch.tensor([3, 1, 2], dtype=torch.bfloat16, requires_grad=True)
    values, indices = opserve.torch.run("cummin", x)
    assert (values.dtype, indices.tolist(), indices.requires_grad) == (
        torch.bfloat16,
        [0, 1, 1],
        False,
    )
    values.sum().backward()
    assert x.grad.tolist() == [1, 2, 0]


def test_modifying_an_input_before_backward_is_an_error(mode):
    x = make_leaf_tensors((3,))[0] * 2
    y = opserve.torch.run("sin", x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_gradients_reach_tensors_in_a_list(mode):
    a, b = make_leaf_tensors((2,), (2,))
    joined = opserve.torch.run("concat", [a, b])
    assert joined.shape == (4,)
    (joined.sum() + opserve.torch.run("sum", [b, b])).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([1, 1], [3, 3])


def test_backward_uses_the_inputs_and_graph_of_the_forward_call(client, mode):
    (x,), array = make_leaf_tensors(()), np.array(3.0)
    nodes = [make_node("multiply", ["x", "a"], "p"), make_node("multiply", ["p", "b"])]
    client.put_graph("times", make_graph(*nodes, inputs="x a b"))
    y = opserve.torch.run("times", x, array, client.put_tensor("b", np.float64(5)))
    array[()] = 0
    client.put_tensor("b", np.float64(0))
    client.put_graph("times", make_graph(make_node("abs", ["x"]), inputs="x a b"))
    y.backward()
    assert x.grad == 15


def test_attrs_may_be_pytorchs_dtypes_but_not_its_tensors(mode):
    x = torch.ones(2)
    assert opserve.torch.run("astype", x, dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(opserve.RequestError, match="'min' is a tensor"):
        opserve.torch.run("clip", x, min=x)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_backward_uses_the_refs_of_the_forward_pass(client, mode, is_stored, is_nested, is_deleted):
    client.put_tensor("exponent", np.array(3.0))
    graph = make_graph(make_node("pow", ["x", {"ref": "exponent"}]))
    if is_nested:
        node = {"op": "vmap", "inputs": ["x"], "attrs": {"graph": graph}, "outputs": ["y"]}
        graph = make_graph(node)
    client.put_graph("power", graph)
    x = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    y = opserve.torch.run("power" if is_stored else graph, x)
    graph.clear()
    client.delete_graph("power")
    client.put_tensor("exponent", np.array(5.0))
    if is_deleted:
        client.delete_tensor("exponent")
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert (first.item(), second.item()) == pytest.approx((12, 12))


def test_backward_uses_the_inputs_of_the_forward_pass(client, mode):
    client.put_tensor("factor", np.array([2.0]))
    weight, literal = opserve.nn.Parameter([2.0]), [2.0]
    (x,) = make_leaf_tensors((1,))
    factors = (weight, literal, {"ref": "factor"})
    total = sum(opserve.torch.run("multiply", x, factor) for factor in factors)
    weight += 1
    literal[0] = 3.0
    client.delete_tensor("factor")
    total.backward()
    assert x.grad.item() == 6


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.tensor, torch.from_dlpack])
def test_pytorch_rejects_a_differentiated_tensor(mode, convert):
    with pytest.raises(opserve.TracedValueError):
        opserve.grad(lambda x: x * convert(x).sum().item())(np.ones(2))
