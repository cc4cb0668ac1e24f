"""What a rank logs while no hub answers outlives that rank."""

import csv
import os
import signal

import numpy as np
import pytest

import trackmerge
from tests.support import inside
from tests.support.simulation import unpacked
from trackmerge.journal import spool
from trackmerge.journal.attempt import Attempt
from trackmerge.model.frames import Cells
from trackmerge.wire import messages


def program(rank):
    with trackmerge.wrap(inside.FileSink, sample_interval="off") as tracker:
        for stretch in range(2):
            inside.hear(f"go-{stretch}")
            for step in range(stretch * 10, stretch * 10 + 10):
                tracker.log({"v": step + rank}, step=step)
        inside.hear("close")


def last_spooled_step(attempt, rank):
    frames = map(messages.decode, spool.read(attempt.folder / f"spool-{rank}"))
    cells = np.concatenate(
        [unpacked(cells) for f in frames for cells in (f.finished, f.open)] or [unpacked(Cells())]
    )
    return cells["step"].max(initial=-1)


@pytest.mark.parametrize("killed", [[1], [0, 1]])
def test_a_rank_that_is_killed_while_the_hub_is_down_loses_nothing(job, killed):
    ranks = job.start(program, 2)
    inside.until(lambda: list(job.folder.glob(".trackmerge/*/1/status.json")))
    attempt = Attempt(job.journal() / "1")
    inside.until(lambda: all(rank.host for rank in attempt.status().ranks))
    os.kill(hub := attempt.status().pid, signal.SIGSTOP)
    for stretch in range(2):
        job.tell(f"go-{stretch}")
        inside.until(lambda: all(last_spooled_step(attempt, r) == stretch * 10 + 9 for r in range(2)))  # noqa: B023
    for rank in killed:
        ranks[rank].kill()
        ranks[rank].wait()
    os.kill(hub, signal.SIGKILL)
    job.tell("close")
    job.wait(ranks, check=False)
    job.command("export", job.journal(), "-o", "all.csv")
    with open(job.folder / "all.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["key"] == "v" and row["rank"]]
    assert sorted((int(row["rank"]), float(row["value"])) for row in rows) == [
        (rank, step + rank) for rank in range(2) for step in range(20)
    ]
    if killed == [1]:
        assert dict(job.sink().history("v")) == {step: step + 0.5 for step in range(20)}
        assert not (attempt.folder / "spool-0").exists()
