"""Real jobs whose W&B run meets later scripts, GPUs, a dead hub, and a release of W&B that we do not know."""

import itertools
import os
import sys
import time

import pytest

import trackmerge
from tests.backends import compare
from tests.support import inside, runs
from tests.support.wandb_servers import ResumingServer


def life(rank, steps, wrapped, opening):
    run = inside.open_wandb(**opening)
    tracker = trackmerge.wrap(run, sample_interval=0.05) if wrapped else run
    for step in range(*steps):
        tracker.log({"loss": step}, step=step)
        time.sleep(0.01)
    run.finish()


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("opening", "first"), [({"resume": "must"}, 40), ({"resume_from": "a?_step=30"}, 31)]
)
def test_a_later_script_goes_on_at_the_users_step(job, wrapped, opening, first):
    with ResumingServer() as server:
        job.run(life, env=server.env, steps=[40], wrapped=True, opening={"id": "a"})
        job.run(life, env=server.env, steps=[first, 50], wrapped=wrapped, opening={"id": "a", **opening})
    assert [(row["_step"], row["loss"]) for row in server.history] == [(step, step) for step in range(50)]


def test_a_run_that_the_release_began_goes_on_at_its_step_on_its_axis(job):
    with ResumingServer() as server:
        server.history = [{"_step": row, "trackmerge/step": row // 5, "_timestamp": 1} for row in range(200)]
        server.summary = {**server.history[-1], "loss": 39, "trackmerge/next_step": 40}
        job.run(life, env=server.env, steps=[38, 43], wrapped=True, opening={"id": "a", "resume": "must"})
    assert [(row["trackmerge/step"], row["loss"]) for row in server.history[200:]] == [
        (s, s) for s in range(38, 43)
    ]
    assert job.wandb().axes["loss"] == "trackmerge/step" and server.summary["trackmerge/next_step"] == 43


def on_two_nodes(rank):
    sink = inside.FileSink()
    with trackmerge.wrap([inside.open_wandb, sink], sample_interval="200ms", flush_interval=0.2):
        inside.until(lambda: all(len(sink.history(f"gpu/power_watts/rank_{r}")) > 20 for r in range(4)))


@pytest.mark.skipif(not compare.has_leet(), reason="this wandb has no reader of its own")
def test_each_gpu_of_two_nodes_is_a_series_in_the_system_tab_at_the_chosen_frequency(job, stand_in):
    # Each rank sees one card, which torch would call 0.
    job.run(on_two_nodes, 4, env=lambda r: {**stand_in, "GROUP_RANK": r // 2, "CUDA_VISIBLE_DEVICES": r % 2})
    names = {f"gpu.{card}.gpu/l:node_{node}" for node in range(2) for card in range(2)}
    shown = compare.leet("system", job.folder, "--bins", "1")["series"]
    usage = {each["key"]: each["bins"][0]["avg"] for each in shown if each["title"] == "GPU Utilization"}
    assert usage == {f"system.{name}": 15 if name.startswith("gpu.1") else 5 for name in names}
    run = job.wandb()
    for name in names:
        times = run.system.times(name)
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(times))
        assert gaps[len(gaps) // 2] == pytest.approx(0.2, abs=0.002)
    assert not run.rows and all("/l:" in name for name in run.system.keys)


def with_a_dead_hub(rank, how):
    from trackmerge.wire import launch

    run = inside.open_wandb()
    with trackmerge.wrap(run, close_timeout=5 if how == "stopped" else 60, flush_interval=0.1) as tracker:
        for step in range(20):
            tracker.log({"loss": step}, step=step)
            run.log({"own": step}, step=step)
            if step == 9:
                inside.until(lambda: "loss" in run.summary.keys())  # noqa: SIM118
                launch._MAX_KILLS = 0 if how == "given up" else launch._MAX_KILLS
                os.kill(inside.hub_pid(), 19 if how == "stopped" else 9)
        run.summary["best"] = 1
    run.log({"own": 20}, step=20)
    inside.tell("best", run.summary["best"])
    run.finish()


@pytest.mark.parametrize("how", ["restarted", "stopped", "given up"])
def test_the_users_own_calls_outlive_the_hub_and_sync_brings_the_merged_ones(job, how):
    job.run(with_a_dead_hub, how=how)
    run = job.wandb()
    assert [(row["_step"], row["own"]) for row in run.rows] == [(step, step) for step in range(21)]
    assert job.hear("best") == 1
    if how == "restarted":
        assert (run.values("loss"), len(run.ids)) == (list(range(20)), 1)
    if how == "stopped":
        job.command("sync")
        assert set(job.wandb().history("loss")) == {(step, step) for step in range(20)}
        assert job.wandb().values("own") == list(range(21))


def killed(rank):
    run = inside.open_wandb()
    tracker = trackmerge.wrap(run, flush_interval=0.1)
    for step in range(2_000):
        tracker.log({"loss": step}, step=step)
        run.log({"own": step}, step=step)
    run.log({"page": sys.modules["wandb"].Html("<p>last</p>")}, step=step)
    time.sleep(1)  # A kill may cost the last half second.
    inside.until(lambda: run.summary.get("loss", 0) > 1_900)
    os.kill(os.getpid(), 9)


def test_after_a_kill_every_row_is_there_once(job):
    job.run(killed, check=False)
    assert [(row["_step"], row["loss"], row["own"]) for row in job.wandb().rows] == [
        (s,) * 3 for s in range(2_000)
    ]
    last = max(job.folder.glob("wandb/offline-run-*"))
    name = job.wandb().values("page.path")[0]
    assert "last" in (last / "files" / name).read_text()
    assert name in {file.path for record in runs.read_wandb(last).records for file in record.files.files}


def exiting(rank, when):
    import atexit

    def signal_myself():
        os.kill(os.getpid(), 15)

    run = inside.open_wandb()
    atexit.register(signal_myself) if when == "after closing" else None
    tracker = trackmerge.wrap(run)
    for step in range(60):
        tracker.log({"loss": step}, step=step)
    if when == "while closing":
        from trackmerge.tracker.supervisor import HubSupervisor

        close = HubSupervisor.close
        HubSupervisor.close = lambda *arguments: (signal_myself(), close(*arguments))[1]
    sys.exit(3)


@pytest.mark.parametrize("when", ["while closing", "after closing"])
def test_a_launchers_sigterm_during_the_exit_costs_no_row(job, when):
    with ResumingServer() as server:
        assert job.run(exiting, env=server.env, check=False, when=when) == [3]
    assert (server.run().values("loss"), server.exit_codes) == (list(range(60)), [3])


def test_a_subclass_of_lightnings_logger_keeps_its_steps(job):
    def program(rank, gives_step):
        from lightning.pytorch.loggers import WandbLogger

        class Own(WandbLogger):
            def log_metrics(self, metrics, step=None):
                self.experiment.log(metrics, step=step) if gives_step else super().log_metrics(metrics, step)

        logger = trackmerge.wrap(Own(project="tests", id=str(gives_step)), sample_interval=0.05)
        for step in (9, 19, 29):
            with logger.tracker.timed("work"):
                time.sleep(0.2)
            logger.log_metrics({"loss": step}, step)
            None if gives_step else logger.log_text("samples", ["a"], [["b"]])
        logger.finalize("success")
        logger.experiment.finish()

    for gives_step in (False, True):
        job.run(program, gives_step=gives_step)
    plain, stepped = (runs.read_wandb(job.folder, name) for name in ("False", "True"))
    assert [row["trainer/global_step"] for row in plain.rows] == [9, 9, 19, 19, 29, 29]
    assert [(row["_step"], row["loss"]) for row in stepped.rows] == [(9, 9), (19, 19), (29, 29)]


def unknown_release(rank, name):
    import wandb

    run = inside.open_wandb(id="mine")
    if name == "the messages":
        type(getattr(run, "_interface", None) or run._backend.interface)._publish_partial_history = (
            lambda way, row: type(way)._publish(way, way._make_request(partial_history=row))
        )
    else:
        delattr(wandb.sdk.wandb_run.Run, name)
    with trackmerge.wrap(run) as tracker:
        for step in range(5):
            tracker.log({"loss": step}, step=step)
            run.log({"own": step}, step=step)
    run.finish()


@pytest.mark.parametrize("name", ["_set_run_obj", "the messages"])
def test_without_a_private_name_the_users_calls_go_straight_through_with_one_warning(job, name):
    job.run(unknown_release, name=name)
    assert runs.read_wandb(job.folder, "mine").history("own") == [(step, step) for step in range(5)]
    assert sorted(job.wandb().history("loss")) == [(step, step) for step in range(5)]
    assert sum("not one that trackmerge knows" in line for line in job.warnings()) == 1


def test_a_run_that_is_wrapped_again_keeps_its_order(job):
    def program(rank):
        run = inside.open_wandb()
        for first in (0, 3):
            tracker = trackmerge.wrap(run)  # The first is never closed.
            for step in range(first, first + 3):
                tracker.log({"loss": step}, step=step)
                run.log({"own": step}, step=step)
        run.finish()

    job.run(program)
    assert [(row["_step"], row["loss"], row["own"]) for row in job.wandb().rows] == [
        (s,) * 3 for s in range(6)
    ]


def test_beside_rows_from_tensorboard_merged_values_stay_in_the_run_on_their_steps(job):
    def program(rank):
        from torch.utils.tensorboard import SummaryWriter

        run = inside.open_wandb(sync_tensorboard=True)
        with trackmerge.wrap(run) as tracker, SummaryWriter("board") as board:
            for step in range(5):
                tracker.log({"loss": step}, step=step)
                for part in range(3):
                    board.add_scalar("own", step, 3 * step + part)
        run.finish()

    job.run(program)
    run = job.wandb()
    assert (run.history("loss"), len(run.values("own")), len(run.ids)) == ([(s, s) for s in range(5)], 15, 1)
