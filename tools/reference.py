"""Prints the op reference, docs/ops.md, generated from the op registry."""

import itertools
import sys

from opserve_core.ops import OPS
from opserve_core.protocol.op_info import describe_op

HEADER = """\
<!-- Written by `make generated`. Change the ops, not this file. -->

# Ops

Each op is `opserve.NAME`, a method of `Tensor`, `POST /v1/ops/NAME` and a graph's node.
The examples show a request's inputs and then its attrs, as `client.run` takes them,
with floats to 4 digits. [Semantics](semantics.md) has the rules that all ops share."""


def generate_reference() -> str:
    """Return the reference as Markdown, with one section per module of ops."""
    sections = [HEADER]
    ops = sorted(OPS.values(), key=lambda op: op.function.__module__)
    for module_name, module_ops in itertools.groupby(ops, lambda op: op.function.__module__):
        title = module_name.rpartition(".")[2].replace("_", " ").capitalize()
        summary = (sys.modules[module_name].__doc__ or "").splitlines()[0]
        sections += [f"## {title}", summary]
        for info in map(describe_op, module_ops):
            example = "\n".join(f"    {line}" for line in info["example"]["text"].splitlines())
            sections += [f"### `{info['signature']}`", info["doc"], example]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    print(generate_reference(), end="")
