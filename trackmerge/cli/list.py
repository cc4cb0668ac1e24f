"""`trackmerge list`."""

from __future__ import annotations

import builtins
import time
from pathlib import Path

import click
from rich import filesize

from trackmerge.cli._journal import configured, journal_argument
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal import files
from trackmerge.journal.attempt import Attempt, attempts, run_name
from trackmerge.journal.blocks import JournalError
from trackmerge.journal.runs import find_run, runs_in
from trackmerge.model.redaction import printable
from trackmerge.publish.feed import lost_to
from trackmerge.publish.resend import has_unsent
from trackmerge.report.account.whole import outcome_of

_HEADINGS = ("name", "started", "ranks", "outcome", "size", "journal", "folder")


@click.command()
@journal_argument
def list(folder: Path | None) -> None:
    """Show the runs, the newest last, and say which can be deleted.

    DIR is a folder of journals. The default is TRACKMERGE_DIR.
    """
    root = folder or Path(configured().dir)
    rows = [_HEADINGS, *map(_row, runs_in(root) or [find_run(root)])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(run: Path) -> tuple[str, ...]:
    journal = attempts(run)
    size = filesize.decimal(sum(files.size(path) for path in run.rglob("*") if not path.is_dir()))
    try:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(journal[0].manifest().started))
        facts = (
            started,
            f"{journal[-1].manifest().world_size}",
            outcome_of(journal[-1]),
            size,
            _state(journal),
        )
    except (JournalError, OSError, IndexError):
        facts = "", "", "", size, "cannot be read"
    return tuple(map(printable, (run_name(journal) or run.name, *facts, str(run))))


def _state(journal: builtins.list[Attempt]) -> str:
    if any(attempt.running() or attempt.delivering() for attempt in journal):
        return "in use"
    for attempt in journal:
        merge_remainder(attempt)
        if any(has_unsent(attempt, *sink) for sink in enumerate(attempt.manifest().sinks)):
            return "has unsent values: run trackmerge sync"
    if any(lost_to(attempt, sink) for attempt in journal for sink in range(len(attempt.manifest().sinks))):
        return "the only copy of a folded part"
    copies = journal[0].copies()
    copied = any(
        not any(has_unsent(attempt, copy.run, copy) or lost_to(attempt, copy.run) for attempt in journal)
        for copy in copies
    )
    if not copied and not all(attempt.manifest().sinks for attempt in journal):
        return "the only copy"
    return "all sent: can be deleted"
