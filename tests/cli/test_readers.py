"""No command changes what a hub has written, whether that hub is alive, suspended or dead."""

import os
import signal
import time

import msgspec
import pytest

import trackmerge
from tests.faults.disk import WRITES, Disk
from tests.support import inside
from tests.support.commands import command
from tests.support.simulation import Simulation
from trackmerge.journal.attempt import Attempt, Cursor
from trackmerge.model.manifest import Address


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def log(job, steps):
    """The last step stays open, and so is in the frames only."""
    for step in steps:
        for rank in job.ranks:
            rank.log({"loss": step + rank.number}, step)
        job.advance()


def suspend(attempt):
    """As the job looks from another host, a while after it was stopped."""
    attempt.save_status(msgspec.structs.replace(attempt.status(), time=time.time() - 62, host="elsewhere"))


def steps_of(run):
    return [step for step, _ in run.history("loss")]


@pytest.fixture
def stopped(tmp_path):
    job = Simulation(tmp_path, 2, sinks=[Address("mlflow", "MLflow", "run", {"uri": "sqlite:///none"})])
    log(job, range(5))
    job.pipeline.save_status()
    suspend(job.attempt)
    return job


def test_readers_show_unmerged_frames_and_work_on_a_read_only_copy(stopped, tmp_path, monkeypatch):
    def read_only(call, name):
        assert call not in WRITES

    before = contents(stopped.attempt.folder)
    monkeypatch.setattr("trackmerge.journal.files.os", Disk(read_only))
    assert command("export", tmp_path, "-k", "loss").count("1,loss,") == 10
    assert "not closed" in command("top", tmp_path)
    command("report", tmp_path, "-o", tmp_path / "report.html")
    assert "was not closed" in (tmp_path / "report.html").read_text()
    assert contents(stopped.attempt.folder) == before


def test_sync_writes_only_its_own_files_and_at_worst_repeats_values(stopped, tmp_path, synced):
    before = contents(stopped.attempt.folder)
    command("sync", tmp_path)
    assert "nothing was left" in command("sync", tmp_path)
    assert steps_of(synced) == [0, 1, 2, 3, 4]
    after = contents(stopped.attempt.folder)
    assert before.items() <= after.items() and after.keys() - before.keys() == {"sync-state-0", "sync-0.json"}
    log(stopped, range(5, 8))  # It was only suspended.
    assert stopped.close().history("loss") == [(step, step + 0.5) for step in range(8)]
    command("sync", tmp_path)
    assert steps_of(synced) == [0, 1, 2, 3, 4, 4, 5, 6, 7]


def test_sync_goes_on_from_the_cursor_of_a_hub_or_an_earlier_release(stopped, tmp_path, synced):
    stopped.attempt.save_cursor(0, Cursor(stopped.pipeline.records.end))
    command("sync", tmp_path)
    assert steps_of(synced) == [4]


def test_a_file_that_cannot_be_read_is_not_taken_for_an_empty_one(stopped, tmp_path, synced, monkeypatch):
    unreadable = Disk(
        lambda call, name: OSError(5, "Input/output error") if name == "cursor-0.json" else None
    )
    monkeypatch.setattr("trackmerge.journal.files.os", unreadable)
    assert "Input/output error" in command("sync", tmp_path, code=1)
    assert not synced.keys


def test_reading_a_live_job_that_looks_dead_loses_and_doubles_nothing(job, tmp_path):
    def program(rank):
        with trackmerge.wrap(inside.FileSink(), flush_interval=0.1) as tracker:
            inside.tell("hub", inside.hub_pid())
            for step in range(300):
                inside.hear("go on") if step == 150 else None
                tracker.log({"loss": step}, step=step)

    processes = job.start(program, 1)
    hub = job.hear("hub")
    inside.until(lambda: len(job.sink().history("loss")) == 149)
    assert "still running" in command("sync", job.journal(), code=1)
    os.kill(hub, signal.SIGSTOP)
    suspend(Attempt(job.journal() / "1"))
    for arguments in (["top"], ["report", "-o", tmp_path / "r.html"], ["export"]):
        output = command(*arguments, job.journal())
    assert output.count("1,loss,") == 150
    os.kill(hub, signal.SIGCONT)
    job.tell("go on")
    job.wait(processes)
    assert job.sink().history("loss") == [(step, step) for step in range(300)]
    assert command("export", job.journal()).count("1,loss,") == 300
