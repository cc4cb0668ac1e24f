"""A real `mlflow server` behind a proxy that injects faults."""

import contextlib
import json
import subprocess
import time

import pytest

import trackmerge
from tests.support import inside, runs
from tests.support.commands import command
from tests.support.servers import FaultyProxy, start_mlflow_server


@pytest.fixture(scope="module")
def server(shared_job):
    return start_mlflow_server(shared_job.with_mlflow())


@pytest.fixture
def proxy(server, job):
    with FaultyProxy(server) as proxy:
        job.env["MLFLOW_TRACKING_URI"] = proxy.url
        job.env["TRACKMERGE_SAMPLE_INTERVAL"] = "off"
        job.env["TRACKMERGE_FLUSH_INTERVAL"] = "100ms"
        yield proxy


def read(job, shared_job):
    run_id = job.hear("run")
    return next(run for run in shared_job.mlflow_runs() if run.id == run_id)


def stepwise(rank):
    """Logs each step when the test says so."""
    tracker = trackmerge.wrap([inside.open_mlflow, inside.FileSink()])
    if rank == 0:
        inside.tell("run", tracker.target[0].info.run_id)
    for step in range(10):
        inside.hear(f"go-{step}")
        before = time.time()
        tracker.log({"loss": step + rank}, step=step)
        inside.tell(f"logged-{step}-{rank}", before)
        tracker.flush()
    inside.hear("close")
    tracker.close()


def release(job, steps):
    for step in steps:
        job.tell(f"go-{step}")
    inside.until(lambda: len(job.sink().history("loss")) > steps[-1])  # The other sink is not held up.


@pytest.mark.parametrize(("first_bad", "fault"), [(3, 503), (0, 503), (3, "lose the answer")])
def test_each_point_arrives_once_after_an_outage(job, shared_job, proxy, first_bad, fault):
    processes = job.start(stepwise, 2)
    job.hear("run")
    if first_bad:
        release(job, range(first_bad))
    proxy.fault = lambda path, body: fault if "log-batch" in path or not first_bad else None
    release(job, range(first_bad, 7))
    inside.until(lambda: job.warnings() and proxy.faults >= 3)
    proxy.fault = lambda path, body: None
    release(job, range(7, 10))
    job.tell("close")
    job.wait(processes)
    run = read(job, shared_job)
    assert run.history("loss") == [(step, step + 0.5) for step in range(10)]
    logged = [min(job.hear(f"logged-{step}-{rank}") for rank in (0, 1)) for step in range(10)]
    assert run.times("loss") == pytest.approx(logged, abs=0.3)
    assert run.info.status == "FINISHED"
    (warning,) = job.warnings()
    assert "MLflow is not taking values" in warning


def many_steps(rank):
    with trackmerge.wrap(inside.open_mlflow) as tracker:
        inside.tell("run", tracker.target.info.run_id)
        inside.hear("go")
        for step in range(60):
            tracker.log({"loss": step, "odd": 666 if step == 31 else 0}, step=step)


@pytest.mark.parametrize("status", [400, 500])
def test_a_bad_value_and_a_small_limit_cost_nothing_else(job, shared_job, proxy, status):
    def fault(path, body):
        metrics = json.loads(body).get("metrics", []) if "log-batch" in path else []
        return 413 if len(metrics) > 50 else status if any(m["value"] == 666 for m in metrics) else None

    proxy.fault = fault
    job.tell("go")
    job.run(many_steps)
    run = read(job, shared_job)
    assert sorted(run.history("loss")) == [(step, step) for step in range(60)]
    assert sorted(step for step, _ in run.history("odd")) == [step for step in range(60) if step != 31]
    assert run.values("health/dropped_values") == [1]
    assert any("refuses 'odd' at step 31" in line for line in job.warnings())


@pytest.mark.parametrize(("status", "timeout"), [(503, 6), (401, 3600)])
def test_sync_delivers_what_was_left_and_is_safe_to_repeat(job, shared_job, proxy, status, timeout):
    """A lasting error does not hold `close` up."""
    job.env["MLFLOW_TRACKING_URI"] = proxy.url.replace("//", "//someone:hunter2@")
    processes = job.start(many_steps, env={"TRACKMERGE_CLOSE_TIMEOUT": timeout})
    job.hear("run")
    proxy.fault = lambda path, body: status
    job.tell("go")
    job.wait(processes)
    assert any(
        "unsent to MLflow" in line and f"trackmerge sync {job.journal()}" in line for line in job.warnings()
    )
    stored = b"".join(path.read_bytes() for path in job.journal().rglob("*") if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in job.output()
    if status == 401:
        assert job.command("sync", check=False)[0] == 1
    proxy.fault = lambda path, body: None
    assert "sent 179 values" in job.command("sync")[1]
    assert "nothing was left" in job.command("sync", job.journal())[1]
    run = read(job, shared_job)
    assert (run.history("loss"), run.info.status) == ([(step, step) for step in range(60)], "FINISHED")


def test_a_journal_replays_into_a_new_run_of_either_tracker(job):
    def program(rank):
        with trackmerge.wrap(None) as tracker:
            for step in range(3):
                tracker.log({"loss": step + rank}, step=step)

    job.with_mlflow().run(program, 2)
    for tracker in ("mlflow", "wandb", "mlflow", "wandb"):
        job.command("sync", "--to", tracker, "--project", "copy")
    for run in (job.mlflow(), runs.read_wandb(job.folder)):
        assert run.history("loss") == [(0, 0.5), (1, 1.5), (2, 2.5)]
        assert run.history("ranks/loss/rank_1") == [(0, 1), (1, 2), (2, 3)]
    assert job.mlflow().info.status == "FINISHED"
    code, output = job.command("sync", "nowhere", check=False)
    assert (code, len(output.splitlines())) == (1, 1)


def test_the_hub_goes_on_after_close_while_a_slow_tracker_takes_values(job, shared_job, proxy):
    def program(rank):
        with trackmerge.wrap(inside.open_mlflow, close_timeout=3) as tracker:
            inside.tell("run", tracker.target.info.run_id)
            tracker.log({"warm": 1})
            tracker.flush()
            inside.hear("go")
            for step in range(100):
                tracker.log({f"k{index}": step for index in range(50)}, step=step)

    def slowly(path, body):
        """Until the job's process has exited, a batch takes a second, or less if the exit comes first."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1 if "log-batch" in path else 0)

    (process,) = job.start(program)
    inside.until(lambda: "warm" in read(job, shared_job).keys)
    proxy.fault = slowly
    job.tell("go")
    job.wait([process])
    run = read(job, shared_job)
    assert all(run.history(f"k{index}") == [(step, step) for step in range(100)] for index in range(50))
    assert run.info.status == "FINISHED" and "can be deleted" in command("list", job.journal())
    (warning,) = job.warnings()
    assert "the hub goes on sending" in warning
