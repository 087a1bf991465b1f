"""The `opserve` command. Its exit status is 1 for a failure, and 2 for a usage error."""

from importlib.metadata import entry_points
from typing import Any

import click

from opserve._client.local import check_service_installed
from opserve.cli.run import run
from opserve_core import __version__
from opserve_core.errors import Error

# The service registers its commands in this group, so the SDK does not depend on it.
_ENTRY_POINT_GROUP = "opserve.commands"
_SERVICE_COMMANDS = ("key", "serve")


class _CommandGroup(click.Group):
    """Has the built-in commands and those of entry points, which it imports on demand."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_ENTRY_POINT_GROUP).names})

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in self.commands:
            return self.commands[name]
        for entry_point in entry_points(group=_ENTRY_POINT_GROUP, name=name):
            command: click.Command = entry_point.load()
            return command
        if name in _SERVICE_COMMANDS:
            check_service_installed()
        return None

    def invoke(self, context: click.Context) -> Any:
        """Run the subcommand, and report an `Error` as a message without a traceback."""
        try:
            return super().invoke(context)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_CommandGroup,
    commands=[run],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Tensor ops, gradients and vmap over HTTP."""


@main.command("ops")
@click.argument("name", required=False)
def show_ops(name: str | None) -> None:
    """List the ops, or describe the op NAME. This needs no service."""
    from opserve_core.ops import OPS, lookup_op
    from opserve_core.protocol.op_info import describe_op

    if name is None:
        for op_name in sorted(OPS):
            summary = " ".join(OPS[op_name].doc.partition("\n\n")[0].split())
            click.echo(f"{op_name:20} {summary}")
        return
    info = describe_op(lookup_op(name))
    click.echo(f"{info['signature']}\n\n{info['doc']}\n\n{info['example']['text']}")
