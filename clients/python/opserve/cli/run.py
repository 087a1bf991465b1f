"""The `opserve run` command."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from opserve._client.clients import Client
from opserve._client.local import local
from opserve._transport.messages import ProgressCallback
from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.protocol.json_parser import parse_json

_OUTPUT_SUFFIXES = ".npz", ".npy", ".safetensors", ".json", ".csv"
# A smaller transfer finishes too quickly to need a progress bar.
_MIN_PROGRESS_BAR_BYTES = 8 << 20


def _validate_output_path(_: object, __: object, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise click.BadParameter(f"its name must end in one of {', '.join(_OUTPUT_SUFFIXES)}")
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no directory {format_value(str(path.parent))}")
    return path


@click.command()
@click.argument("op")
@click.argument("inputs", nargs=-1)
@click.option("--attr", "-a", multiple=True, metavar="NAME=VALUE", help="JSON, or else a string.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_validate_output_path,
    help=f"Write the outputs to a {', '.join(_OUTPUT_SUFFIXES)} file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print every element, as JSON.")
@click.option("--grad", is_flag=True, help="Compute the gradients instead.")
@click.option("--sens", multiple=True, metavar="INPUT", help="A cotangent. The default is ones.")
@click.option("--wrt", multiple=True, type=int, help="The index of an input to differentiate.")
@click.option("--device", help="cpu, gpu or gpu:N.")
@click.option("--mode", help="graph or eager.")
@click.option("--timeout", type=float, help="In seconds.")
@click.option("--url", envvar="OPSERVE_URL", show_envvar=True, help="Default: a private service.")
@click.option("--dtype", help="For CSV files and JSON lists. By default it is inferred.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV file's decimal separator.")
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether a CSV file's first row has column names. By default it is inferred.",
)
def run(op: str, inputs: Sequence[str], **options: Any) -> None:
    """Run an op, a stored graph, or the graph in a .json file.

    An input is a .npy, .npz, .safetensors, .csv or .json file, - for standard input, or JSON such
    as 2 or [1,2]. Put -- before a negative number.

    \b
        opserve run cummin x.npy --attr axis=1 -o out.npz
        opserve run minimum prices.csv 2.5 --grad
    """
    from opserve.cli import files  # Imported here so that other commands do not load its libraries.

    dtype = options["dtype"] and DType.from_name(options["dtype"])
    reader = files.InputReader(dtype, options["decimal"], options["header"])
    target, attrs = _load_target(op), _parse_attrs(options["attr"])
    named_inputs, cotangents = (
        [tensor for argument in arguments for tensor in reader.read_tensors(argument)]
        for arguments in (inputs, options["sens"])
    )
    with (
        Client(options["url"]) if options["url"] else local() as client,
        _show_progress_bars() as on_progress,
    ):
        client.state.on_progress = on_progress
        tensors, attrs = files.order_inputs(client, target, named_inputs, attrs)
        reply = client.options(
            device=options["device"], mode=options["mode"], timeout=options["timeout"]
        ).call(
            target,
            tensors,
            attrs,
            "grad" if options["grad"] else "forward",
            sens=[tensor for _, tensor in cotangents] or None,
            wrt=options["wrt"] or None,
        )
    if options["output"]:
        files.write_outputs(options["output"], reply.outputs)
    if options["as_json"]:
        click.echo(files.encode_json_outputs(reply.outputs), nl=False)
        return
    for index, output in enumerate(reply.outputs):
        click.echo(f"output{index}: {output.dtype.name} {output.shape}")
        if not options["output"]:
            click.echo(np.array2string(output, separator=", ", max_line_width=100))


def _load_target(op: str) -> Any:
    """Return the graph in the file `op` if that ends in .json, or else the name `op` itself."""
    if not op.lower().endswith(".json"):
        return op
    with error_context(format_value(op)):
        try:
            graph = parse_json(Path(op).read_bytes())
        except OSError as error:
            raise RequestError("invalid_file", str(error.strerror)) from None
        if not isinstance(graph, dict):
            raise RequestError("invalid_graph", "a graph is a JSON object; the op comes first")
    return graph


def _parse_attrs(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `assignments` of the form NAME=VALUE. A VALUE that is not JSON is a string."""
    attrs: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, value = map(str.strip, assignment.partition("="))
        if not separator or name in attrs:
            reason = "is given twice" if separator else "is not NAME=VALUE"
            raise click.BadParameter(f"{format_value(name)} {reason}", param_hint="--attr")
        try:
            attrs[name] = parse_json(value.encode(errors="replace"))
        except RequestError:
            attrs[name] = value
    return attrs


@contextlib.contextmanager
def _show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar per direction, if standard error is a terminal."""
    bars: dict[str, Any] = {}

    def update_bar(direction: str, transferred_bytes: int, total_bytes: int) -> None:
        if total_bytes >= _MIN_PROGRESS_BAR_BYTES and sys.stderr.isatty():
            if direction not in bars:
                stack.close()
                bar = click.progressbar(length=total_bytes, label=f"{direction:8}", file=sys.stderr)
                bars[direction] = stack.enter_context(bar)
            bars[direction].update(transferred_bytes - bars[direction].pos)

    with contextlib.ExitStack() as stack:
        yield update_bar
