"""The `trackmerge` command. Each module in this package is the subcommand of the same name."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from trackmerge.journal.blocks import JournalError


class _Commands(click.Group):
    """A module named `report` defines the click command `report`. Modules that begin with `_` are shared parts."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(
            module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")
        )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except JournalError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # As with `| head`. click ends quietly.
        except OSError as error:
            what = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            raise click.ClickException(f"{what}. Run this again once that has passed.") from None


@click.group("trackmerge", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trackmerge-ml", prog_name="trackmerge")
def main() -> None:
    """Every rank's metrics and GPU stats in one W&B or MLflow run."""
