"""A disk that fails is waited for, and what it never gets is counted."""

import errno
import resource
import shutil
import time

import psutil
import pytest

import trackmerge
from tests.faults.disk import Disk, full
from tests.support import inside
from tests.support.commands import command
from tests.support.simulation import Simulation, replayed
from trackmerge.hub.pipeline import Pipeline
from trackmerge.journal.attempt import Attempt
from trackmerge.rank.calls import Signal


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr("trackmerge.journal.files.os", disk := Disk())
    return disk


def healthy(call, name):
    return None


def log(job, steps):
    """One value a rank and step, with no rates."""
    for step in steps:
        for rank in job.ranks:
            rank.recorder.signal(Signal.RATE_FROM_TIMERS)
            rank.log({"loss": step + rank.number}, step)
            rank.recorder.flush()
        job.advance()


def stored_steps(attempt):
    return [step for step, _ in replayed(attempt).history("loss")]


@pytest.mark.parametrize("crash", [False, True])
def test_a_disk_that_is_full_for_a_while_costs_nothing(job, crash):
    """With `crash`, the hub is killed meanwhile, and the ranks send again what it could not store."""

    def program(rank):
        with trackmerge.wrap(None) as tracker:
            inside.tell("hub", inside.hub_pid()) if rank == 0 else None
            for step in range(300):
                inside.hear(f"part-{step // 100}")
                tracker.log({"loss": step + rank}, step=step)
                time.sleep(0.02 if step // 100 == 1 else 0)
                inside.tell(f"through-{rank}") if step == 199 else None

    processes = job.start(program, 2)
    hub = psutil.Process(job.hear("hub"))
    job.tell("part-0")
    inside.until(lambda: list(job.folder.glob(".trackmerge/*/1/status.json")))
    attempt = Attempt(job.journal() / "1")
    inside.until(lambda: len(stored_steps(attempt)) == 99)
    usual = hub.rlimit(resource.RLIMIT_FSIZE)
    hub.rlimit(resource.RLIMIT_FSIZE, (1_000, usual[1]))  # The hub can still write to the job's output.
    job.tell("part-1")
    assert job.hear("through-0") and job.hear("through-1")
    inside.until(lambda: "cannot be written" in job.output())
    hub.kill() if crash else hub.rlimit(resource.RLIMIT_FSIZE, usual)
    job.tell("part-2")
    job.wait(processes)
    assert stored_steps(attempt) == list(range(300))
    exported = command("export", job.journal())
    assert exported.count("1,loss,") == 600 and "missing" not in exported + job.output()


def test_a_frame_whose_write_failed_is_not_called_stored_and_survives_a_later_crash(tmp_path, disk):
    job, unstored = Simulation(tmp_path, 2), []
    for step in range(5):
        job.ranks[0].log({"loss": step}, step)
        disk.fate = full if step == 1 else healthy
        unstored.append(job.receive(job.ranks[0].frame()).unstored)
    job.crash_hub()
    assert unstored == [0, 1, 0, 0, 0]
    assert job.close().history("loss") == [(step, step) for step in range(5)]


def test_frames_that_died_with_the_hub_are_counted(tmp_path, disk):
    job = Simulation(tmp_path, 2)
    log(job, range(3))
    disk.fate = full
    log(job, range(3, 7))  # These ranks keep no frame.
    disk.fate = healthy
    job.crash_hub()
    log(job, [7])
    run = job.close()
    assert stored_steps(job.attempt) == [0, 1, 2, 7]
    assert run.values("health/dropped_values") == [8] == [job.attempt.status().missing]


def test_a_gap_is_stated_at_close_in_the_report_and_by_export(tmp_path, disk, caplog):
    job = Simulation(tmp_path, 2)
    log(job, range(3))
    disk.fate = lambda call, name: None if "status" in name else full(call, name)
    log(job, range(3, 8))
    assert job.close().history("loss") == [(step, step + 0.5) for step in range(8)]
    disk.fate = healthy
    exported = command("export", tmp_path)
    command("report", tmp_path)
    assert exported.count("1,loss,") == 6
    for text in (caplog.text, exported, (tmp_path / "run/report.html").read_text()):
        assert "10 values are missing" in text


def test_an_outage_that_outlasts_the_memory_leaves_a_counted_hole(tmp_path, disk, monkeypatch):
    monkeypatch.setattr("trackmerge.journal.recordlog._MEMORY_BYTES", 8_000)
    monkeypatch.setattr("trackmerge.journal.framelog._MEMORY_BYTES", 8_000)
    job = Simulation(tmp_path, 2)
    log(job, range(3))
    disk.fate = full
    log(job, range(3, 200))
    disk.fate = healthy
    log(job, range(200, 210))
    job.crash_hub()
    job.close()
    steps = stored_steps(job.attempt)
    assert steps[:3] == [0, 1, 2] and steps[3:] == list(range(steps[3], 210))
    assert job.attempt.status().missing == 2 * (210 - len(steps)) > 0


def test_rows_that_cannot_be_read_for_a_while_are_sent_afterwards(tmp_path, disk):
    job = Simulation(tmp_path, 1)
    log(job, range(3))
    job.pipeline = Pipeline(job.attempt, job.manifest, job.clock, job.now)  # It has no record in memory.
    disk.fate = lambda call, name: OSError(errno.ESTALE, "Stale file handle")
    assert not job.run().keys
    with pytest.raises(OSError, match="Stale"):
        job.crash_hub()
    disk.fate = healthy
    assert job.close().values("loss") == [0, 1, 2]


def test_the_tracker_gets_everything_although_the_journal_is_removed(tmp_path):
    job = Simulation(tmp_path, 1)
    log(job, range(3))
    shutil.rmtree(tmp_path / "run")
    log(job, range(3, 100))
    assert job.close().values("loss") == list(range(100))
