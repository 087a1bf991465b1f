"""The `opserve serve` and `opserve key` commands."""

import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opserve_service.api_keys import generate_key, read_keys
from opserve_service.settings import Settings


class _SettingOption(click.Option):
    """An option that ignores a service link in its environment variable.

    Kubernetes sets `OPSERVE_PORT=tcp://ADDRESS:PORT` in every pod of a namespace that has a Service
    named `opserve`. That is the Service's port, not the one for this process to listen on.
    """

    def resolve_envvar_value(self, context: click.Context) -> str | None:
        value = super().resolve_envvar_value(context)
        return None if self.name == "port" and value and value.startswith("tcp://") else value


def _add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add one option to `command` for each field of `Settings`."""
    defaults = Settings()
    for field in reversed(dataclasses.fields(Settings)):
        option_type: Any = str
        if field.type is int:
            option_type = click.IntRange(*field.metadata.get("range", (1, None)))
        elif field.type in (Path, Path | None):
            is_directory = field.name.endswith("_dir")
            option_type = click.Path(
                file_okay=not is_directory, dir_okay=is_directory, path_type=Path
            )
        elif choices := field.metadata.get("choices"):
            option_type = click.Choice(choices, case_sensitive=False)
        command = click.option(
            f"--{field.name.replace('_', '-')}",
            cls=_SettingOption,
            type=option_type,
            default=getattr(defaults, field.name),
            envvar=f"OPSERVE_{field.name.upper()}",
            help=field.metadata["help"],
            show_default=True,
            show_envvar=True,
        )(command)
    return command


@click.command()
@_add_settings_options
@click.option("--private", is_flag=True, hidden=True)
def serve(private: bool, **settings: Any) -> None:
    """Start the service."""
    # Imported here, because `opserve key` and `opserve --help` must work on any platform.
    from opserve_service import logs
    from opserve_service.service import Service

    async def print_ready_message(url: str) -> None:
        click.echo(
            url if private else f"opserve is ready at {url} {await service.format_summary()}"
        )

    def stop_on_parent_exit() -> None:
        """Stop the server as soon as the parent process closes standard input."""
        os.read(sys.stdin.fileno(), 1)
        server.stop_immediately()

    with contextlib.ExitStack() as stack, logs.configure_logging(settings["log_level"]):
        if private and not settings["data_dir"]:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="opserve-"))
            settings["data_dir"] = Path(directory)
        service = Service(Settings(**settings))
        from opserve_service.server import create_server

        server = create_server(service, print_ready_message)
        if private:
            threading.Thread(target=stop_on_parent_exit, daemon=True).start()
        # uvicorn re-raises the signal after it stops, and the default handler would skip cleanup.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        server.run()


@click.command()
@click.option(
    "--key-file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="OPSERVE_KEY_FILE",
    show_envvar=True,
    help="The service's key file.",
)
def key(key_file: Path | None) -> None:
    """Print a new API key or, with --key-file, the first key that the service accepts."""
    environment_keys = os.environ.get("OPSERVE_API_KEY")
    click.echo(next(iter(read_keys(environment_keys, key_file))) if key_file else generate_key())
