"""The `ait-diffusion` command. Each subcommand is the `command` of the module with its name."""

import importlib
import sys
from typing import Any

import click

import ait_diffusion
from ait_diffusion.runtime.errors import AitDiffusionError

COMMANDS = (
    "compile",
    "generate",
    "package",
    "serve",
    "list",
    "inspect",
    "verify",
    "bench",
    "cache",
    "doctor",
)


def run(command: click.Command, **extra: Any) -> Any:
    """Run `command`, showing our errors and the system's without a traceback."""
    try:
        return click.Command.main(command, **extra)
    except (AitDiffusionError, OSError) as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(1)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # Once its subcommand is imported, `list` here is that module.

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def main(self, args: Any = None, prog_name: str | None = None, *_: Any, **extra: Any) -> Any:
        return run(self, args=args, prog_name=prog_name, **extra)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ait_diffusion.__version__)
def main() -> None:
    """Compile Stable Diffusion to native modules, run them and serve them."""
