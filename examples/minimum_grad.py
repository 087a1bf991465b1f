"""A Cell that takes the gradient of another's broadcast `minimum`, under a given cotangent."""

from typing import Any

import numpy as np

import opserve
from opserve import Tensor, nn


class Minimum(nn.Cell):
    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        return opserve.minimum(a, b)


class Gradients(nn.Cell):
    def __init__(self, network: nn.Cell) -> None:
        super().__init__()
        self.network = network

    def construct(self, a: Tensor, b: Tensor, cotangent: Tensor) -> Any:
        return opserve.grad(self.network, argnums=(0, 1))(a, b, sens=cotangent)


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.random((3, 1, 5, 1), np.float32), rng.random((1, 4, 1, 6), np.float32)
    cotangent = rng.random((3, 4, 5, 6), np.float32)

    da, db = Gradients(Minimum())(a, b, cotangent)

    np.testing.assert_allclose(da, (cotangent * (a < b)).sum((1, 3), keepdims=True), rtol=1e-6)
    np.testing.assert_allclose(db, (cotangent * (b < a)).sum((0, 2), keepdims=True), rtol=1e-6)
    print("Each gradient has its input's shape:", da.shape, db.shape)


if __name__ == "__main__":
    main()
