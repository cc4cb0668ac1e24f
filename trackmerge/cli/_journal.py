"""The journal argument that several commands share."""

from __future__ import annotations

from pathlib import Path

import click

from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import JournalError
from trackmerge.journal.runs import find_run, runs_named
from trackmerge.model.config import Config

journal_argument = click.argument("folder", metavar="[DIR]", required=False, type=Path)


def configured() -> Config:
    from trackmerge import settings

    try:
        return settings.load({})
    except ValueError as error:
        raise click.ClickException(str(error).removeprefix("trackmerge: ")) from None


def find_attempts(folder: Path | None) -> list[Attempt]:
    """The attempts of the run in `folder`, or of that name, or else of the newest run, oldest first."""
    try:
        return attempts(find_run(folder or Path(configured().dir)))
    except JournalError as error:
        if folder is None:
            raise
        named = runs_named(str(folder), root := Path(configured().dir))
        if not named:
            raise JournalError(
                f"{error} No run in {root} has that name either: see `trackmerge list`."
            ) from None
    if len(named) > 1:
        raise JournalError(f"{len(named)} runs are named {folder}. Give one of: {', '.join(map(str, named))}")
    return attempts(named[0])


def open_journal(folder: Path | None) -> list[Attempt]:
    """Likewise. What a hub that has stopped left unmerged is merged in memory, so no file changes."""
    found = find_attempts(folder)
    for attempt in found:
        if not attempt.beats():
            merge_remainder(attempt)
    return found
