"""`trackmerge top`."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live

from trackmerge.cli._journal import find_attempts, journal_argument
from trackmerge.cli._progress import tracked
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal.attempt import attempts
from trackmerge.report.rank_table import RankTable

_UNLIMITED_WIDTH = 1_000
_GIVES_UP = 60.0  # Seconds without a heartbeat.


@click.command()
@journal_argument
@click.option("--once", is_flag=True, help="Print every rank once, as when the output is not a terminal.")
@click.option(
    "-n", "--interval", type=click.FloatRange(0.1), default=1.0, metavar="SECONDS", help="Between updates."
)
def top(folder: Path | None, once: bool, interval: float) -> None:
    """Watch the ranks of a job: step, rate, GPU stats, last seen.

    It ends with the job, or on Ctrl-C.
    DIR is a run's journal or name, or a folder of journals. The default is the newest run.
    """
    board, console = RankTable(find_attempts(folder)[-1]), Console()
    watching = console.is_terminal and not once and board.attempt.running(_GIVES_UP)
    if not (watching or board.attempt.running()):
        merge_remainder(board.attempt)
    tracked("Looking for findings", board.read_findings())
    if not console.is_terminal:
        Console(width=_UNLIMITED_WIDTH).print(board.render(None))
    elif not watching:
        console.print(board.render(None))
    else:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(board, console, interval)


def _watch(board: RankTable, console: Console, interval: float) -> None:
    with Live(console=console, auto_refresh=False) as live:
        running = True
        while running:
            with contextlib.suppress(OSError):  # The last table stays until the journal can be read again.
                # A restarted job writes a new attempt.
                for newest in attempts(board.attempt.folder.parent)[-1:]:
                    board = board if newest.folder == board.attempt.folder else RankTable(newest)
                if not (running := board.attempt.running(_GIVES_UP)):
                    merge_remainder(board.attempt)
                for _ in board.read_findings():
                    pass
                live.update(board.render(console.height), refresh=True)
            time.sleep(interval if running else 0)
