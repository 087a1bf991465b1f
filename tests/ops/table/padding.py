"""Padding and cropping."""

from math import nan

import numpy as np

from tests.ops.support import references
from tests.ops.support.dtypes import ALL, F16, I8, I32, U64
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample

PAD_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
PAD = (
    Sample((3, 19), paddings=[[2, -1], [-3, 4]]),
    Sample((3, 4), paddings=[[-4, 3], [1, 1]], value=7),
    Sample((3, 4), paddings=[[-1, 2], [9, 1]], mode="reflect"),
    Sample((3, 4), paddings=[[7, -1], [-2, 3]], mode="symmetric"),
    Sample((3, 4), paddings=[[2, 1], [-1, 3]], mode="edge"),
    Sample((3, 4), paddings=[[4, -1], [-1, 7]], mode="wrap"),
    Sample((0, 2), paddings=[[1, 1], [0, 1]], value=-3),
    Sample((3, 4), paddings=[[1, 1], [-1, -3]]),
    Sample((), paddings=[]),
)
PAD_ERRORS = (
    ErrorCase("paddings", (4,)),
    ErrorCase("pair", (4,), paddings=[1, 1]),
    ErrorCase("number", (4,), paddings=[[1, 1]], value="no"),
    ErrorCase("number", (4,), paddings=[[1, 1]], value="abc"),
    ErrorCase("number", (4,), paddings=[["1_0", 1]]),
    ErrorCase("rounded", np.ones(2, U64), paddings=[[1, 1]], value=2.0**53),
    ErrorCase("paddings", (4, 4), paddings=[[1, 1]]),
    ErrorCase("paddings", (4,), paddings=[[1, 1, 1]]),
    ErrorCase("paddings", (4,), paddings=[[0.5, 1]]),
    ErrorCase("paddings", (4,), paddings=[[1, -6]]),
    ErrorCase("mode", (4,), paddings=[[1, 1]], mode="mirror"),
    ErrorCase("reflect", (2, 0), paddings=[[0, 0], [0, 2]], mode="reflect"),
    ErrorCase("wrap", (2,), paddings=[[3, -2]], mode="wrap"),
    ErrorCase("128", np.ones(2, I8), paddings=[[1, 1]], value=128),
    ErrorCase("1.5", np.ones(2, I32), paddings=[[1, 1]], value=1.5),
    ErrorCase("int32", np.ones(2, I32), paddings=[[1, 1]], value=nan),
    ErrorCase("float16", np.ones(2, F16), paddings=[[1, 1]], value=1e6),
)

ROWS = (Op("pad", ALL, PAD, references.pad, PAD_ERRORS, exhaustive=True),)
