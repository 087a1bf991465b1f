"""Functions: capturing, inlining, printing and verification."""

import textwrap

import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function, trace_function
from opserve_core.ir.multi_result import Result
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.printer import format_function
from opserve_core.ir.types import TensorType
from opserve_core.ir.verifier import GraphVerificationError, verify_function
from opserve_core.primitives.broadcast import reduce_sum
from opserve_core.primitives.constants import full
from opserve_core.primitives.cumulative import CumulativeExtremum, Extremum
from opserve_core.primitives.elementwise import add, multiply, negate, subtract

VECTOR = TensorType(DType.FLOAT32, (4,))
CUMMAX = CumulativeExtremum(0, Extremum.MAX)


def assert_prints_as(function, expected):
    verify_function(function)
    assert format_function(function) == textwrap.dedent(expected).strip()


def test_printer_shows_types_attributes_constants_and_tuples():
    x = make_placeholder(VECTOR)
    values, indices = CUMMAX(x).unpack_results()
    total = reduce_sum(multiply(subtract(values, x), 0.5), [0])
    assert_prints_as(
        Function([x], [total, indices]),
        """
        function(%0: float32[4])
          %1: (float32[4], int64[4]) = CumulativeExtremum(axis=0, extremum=max) %0
          %2: float32[4] = Result(index=0) %1
          %3: int64[4] = Result(index=1) %1
          %4: float32[4] = subtract %2, %0
          %5: float32[4] = Literal(0.5)
          %6: float32[4] = multiply %4, %5
          %7: float32[] = Sum(axes=(0,)) %6
          return %7, %3
        """,
    )


def test_tracing_captures_outer_nodes_but_not_constants():
    outer, constant = negate(make_placeholder(VECTOR)), full((4,), 2, DType.FLOAT32)
    function, captures = trace_function(
        lambda inputs: [add(inputs[0], multiply(outer, constant)), outer], [VECTOR]
    )
    assert captures == [outer]
    assert_prints_as(
        function,
        """
        function(%0: float32[4], %1: float32[4])
          %2: float32[4] = Constant(2.0)
          %3: float32[4] = multiply %1, %2
          %4: float32[4] = add %0, %3
          return %4, %1
        """,
    )


def test_function_without_declared_parameters_keeps_its_own_computation():
    outer = make_placeholder(VECTOR)
    function, captures = trace_function(lambda _: [negate(outer)], [])
    assert captures == [outer]
    assert function.results[0].primitive == negate
    assert function.results[0].operands == tuple(function.parameters)


def test_tracing_captures_the_result_of_an_outer_tuple():
    outer = CUMMAX(make_placeholder(VECTOR))
    function, captures = trace_function(lambda _: [Result(1)(outer)], [])
    verify_function(function)
    assert [(x.primitive, x.operands) for x in captures] == [(Result(1), (outer,))]


def test_inlining_rebuilds_the_body_on_each_set_of_operands():
    function, _ = trace_function(lambda inputs: [subtract(*inputs)], [VECTOR, VECTOR])
    x, y = make_placeholder(VECTOR), make_placeholder(VECTOR)
    assert_prints_as(
        Function([x, y], function.inline([*function.inline([y, x]), y])),
        """
        function(%0: float32[4], %1: float32[4])
          %2: float32[4] = subtract %1, %0
          %3: float32[4] = subtract %2, %1
          return %3
        """,
    )


def test_function_can_be_inlined_on_its_own_parameters_swapped():
    function, _ = trace_function(lambda inputs: [subtract(*inputs)], [VECTOR, VECTOR])
    x, y = function.parameters
    assert function.inline([y, x])[0].operands == (y, x)


@pytest.mark.parametrize(
    "operand_types", [[], [TensorType(DType.FLOAT32, (5,))], [TensorType(DType.INT32, (4,))]]
)
def test_inlining_rejects_operands_of_other_types(operand_types):
    function, _ = trace_function(lambda inputs: inputs, [VECTOR])
    with pytest.raises(TypeError, match=r"expected operands of types \(float32\[4\]\)"):
        function.inline([make_placeholder(operand_type) for operand_type in operand_types])


INVALID_FUNCTIONS = {
    "is not a parameter": lambda x: Function([x], [add(x, make_placeholder(VECTOR))]),
    "is not an Input": lambda x: Function([x, negate(x)], [x]),
    "not distinct": lambda x: Function([x, x], [x]),
    "is a tuple": lambda x: Function([x], [CUMMAX(x)]),
    "without a Result": lambda x: Function([x], [negate(CUMMAX(x))]),
    r"Result\(index=2\).* does not accept": lambda x: Function(
        [x], [Node(Result(2), (CUMMAX(x),), VECTOR)]
    ),
    r"Result\(index=0\).* does not accept": lambda x: Function(
        [x], [Node(Result(0), (x,), VECTOR)]
    ),
    "add.* does not accept": lambda x: Function([x], [add(x, reduce_sum(x, [0]))]),
    r"inferred type int64\[4\]": lambda x: Function([x], [Node(Result(1), (CUMMAX(x),), VECTOR)]),
    "precedes its operand": lambda x: Function(
        [x], [Node(negate, (y := negate(x),), VECTOR, sequence_number=y.sequence_number)]
    ),
}


@pytest.mark.parametrize("message", INVALID_FUNCTIONS)
def test_verifier_rejects_invalid_function(message):
    function = INVALID_FUNCTIONS[message](make_placeholder(VECTOR))
    with pytest.raises(GraphVerificationError, match=message):
        verify_function(function)
