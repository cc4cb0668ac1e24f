"""The journal argument that several commands share."""

from __future__ import annotations

from pathlib import Path

import click

from trackmerge.hub.pipeline import settle
from trackmerge.journal.attempt import Attempt, attempts, find_run
from trackmerge.records import Config

journal_argument = click.argument("folder", metavar="[DIR]", required=False, type=Path)


def configured() -> Config:
    from trackmerge import settings

    try:
        return settings.load({})
    except ValueError as error:
        raise click.ClickException(str(error).removeprefix("trackmerge: ")) from None


def open_journal(folder: Path | None) -> list[Attempt]:
    """The attempts of the run in `folder`, or else of the newest run, oldest first."""
    found = attempts(find_run(folder or Path(configured().dir)))
    for attempt in found:
        settle(attempt)
    return found
