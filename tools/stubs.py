"""Generates the type stubs of the SDK's op functions and methods from the op registry."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

from opserve._tracing.signatures import is_tensor_method
from opserve_core.ops import OPS, Op

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "clients/python/opserve"
BANNER = "# Written by `make generated`. Change the ops, not this file.\n"
# Ruff removes the imports that a stub does not use.
IMPORTS = """\
from collections.abc import Sequence
from typing import Literal, NamedTuple
from numpy.typing import ArrayLike, DTypeLike
from opserve.tensor import Tensor
from opserve_core.ops.subscripts import Entry
"""
# Maps a name in an op's annotations to the type that users pass.
PUBLIC_ANNOTATIONS = {"DType": "DTypeLike", "Number": "float"}


def rewrite_annotations(tree: ast.AST, tensor_type: str) -> None:
    """Replace the internal type names in `tree`, in place. `Node` becomes `tensor_type`."""
    replacements = {**PUBLIC_ANNOTATIONS, "Node": tensor_type}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = replacements.get(node.id, node.id)


def build_stub_definition(op: Op, *, as_method: bool) -> ast.FunctionDef:
    """Return the public signature and the docstring of `op`, as a function or a method."""
    (function,) = ast.parse(inspect.getsource(op.function)).body
    assert isinstance(function, ast.FunctionDef)
    assert function.returns
    args = function.args
    public_keywords = {
        keyword: ast.Constant(...) if isinstance(default, ast.Attribute) else default
        for keyword, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
        if keyword.arg in op.signature.parameters
    }
    args.kwonlyargs, args.kw_defaults = list(public_keywords), list(public_keywords.values())
    rewrite_annotations(args, "Tensor | ArrayLike")
    rewrite_annotations(function.returns, "Tensor")
    if op.accepts_device:
        args.kwonlyargs.append(ast.arg("device", ast.Name("str | None")))
        args.kw_defaults.append(ast.Constant(None))
    if as_method:
        args.posonlyargs[0] = ast.arg("self")
    function.decorator_list, function.body = [], function.body[:1]
    return function


def format_stub(module: ast.Module, path: Path) -> str:
    """Return the text of the stub file `path`, which defines the contents of `module`."""
    source = IMPORTS + ast.unparse(module)
    for ruff_arguments in (["check", "--quiet", "--select=F401,I", "--fix"], ["format"]):
        command = [sys.executable, "-m", "ruff", *ruff_arguments, f"--stdin-filename={path}"]
        source = subprocess.check_output(
            command, input=source, text=True, cwd=Path(__file__).parent
        )
    return BANNER + source


def generate_stubs() -> dict[Path, str]:
    """Return the text of each stub file, keyed by its path."""
    ops = [OPS[name] for name in sorted(OPS)]
    return_types = [op.signature.return_annotation for op in ops]
    named_tuples = [return_type for return_type in return_types if hasattr(return_type, "_fields")]

    methods = ast.parse("".join(map(inspect.getsource, named_tuples)) + "class OpMethods: ...")
    rewrite_annotations(methods, "Tensor")
    methods_class = methods.body[-1]
    assert isinstance(methods_class, ast.ClassDef)
    methods_class.body = [
        build_stub_definition(op, as_method=True) for op in ops if is_tensor_method(op)
    ]

    tuple_names = ", ".join(named_tuple.__name__ for named_tuple in named_tuples)
    functions = ast.parse(f"from opserve._op_methods import {tuple_names}\n__all__ = {sorted(OPS)}")
    functions.body += [build_stub_definition(op, as_method=False) for op in ops]

    modules = {
        PACKAGE_DIRECTORY / "_op_methods.pyi": methods,
        PACKAGE_DIRECTORY / "_namespace/functions.pyi": functions,
    }
    return {path: format_stub(module, path) for path, module in modules.items()}


if __name__ == "__main__":
    for stub_path, text in generate_stubs().items():
        stub_path.write_text(text)
