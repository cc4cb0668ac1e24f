"""Progress on stderr for commands that read a whole journal."""

from __future__ import annotations

import time
from collections.abc import Iterable

import click
from rich.console import Console
from rich.progress import Progress

from trackmerge.journal.attempt import Attempt
from trackmerge.report.contents import RunContents

_QUIET_START = 1.0
_LOG_INTERVAL = 5.0


def tracked(label: str, shares: Iterable[float]) -> None:
    """Runs work that yields the share that is done.

    Quick work shows nothing. Then a terminal gets a bar, and a log file a line now and then.
    """
    due = time.monotonic() + _QUIET_START
    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)
    try:
        for share in shares:
            bar.update(task, completed=share)
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_INTERVAL
                if bar.console.is_terminal:
                    bar.start()
                else:
                    click.echo(f"{label}: {share:.0%}", err=True)
    finally:
        if bar.live.is_started:
            bar.stop()


def contents_of(attempts: list[Attempt], *, windows: bool) -> RunContents:
    contents = RunContents(windows=windows)
    tracked("Reading the journal", contents.read(attempts))
    return contents
