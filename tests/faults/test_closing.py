"""Closing takes the ranks' values first, and says truly what it had no time for."""

import os
import re
import signal

import numpy as np

import trackmerge
from tests.support import inside
from tests.support.commands import command
from tests.support.simulation import Simulation, replayed, unpacked
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal import framelog
from trackmerge.journal.attempt import Attempt
from trackmerge.model.records import Scope
from trackmerge.wire import messages


def test_a_burst_reaches_the_journal_whole_merged_or_not(job):
    def program(rank):
        with trackmerge.wrap(None, close_timeout=6, sample_interval="off") as tracker:
            inside.hear("go")
            values = {f"k{index}": rank for index in range(20)}
            for step in range(30_000):
                tracker.log(values, step=step)
            # How fast a rank folds its calls depends on the machine. All the values still wait for the hub.
            inside.until(lambda: not tracker._context.recorder.peek())
            inside.tell(f"logged-{rank}")
            inside.hear("close")

    processes = job.start(program, 2)
    inside.until(lambda: list(job.folder.glob(".trackmerge/*/1/status.json")))
    attempt = Attempt(job.journal() / "1")
    inside.until(lambda: all(rank.host for rank in attempt.status().ranks))
    os.kill(attempt.status().pid, signal.SIGSTOP)
    job.tell("go")
    assert job.hear("logged-0") and job.hear("logged-1")
    os.kill(attempt.status().pid, signal.SIGCONT)
    job.tell("close")
    job.wait(processes)
    assert not any("lost" in line or "port" in line.split() for line in job.warnings())
    # Merging them all would take this test half a minute, so it looks into the frames.
    found = np.zeros((2, 20, 30_000), bool)
    for record in attempt.records():
        table = np.repeat(record.points.table, record.points.table["count"])
        mark(found, record.points.keys, record.points.shares["member"], table)
    for frame in map(messages.decode, framelog.replay(framelog.segments(attempt.folder))[1]):
        cells = unpacked(frame.finished)
        mark(found, messages.decode_keys(frame.keys), np.full(len(cells), frame.origin.rank), cells)
    assert found.all()
    if unmerged := attempt.status().unmerged:
        assert any(f"before {unmerged:,} values were merged" in line for line in job.warnings())


def mark(found, keys, ranks, table):
    numbers = np.array([int(key.name[1:]) if key.scope == Scope.USER else -1 for key in keys], int)[
        table["key"]
    ]
    own = numbers >= 0
    found[ranks[own], numbers[own], table["step"][own]] = True


def test_merging_that_close_had_no_time_for_is_finished_later(tmp_path, caplog):
    job = Simulation(tmp_path, 2)
    for rank in job.ranks:
        for step in range(50):
            rank.log({"loss": step + rank.number}, step)
        job.receive(rank.frame(closed=True))
    job.pipeline.close("finished")
    assert "before 100 values were merged" in caplog.text and "trackmerge sync" in caplog.text
    assert "not merged" not in command("export", tmp_path)
    merge_remainder(job.attempt)
    assert replayed(job.attempt).history("loss") == [(step, step + 0.5) for step in range(50)]


def test_the_run_says_which_rank_was_cut_off_and_where(job):
    def program(rank):
        tracker = trackmerge.wrap(inside.open_mlflow, close_timeout=9)
        for step in range(100):
            inside.hear("closed") if (rank, step) == (1, 39) else None
            tracker.log({"loss": rank}, step=step)
        inside.hear("close")
        tracker.close()
        inside.tell("closed")

    processes = job.with_mlflow().start(program, 2)
    inside.until(lambda: list(job.folder.glob(".trackmerge/*/1/status.json")))
    attempt = Attempt(job.journal() / "1")
    inside.until(lambda: [rank.step for rank in attempt.status().ranks] == [99, 38])
    inside.until(lambda: job.mlflow().values("loss"))
    job.tell("close")
    job.wait(processes)
    said = r"rank 1 on \S+ was cut off after step 38"
    assert re.match(f"Rank 1 was cut off: {said}", job.mlflow().data.tags["trackmerge.cut_off.rank_1"])
    assert re.search(said, job.output()) and "61 values of rank 1 are lost" in job.output()
    assert [rank.state for rank in attempt.status().ranks] == ["closed", "cut off"]


def test_close_does_not_wait_for_the_allowance_and_thinning_is_announced(job):
    def program(rank):
        tracker = trackmerge.wrap(inside.FileSink(), close_timeout=3600, sample_interval="off")
        for step in range(3):
            tracker.log(
                {f"k{index}": 1000 if (rank, step) == (1, 2) else 0 for index in range(4_000)}, step=step
            )
        tracker.close()

    job.run(program, 2)
    run = job.sink()
    assert all(run.history(f"k{index}")[-1] == (2, 500) for index in range(4_000))
    assert sum(len(points) for name, points in run.points.items() if name.startswith("ranks/")) <= 31_000
    assert job.output().count("gets only some values of the series that trackmerge adds") == 1
    assert command("export", job.journal(), "-r", 1).count(",1000.0,") == 4_000
    assert "unsent" not in job.output() and (job.journal() / "report.html").exists()
