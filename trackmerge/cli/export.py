"""`trackmerge export`."""

from __future__ import annotations

import collections
import contextlib
import io
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import click

from trackmerge.cli._journal import journal_argument, open_journal
from trackmerge.cli._progress import tracked
from trackmerge.report.export import Export
from trackmerge.report.gaps import folded_notes, gaps


@click.command()
@journal_argument
@click.option("-o", "--output", type=Path, metavar="FILE", help="Default: standard output.")
@click.option("-k", "--key", "globs", multiple=True, metavar="GLOB", help="Only these keys. Can be repeated.")
@click.option("-r", "--rank", "ranks", multiple=True, type=int, help="Only these ranks. Can be repeated.")
def export(folder: Path | None, output: Path | None, globs: tuple[str, ...], ranks: tuple[int, ...]) -> None:
    """Write every rank's values as CSV, at full resolution unless the size limit has folded them.

    DIR is a run's journal or name, or a folder of journals. The default is the newest run.
    """
    attempts = open_journal(folder)
    table = Export(attempts, lambda name: _matches(name, globs), frozenset(ranks))
    to_file = output is not None and str(output) != "-"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As in a file. The locale may not hold every key.
    try:
        with contextlib.ExitStack() as stack:
            file = (
                stack.enter_context(open(str(output), "w", encoding="utf-8", newline=""))
                if to_file
                else sys.stdout
            )
            tracked("Reading the journal", table.survey())
            if file.isatty():  # A bar would be mixed in with the lines.
                collections.deque(table.write(file), maxlen=0)
            else:
                tracked("Writing", table.write(file))
    except BrokenPipeError:
        raise  # As with `| head`. click ends quietly.
    except OSError as error:
        raise click.ClickException(f"{error.filename or output or 'The output'}: {error.strerror}.") from None
    for note in gaps(attempts) + folded_notes(attempts):
        click.echo(note, err=True)
    if table.missing:
        click.echo(
            f"{table.missing:,} values are absent, because the journal was near its size limit.", err=True
        )
    if table.overtaken:
        click.echo(
            "The job has folded some values while they were being read. Export again for those.", err=True
        )
    if not (table.written or table.folded) and (globs or ranks):
        raise click.ClickException("No value matches --key and --rank.")
    if to_file:
        windows = f", and {table.folded:,} older ones as windows" if table.folded else ""
        click.echo(f"{table.written:,} values are in {output}{windows}")


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return not globs or any(name == glob or fnmatchcase(name, glob) for glob in globs)
