"""`trackmerge serve`."""

from __future__ import annotations

import contextlib
import errno
import getpass
import socket
import threading
from pathlib import Path

import click

from trackmerge.cli._journal import configured, find_attempts, journal_argument
from trackmerge.journal.runs import runs_in
from trackmerge.serve.server import Server


@click.command()
@journal_argument
@click.option("--port", type=click.IntRange(0, 65_535), default=0, metavar="N", help="Default: any free one.")
def serve(folder: Path | None, port: int) -> None:
    """Watch runs live in a browser, until Ctrl-C.

    It listens on this machine's loopback address, and prints the SSH command that reaches it from another.
    DIR is a folder of journals, or a run's journal or name. The default is TRACKMERGE_DIR.
    """
    journals, first = _runs_at(folder)
    try:
        server = Server(journals, port, first)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        raise click.ClickException(f"Port {port} cannot be used: {error.strerror}. Choose another.") from None
    port = server.server_port
    click.echo(f"Open {server.link}")
    click.echo(
        f"From another machine, first run: ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@{socket.gethostname()}"
    )
    threading.Thread(target=server.read_ahead, daemon=True).start()
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


def _runs_at(folder: Path | None) -> tuple[Path, Path | None]:
    """The folder of journals, which may still be empty, and the run that was asked for."""
    if folder is None:
        return Path(configured().dir).absolute(), None
    is_run = any(folder.glob("manifest.json")) or any(folder.glob("*/manifest.json"))
    if folder.is_dir() and (runs_in(folder) or not is_run):
        return folder.absolute(), None
    run = find_attempts(folder)[-1].folder.parent.resolve()
    return run.parent, run
