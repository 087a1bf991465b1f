"""The partial derivatives of the elementwise ops, as NumPy formulas for a wider dtype."""

import numpy as np

from tests.ops.support.math_references import gelu, sigmoid


def _differentiate_gelu(x):
    return gelu(x) / x + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _differentiate_tanh_gelu(x):
    scale = np.sqrt(8 / np.pi)
    gate_input = scale * (x + 0.044715 * x**3)
    chain_factor = scale * (1 + 3 * 0.044715 * x**2)
    return sigmoid(gate_input) * (1 + x * chain_factor * sigmoid(-gate_input))


# For each op, a function from its operands to its partial derivatives.
PARTIALS = {
    "abs": lambda x: [np.sign(x)],
    "acos": lambda x: [-1 / np.sqrt((1 - x) * (1 + x))],
    "acosh": lambda x: [1 / np.sqrt(x - 1) / np.sqrt(x + 1)],
    "add": lambda a, b: [1, 1],
    "asin": lambda x: [1 / np.sqrt((1 - x) * (1 + x))],
    "asinh": lambda x: [1 / np.sqrt(x * x + 1)],
    "atan": lambda x: [1 / (x * x + 1)],
    "atan2": lambda a, b: [b / (a * a + b * b), -a / (a * a + b * b)],
    "atanh": lambda x: [1 / ((1 - x) * (1 + x))],
    "conj": lambda x: [1],
    "copysign": lambda a, b: [np.sign(a) * np.sign(b), 0],
    "cos": lambda x: [-np.sin(x)],
    "cosh": lambda x: [np.sinh(x)],
    "divide": lambda a, b: [1 / b, -a / (b * b)],
    "erf": lambda x: [2 / np.sqrt(np.pi) * np.exp(-x * x)],
    "exp": lambda x: [np.exp(x)],
    "expm1": lambda x: [np.exp(x)],
    "gelu": lambda x, approximate="none": [
        _differentiate_gelu(x) if approximate == "none" else _differentiate_tanh_gelu(x)
    ],
    "hypot": lambda a, b: [a / np.hypot(a, b), b / np.hypot(a, b)],
    "leaky_relu": lambda x, negative_slope=0.01: [np.where(x > 0, 1, negative_slope)],
    "log": lambda x: [1 / x],
    "log10": lambda x: [1 / (x * np.log(10))],
    "log1p": lambda x: [1 / (1 + x)],
    "log2": lambda x: [1 / (x * np.log(2))],
    "logaddexp": lambda a, b: [sigmoid(a - b), sigmoid(b - a)],
    "maximum": lambda a, b: [np.heaviside(a - b, 0.5), np.heaviside(b - a, 0.5)],
    "minimum": lambda a, b: [np.heaviside(b - a, 0.5), np.heaviside(a - b, 0.5)],
    "multiply": lambda a, b: [b, a],
    "negative": lambda x: [-1],
    "nextafter": lambda a, b: [1, 0],
    "positive": lambda x: [1],
    "pow": lambda a, b: [b * a**b / a, a**b * np.log(a)],
    "real": lambda x: [1],
    "reciprocal": lambda x: [-1 / (x * x)],
    "relu": lambda x: [np.heaviside(x, 0)],
    "remainder": lambda a, b: [1, -(a // b)],
    "rsqrt": lambda x: [-0.5 / (x * np.sqrt(x))],
    "sigmoid": lambda x: [sigmoid(x) * sigmoid(-x)],
    "silu": lambda x: [sigmoid(x) * (1 + x * sigmoid(-x))],
    "sin": lambda x: [np.cos(x)],
    "sinh": lambda x: [np.cosh(x)],
    "softplus": lambda x: [sigmoid(x)],
    "sqrt": lambda x: [0.5 / np.sqrt(x)],
    "square": lambda x: [2 * x],
    "subtract": lambda a, b: [1, -1],
    "tan": lambda x: [1 / np.cos(x) ** 2],
    "tanh": lambda x: [1 / np.cosh(x) ** 2],
}
