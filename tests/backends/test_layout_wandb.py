"""The `runs` layout in W&B's own offline files, and against a stand-in for its server."""

import os
import sys
import time
from importlib.metadata import version

import pytest
from packaging.version import Version

import trackmerge
from tests.support import inside
from tests.support.runs import read_wandb
from tests.support.wandb_servers import ViewServer


def described(run):
    return next(record.run for record in run.records if record.HasField("run"))


def program(rank):
    import glob

    def open_run():
        return inside.open_wandb(name="my run")

    sink = inside.FileSink()
    with trackmerge.wrap([open_run, sink], layout="runs", flush_interval="100ms") as tracker:
        for step in range(6):
            tracker.log({"loss": step + rank}, step=step)
            if step == 2 and rank == 0:
                tracker.flush()
                inside.until(lambda: glob.glob("wandb/*-ranks/trackmerge-service"))
                os.kill(inside.hub_pid(), 9)
        if rank == 0:
            assert sys.modules["wandb"].run is tracker.target[0]


def test_one_companion_holds_our_keys_outside_the_sweep_and_through_a_restart_of_the_hub(job):
    job.run(program, 2, env={"WANDB_RUN_ID": "mine", "WANDB_SWEEP_ID": "sweep"})
    assert job.wandb().ids == {"mine", "mine-ranks"}, job.output()
    own, companion = (read_wandb(job.folder, name) for name in ("mine", "mine-ranks"))
    assert sorted(set(own.history("loss"))) == [(step, step + 0.5) for step in range(6)]
    assert {key for key in own.keys if key[0] != "_"} == {"loss", "trackmerge/step"}
    assert sorted(set(companion.history("ranks/loss/rank_1"))) == [(step, step + 1) for step in range(6)]
    assert "loss" not in companion.keys and companion.axes["ranks/loss/max"] == "trackmerge/step"
    assert (described(own).sweep_id, described(companion).sweep_id) == ("sweep", "")
    assert described(companion).display_name == "my run (ranks)"
    assert own.exit_codes == companion.exit_codes == [0]
    assert (job.folder / "wandb/latest-run").resolve().name.endswith("-mine")

    (copy := job.folder / "copy").mkdir()
    job.command("sync", "--to", "wandb", env={"WANDB_DIR": copy})
    first, second = sorted(read_wandb(copy).ids)
    assert second == f"{first}-ranks"
    assert (len(read_wandb(copy, first).values("loss")), read_wandb(copy, second).values("loss")) == (6, [])
    assert read_wandb(copy, second).values("ranks/loss/rank_0") == list(range(6))
    assert read_wandb(copy).exit_codes == [0, 0]


def test_a_companion_that_a_dead_hub_left_half_open_is_opened_anew(job):
    def program(rank):
        import subprocess

        run = inside.open_wandb(id="mine")
        dies = "wandb.sdk.interface.interface.InterfaceBase.deliver_run = lambda *_: os._exit(0)"
        subprocess.run([sys.executable, "-c", f"import os, wandb; {dies}; wandb.init(id='mine-ranks')"])
        with trackmerge.wrap(run, layout="runs", close_timeout=25) as tracker, tracker.timed("work"):
            tracker.log({"loss": 1})
        run.finish()

    job.run(program)
    assert len(read_wandb(job.folder, "mine-ranks").values("time/work_ms")) == 1, job.output()


def killed(rank):
    tracker = trackmerge.wrap(lambda: inside.open_wandb(id="mine"), layout="runs", sample_interval="off")
    for step in range(3):
        with tracker.timed("work"):
            tracker.log({"loss": step}, step=step)
    tracker.flush()
    inside.until(lambda: any(name.endswith("-ranks") for name in os.listdir("wandb")))
    os.kill(os.getpid(), 9)


def test_the_companion_is_rescued_with_the_users_run_when_rank_zero_is_killed(job):
    job.run(killed, check=False)
    own, companion = (read_wandb(job.folder, name) for name in ("mine", "mine-ranks"))
    assert set(own.values("loss")) == {0, 1, 2} and "time/work_ms" not in own.keys
    assert companion.values("time/work_ms"), job.output()
    assert own.exit_codes[-1] == companion.exit_codes[-1] == 143


class PickyServer(ViewServer):
    """It refuses the companion for good, or is down until its first opening has timed out."""

    refuses, up_at = False, None

    def answer(self, method, path, headers, body):
        if b"upsertBucket" in body and b"mine-ranks" in body:
            self.up_at = self.up_at or time.monotonic() + 2.5
            if self.refuses:
                return 409, b'{"errors": [{"message": "run mine-ranks was previously created and deleted"}]}'
            if time.monotonic() < self.up_at:
                return 503, b"injected fault"
        return super().answer(method, path, headers, body)


def online(rank):
    def open_run():
        import wandb

        return inside.open_wandb(id="mine", settings=wandb.Settings(init_timeout=90))

    with trackmerge.wrap(open_run, layout="runs", sample_interval="off") as tracker:
        for step in range(3):
            with tracker.timed("work"):
                tracker.log({"loss": step}, step=step)


@pytest.mark.parametrize("refuses", [False, True])
def test_online_the_companion_outlasts_an_outage_and_its_refusal_holds_nothing_up(job, refuses):
    with PickyServer() as server:
        server.refuses = refuses
        job.run(online, env={**server.env, "WANDB_INIT_TIMEOUT": 2})
    assert server.run().values("loss") == [0, 1, 2]
    assert ("time/work_ms" in server.run().keys, server.exit_codes) == (not refuses, [0] * (2 - refuses))
    warnings = [each for each in job.warnings() if "wandb-workspaces" not in each]
    if refuses and Version(version("wandb")) < Version(
        "0.22"
    ):  # These keep a refusal to themselves, and retry.
        assert "not taking values" in warnings[0] and "trackmerge sync" in warnings[-1]
    else:
        (warning,) = warnings
        assert ("refuses the companion" if refuses else "not taking values") in warning
    pytest.importorskip("wandb_workspaces")
    assert {config.limit for _, config in server.panels()} == {2}
