"""`trackmerge summary`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from trackmerge.cli._journal import journal_argument, open_journal
from trackmerge.cli._progress import tracked
from trackmerge.model.records import Finding
from trackmerge.report.account.comparison import compare
from trackmerge.report.account.whole import Account, account, ledger_for
from trackmerge.report.account.words import screen
from trackmerge.report.gaps import gaps


@click.command()
@journal_argument
@click.option("--against", type=Path, metavar="DIR", help="Say what differs from this other run.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, for programs.")
def summary(folder: Path | None, against: Path | None, as_json: bool) -> None:
    """Say where a run's time went, and what was found.

    DIR is a run's journal, a folder of them, or a run's name. The default is the newest run.
    """
    run = _account_of(folder)
    comparison = compare(run, _account_of(against)) if against else None
    if as_json:
        more = {"against": comparison} if comparison else {}
        click.echo(msgspec.json.format(msgspec.json.encode(msgspec.structs.asdict(run) | more)))
    else:
        click.echo(comparison.text if comparison else screen(run))


def _account_of(folder: Path | None) -> Account:
    attempts = open_journal(folder)
    ledgers = list(map(ledger_for, attempts))
    findings: list[Finding] = []

    def read() -> Iterator[int]:
        for number, (attempt, ledger) in enumerate(zip(attempts, ledgers, strict=True)):
            before = sum(each.size() for each in attempts[:number])
            for entry in attempt.entries():
                ledger.add(entry.points)
                findings.extend(entry.findings)
                yield before + entry.end

    for _ in tracked("Reading the journal", read(), sum(attempt.size() for attempt in attempts)):
        pass
    found = account(attempts, ledgers, findings)
    found.notes += gaps(attempts)
    return found
