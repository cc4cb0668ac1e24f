"""However a job ends, its values arrive, and its exit code and handlers are its own."""

import os
import signal
import sys
import time

import pytest

import trackmerge
from tests.support import inside, runs


def test_a_slow_sink_does_not_slow_the_loop(job):
    def program(rank):
        class Slow(inside.FileSink):
            def write(self, rows):
                inside.tell("writing")
                inside.hear("loop-done")  # A loop that waited for the sink would never get there.
                time.sleep(0.5)
                super().write(rows)

        with trackmerge.wrap(Slow(), flush_interval=0.01) as tracker:
            tracker.log({"first": 1})
            tracker.flush()
            inside.hear("writing")
            for step in range(100):
                tracker.log({"loss": step}, step=step)
                time.sleep(0.01)
            inside.tell("loop-done")

    job.run(program)
    assert job.sink().history("loss") == [(step, step) for step in range(100)]


def test_a_sink_that_never_returns_costs_the_close_timeout(job):
    def program(rank):
        class Stuck:
            def write(self, rows):
                inside.tell("stuck")
                time.sleep(3600)

        tracker = trackmerge.wrap(Stuck(), close_timeout=2, flush_interval=0.1)
        tracker.log({"loss": 1})
        tracker.flush()
        inside.hear("stuck")
        inside.tell(f"ending-{rank}", time.time())
        if rank == 1:
            raise KeyError("the user's own")

    assert job.run(program, 2, check=False) == [0, 1]
    assert time.time() - job.hear("ending-0") < 15
    assert 'KeyError: "the user\'s own"' in job.output()
    assert any("values are unsent to Stuck" in line and "trackmerge sync" in line for line in job.warnings())


def test_sigterm_with_a_dead_rank_and_a_handler(job):
    def program(rank):
        import signal

        def handler(number, frame):
            inside.tell("handled", inside.FileSink().history("loss"))
            sys.exit(7)

        signal.signal(signal.SIGTERM, handler)
        tracker = trackmerge.wrap([inside.open_mlflow, inside.FileSink()], flush_interval=600)
        tracker.log({"loss": 1 + rank}, step=0)
        inside.tell(f"logged-{rank}")
        time.sleep(3600)

    first, second = job.with_mlflow().start(program, 2)
    job.hear("logged-0")
    inside.until(lambda: [rank.step for rank in ranks_of(job)] == [0, 0])
    second.kill()
    first.terminate()
    assert job.wait([first, second], check=False) == [7, -signal.SIGKILL]
    assert job.hear("handled") == [[0, 1.5]]
    assert (job.mlflow().history("loss"), job.mlflow().info.status) == ([(0, 1.5)], "KILLED")


def ranks_of(job):
    from trackmerge.journal.attempt import Attempt

    folders = sorted(job.folder.glob(".trackmerge/*/[0-9]"))
    return Attempt(folders[-1]).status().ranks if folders else []


def test_sigterm_ends_a_rank_that_is_blocked_in_a_collective(job):
    def program(rank):
        dist = inside.group()
        tracker = trackmerge.wrap(inside.FileSink(), flush_interval=600, close_timeout=9)
        tracker.log({"loss": 1 + rank}, step=0)
        inside.tell(f"logged-{rank}")
        time.sleep(3600) if rank else dist.barrier()

    first, second = job.start(program, 2)
    inside.until(lambda: [rank.step for rank in ranks_of(job)] == [0, 0])
    first.terminate()
    assert first.wait(60) == -signal.SIGTERM
    second.terminate()
    assert job.wait([second], check=False) == [-signal.SIGTERM]
    assert job.sink().history("loss") == [(0, 1.5)]


def test_a_job_that_survives_sigterm_goes_on_logging(job):
    def program(rank):
        import signal

        tracker = trackmerge.wrap(inside.FileSink())
        tracker.log({"loss": 1}, step=0)
        signal.signal(signal.SIGTERM, lambda *_: inside.tell("handled"))
        os.kill(os.getpid(), signal.SIGTERM)
        inside.hear("handled")
        inside.until(lambda: inside.FileSink().history("loss"))
        tracker.log({"loss": 2}, step=1)

    job.run(program)
    assert job.sink().history("loss") == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("ending", "code", "status"), [("interrupt", -signal.SIGINT, "KILLED"), ("raise", 1, "FAILED")]
)
def test_ctrl_c_and_errors_flush_without_close(job, ending, code, status):
    def program(rank, ending):
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        trackmerge.wrap(inside.open_mlflow).log({"loss": 1})
        if ending == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(3600)
        raise RuntimeError

    assert job.with_mlflow().run(program, check=False, ending=ending) == [code]
    assert (job.mlflow().history("loss"), job.mlflow().info.status) == ([(0, 1)], status)


def test_the_hub_finishes_the_upload_when_rank_zero_is_killed(job):
    def program(rank):
        targets = [inside.open_mlflow, inside.open_wandb, inside.FileSink()]
        tracker = trackmerge.wrap(targets, flush_interval=600, close_timeout=90)
        for step in range(5):
            tracker.log({"loss": step + rank}, step=step)
        time.sleep(3600)

    processes = job.with_mlflow().start(program, 2)
    inside.until(lambda: [rank.step for rank in ranks_of(job)] == [4, 4])
    for process in processes:
        process.kill()
    job.wait(processes, check=False)
    expected = [(step, step + 0.5) for step in range(5)]
    assert job.mlflow().history("loss") == runs.read_wandb(job.folder).history("loss") == expected
    assert job.mlflow().info.status == "KILLED"
    assert 0 in job.mlflow().values("health/lost_rank")
    assert any("unsent to FileSink" in line and "trackmerge sync" in line for line in job.warnings())


def test_merging_goes_on_without_a_lost_rank_and_through_a_dead_hub(job):
    def program(rank):
        tracker = trackmerge.wrap(inside.FileSink(), flush_interval=0.1)
        if rank == 0:
            inside.tell("hub", inside.hub_pid())
        for step in range(15):
            inside.hear(f"part-{step // 5}")
            tracker.log({"loss": step + rank}, step=step)
        tracker.close()

    def published(count):
        inside.until(lambda: len(job.sink().history("loss")) >= count)

    processes = job.start(program, 3)
    job.tell("part-0")
    published(4)
    os.kill(job.hear("hub"), signal.SIGKILL)
    job.tell("part-1")
    published(9)
    processes[2].kill()
    inside.until(lambda: job.sink().values("health/lost_rank"))
    job.tell("part-2")
    assert job.wait(processes, check=False) == [0, 0, -signal.SIGKILL]
    assert job.sink().history("loss") == [(step, step + (1 if step < 10 else 0.5)) for step in range(15)]
    assert job.sink().history("health/lost_rank") == [(9, 2)]
    assert ["hub died" in job.warnings()[0], "rank 2" in job.warnings()[1]] == [True] * len(job.warnings())


def test_sync_recovers_a_job_whose_hub_died_with_it(job):
    def program(rank):
        tracker = trackmerge.wrap(inside.open_mlflow, flush_interval=600)
        for step in range(5):
            tracker.log({"loss": step}, step=step)
        inside.tell("hub", inside.hub_pid())
        time.sleep(3600)

    (process,) = job.with_mlflow().start(program)
    inside.until(lambda: [rank.step for rank in ranks_of(job)] == [4])
    assert "still running" in job.command("sync", check=False)[1]
    process.send_signal(signal.SIGSTOP)
    os.kill(job.hear("hub"), signal.SIGKILL)
    process.kill()
    job.wait([process], check=False)
    job.command("sync")
    assert (job.mlflow().history("loss"), job.mlflow().info.status) == ([(s, s) for s in range(5)], "KILLED")


def test_sigterm_ends_a_rank_that_holds_a_lock_which_closing_needs(job):
    def program(rank):
        import logging
        import signal

        class Stuck:
            def write(self, rows):
                raise OSError("down")

        logging.basicConfig()
        trackmerge.wrap(Stuck(), close_timeout=1).log({"loss": 1})
        with logging.root.handlers[0].lock:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3600)

    assert job.run(program, check=False) == [-signal.SIGTERM]
