"""Two causal transformer layers in float32, against references in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opserve as xp
from opserve import nn

BATCH, LENGTH, WIDTH, HEADS = 2, 6, 16, 4
SHAPES = {
    "gain1": (WIDTH,),
    "bias1": (WIDTH,),
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "gain2": (WIDTH,),
    "bias2": (WIDTH,),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
SPLIT = BATCH, LENGTH, 3, HEADS, WIDTH // HEADS
RNG = np.random.default_rng(0)
X, SENS = RNG.standard_normal((2, BATCH, LENGTH, WIDTH), np.float32)
WEIGHTS = [
    np.float32(RNG.normal(name.startswith("gain"), shape[0] ** -0.5, shape))
    for name, shape in [*SHAPES.items()] * 2
]


def split_layers(weights):
    return weights[: len(SHAPES)], weights[len(SHAPES) :]


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weights = [nn.Parameter(array) for array in WEIGHTS]

    def construct(self, x):
        is_past = xp.tril(xp.ones((LENGTH, LENGTH), dtype=xp.bool))
        for gain1, bias1, qkv, out, gain2, bias2, up, down in split_layers(self.weights):
            heads = (xp.layer_norm(x, gain1, bias1) @ qkv).reshape(SPLIT)
            q, k, v = heads.permute_dims((2, 0, 3, 1, 4))
            scores = xp.where(is_past, q @ k.mT / math.sqrt(q.shape[-1]), -xp.inf)
            x = x + xp.einsum("bhij,bhjd->bihd", xp.softmax(scores), v).reshape(x.shape) @ out
            x = x + xp.gelu(xp.layer_norm(x, gain2, bias2) @ up) @ down
        return x


def run_numpy_reference(x, *weights):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    for gain1, bias1, qkv, out, gain2, bias2, up, down in split_layers(weights):
        q, k, v = ((norm(x) * gain1 + bias1) @ qkv).reshape(SPLIT).transpose(2, 0, 3, 1, 4)
        exponentials = np.tril(np.exp(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])))
        x = (
            x
            + (exponentials / exponentials.sum(-1, keepdims=True) @ v)
            .swapaxes(1, 2)
            .reshape(x.shape)
            @ out
        )
        hidden = (norm(x) * gain2 + bias2) @ up
        x = x + hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2 @ down
    return x


@pytest.fixture
def results(mode):
    """The output, and the gradients for the input and for each weight."""
    block = Block()
    y, (dx, gradients) = xp.value_and_grad(block, weights=block.weights)(X, sens=SENS)
    return [array.numpy() for array in (y, dx, *gradients)]


def assert_close_in_float32(actual, expected):
    assert actual.dtype == np.float32
    assert_allclose(
        actual, expected, rtol=0, atol=16 * np.finfo(np.float32).eps * abs(expected).max()
    )


def test_a_block_matches_numpy_and_its_finite_differences(results):
    inputs, rng, step = [*map(np.float64, (X, *WEIGHTS))], np.random.default_rng(1), 1e-6
    assert_close_in_float32(results[0], run_numpy_reference(*inputs))
    for i, gradient in enumerate(results[1:]):
        directions = rng.standard_normal((4, *gradient.shape))
        for direction in directions:
            above, below = (
                run_numpy_reference(*inputs[:i], inputs[i] + h * direction, *inputs[i + 1 :])
                for h in (step, -step)
            )
            derivative = np.sum((above - below) * SENS) / (2 * step)
            assert abs(np.sum(gradient * direction) - derivative) < 4e-6 * np.linalg.norm(gradient)


def test_a_block_matches_pytorch(results):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    inputs = [torch.tensor(np.float64(array), requires_grad=True) for array in (X, *WEIGHTS)]
    x = inputs[0]
    for gain1, bias1, qkv, out, gain2, bias2, up, down in split_layers(inputs[1:]):
        heads = (functional.layer_norm(x, [WIDTH], gain1, bias1) @ qkv).reshape(SPLIT)
        attention = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + attention.transpose(1, 2).reshape(x.shape) @ out
        x = x + functional.gelu(functional.layer_norm(x, [WIDTH], gain2, bias2) @ up) @ down
    gradients = torch.autograd.grad(x, inputs, torch.tensor(np.float64(SENS)))
    for result, expected in zip(results, (x, *gradients), strict=True):
        assert_close_in_float32(result, expected.detach().numpy())
