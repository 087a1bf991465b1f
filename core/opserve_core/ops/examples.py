"""Parses the example that ends each op's docstring: a call, then its result on the next line."""

import ast
import inspect
from dataclasses import dataclass
from typing import Any

from opserve_core.ops.registry import Op


@dataclass(frozen=True)
class Example:
    """A parsed example. `inputs` and `outputs` are JSON values, with floats to 4 digits."""

    text: str
    inputs: list[Any]
    attrs: dict[str, Any]
    outputs: list[Any]


def parse_example(op: Op) -> Example:
    """Return the example in the docstring of `op`."""
    text = (inspect.getdoc(op.function) or "").removeprefix(op.doc).strip()
    call, result = (line.value for line in ast.parse(text.removeprefix(">>> ")).body)  # type: ignore[attr-defined]
    outputs = ast.literal_eval(result)
    return Example(
        text,
        [ast.literal_eval(argument) for argument in call.args],
        {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords},
        list(outputs) if isinstance(outputs, tuple) else [outputs],
    )
