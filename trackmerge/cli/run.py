"""`trackmerge run`."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trackmerge.cli._journal import configured
from trackmerge.wire.interpreter import STARTED_IN, working_folder

_STARTUP = Path(__file__).absolute().parents[1] / "auto" / "startup"
_OPTIONS = {
    "dir": ("DIR", "Where the journal goes."),
    "sample_interval": ("TIME", "How often GPUs and hosts are read, such as 200ms."),
    "flush_interval": ("TIME", "How often the tracker gets values."),
    "every_n_steps": ("N", "One point for so many steps."),
    "per_rank": ("GLOBS", "The keys that get a line for each rank."),
    "stall_timeout": ("TIME", "After how long without progress a hang is reported."),
    "layout": ("keys|runs", "Where a framework's per-rank values go."),
    "disabled_checks": ("NAMES", "The findings to turn off."),
}


def _with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    for name, (metavar, text) in reversed(_OPTIONS.items()):
        function = click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)(function)
    return function


@click.command(context_settings={"allow_interspersed_args": False})
@_with_settings
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **settings: str | None) -> None:
    """Run a command, and track every rank that it starts.

    For example: trackmerge run -- torchrun --nproc-per-node 8 train.py

    Each option sets the TRACKMERGE_ variable of its name.
    """
    os.environ.update(
        {f"TRACKMERGE_{name.upper()}": value for name, value in settings.items() if value is not None}
    )
    configured()  # A bad setting is refused now, and not by each rank.
    if started_in := working_folder():  # The script may change it, as Hydra does.
        os.environ[STARTED_IN] = started_in
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        advice = " Give the command and its arguments as separate words." if " " in command[0] else ""
        advice = " Put python or a launcher before a script." if command[0].endswith(".py") else advice
        click.echo(
            f"Error: {command[0]!r} cannot be run: {getattr(error, 'strerror', error)}.{advice}", err=True
        )
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None  # As in a shell.
