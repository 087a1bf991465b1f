"""`pad` as a function and a method, its gradient, and under nested vmaps."""

import numpy as np

import opserve
from opserve import Tensor


def shift(x: Tensor) -> Tensor:
    """Shift `x` by one along each axis: pad at the start, and crop at the end."""
    return x.pad([(1, -1)] * x.ndim)


def main() -> None:
    x = opserve.asarray(np.arange(1, 10, dtype=np.float32).reshape(3, 3))
    assert opserve.pad(x, [(0, 0), (2, -2)], mode="reflect").tolist()[0] == [3, 2, 1]
    assert shift(x).tolist() == [[0, 0, 0], [0, 1, 2], [0, 4, 5]]

    # Cropped elements have no effect on the result.
    assert opserve.grad(shift)(x).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]

    # Under two maps, `shift` sees one row at a time.
    cube = opserve.asarray(np.arange(1, 9).reshape(2, 2, 2))
    rows = opserve.vmap(opserve.vmap(shift, 0, 0), 0, 0)(cube)
    assert rows.tolist() == [[[0, 1], [0, 3]], [[0, 5], [0, 7]]]
    print(rows)


if __name__ == "__main__":
    main()
