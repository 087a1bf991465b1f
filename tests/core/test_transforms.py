"""jvp, vjp and vmap of functions and of multi-result primitives, checked against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.budget import NodeBudget, current_budget
from opserve_core.ir.function import trace_function
from opserve_core.ir.multi_result import MultiResultPrimitive, Result
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.dynamic_size import SizeResolver, UnresolvedSize
from opserve_core.primitives.elementwise import add, multiply, subtract
from opserve_core.transforms.autodiff import jvp_function, vjp_function
from opserve_core.transforms.batching import vmap_function
from opserve_core.transforms.call import Call, VmapLevel
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from tests.compiler.plan_runner import run_on_cpu

VECTOR = TensorType(DType.FLOAT64, (4,))
X, Y, U, V = np.random.default_rng(0).standard_normal((4, 4))


@dataclass(frozen=True)
class SumAndDifference(MultiResultPrimitive):
    """`(a + b, a - b)`, which is linear and is its own transpose."""

    def infer_result_types(self, a, b):
        return a.type, a.type

    def jvp_results(self, node, tangents):
        return self(*(t or zeros_like(node.operands[0]) for t in tangents)).unpack_results()

    def transpose_results(self, node, is_linear, cotangents):
        results = self.jvp_results(node, cotangents)
        return [
            y if is_required else None for y, is_required in zip(results, is_linear, strict=True)
        ]

    def batch(self, size):
        return self

    def decompose_result(self, node, index):
        return (add, subtract)[index](*node.operands)


def trace(builder, parameter_count=2):
    return trace_function(builder, [VECTOR] * parameter_count)[0]


def build_difference_of_squares(inputs):
    return [multiply(*SumAndDifference()(*inputs).unpack_results())]


@pytest.fixture(scope="module")
def assert_computes(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("kernels")

    def check_outputs(function, arrays, expected):
        plan = compile_graph(function, CPU, verify=True)
        outputs, *_ = run_on_cpu(plan, arrays, None, cache_directory)
        for actual, expected_output in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, expected_output, rtol=1e-12, strict=True)

    return check_outputs


def test_jvp_of_multi_result_primitive(assert_computes):
    function = jvp_function(trace(build_difference_of_squares), wrt=[0, 1])
    assert_computes(function, [X, Y, U, V], [X**2 - Y**2, 2 * X * U - 2 * Y * V])


@pytest.mark.parametrize("wrt", [[0, 1], [1]])
def test_vjp_transposes_multi_result_primitive(assert_computes, wrt):
    function = vjp_function(trace(build_difference_of_squares), wrt)
    gradients = [2 * X * U, -2 * Y * U]
    assert_computes(function, [X, Y, U], [X**2 - Y**2, *(gradients[index] for index in wrt)])


def test_vjp_with_one_result_unused_and_the_other_projected_twice(assert_computes):
    def build_outputs(inputs):
        node = SumAndDifference()(*inputs)
        return [Result(1)(node), Result(1)(node)]

    function = vjp_function(trace(build_outputs), wrt=[0, 1])
    assert_computes(function, [X, Y, U, V], [X - Y, X - Y, U + V, -U - V])


def test_second_derivative_of_function(assert_computes):
    function = jvp_function(vjp_function(trace(build_difference_of_squares), [0]), [0])
    expected = [X**2 - Y**2, 2 * X * U, 2 * X * V, 2 * U * V]
    assert_computes(function, [X, Y, U, V], expected)


def test_vmap_batches_only_the_marked_parameters(assert_computes):
    function = vmap_function(trace(build_difference_of_squares), [True, False], size=3)
    batch = np.stack([X, U, V])
    assert_computes(function, [batch, Y], [batch**2 - Y**2])


def test_integer_result_has_no_cotangent(assert_computes):
    function = vjp_function(trace(lambda inputs: OPS["cummax"].apply(inputs, {}), 1), wrt=[0])
    x, cotangent = np.array([1.0, 3, 2, 4]), np.array([1.0, 10, 100, 1000])
    expected = [np.array([1.0, 3, 3, 4]), np.array([0, 1, 1, 3]), np.array([1.0, 110, 0, 1000])]
    assert_computes(function, [x, cotangent], expected)


def test_tuple_node_consumes_from_the_node_budget():
    x, budget = make_placeholder(VECTOR), NodeBudget(10)
    token = current_budget.set(budget)
    SumAndDifference()(x, x)
    current_budget.reset(token)
    assert len(budget.nodes) == 1


def test_observer_receives_the_outermost_vmap_last():
    x, records = make_placeholder(TensorType(DType.FLOAT32, (2, 3))), []
    levels = [VmapLevel(in_axes=-1), VmapLevel()]
    (y,) = Call(list, [x], vmap_levels=levels, vmap_observer=records.append).build_outputs()
    assert len(records) == 2
    assert (records[-1].inputs, records[-1].outputs) == ([(x, 1)], [(y, 0)])


def test_dynamic_size_comes_from_the_resolver():
    x, nonzero = make_placeholder(VECTOR), OPS["nonzero"]
    with pytest.raises(UnresolvedSize) as interruption:
        nonzero.apply([x], {})
    _, *carried = interruption.value.outputs
    resolver = SizeResolver([(3, carried)])
    assert nonzero.apply([x], {}, resolver)[0].shape == (3,)
    with pytest.raises(UnresolvedSize):
        nonzero.apply([x], {}, resolver)
    assert list(nonzero.signature.parameters) == ["x"]
