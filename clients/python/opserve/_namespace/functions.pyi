# Written by `make generated`. Change the ops, not this file.
from collections.abc import Sequence
from typing import Literal

from numpy.typing import ArrayLike, DTypeLike

from opserve._op_methods import UniqueAll, UniqueCounts, UniqueInverse
from opserve.tensor import Tensor
from opserve_core.ops.subscripts import Entry

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_arrays",
    "broadcast_to",
    "cdist",
    "cdist_grad",
    "ceil",
    "clip",
    "concat",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross_entropy",
    "cummax",
    "cummin",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "divide",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "flip",
    "floor",
    "floor_divide",
    "full",
    "full_like",
    "gelu",
    "getitem",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "linspace",
    "log",
    "log10",
    "log1p",
    "log2",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nextafter",
    "nonzero",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "pdist",
    "permute_dims",
    "positive",
    "pow",
    "prod",
    "real",
    "reciprocal",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "rms_norm",
    "roll",
    "round",
    "rsqrt",
    "scatter_add",
    "searchsorted",
    "setitem",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "topk",
    "tril",
    "triu",
    "trunc",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]

def abs(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the absolute value of `x`.

    The minimum value of a signed integer dtype is unchanged. The derivative at 0 is 0.

    >>> abs([-3, 2])
    [3, 2]
    """

def acos(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse cosine of `x`, from 0 to pi.

    >>> acos([0.5, -1.0])
    [1.047, 3.142]
    """

def acosh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic cosine of `x`.

    >>> acosh([1.0, 2.0])
    [0.0, 1.317]
    """

def add(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 + x2`. Integers wrap on overflow, and bools are combined with OR.

    >>> add([1, 2], 10)
    [11, 12]
    """

def all(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return whether every element of `x` over `axis`, or over all axes, is nonzero.

    >>> all([[1, 1], [0, 1]], axis=1)
    [True, False]
    """

def any(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return whether any element of `x` over `axis`, or over all axes, is nonzero.

    >>> any([[0, 1], [0, 0]], axis=1)
    [True, False]
    """

def arange(
    start: int | float,
    /,
    stop: int | float | None = None,
    step: int | float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return the values from `start` up to but excluding `stop`, in increments of `step`.

    Without `stop`, the range is from 0 up to `start`. `dtype` defaults to int64, or to float64 if
    any of the three is a float.

    >>> arange(start=1, stop=8, step=3)
    [1, 4, 7]
    """

def argmax(x: Tensor | ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int64 index of the first maximum or NaN of `x` along `axis`.

    If `axis` is None, the index refers to the flattened tensor.

    >>> argmax([[1, 5, 5], [3, 2, 2]], axis=1)
    [1, 0]
    """

def argmin(x: Tensor | ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int64 index of the first minimum or NaN of `x` along `axis`.

    If `axis` is None, the index refers to the flattened tensor.

    >>> argmin([[1, 5, 5], [3, 2, 2]], axis=1)
    [0, 1]
    """

def argsort(
    x: Tensor | ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the int64 indices that sort `x` along `axis`, in ascending order unless `descending`.

    Equal elements always keep their order, regardless of `stable`.

    >>> argsort([3, 1, 3, 2])
    [1, 3, 0, 2]
    """

def asin(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse sine of `x`, from -pi/2 to pi/2.

    >>> asin([0.5, 1.0])
    [0.5236, 1.571]
    """

def asinh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic sine of `x`.

    >>> asinh([0.0, 1.0])
    [0.0, 0.8814]
    """

def astype(
    x: Tensor | ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None
) -> Tensor:
    """Convert `x` to `dtype`. `copy` has no effect in the service.

    Floats round to nearest, and integers wrap. Conversion from float to integer truncates toward
    zero, saturates if the value is out of range, and maps NaN to 0.

    >>> astype([1.9, -1.9, 300.0], dtype="int8")
    [1, -1, 127]
    """

def atan(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse tangent of `x`, from -pi/2 to pi/2.

    >>> atan([1.0, -10.0])
    [0.7854, -1.471]
    """

def atan2(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the angle of the point (`x2`, `x1`), from -pi to pi.

    >>> atan2([1.0, -1.0], -1.0)
    [2.356, -2.356]
    """

def atanh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic tangent of `x`.

    >>> atanh([0.0, 0.5])
    [0.0, 0.5493]
    """

def bitwise_and(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 & x2`, for integers or bools.

    >>> bitwise_and([12, 10], 6)
    [4, 2]
    """

def bitwise_invert(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `~x`, for integers or bools.

    >>> bitwise_invert([0, 5])
    [-1, -6]
    """

def bitwise_left_shift(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 << x2`. A shift count of at least the bit width produces 0.

    A negative count is rejected.

    >>> bitwise_left_shift([1, 3], 2)
    [4, 12]
    """

def bitwise_or(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 | x2`, for integers or bools.

    >>> bitwise_or([12, 10], 6)
    [14, 14]
    """

def bitwise_right_shift(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 >> x2`, preserving the sign. A negative shift count is rejected.

    >>> bitwise_right_shift([8, -8], 2)
    [2, -2]
    """

def bitwise_xor(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 ^ x2`, for integers or bools.

    >>> bitwise_xor([12, 10], 6)
    [10, 12]
    """

def broadcast_arrays(*arrays: Tensor | ArrayLike) -> tuple[Tensor, ...]:
    """Broadcast all of `arrays` to their common shape.

    >>> broadcast_arrays([[1], [2]], [3, 4])
    ([[1, 1], [2, 2]], [[3, 4], [3, 4]])
    """

def broadcast_to(x: Tensor | ArrayLike, /, shape: int | Sequence[int]) -> Tensor:
    """Broadcast `x` to `shape`.

    >>> broadcast_to([1, 2], shape=[2, 2])
    [[1, 2], [1, 2]]
    """

def cdist(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /, p: float = 2.0) -> Tensor:
    """Return the `p`-norm distance between each row of `x1` and each row of `x2`.

    `x1` is [..., n, d], `x2` is [..., m, d], the result is [..., n, m], and the batch axes
    broadcast. `p` ranges from 0, which counts the coordinates that differ, to infinity. Integers
    produce float64. The gradient is 0 where a distance or a coordinate difference is 0. For an
    infinite `p`, tied maxima share the gradient equally.

    >>> cdist([[0, 0], [1, 1]], [[3, 4]])
    [[5.0], [3.606]]
    """

def cdist_grad(
    grad: Tensor | ArrayLike,
    x1: Tensor | ArrayLike,
    x2: Tensor | ArrayLike,
    dist: Tensor | ArrayLike,
    /,
    p: float = 2.0,
) -> Tensor:
    """Return the gradient of `cdist` for `x1`, given its cotangent `grad` and its result `dist`.

    With `delta` as the differences between the rows of `x1` and `x2`, this is
    `grad * sign(delta) * abs(delta)^(p-1) / dist^(p-1)` summed to the shape of `x1`, omitting the
    pairs whose `dist` is 0. For an infinite `p`, the differences that equal `dist` share the
    gradient equally. `dist` is not recomputed, and both it and `grad` must have exactly the shape
    of the result of `cdist`.

    >>> cdist_grad([[1.0]], [[3.0, 4.0]], [[0.0, 0.0]], [[5.0]])
    [[0.6, 0.8]]
    """

def ceil(x: Tensor | ArrayLike, /) -> Tensor:
    """Round `x` up to an integer value. Integer dtypes are unchanged.

    >>> ceil([-1.5, 0.5, 2.7])
    [-1.0, 1.0, 3.0]
    """

def clip(
    x: Tensor | ArrayLike,
    /,
    min: Tensor | ArrayLike | None = None,
    max: Tensor | ArrayLike | None = None,
) -> Tensor:
    """Clamp `x` to the range from `min` to `max`. Where `min` exceeds `max`, the result is `max`.

    The result has the dtype of `x`, unless that is an integer dtype and a bound is a float. A NaN
    bound produces NaN. Where `x` equals a bound, the gradient flows to `x`.

    >>> clip([1, 5, 9], min=2, max=6)
    [2, 5, 6]
    """

def concat(arrays: Sequence[Tensor | ArrayLike], /, *, axis: int | None = 0) -> Tensor:
    """Concatenate `arrays` along `axis`. If `axis` is None, each tensor is flattened first.

    >>> concat([1, 2], [3])
    [1, 2, 3]
    """

def conj(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the complex conjugate of `x`, which is `x`, because every dtype is real.

    >>> conj([1.5, 2.0])
    [1.5, 2.0]
    """

def copysign(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`.

    >>> copysign([1.0, -2.0], [-1.0, 1.0])
    [-1.0, 2.0]
    """

def cos(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the cosine of `x`, an angle in radians.

    >>> cos([0.0, 1.0])
    [1.0, 0.5403]
    """

def cosh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the hyperbolic cosine of `x`.

    >>> cosh([0.0, 1.0])
    [1.0, 1.543]
    """

def count_nonzero(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the number of nonzero elements of `x` over `axis`, or over all axes.

    >>> count_nonzero([[0, 7], [3, 4]], axis=1)
    [1, 2]
    """

def cross_entropy(
    logits: Tensor | ArrayLike,
    targets: Tensor | ArrayLike,
    /,
    *,
    axis: int = -1,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Return the negative `log_softmax` of `logits` at `targets`, with the classes along `axis`.

    `targets` holds either class indices, with the shape of `logits` without `axis`, or
    probabilities, with the shape of `logits`. `reduction` selects the mean of the losses, their
    sum, or the individual losses.

    >>> cross_entropy([[0.0, 0.0], [0.0, 5.0]], [0, 1], reduction="none")
    [0.6931, 0.006715]
    """

def cummax(x: Tensor | ArrayLike, /, axis: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the cumulative maximum of `x` along `axis`, and the int64 index of each maximum.

    `axis` is optional for a 1-d tensor. A tie selects the later index. NaN propagates, and the
    index is that of the latest NaN. The entire gradient flows to the returned index.

    >>> cummax([1, 3, 2, 3])
    ([1, 3, 3, 3], [0, 1, 1, 3])
    """

def cummin(x: Tensor | ArrayLike, /, axis: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the cumulative minimum of `x` along `axis`, and the int64 index of each minimum.

    `axis` is optional for a 1-d tensor. A tie selects the later index. NaN propagates, and the
    index is that of the latest NaN. The entire gradient flows to the returned index.

    >>> cummin([3, 1, 2, 1])
    ([3, 1, 1, 1], [0, 1, 1, 3])
    """

def cumulative_prod(
    x: Tensor | ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Return the cumulative product of `x` along `axis`, which is optional for a 1-d tensor.

    `dtype` is as for `sum`. With `include_initial`, the result starts with 1.

    >>> cumulative_prod([1, 2, 3], include_initial=True)
    [1, 1, 2, 6]
    """

def cumulative_sum(
    x: Tensor | ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Return the cumulative sum of `x` along `axis`, which is optional for a 1-d tensor.

    `dtype` is as for `sum`. With `include_initial`, the result starts with 0.

    >>> cumulative_sum([1, 2, 3])
    [1, 3, 6]
    """

def diff(
    x: Tensor | ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | ArrayLike | None = None,
    append: Tensor | ArrayLike | None = None,
) -> Tensor:
    """Return the `n`-th difference of `x` along `axis`: each element minus its predecessor.

    For bools, the result is whether the two differ. `prepend` and `append` are first concatenated
    to `x` along `axis`. A scalar adds one element on that axis.

    >>> diff([1, 4, 9], prepend=0)
    [1, 3, 5]
    """

def divide(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 / x2`. Integers produce float64. Division by zero returns an infinity or NaN.

    >>> divide([1, 3], 2)
    [0.5, 1.5]
    """

def einsum(subscripts: str, /, *operands: Tensor | ArrayLike) -> Tensor:
    """Contract `operands` according to `subscripts`, such as `ij,jk->ik`, as in NumPy.

    Each letter labels an axis. Without `->`, the result has the letters that appear once, in
    alphabetical order. `...` matches any remaining axes, which broadcast. They are summed if the
    result omits `...`, as in PyTorch. Tensors are contracted in pairs, starting with the pair whose
    result is smallest.

    >>> einsum([[1, 2], [3, 4]], subscripts="ii->i")
    [1, 4]
    """

def empty(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return the same as `zeros(shape, dtype=dtype)`, because no tensor is left uninitialized.

    >>> empty(shape=3)
    [0.0, 0.0, 0.0]
    """

def empty_like(
    x: Tensor | ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return zeros with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> empty_like([1.5, 2.5])
    [0.0, 0.0]
    """

def equal(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 == x2` elementwise. The result is false where either is NaN.

    >>> equal([1, 2, 3], 2)
    [False, True, False]
    """

def erf(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the error function of `x`.

    >>> erf([0.0, 1.0])
    [0.0, 0.8427]
    """

def exp(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `e ** x`.

    >>> exp([0.0, 1.0])
    [1.0, 2.718]
    """

def expand_dims(x: Tensor | ArrayLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Insert an axis of length 1 into `x` at each index in `axis`, which refers to the result.

    >>> expand_dims([1, 2], axis=-1)
    [[1], [2]]
    """

def expm1(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `exp(x) - 1`, computed accurately for `x` near 0.

    >>> expm1([1e-10, 1.0])
    [1e-10, 1.718]
    """

def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return an `n_rows` by `n_cols` matrix with ones on diagonal `k` and zeros elsewhere.

    `n_cols` defaults to `n_rows`, and `dtype` to float64. A positive `k` is above the main
    diagonal.

    >>> eye(n_rows=2, n_cols=3, k=1)
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """

def flip(x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None) -> Tensor:
    """Reverse `x` along `axis`, or along all axes if it is None.

    >>> flip([1, 2, 3])
    [3, 2, 1]
    """

def floor(x: Tensor | ArrayLike, /) -> Tensor:
    """Round `x` down to an integer value. Integer dtypes are unchanged.

    >>> floor([-1.5, 0.5, 2.7])
    [-2.0, 0.0, 2.0]
    """

def floor_divide(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 // x2`, rounded toward negative infinity. Integer division by 0 is rejected.

    >>> floor_divide([7, -7], 2)
    [3, -4]
    """

def full(
    shape: int | Sequence[int],
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return a tensor of `shape` filled with `fill_value`.

    `dtype` defaults to bool, int64 or float64, according to the type of `fill_value`.

    >>> full(shape=[2, 2], fill_value=7)
    [[7, 7], [7, 7]]
    """

def full_like(
    x: Tensor | ArrayLike,
    /,
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return a tensor with the shape of `x`, filled with `fill_value`.

    `dtype` defaults to the dtype of `x`.

    >>> full_like([1, 2], fill_value=7)
    [7, 7]
    """

def gelu(x: Tensor | ArrayLike, /, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return `x * cdf(x)`, where `cdf` is the standard normal distribution function.

    With `approximate="tanh"`, `cdf(x)` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.

    >>> gelu([-1.0, 2.0])
    [-0.1587, 1.954]
    """

def getitem(x: Tensor | ArrayLike, /, *indices: Tensor | ArrayLike, key: Sequence[Entry]) -> Tensor:
    """Return `x[key]`.

    Each entry of `key` is an index, a `[start, stop, step]` slice, null for a new axis, "..." for
    all remaining axes, or "tensor" for the next input in `indices`, which is an index tensor or a
    mask. The size of a mask's selection depends on its values, so masks are not supported under
    `jit` or `vmap`.

    >>> getitem([[1, 2, 3], [4, 5, 6]], key=[-1, [None, None, 2]])
    [4, 6]
    """

def greater(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 > x2` elementwise. The result is false where either is NaN.

    >>> greater([1, 2, 3], 2)
    [False, False, True]
    """

def greater_equal(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 >= x2` elementwise. The result is false where either is NaN.

    >>> greater_equal([1, 2, 3], 2)
    [False, True, True]
    """

def hypot(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `sqrt(x1 ** 2 + x2 ** 2)`, without intermediate overflow.

    >>> hypot([3.0, 5.0], [4.0, 12.0])
    [5.0, 13.0]
    """

def imag(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the imaginary part of `x`, which is 0, because every dtype is real.

    >>> imag([1.5, 2.0])
    [0.0, 0.0]
    """

def isfinite(x: Tensor | ArrayLike, /) -> Tensor:
    """Return whether each element of `x` is neither infinite nor NaN.

    >>> isfinite([1.0, "Infinity"])
    [True, False]
    """

def isin(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Return whether each element of `x1` occurs in `x2`. `invert` negates the result.

    >>> isin([1, 2, 3], [3, 1])
    [True, False, True]
    """

def isinf(x: Tensor | ArrayLike, /) -> Tensor:
    """Return whether each element of `x` is infinite.

    >>> isinf([1.0, "-Infinity"])
    [False, True]
    """

def isnan(x: Tensor | ArrayLike, /) -> Tensor:
    """Return whether each element of `x` is NaN.

    >>> isnan([1.0, "NaN"])
    [False, True]
    """

def layer_norm(
    x: Tensor | ArrayLike,
    /,
    weight: Tensor | ArrayLike | None = None,
    bias: Tensor | ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-05,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, with statistics over `axis`.

    `weight` and `bias` are optional, and broadcast to the shape of `x`.

    >>> layer_norm([1.0, 2.0, 3.0])
    [-1.225, 0.0, 1.225]
    """

def leaky_relu(x: Tensor | ArrayLike, /, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere.

    >>> leaky_relu([-1.0, 2.0], negative_slope=0.1)
    [-0.1, 2.0]
    """

def less(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 < x2` elementwise. The result is false where either is NaN.

    >>> less([1, 2, 3], 2)
    [True, False, False]
    """

def less_equal(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 <= x2` elementwise. The result is false where either is NaN.

    >>> less_equal([1, 2, 3], 2)
    [True, True, False]
    """

def linspace(
    start: int | float,
    stop: int | float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    endpoint: bool = True,
    device: str | None = None,
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`. `dtype` defaults to float64.

    If `endpoint` is false, `stop` is excluded: it would be the next value. An integer `dtype`
    rounds each value toward zero, exactly if `start` and `stop` are integers.

    >>> linspace(start=0, stop=1, num=5)
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """

def log(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the natural logarithm of `x`.

    >>> log([1.0, 10.0])
    [0.0, 2.303]
    """

def log10(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the base-10 logarithm of `x`.

    >>> log10([1000.0, 2.0])
    [3.0, 0.301]
    """

def log1p(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `log(1 + x)`, computed accurately for `x` near 0.

    >>> log1p([1e-10, 1.0])
    [1e-10, 0.6931]
    """

def log2(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the base-2 logarithm of `x`.

    >>> log2([8.0, 10.0])
    [3.0, 3.322]
    """

def log_softmax(x: Tensor | ArrayLike, /, axis: int | Sequence[int] = -1) -> Tensor:
    """Return the logarithm of `softmax(x, axis)`, computed accurately for tiny probabilities.

    >>> log_softmax([0.0, -1000.0])
    [0.0, -1000.0]
    """

def logaddexp(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without intermediate overflow.

    >>> logaddexp([0.0, 1000.0], [0.0, 1000.0])
    [0.6931, 1001.0]
    """

def logcumsumexp(x: Tensor | ArrayLike, /, axis: int = -1) -> Tensor:
    """Return `log(cumulative_sum(exp(x)))` along `axis`, without intermediate overflow.

    >>> logcumsumexp([0.0, 0.0, 1000.0])
    [0.0, 0.6931, 1000.0]
    """

def logical_and(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return whether both `x1` and `x2` are true. Every nonzero value is true.

    >>> logical_and([True, True, False], [True, False, False])
    [True, False, False]
    """

def logical_not(x: Tensor | ArrayLike, /) -> Tensor:
    """Return whether each element of `x` is false or 0.

    >>> logical_not([True, False])
    [False, True]
    """

def logical_or(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return whether `x1` or `x2` is true. Every nonzero value is true.

    >>> logical_or([True, True, False], [True, False, False])
    [True, True, False]
    """

def logical_xor(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return whether exactly one of `x1` and `x2` is true. Every nonzero value is true.

    >>> logical_xor([True, True, False], [True, False, False])
    [False, True, False]
    """

def logsumexp(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = -1, *, keepdims: bool = False
) -> Tensor:
    """Return `log(sum(exp(x)))` over `axis`, without intermediate overflow.

    An empty reduction returns negative infinity. With `keepdims`, the reduced axes remain with
    length 1.

    >>> logsumexp([1000.0, 1000.0])
    1001.0
    """

def matmul(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the matrix product of `x1` [..., n, k] and `x2` [..., k, m]. The batch axes broadcast.

    A 1-d `x1` is treated as a row and a 1-d `x2` as a column, and the result omits that axis.
    Integers wrap on overflow. Half types accumulate in float32 and are rounded once.

    >>> matmul([[1, 2], [3, 4]], [1, 10])
    [21, 43]
    """

def matrix_transpose(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `x` with its last two axes swapped.

    >>> matrix_transpose([[1, 2], [3, 4]])
    [[1, 3], [2, 4]]
    """

def max(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the maximum of `x` over `axis`, or over all axes.

    NaN propagates, and ties share the gradient equally.

    >>> max([[1, 5], [3, 2]], axis=1)
    [5, 3]
    """

def maximum(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the elementwise maximum of `x1` and `x2`.

    NaN propagates from either operand, +0 is greater than -0, and bools are combined with OR. The
    gradient flows to the selected operand, half to each on a tie, and in full to both where either
    is NaN.

    >>> maximum([1, 5], 3)
    [3, 5]
    """

def mean(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the mean of `x` over `axis`, or over all axes.

    Integers produce float64, and an empty reduction returns NaN.

    >>> mean([[1, 2], [3, 4]], axis=0)
    [2.0, 3.0]
    """

def meshgrid(
    *arrays: Tensor | ArrayLike, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Tensor, ...]:
    """Return coordinate grids: each vector of `arrays`, broadcast over the axes of the others.

    `indexing="xy"` swaps the first two axes.

    >>> meshgrid([1, 2], [3, 4, 5], indexing="ij")
    ([[1, 1, 1], [2, 2, 2]], [[3, 4, 5], [3, 4, 5]])
    """

def min(
    x: Tensor | ArrayLike, /, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the minimum of `x` over `axis`, or over all axes.

    NaN propagates, and ties share the gradient equally.

    >>> min([[1, 5], [3, 2]], axis=1)
    [1, 2]
    """

def minimum(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the elementwise minimum of `x1` and `x2`.

    NaN propagates from either operand, -0 is less than +0, and bools are combined with AND. The
    gradient flows to the selected operand, half to each on a tie, and in full to both where either
    is NaN.

    >>> minimum([1, 5], 3)
    [1, 3]
    """

def moveaxis(
    x: Tensor | ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    """Move the axes `source` of `x` to `destination`. The other axes keep their order.

    >>> moveaxis([[1, 2, 3]], source=0, destination=-1)
    [[1], [2], [3]]
    """

def multiply(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 * x2`. Integers wrap on overflow, and bools are combined with AND.

    >>> multiply([[1], [2]], [3, 4])
    [[3, 4], [6, 8]]
    """

def negative(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `-x`. Integers wrap on overflow, and bools are rejected.

    >>> negative([1, -2])
    [-1, 2]
    """

def nextafter(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return the next representable float after `x1` in the direction of `x2`.

    The derivative is 1 for `x1` and 0 for `x2`.

    >>> nextafter([0.0], 1.0)
    [5e-324]
    """

def nonzero(x: Tensor | ArrayLike, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements of `x` in row-major order, as one vector per axis.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> nonzero([[0, 7], [3, 0]])
    ([0, 1], [1, 0])
    """

def not_equal(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 != x2` elementwise. The result is true where either is NaN.

    >>> not_equal([1, 2, 3], 2)
    [True, False, True]
    """

def one_hot(
    indices: Tensor | ArrayLike,
    /,
    num_classes: int,
    *,
    dtype: DTypeLike = ...,
    device: str | None = None,
) -> Tensor:
    """Encode `indices` on a new last axis of length `num_classes`: 1 at the index, 0 elsewhere.

    >>> one_hot([2, 0], num_classes=3)
    [[0, 0, 1], [1, 0, 0]]
    """

def ones(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return a tensor of `shape` filled with ones. `dtype` defaults to float64.

    >>> ones(shape=3)
    [1.0, 1.0, 1.0]
    """

def ones_like(
    x: Tensor | ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return ones with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> ones_like([1.5, 2.5])
    [1.0, 1.0]
    """

def pad(
    x: Tensor | ArrayLike,
    /,
    paddings: Sequence[tuple[int, int]],
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant",
    value: float = 0,
) -> Tensor:
    """Pad each axis of `x` by its `[before, after]` pair in `paddings`, first axis first.

    For the input `1 2 3`, each `mode` produces: `constant`, the fill `value`; `reflect`,
    `3 2 | 1 2 3 | 2 1`; `symmetric`, `2 1 | 1 2 3 | 3 2`; `edge`, `1 1 | 1 2 3 | 3 3`; `wrap`,
    `2 3 | 1 2 3 | 1 2`. Padding wider than the axis repeats the pattern. A negative width crops,
    after the other side is padded; only `wrap` crops first.

    >>> pad([1, 2, 3], paddings=[[2, -1]], mode="reflect")
    [3, 2, 1, 2]
    """

def pdist(x: Tensor | ArrayLike, /, p: float = 2.0) -> Tensor:
    """Return the `p`-norm distance between each pair of rows of `x` [..., n, d], as in `cdist`.

    The pairs are ordered (0, 1), (0, 2), ..., (1, 2), (1, 3), ...

    >>> pdist([[0, 0], [3, 4], [6, 8]])
    [5.0, 10.0, 5.0]
    """

def permute_dims(x: Tensor | ArrayLike, /, axes: Sequence[int]) -> Tensor:
    """Return `x` with its axes in the order given by `axes`.

    >>> permute_dims([[1, 2, 3]], axes=[1, 0])
    [[1], [2], [3]]
    """

def positive(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `+x`, which equals `x`. Bools are rejected.

    >>> positive([1, -2])
    [1, -2]
    """

def pow(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 ** x2`. Integers wrap on overflow, and reject a negative exponent.

    >>> pow([2, 3], 3)
    [8, 27]
    """

def prod(
    x: Tensor | ArrayLike,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """Return the product of `x` over `axis`, or over all axes. `dtype` is as for `sum`.

    >>> prod([[1, 2], [3, 4]], axis=1)
    [2, 12]
    """

def real(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the real part of `x`, which is `x`, because every dtype is real.

    >>> real([1.5, 2.0])
    [1.5, 2.0]
    """

def reciprocal(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `1 / x`.

    >>> reciprocal([2, -4])
    [0.5, -0.25]
    """

def relu(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `x` where it is positive or NaN, and 0 elsewhere. The derivative at 0 is 0.

    >>> relu([-1.0, 2.0])
    [0.0, 2.0]
    """

def remainder(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 % x2`, which has the sign of `x2`. Integer division by 0 is rejected.

    >>> remainder([7, -7], 3)
    [1, 2]
    """

def repeat(
    x: Tensor | ArrayLike, repeats: Tensor | ArrayLike | None = None, /, *, axis: int | None = None
) -> Tensor:
    """Repeat each element of `x` along `axis`. If `axis` is None, `x` is flattened first.

    `repeats` is one count, or a vector with one count per element. With a vector, the result's size
    depends on the data, so that form is not supported under `jit` or `vmap`.

    >>> repeat([1, 2], repeats=2)
    [1, 1, 2, 2]
    """

def reshape(
    x: Tensor | ArrayLike, /, shape: int | Sequence[int], *, copy: bool | None = None
) -> Tensor:
    """Return the elements of `x`, in row-major order, with a new `shape`. One length may be -1.

    `copy` has no effect, because tensors never share memory.

    >>> reshape([1, 2, 3, 4], shape=[2, -1])
    [[1, 2], [3, 4]]
    """

def rms_norm(
    x: Tensor | ArrayLike,
    /,
    weight: Tensor | ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float | None = None,
) -> Tensor:
    """Return `x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over `axis`.

    `weight` is optional, and broadcasts to the shape of `x`. `eps` defaults to the machine epsilon
    of float32, or of float64 if the result has that dtype.

    >>> rms_norm([3.0, 4.0])
    [0.8485, 1.131]
    """

def roll(
    x: Tensor | ArrayLike, /, shift: int | Sequence[int], axis: int | Sequence[int] | None = None
) -> Tensor:
    """Shift `x` cyclically by `shift` along `axis`: elements that pass the end move to the start.

    If `axis` is None, `x` is flattened, shifted and restored to its shape.

    >>> roll([1, 2, 3], shift=1)
    [3, 1, 2]
    """

def round(x: Tensor | ArrayLike, /) -> Tensor:
    """Round `x` to the nearest integer value, with ties to even. Integer dtypes are unchanged.

    >>> round([-1.5, 0.5, 2.7])
    [-2.0, 0.0, 3.0]
    """

def rsqrt(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `1 / sqrt(x)`.

    >>> rsqrt([4.0, 2.0])
    [0.5, 0.7071]
    """

def scatter_add(
    x: Tensor | ArrayLike,
    indices: Tensor | ArrayLike,
    updates: Tensor | ArrayLike,
    /,
    *,
    axis: int = -1,
) -> Tensor:
    """Return `x` with `updates` added at `indices` along `axis`.

    This is the transpose of `take_along_axis`. `indices` and `updates` broadcast against each
    other, and on the other axes to the shape of `x`. Updates at the same index are summed
    accurately and in a deterministic order.

    >>> scatter_add([0, 0, 0], [2, 0, 2], [1, 5, 10])
    [5, 0, 11]
    """

def searchsorted(
    x1: Tensor | ArrayLike,
    x2: Tensor | ArrayLike,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | ArrayLike | None = None,
) -> Tensor:
    """Return the index at which to insert each element of `x2` into the ascending vector `x1`.

    `side` selects the index to the `left` or `right` of equal elements. If `x1` is not sorted,
    `sorter` holds the indices that sort it.

    >>> searchsorted([1, 3, 3, 7], [3, 8])
    [1, 4]
    """

def setitem(
    x: Tensor | ArrayLike,
    value: Tensor | ArrayLike,
    /,
    *indices: Tensor | ArrayLike,
    key: Sequence[Entry],
) -> Tensor:
    """Return a copy of `x` in which `x[key]` is set to `value`.

    `value` is broadcast and converted to the dtype of `x`. `key` and `indices` are as for
    `getitem`. If an index is repeated, the last value is stored. Assigning a single value through a
    mask is also supported under `jit` and `vmap`.

    >>> setitem([1, 2, 3], 0, key=[[1, None, None]])
    [1, 0, 0]
    """

def sigmoid(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `1 / (1 + exp(-x))`.

    >>> sigmoid([0.0, 2.0])
    [0.5, 0.8808]
    """

def sign(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the sign of `x`: -1, 0 or 1, and NaN for NaN.

    >>> sign([-3, 0, 2])
    [-1, 0, 1]
    """

def signbit(x: Tensor | ArrayLike, /) -> Tensor:
    """Return whether the sign bit of each element of `x` is set, as it is for -0.

    >>> signbit([-0.0, 0.0, -2.0])
    [True, False, True]
    """

def silu(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `x * sigmoid(x)`.

    >>> silu([-1.0, 2.0])
    [-0.2689, 1.762]
    """

def sin(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the sine of `x`, an angle in radians.

    >>> sin([0.0, 1.0])
    [0.0, 0.8415]
    """

def sinh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the hyperbolic sine of `x`.

    >>> sinh([0.0, 1.0])
    [0.0, 1.175]
    """

def softmax(x: Tensor | ArrayLike, /, axis: int | Sequence[int] = -1) -> Tensor:
    """Return `exp(x)`, normalized to sum to 1 over `axis`.

    A row in which every element is negative infinity produces NaN.

    >>> softmax([0.0, 0.0, 0.6931])
    [0.25, 0.25, 0.5]
    """

def softplus(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `log(1 + exp(x))`, without intermediate overflow.

    >>> softplus([0.0, 1000.0])
    [0.6931, 1000.0]
    """

def sort(
    x: Tensor | ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Sort `x` along `axis`, in ascending order unless `descending`. NaN is the largest value.

    The sort is always stable, regardless of `stable`.

    >>> sort([3, 1, 2], descending=True)
    [3, 2, 1]
    """

def sqrt(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the square root of `x`.

    >>> sqrt([4.0, 2.0])
    [2.0, 1.414]
    """

def square(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `x * x`.

    >>> square([-3, 2])
    [9, 4]
    """

def squeeze(x: Tensor | ArrayLike, /, axis: int | Sequence[int]) -> Tensor:
    """Remove from `x` the axes in `axis`, which must have length 1.

    >>> squeeze([[1, 2]], axis=0)
    [1, 2]
    """

def stack(arrays: Sequence[Tensor | ArrayLike], /, *, axis: int = 0) -> Tensor:
    """Stack `arrays`, which must have the same shape, along a new axis at index `axis`.

    >>> stack([1, 2], [3, 4], axis=1)
    [[1, 3], [2, 4]]
    """

def std(
    x: Tensor | ArrayLike,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
) -> Tensor:
    """Return the standard deviation of `x`: the square root of `var` with the same arguments.

    Where the variance is 0, the gradient is 0.

    >>> std([1.0, 2.0, 6.0], correction=1)
    2.646
    """

def stop_gradient(x: Tensor | ArrayLike, /) -> Tensor:
    """Return `x` as a constant for differentiation: no derivative flows through the result.

    >>> stop_gradient([1.5, 2.0])
    [1.5, 2.0]
    """

def subtract(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /) -> Tensor:
    """Return `x1 - x2`. Integers wrap on overflow, and two bool operands are rejected.

    >>> subtract([5, 7], [1, 2])
    [4, 5]
    """

def sum(
    x: Tensor | ArrayLike,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """Return the sum of `x` over `axis`, or over all axes.

    `x` is first converted to `dtype`. By default, floats keep their dtype, unsigned integers become
    uint64, and other integers and bools become int64. With `keepdims`, the reduced axes remain with
    length 1.

    >>> sum([[1, 2], [3, 4]], axis=0)
    [4, 6]
    """

def take(
    x: Tensor | ArrayLike, indices: Tensor | ArrayLike, /, *, axis: int | None = None
) -> Tensor:
    """Return the elements of `x` at `indices` along `axis`, which is optional for a 1-d tensor.

    The axes of `indices` replace `axis` in the result.

    >>> take([10, 20, 30], [2, -3])
    [30, 10]
    """

def take_along_axis(
    x: Tensor | ArrayLike, indices: Tensor | ArrayLike, /, *, axis: int = -1
) -> Tensor:
    """Gather from each 1-d slice of `x` along `axis`, at the corresponding slice of `indices`.

    The other axes broadcast.

    >>> take_along_axis([[10, 20], [30, 40]], [[1], [0]])
    [[20], [30]]
    """

def tan(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the tangent of `x`, an angle in radians.

    >>> tan([0.0, 1.0])
    [0.0, 1.557]
    """

def tanh(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the hyperbolic tangent of `x`.

    >>> tanh([0.0, 1.0])
    [0.0, 0.7616]
    """

def tensordot(
    x1: Tensor | ArrayLike,
    x2: Tensor | ArrayLike,
    /,
    *,
    axes: int | tuple[Sequence[int], Sequence[int]] = 2,
) -> Tensor:
    """Contract `x1` and `x2` over the pairs of axes in `axes`.

    `axes` is one list of axes per tensor, or a count n that pairs the last n axes of `x1` with the
    first n of `x2`. The result has the remaining axes of `x1`, then those of `x2`.

    >>> tensordot([[1, 2], [3, 4]], [[1, 0], [0, 1]])
    5
    """

def tile(x: Tensor | ArrayLike, repetitions: Sequence[int], /) -> Tensor:
    """Repeat `x` as a whole, with one count in `repetitions` for each of the last axes.

    >>> tile([1, 2], repetitions=[2, 2])
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """

def topk(
    x: Tensor | ArrayLike, /, k: int, axis: int = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest elements of `x` along `axis`, sorted, and their int64 indices.

    If `largest` is false, the smallest elements are returned. A tie selects the lower index, and
    NaN is the largest value.

    >>> topk([5, 9, 1, 9], k=3)
    ([9, 9, 5], [1, 3, 0])
    """

def tril(x: Tensor | ArrayLike, /, *, k: int = 0) -> Tensor:
    """Return `x` with zeros above diagonal `k` of its last two axes.

    >>> tril([[1, 2], [3, 4]])
    [[1, 0], [3, 4]]
    """

def triu(x: Tensor | ArrayLike, /, *, k: int = 0) -> Tensor:
    """Return `x` with zeros below diagonal `k` of its last two axes.

    >>> triu([[1, 2], [3, 4]])
    [[1, 2], [0, 4]]
    """

def trunc(x: Tensor | ArrayLike, /) -> Tensor:
    """Round `x` toward zero to an integer value. Integer dtypes are unchanged.

    >>> trunc([-1.5, 0.5, 2.7])
    [-1.0, 0.0, 2.0]
    """

def unique_all(x: Tensor | ArrayLike, /) -> UniqueAll:
    """Return the sorted unique values of `x`, with first indices, inverse indices and counts.

    The first indices refer to the flattened `x`. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_all([7, 3, 7])
    ([3, 7], [1, 0], [1, 0, 1], [1, 2])
    """

def unique_counts(x: Tensor | ArrayLike, /) -> UniqueCounts:
    """Return the sorted unique values of `x` and their counts. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_counts([7, 3, 7])
    ([3, 7], [1, 2])
    """

def unique_inverse(x: Tensor | ArrayLike, /) -> UniqueInverse:
    """Return the sorted unique values of `x`, and the index among them of each element of `x`.

    Each NaN is a distinct value. The result's size depends on the data, so this op is not supported
    under `jit` or `vmap`.

    >>> unique_inverse([7, 3, 7])
    ([3, 7], [1, 0, 1])
    """

def unique_values(x: Tensor | ArrayLike, /) -> Tensor:
    """Return the sorted unique values of `x`. Each NaN is a distinct value.

    The result's size depends on the data, so this op is not supported under `jit` or `vmap`.

    >>> unique_values([7, 3, 7])
    [3, 7]
    """

def unstack(x: Tensor | ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` into one tensor for each index along `axis`. The results omit that axis.

    >>> unstack([[1, 2], [3, 4]], axis=1)
    ([1, 3], [2, 4])
    """

def var(
    x: Tensor | ArrayLike,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
) -> Tensor:
    """Return the variance of `x` over `axis`, or over all axes.

    This is the sum of the squared deviations, divided by their count minus `correction`. If that
    divisor is not positive, the result is NaN.

    >>> var([1.0, 2.0, 6.0], correction=1)
    7.0
    """

def vecdot(x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors of `x1` and `x2` along `axis`.

    `axis` is counted from the last axis. The other axes broadcast.

    >>> vecdot([[1, 2], [3, 4]], [1, 10])
    [21, 43]
    """

def where(
    condition: Tensor | ArrayLike, x1: Tensor | ArrayLike, x2: Tensor | ArrayLike, /
) -> Tensor:
    """Return `x1` where `condition` is true, and `x2` elsewhere. All three broadcast.

    The gradient of the unselected operand is exactly zero.

    >>> where([True, False], [1, 2], 0)
    [1, 0]
    """

def zeros(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return a tensor of `shape` filled with zeros. `dtype` defaults to float64.

    >>> zeros(shape=3)
    [0.0, 0.0, 0.0]
    """

def zeros_like(
    x: Tensor | ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return zeros with the shape of `x`. `dtype` defaults to the dtype of `x`.

    >>> zeros_like([1.5, 2.5])
    [0.0, 0.0]
    """
