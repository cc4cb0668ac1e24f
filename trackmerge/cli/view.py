"""`trackmerge view`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click
import msgspec

from trackmerge.backends import registry
from trackmerge.backends.view import View, reason
from trackmerge.cli._journal import journal_argument, open_journal
from trackmerge.cli._progress import contents_of
from trackmerge.model.manifest import Address, Manifest
from trackmerge.report.contents import RunContents
from trackmerge.report.html import FILE_NAME, write


@click.command()
@journal_argument
@click.option("--entity", help="The W&B team or user, if the run was synced to another than it names.")
@click.option("--project", help="The W&B project, likewise.")
def view(folder: Path | None, entity: str | None, project: str | None) -> None:
    """Create a run's grouped charts in MLflow or W&B.

    A job does this itself. Use it after syncing an offline run, or when the view is gone. DIR is a run's
    journal, or a folder of them. The default is the newest run.
    """
    attempts = open_journal(folder)
    manifest, run = attempts[-1].manifest(), attempts[-1].folder.parent
    given = {name: value for name, value in (("entity", entity), ("project", project)) if value}
    known = [*manifest.sinks, *attempts[0].copies()]
    views = [(address, found) for address in known if (found := _view_of(address, manifest, given))]
    if not views:
        raise click.ClickException(f"{run} has no MLflow or W&B run. `trackmerge report` draws its charts.")
    contents = contents_of(attempts, windows=any(found.takes_report for _, found in views))
    charts = contents.charts()
    if not charts:
        raise click.ClickException(f"{run} has no values to chart.")
    failures = []
    for address, found in views:
        try:
            click.echo(f"The {address.label} charts are at {found.show(charts, [])}")
            if found.takes_report:
                attach_report(found, contents)
        except Exception as error:
            failures.append(f"{address.label} failed ({reason(error)}).")
    if failures:
        raise click.ClickException(" ".join(failures))


def _view_of(address: Address, manifest: Manifest, options: dict[str, str]) -> View | None:
    backend = registry.backend_of(address)
    if not backend.reopens:
        return None
    address = backend.with_credentials(address)
    address = msgspec.structs.replace(address, options={**address.options, **options})
    return backend.view(registry.writer_for(address, manifest, live=False), live=False)


def attach_report(view: View, contents: RunContents) -> None:
    """The run's description links to it, and an outage may have kept it from the run."""
    with tempfile.TemporaryDirectory() as folder:
        write(contents, path := Path(folder, FILE_NAME))
        view.attach(path, last=True)
