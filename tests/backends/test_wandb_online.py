"""Resuming, rescuing, sweeps and keys, against a stand-in for W&B's server."""

import json
import os
import signal
import time

import pytest

import trackmerge
from tests.support import inside, runs
from tests.support.wandb_servers import ResumingServer, ViewServer
from trackmerge.backends.wandb.axis_writer import AxisWriter
from trackmerge.backends.writer import Fault
from trackmerge.model.manifest import Address


@pytest.fixture
def server():
    with ResumingServer() as started:
        yield started


def definitions_in(path):
    found = {}
    for metric in (record.metric for record in runs.wandb_records(path) if record.HasField("metric")):
        found[metric.name or metric.glob_name] = (metric.step_metric, metric.summary.max)
    return found


def newest_file(job):
    return max(job.folder.rglob("run-*/*.wandb"), key=lambda path: path.parent.name)


def test_the_hub_leaves_the_summary_of_a_resumed_run_as_the_user_has_set_it(job, server):
    def program(rank, best):
        run = inside.open_wandb(id="same", resume="allow")
        run.summary["best"] = best
        with trackmerge.wrap(run) as tracker:
            tracker.log({"loss": 1}, step=best)
        run.finish()

    for best in (1, 2):
        job.run(program, env=server.env, best=best)
        assert server.summary["best"] == best


def test_a_crashed_job_resumes_its_run_at_its_step(job, server):
    def program(rank, first):
        import wandb

        with trackmerge.wrap(lambda: inside.open_wandb(resume="auto"), flush_interval=0.1) as tracker:
            inside.tell(f"run-{first}", tracker.target.id)
            if first:
                tracker.log({"val/acc": 1}, step=0)
            for _ in range(3):
                wandb.log({"own": 1})
            assert not first, "the planted crash"

    assert job.run(program, env=server.env, check=False, first=True) == [1]
    assert (job.folder / "wandb/wandb-resume.json").exists()
    job.run(program, env=server.env, first=False)
    assert job.hear("run-True") == job.hear("run-False")
    assert server.run().history("own") == [(step, 1) for step in range(6)]
    assert not (job.folder / "wandb/wandb-resume.json").exists()


def killed(rank):
    import wandb

    tracker = trackmerge.wrap(lambda: inside.open_wandb(resume="auto"), flush_interval=600, close_timeout=90)
    run = tracker.target
    wandb.define_metric("val/*", step_metric="epoch", summary="max")
    wandb.log({"own": 1}, step=0)
    for step in range(3):
        tracker.log({"val/acc": step, "epoch": 10 * step}, step=step)
    inside.tell("run", run.id)
    time.sleep(3600)


def kill_once_journaled(job, server, before=lambda: None):
    (process,) = job.start(killed, env=server.env)
    job.hear("run")
    manifest = job.folder / ".trackmerge" / job.hear("run") / "1/manifest.json"
    status = manifest.with_name("status.json")
    inside.until(
        lambda: status.exists() and '"step":2' in status.read_text() and "val/*" in manifest.read_text()
    )
    before()
    process.kill()
    job.wait([process], check=False)


def test_a_rescued_run_keeps_its_definitions_and_its_resume_file(job, server):
    kill_once_journaled(job, server)
    assert [(row["epoch"], row["val/acc"]) for row in server.history if "val/acc" in row] == [
        (0, 0),
        (10, 1),
        (20, 2),
    ]
    found = definitions_in(newest_file(job))
    assert found["val/*"] == ("epoch", True)
    assert server.run().history("own") == [(0, 1)]
    assert [row["_step"] for row in server.history] == [0, 1, 2]
    assert len(list(job.folder.rglob("run-*/*.wandb"))) == 2
    assert (job.folder / "wandb/wandb-resume.json").exists()


def test_a_rescue_leaves_a_run_alone_that_a_newer_attempt_has(job, server):
    kill_once_journaled(job, server, lambda: (job.journal() / "2").mkdir())
    assert len(list(job.folder.rglob("run-*/*.wandb"))) == 1
    assert 143 not in server.exit_codes
    assert any("unsent to W&B" in line and "trackmerge sync" in line for line in job.warnings())


def test_a_key_that_is_only_in_the_settings_makes_the_view_and_is_stored_nowhere(job, server):
    pytest.importorskip("wandb_workspaces")

    def program(rank, key):
        import wandb

        with trackmerge.wrap(lambda: inside.open_wandb(settings=wandb.Settings(api_key=key))) as tracker:
            tracker.log({"loss": 1})

    key = "5ec2e7" + "0" * 34
    job.run(program, env={**server.env, "WANDB_API_KEY": None, "HOME": job.folder}, key=key)
    assert (len(server.views), job.warnings()) == (2, [])
    stored = b"".join(path.read_bytes() for path in job.journal().rglob("*") if path.is_file())
    assert key.encode() not in stored and key not in job.output()


def test_each_trial_of_a_sweep_gets_its_own_values_and_its_score(job):
    def program(rank):
        import wandb

        def trial():
            tracker = trackmerge.wrap(run := inside.open_wandb())
            run.define_metric("score", summary="max")
            for step, factor in enumerate((1, 3, 2)):
                tracker.log({"score": factor * run.config["size"]}, step=step)  # The agent finishes the run.

        wandb.agent("team/tests/sweep", trial, count=2)

    with ViewServer() as server:
        sizes = iter((1, 10))

        def heartbeat(given):
            size = None if json.loads(given["runState"] or "{}") else next(sizes, None)
            run = {"type": "run", "run_id": f"trial{size}", "args": {"size": {"value": size}}, "program": ""}
            return {"agentHeartbeat": {"agent": {"id": "a"}, "commands": json.dumps([run] if size else [])}}

        server.operations["agentHeartbeat"] = heartbeat
        server.operations["createAgent"] = lambda given: {"createAgent": {"agent": {"id": "a"}}}
        job.run(program, env=server.env)
    assert server.run().history("score") == [(0, 1), (1, 3), (2, 2), (0, 10), (1, 30), (2, 20)]
    assert json.loads(server.streamed["wandb-summary.json"][-1])["score"] == {"max": 30}
    assert server.exit_codes == [0, 0]


@pytest.mark.parametrize("online", [False, True])
def test_sigterm_to_every_process_leaves_the_run_whole(job, server, online):
    """As `scancel` does. W&B's service gets the signal too."""
    if online:
        pytest.importorskip("wandb_workspaces")

    def program(rank):
        tracker = trackmerge.wrap(inside.open_wandb, flush_interval=0.2)
        for step in range(200):
            if rank == 0 and step == 150:
                inside.until(lambda: "loss" in tracker.target.summary.keys())  # noqa: SIM118
            tracker.log({"loss": step + rank}, step=step)
        inside.tell(f"logged-{rank}")
        time.sleep(3600)

    processes = job.start(program, 2, env=server.env if online else {})
    job.hear("logged-0"), job.hear("logged-1")
    began = time.monotonic()
    for process in job.survivors():
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait(processes, check=False) == [-signal.SIGTERM] * 2
    assert time.monotonic() - began < 15
    run = server.run() if online else job.wandb()
    assert dict(run.history("loss")) == {step: step + 0.5 for step in range(200)}
    assert job.warnings() == []


def test_a_dying_service_that_drops_its_answers_is_no_outage(monkeypatch):
    """Its socket still takes connections at that moment."""
    from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    writer = AxisWriter(Address("wandb", "W&B"), started=0)
    faults = [writer.judge(error()) for error in (HandleAbandonedError, MailboxClosedError, TimeoutError)]
    assert faults == [Fault.SEVERED, Fault.SEVERED, Fault.PASSING]
