"""`trackmerge sync`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

import click
from rich.console import Console
from rich.progress import Progress

from trackmerge.backends import registry
from trackmerge.backends.base import Backend
from trackmerge.backends.writer import Writer
from trackmerge.cli._extras import require
from trackmerge.cli._journal import configured, find_attempts, journal_argument
from trackmerge.cli._progress import contents_of
from trackmerge.cli.view import attach_report
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal.attempt import Attempt
from trackmerge.model.manifest import Address
from trackmerge.model.notices import FailOpen
from trackmerge.model.redaction import brief
from trackmerge.publish.memory import WriterMemory
from trackmerge.publish.resend import Resender, has_unsent
from trackmerge.report.account.whole import headline

_PATIENCE = 20.0
_REPLAY = " or ".join(f"--to {kind}" for kind in registry.run_makers())


class _Stretch(NamedTuple):
    """One attempt's records for one run. `cursor` names the file that says how far they have been sent."""

    attempt: Attempt
    cursor: int | str
    address: Address


@click.command()
@journal_argument
@click.option(
    "--to", type=click.Choice(registry.run_makers()), help="Replay the whole journal into a new run."
)
@click.option("--project", help="With --to: the W&B project or MLflow experiment.")
def sync(folder: Path | None, to: str | None, project: str | None) -> None:
    """Send what a job left unsent to its run. It is safe to repeat.

    With --to, the tracker is the one that its own variables name, such as MLFLOW_TRACKING_URI.
    """
    if project and not to:
        raise click.UsageError("--project goes with --to.")
    journal = find_attempts(folder)
    if any(attempt.beats() for attempt in journal):
        raise click.ClickException(
            f"The job in {journal[0].folder.parent} is still running, and sends by itself."
        )
    if any(attempt.delivering() for attempt in journal):
        click.echo("The job has ended, and its hub is still sending. Waiting for it to finish.", err=True)
        while any(attempt.delivering() for attempt in journal):
            time.sleep(0.2)
    if not all(os.access(attempt.folder, os.W_OK) for attempt in journal):
        raise click.ClickException("The journal is read-only, so a repeat would send it twice. Sync a copy.")
    for attempt in journal:
        merge_remainder(attempt)
    backend = registry.backend_named(to or "")
    if not (_replay(journal, backend, project) if backend else _complete(journal)):
        raise SystemExit(1)


def _complete(journal: list[Attempt]) -> bool:
    stretches: dict[tuple[str, str], list[_Stretch]] = {}
    for attempt in journal:
        for number, address in enumerate(attempt.manifest().sinks):
            name = address.run or address.options.get("folder", address.label)
            stretches.setdefault((address.kind, name), []).append(_Stretch(attempt, number, address))
    if not stretches:
        click.echo(f"This job logged to no tracker. Replay it into one with {_REPLAY}.")
    return all([_send(stretch) for stretch in stretches.values()])  # noqa: C419


def _replay(journal: list[Attempt], backend: Backend, project: str | None) -> bool:
    require(backend.library)
    first, config = journal[0], configured()
    address, job = backend.place_for_copy(project, config), journal[-1].manifest()
    address.owned, address.name = True, job.name
    address.layout = backend.layout(address, config if "layout" in config.chosen else job.config)
    if address.order and any(attempt.old_rows.path.exists() for attempt in journal):
        address.order = address.volume = None  # Formats 1 and 2 have stored rows, which keep to no order.
    stored = backend.without_credentials(address)
    earlier = [c for c in first.copies() if registry.backend_of(c) is backend and c.options == stored.options]
    if earlier:  # A repeat must send the same rows, whatever the settings are now.
        address.layout, address.volume, address.order = earlier[0].layout, earlier[0].volume, earlier[0].order
    try:
        address.run = stored.run = (
            earlier[0].run if earlier else backend.make_run(address, first.manifest().started)
        )
    except Exception as error:
        raise click.ClickException(f"{backend.label} did not create a run: {brief(error)}") from None
    if not (earlier or first.save_copies([*first.copies(), stored])):
        raise click.ClickException(
            "The journal cannot be written, so a repeat would send it twice. Sync a copy."
        )
    return _send([_Stretch(attempt, address.run, address) for attempt in journal])


def _send(stretches: list[_Stretch]) -> bool:
    """Sends the attempts of one run in turn, and says whether nothing is left."""
    last, _, address = stretches[-1]
    name = f"{address.label} {f'run {address.run}' if address.run else ''}".strip()
    unsent = [stretch for stretch in stretches if has_unsent(*stretch)]
    backend = registry.backend_of(address)
    if not backend.reopens:
        advice = f"it lived inside the job and cannot be reopened. Replay the journal with {_REPLAY}"
        click.echo(f"{name}: {advice if unsent else 'nothing was left to send'}.")
        return not unsent
    if backend.library:
        require(backend.library)
    writer = registry.writer_for(backend.with_credentials(address), last.manifest(), live=False)
    WriterMemory(last, writer)
    sent, error = _deliver(unsent, writer)
    outcome = last.status().outcome or "killed"
    try:
        if not error:
            _present([stretch.attempt for stretch in stretches], writer, sent)
        if (address.owned or writer.has_runs_beside) and not error:
            writer.end(outcome)
        writer.close(outcome)
    except Exception as failure:
        error = error or brief(failure)
    if error:
        click.echo(
            f"{name}: sent {sent:,} values, then stopped ({error}). Run this again for the rest.", err=True
        )
    else:
        click.echo(f"{name}: {f'sent {sent:,} values' if sent else 'nothing was left to send'}.")
    return not error


def _present(journal: list[Attempt], writer: Writer, sent: int) -> None:
    """Gives the run its figures, links and report, as a job does when it closes."""
    with FailOpen("adding the run's figures and links"):
        view = registry.backend_of(writer.address).view(writer, live=False)
        # A view that takes no report now belongs to a run that was not reopened, unless values were sent.
        if view is None or not (sent or view.takes_report):
            return
        contents = contents_of(journal, windows=view.takes_report)
        if figures := headline(contents.account()):
            view.record(figures)
        if view.takes_report and (charts := contents.charts()):
            view.show(charts, [])
            attach_report(view, contents)


def _deliver(unsent: list[_Stretch], writer: Writer) -> tuple[int, str]:
    sent, console = 0, Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for attempt, cursor, address in unsent:
            task, share = (
                progress.add_task(f"Sending attempt {attempt.folder.name}", total=1),
                attempt.progress(),
            )
            delivery = Resender(attempt, cursor, address, writer)
            status = delivery.run(_PATIENCE, lambda at: progress.update(task, completed=share(at)))  # noqa: B023
            sent += delivery.sent - status.dropped
            if status.error:
                return sent, status.error
    return sent, ""
