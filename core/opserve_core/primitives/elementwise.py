"""Elementwise arithmetic, comparison and conversion. A primitive's operands have the same shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from opserve_core.dtypes import DType, Number, round_floats
from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import TensorType
from opserve_core.primitives.constants import Constant, WeakScalar, full, full_like
from opserve_core.primitives.type_rules import TypePreservingPrimitive


class Elementwise(TypePreservingPrimitive):
    """Base class of primitives that compute each element independently of the others.

    The Jacobian is diagonal, so the JVP rule is also the transpose rule.
    """

    def accepts_operands(self, *operands: Node) -> bool:
        return len({x.shape for x in operands}) == 1

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node | None:
        return self.jvp(node, index, cotangent)

    def batch(self, size: int) -> Primitive:
        return self


# A partial derivative rule, called as `rule(tangent, result, *operands)`, or None if the derivative
# is zero. It returns that operand's contribution to the result's tangent. The lambdas below name
# the tangent `t` and the result `y`.
PartialDerivative = Callable[..., Node] | None


@dataclass(frozen=True)
class ElementwiseOp(Elementwise):
    """A scalar operation that every backend implements under the name `opcode`.

    `partials` has one rule per operand, or is empty if every derivative is zero. `result_dtype`
    defaults to the last operand's dtype. Python scalar operands become literal constants.
    """

    opcode: str
    partials: tuple[PartialDerivative, ...] = field(default=(), compare=False, repr=False)
    result_dtype: DType | None = None

    def __call__(self, *operands: Node | Number) -> Node:
        reference = [x for x in operands if isinstance(x, Node)][-1]
        nodes = (
            x if isinstance(x, Node) else full(reference.shape, x, reference.dtype, is_literal=True)
            for x in operands
        )
        return super().__call__(*nodes)

    def __str__(self) -> str:
        return self.opcode

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(self.result_dtype or operands[-1].dtype, operands[-1].shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node | None:
        partial = self.partials[index] if self.partials else None
        return partial(tangent, node, *node.operands) if partial else None


equal = ElementwiseOp("equal", result_dtype=DType.BOOL)
not_equal = ElementwiseOp("not_equal", result_dtype=DType.BOOL)
less = ElementwiseOp("less", result_dtype=DType.BOOL)
less_equal = ElementwiseOp("less_equal", result_dtype=DType.BOOL)
bitwise_and = ElementwiseOp("and")
bitwise_or = ElementwiseOp("or")
bitwise_xor = ElementwiseOp("xor")
# A shift count of at least the bit width shifts out every bit.
shift_left, shift_right = ElementwiseOp("shift_left"), ElementwiseOp("shift_right")
floor, ceil, truncate, rint = (
    ElementwiseOp("floor"),
    ElementwiseOp("ceil"),
    ElementwiseOp("trunc"),
    ElementwiseOp("rint"),
)
# These round toward negative infinity. An integer divisor of 0 is treated as 1.
floor_divide = ElementwiseOp("floor_divide")
remainder = ElementwiseOp(
    "remainder", (lambda t, y, a, b: t, lambda t, y, a, b: _compute_divisor_jvp(t, a, b))
)

where: ElementwiseOp = ElementwiseOp(
    "where", (None, lambda t, y, c, a, b: where(c, t, 0), lambda t, y, c, a, b: where(c, 0, t))
)


@dataclass(frozen=True)
class _SelectBranch(ElementwiseOp):
    """A `where` whose unselected branch has a zero gradient, even if its derivative is infinite.

    `transforms/masks.py` carries that zero through the elementwise ops that compute the branch.
    """

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        condition = node.operands[0]
        return self(condition, tangent, 0) if index == 1 else self(condition, 0, tangent)

    def simplify(self, node: Node) -> Node:
        return where(*node.operands)


select_branch = _SelectBranch("select_branch")
negate: ElementwiseOp = ElementwiseOp("negate", (lambda t, y, x: negate(t),))
add = ElementwiseOp("add", (lambda t, y, a, b: t, lambda t, y, a, b: t))
subtract = ElementwiseOp("subtract", (lambda t, y, a, b: t, lambda t, y, a, b: negate(t)))
multiply: ElementwiseOp = ElementwiseOp(
    "multiply", (lambda t, y, a, b: multiply(t, b), lambda t, y, a, b: multiply(a, t))
)
# A multiplication internal to one op, which may be contracted with a sum into a fused multiply-add.
contractible_multiply: ElementwiseOp = ElementwiseOp(
    "contractible_multiply",
    (
        lambda t, y, a, b: contractible_multiply(t, b),
        lambda t, y, a, b: contractible_multiply(a, t),
    ),
)
# A multiplication that returns 0 if either factor is 0, even if the other is infinite.
multiply_no_nan: ElementwiseOp = ElementwiseOp(
    "multiply_no_nan",
    (lambda t, y, a, b: multiply_no_nan(t, b), lambda t, y, a, b: multiply_no_nan(a, t)),
)
divide: ElementwiseOp = ElementwiseOp(
    "divide",
    (lambda t, y, a, b: divide(t, b), lambda t, y, a, b: multiply_by_ratio(t, negate(a), b, b)),
)
# For operands (x, a, b, c): x * a / (b * c), with no intermediate overflow or underflow.
multiply_by_ratio: ElementwiseOp = ElementwiseOp(
    "multiply_by_ratio",
    (
        lambda t, y, x, a, b, c: multiply_by_ratio(t, a, b, c),
        lambda t, y, x, a, b, c: multiply_by_ratio(t, x, b, c),
        lambda t, y, x, a, b, c: multiply_by_ratio(t, negate(y), b, 1),
        lambda t, y, x, a, b, c: multiply_by_ratio(t, negate(y), c, 1),
    ),
)
sqrt = ElementwiseOp("sqrt", (lambda t, y, x: divide(t, add(y, y)),))
# The first operand, negated where the second has its sign bit set.
flip_sign: ElementwiseOp = ElementwiseOp("flip_sign", (lambda t, y, a, b: flip_sign(t, b), None))
absolute = ElementwiseOp("absolute", (lambda t, y, x: multiply_by_sign(t, x),))
minimum = ElementwiseOp(
    "minimum",
    (
        lambda t, y, a, b: _weight_extremum_tangent(t, a, b, less(b, a)),
        lambda t, y, a, b: _weight_extremum_tangent(t, a, b, less(a, b)),
    ),
)
maximum = ElementwiseOp(
    "maximum",
    (
        lambda t, y, a, b: _weight_extremum_tangent(t, a, b, less(a, b)),
        lambda t, y, a, b: _weight_extremum_tangent(t, a, b, less(b, a)),
    ),
)


def _weight_extremum_tangent(tangent: Node, a: Node, b: Node, is_unselected: Node) -> Node:
    """Return one operand's contribution to the tangent of `minimum(a, b)` or `maximum(a, b)`.

    It is exactly 0 where `is_unselected`, half of `tangent` on a tie, and all of it otherwise,
    including where an operand is NaN.
    """
    half = full(a.shape, 0.5, a.dtype, is_literal=True)
    return multiply(select_branch(is_unselected, 0, tangent), where(equal(a, b), half, 1))


def _compute_divisor_jvp(tangent: Node, a: Node, b: Node) -> Node:
    """Return `-tangent * (a // b)`, the JVP of `remainder` for `b`, even if `a // b` overflows."""
    quotient = floor_divide(a, b)
    fits = is_finite(quotient)
    return multiply_by_ratio(tangent, negate(where(fits, quotient, a)), where(fits, 1, b), 1)


def multiply_by_sign(x: Node, sign: Node) -> Node:
    """Return `x` times the sign of `sign`. A sign of 0 yields 0 even where `x` is infinite."""
    return flip_sign(where(not_equal(sign, 0), x, 0), sign)


def is_nan(x: Node) -> Node:
    return not_equal(x, x)


def is_finite(x: Node) -> Node:
    return less(absolute(x), math.inf)


def invert(x: Node) -> Node:
    """Return the bitwise NOT of `x`, which also reverses the order of integers and bools."""
    return bitwise_xor(x, -1 if x.dtype.is_signed else x.dtype.bounds[1])


def bitcast(x: Node, dtype: DType) -> Node:
    """Reinterpret the bits of `x` as `dtype`, which must have the same item size."""
    return x if x.dtype is dtype else ElementwiseOp("reinterpret", result_dtype=dtype)(x)


def bitcast_to_integer(x: Node) -> Node:
    """Reinterpret the bits of `x` as signed integers of the same item size."""
    return bitcast(x, DType(f"int{8 * x.dtype.itemsize}"))


@dataclass(frozen=True)
class Convert(Elementwise):
    """Conversion to `dtype`. Floats round once, integers wrap, and float to integer saturates."""

    dtype: DType

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(self.dtype, operands[0].shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return convert(tangent, self.dtype)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return convert(cotangent, node.operands[0].dtype)

    def decompose(self, node: Node) -> Node:
        (x,) = node.operands
        return x if x.dtype is self.dtype else node


def convert(x: Node, dtype: DType) -> Node:
    """Convert `x` to `dtype` and clear its weak type. A weak integer scalar must be in range."""
    if isinstance(x.primitive, WeakScalar):
        x = full((), x.primitive.value, x.dtype if x.dtype.is_float else dtype)
    if isinstance(x.primitive, Constant) and x.dtype.is_float and dtype.is_float:
        value = np.frombuffer(x.primitive.bits, x.dtype.numpy).astype(np.float64)
        return replace(x.primitive, bits=round_floats(value, dtype).tobytes(), dtype=dtype)()
    return x if x.dtype is dtype and not x.type.weak else Convert(dtype)(x)


# For operands (x, high, low, negative_factor): |x| ** (high + low), multiplied by negative_factor
# where x is negative, and 0 where x is 0.
general_power = ElementwiseOp("general_power")

# Integer exponents up to this limit expand to multiplications, and -0.5, 0.5 and 1.5 to a square
# root. Each such exponent compiles its own kernel variant.
MAX_UNROLLED_EXPONENT = 8


@dataclass(frozen=True)
class ConstantPower(Elementwise):
    """`x ** exponent` in float32 or float64, with an error of at most `exponent` plus a few ulps.

    Zero to a negative power is zero, which is how the derivatives of a norm treat its
    non-differentiable points.
    """

    exponent: float

    def jvp(self, node: Node, index: int, tangent: Node) -> Node | None:
        if self.exponent == 0:
            return None
        reduced_power = ConstantPower(self.exponent - 1)(*node.operands)
        return multiply(tangent, multiply(full_like(node, self.exponent), reduced_power))

    def decompose(self, node: Node) -> Node:
        return expand_power(node.operands[0], self.exponent)


def expand_power(x: Node, exponent: float | Fraction) -> Node:
    """Return `x ** exponent` as `ConstantPower` defines it, for a graph that is not differentiated.

    Pass a `Fraction` to preserve an exponent such as 1/3, which a float would round.
    """
    if exponent in range(MAX_UNROLLED_EXPONENT + 1):
        if exponent <= 1:
            return x if exponent else full(x.shape, 1, x.dtype, is_literal=True)
        root = expand_power(x, exponent // 2)
        square = contractible_multiply(root, root)
        return contractible_multiply(square, x) if exponent % 2 else square
    if exponent in (-0.5, 0.5, 1.5):
        root = sqrt(x)
        if exponent < 0:
            return where(equal(x, 0), 0, divide(1, root))
        return contractible_multiply(root, x) if exponent > 1 else root
    # Beyond this exponent, every result is already 0, 1 or infinite.
    exponent = min(exponent, 2.0**100)
    # `high` has 12 significant bits, so its product with the binary exponent of `x` is exact.
    mantissa, binary_exponent = math.frexp(exponent)
    high = math.ldexp(round(mantissa * 4096), binary_exponent - 12)
    negative_factor = (-1.0) ** int(exponent) if exponent % 1 == 0 else math.nan
    low = float(Fraction(exponent) - Fraction(high))
    return general_power(x, *(full_like(x, value) for value in (high, low, negative_factor)))
