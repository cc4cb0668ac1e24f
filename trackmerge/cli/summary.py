"""`trackmerge summary`."""

from __future__ import annotations

import contextlib
from pathlib import Path

import click
import msgspec

from trackmerge.cli._journal import journal_argument, open_journal
from trackmerge.cli._progress import contents_of
from trackmerge.report.account.comparison import compare
from trackmerge.report.account.whole import Account
from trackmerge.report.account.words import screen
from trackmerge.report.gaps import gaps


def _duration(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    from trackmerge import settings

    with contextlib.suppress(ValueError):
        if (seconds := settings.seconds(text)) > 0:
            return seconds
    raise click.BadParameter(
        f"{text!r} is not a duration above zero. Give one such as 90s, 30min, 12h or 2d."
    )


@click.command()
@journal_argument
@click.option("--against", type=Path, metavar="DIR", help="Say what differs from this other run.")
@click.option("--last", callback=_duration, metavar="DURATION", help="Only the latest part, such as 12h.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, for programs.")
def summary(folder: Path | None, against: Path | None, last: float | None, as_json: bool) -> None:
    """Say where a run's time went, and what was found.

    DIR is a run's journal, a folder of them, or a run's name. The default is the newest run.
    """
    run = _account_of(folder, last)
    comparison = compare(run, _account_of(against, last)) if against else None
    if as_json:
        more = {"against": comparison} if comparison else {}
        fields = {name: v for name, v in msgspec.structs.asdict(run).items() if name != "last" or v}
        click.echo(msgspec.json.format(msgspec.json.encode(fields | more)))
    else:
        click.echo(comparison.text if comparison else screen(run))


def _account_of(folder: Path | None, last: float | None) -> Account:
    attempts = open_journal(folder)
    found = contents_of(attempts, windows=False).account(last)
    found.notes += gaps(attempts)
    return found
