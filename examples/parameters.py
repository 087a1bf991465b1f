"""A jitted Cell with no inputs, which adds pairs of Parameters. One of them is empty."""

import numpy as np

import opserve
from opserve import Tensor, nn


class PairSums(nn.Cell):
    def __init__(self, *shapes: tuple[tuple[int, ...], tuple[int, ...]]) -> None:
        super().__init__()
        self.pairs = [
            [nn.Parameter(np.ones(shape, np.float32)) for shape in pair] for pair in shapes
        ]

    @opserve.jit
    def construct(self) -> list[Tensor]:
        return [a + b for a, b in self.pairs]


def main() -> None:
    cell = PairSums(((2, 0), (2, 1)), ((3,), (1,)), ((1, 2), (2, 2)))
    assert [total.tolist() for total in cell()] == [[[], []], [2, 2, 2], [[2, 2], [2, 2]]]

    # The trace is used again, with the new value.
    cell.named_parameters()["pairs.1.0"].assign([10, 20, 30])
    assert cell()[1].tolist() == [11, 21, 31]
    print(*cell(), sep="\n")


if __name__ == "__main__":
    main()
