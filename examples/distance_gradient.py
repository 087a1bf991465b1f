"""`cdist_grad` returns the gradient of `cdist` from a cotangent and the distances."""

import numpy as np

import opserve


def main() -> None:
    rng = np.random.default_rng(0)
    x1, x2 = opserve.asarray(rng.random((2, 4, 3))), opserve.asarray(rng.random((2, 5, 3)))
    cotangent = opserve.asarray(rng.random((2, 4, 5)))

    distances = opserve.cdist(x1, x2, p=3)
    by_op = opserve.cdist_grad(cotangent, x1, x2, distances, p=3)
    by_transform = opserve.grad(opserve.cdist)(x1, x2, p=3, sens=cotangent)

    differences = x1.numpy()[:, :, None] - x2.numpy()[:, None]
    weights = cotangent.numpy() / distances.numpy() ** 2
    expected = (weights[..., None] * differences * abs(differences)).sum(2)
    np.testing.assert_allclose(by_op, expected)
    np.testing.assert_allclose(by_transform, expected)
    print(by_op)


if __name__ == "__main__":
    main()
