"""`trackmerge report`."""

from __future__ import annotations

from pathlib import Path

import click

from trackmerge.cli._journal import journal_argument, open_journal
from trackmerge.cli._progress import contents_of
from trackmerge.report.html import FILE_NAME, write


@click.command()
@journal_argument
@click.option("-o", "--output", type=Path, metavar="FILE", help="Default: report.html in the run's folder.")
def report(folder: Path | None, output: Path | None) -> None:
    """Write the HTML report of a run.

    DIR is a run's journal or name, or a folder of journals. The default is the newest run.
    """
    attempts = open_journal(folder)
    path = output or attempts[-1].folder.parent
    path = path / FILE_NAME if path.is_dir() else path
    if not path.parent.is_dir():
        raise click.ClickException(f"{path} cannot be written: {path.parent} is not a folder.")
    contents = contents_of(attempts, windows=True)
    try:
        write(contents, path)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error.strerror}. Choose with -o.") from None
    click.echo(f"The report is in {path}")
