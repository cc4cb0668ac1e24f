"""An unedited script keeps its own steps and values, and its starts are the attempts of one run."""

import os
import sys
import time

import pytest

from tests.auto.launching import PATIENT, RUN, torchrun
from tests.integrations.starting import FORK
from tests.support import inside, runs
from tests.support.commands import export, summary


def train(rank, first=0, last=30, tracker=None, gives_steps=True, checkpoint=None, dies_at=None):
    import torch

    dist = inside.group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.module.register_forward_hook(lambda *_: time.sleep(0.02))
    if checkpoint and os.path.exists(checkpoint):
        saved = torch.load(checkpoint)
        optimizer.load_state_dict(saved["optimizer"])
        first, dies_at = saved["next"], None
    log = None
    if tracker == "wandb" and rank == 0:
        import wandb

        log = wandb.init(project="tests", id="theirs", name="theirs", resume="allow").log
    elif tracker == "mlflow" and rank == 1:
        import mlflow

        mlflow.start_run(os.environ["THEIR_RUN"])
        log = mlflow.log_metrics
    for step in range(first, last):
        model(torch.ones(2)).backward()
        optimizer.step()
        if log:
            log({"loss": 100.0 - step, "score": step / 2}, **{"step": step} if gives_steps else {})
        if checkpoint == "by all" and step == 19:
            time.sleep(rank / 2)
            torch.save({"optimizer": optimizer.state_dict(), "next": 20, "by": rank}, checkpoint)
        elif checkpoint and step == 19 and rank == 0:
            torch.save({"optimizer": optimizer.state_dict(), "next": 20}, "part")
            os.rename("part", checkpoint)
        if step == dies_at:
            dist.barrier()
            if rank == 1:
                raise RuntimeError("a planted error")
            time.sleep(60)
    inside.leave_group()


def start(job, env=None, **options):
    command = [*RUN, "--", *FORK, "torch._dynamo", job.script(train, **options)]
    job.wait([job.spawn(command, PATIENT | (env or {}))])


def steps_of(job, key, rank=""):
    return [
        int(row["step"]) for row in export(job.journal()) if (row["key"], row["rank"]) == (key, str(rank))
    ]


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_two_starts_on_one_run_are_attempts_on_the_scripts_steps(job, tracker, monkeypatch):
    import mlflow

    client = mlflow.MlflowClient(job.with_mlflow().env["MLFLOW_TRACKING_URI"])
    env = {"THEIR_RUN": client.create_run("0", run_name="theirs").info.run_id}
    start(job, env, tracker=tracker)
    start(job, env, tracker=tracker, first=20, last=50)
    monkeypatch.chdir(job.folder)
    found = summary("theirs")
    assert (found["attempts"], found["steps"], found["replayed_steps"]) == (2, 50, 10)
    assert found["seconds"]["downtime"] > 1
    assert [line for line in job.warnings() if "is slow" not in line] == []  # Logging to SQLite is.
    for key, rank in (("backward_loss", 0), ("time/step_ms", 1), ("score", int(tracker == "mlflow"))):
        assert steps_of(job, key, rank) == [*range(30), *range(20, 50)], key
    assert '"title":"score"' in (job.journal() / "report.html").read_text()
    if tracker == "mlflow":
        theirs, ours = runs.family(job.mlflow_runs())
        assert len(theirs.history("loss")) == 60 and ours["all ranks"].values("score")


def test_a_start_that_restores_a_checkpoint_continues_its_run_at_its_step(job):
    start(job, checkpoint="latest", tracker="wandb", gives_steps=False)
    start(job, checkpoint="latest", last=40)
    found = summary(job.journal())
    assert (found["attempts"], found["steps"], found["replayed_steps"]) == (2, 40, 10)
    assert steps_of(job, "backward_loss", 1) == [*range(30), *range(20, 40)]
    assert steps_of(job, "score", 0) == list(range(30))


def test_two_starts_from_scratch_are_two_runs(job):
    for _ in range(2):
        start(job, last=3)
    assert len(list(job.folder.glob(".trackmerge/*/1/manifest.json"))) == 2


def test_a_restart_by_torchrun_is_an_attempt(job):
    script = job.script(train, checkpoint="latest", dies_at=24)
    job.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Otherwise gloo finds the first attempt's addresses.
    launcher = [*torchrun()[:3], "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    job.wait(
        [
            job.spawn(
                [*RUN, *launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script], PATIENT
            )
        ]
    )
    found = summary(job.journal())
    assert (found["attempts"], found["outcome"], found["steps"], found["replayed_steps"]) == (
        2,
        "finished",
        30,
        5,
    )


def child(rank, run, port):
    import torch

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    inside.group()
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), lr=0.01)
    for _ in range(5):
        model(torch.ones(2)).backward()
        optimizer.step()
    inside.tell(f"trained-{rank}")
    inside.hear("logged")


def parent(_):
    import torch

    from tests.support.jobs import free_port

    run = inside.open_wandb(id="theirs")
    ranks = torch.multiprocessing.spawn(child, (run, free_port()), 2, join=False)
    inside.hear("trained-0")
    run.log({"of_the_parent": 7.0}, step=4)
    inside.tell("logged")
    while not ranks.join():
        pass
    run.finish()


def test_the_ranks_stand_beside_a_run_that_their_parent_has_opened(job):
    job.wait([job.spawn([*RUN, sys.executable, job.script(parent, beside=[child])], PATIENT)])
    (folder,) = job.folder.glob("wandb/offline-run-*-theirs-ranks")
    ours = runs.read_wandb(folder)
    assert [len(ours.values(f"ranks/backward_loss/rank_{rank}")) for rank in range(2)] == [5, 5]
    assert ours.values("of_the_parent") == [7]


def evaluating_first(rank):
    import torch

    inside.group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.module.register_forward_hook(lambda *_: time.sleep(0.1))

    def get_batch():
        time.sleep(0.1)

    for step in range(20):
        with torch.no_grad():
            for _ in range(20 * (rank == 0 and step % 10 == 0)):
                model.module(torch.ones(2))
        get_batch()
        model(torch.ones(2)).backward()
        optimizer.step()
    inside.leave_group()


def test_a_wait_for_an_evaluation_before_the_first_step_is_not_start_up_as_well(job):
    job.wait([job.spawn([*RUN, "--", *FORK, "torch._dynamo", job.script(evaluating_first)], PATIENT)])
    seconds = summary(job.journal())["seconds"]
    assert (seconds["evaluation"], seconds["other"]) == pytest.approx((4, 2), abs=0.5)


def test_a_checkpoint_that_every_rank_writes_to_one_path_is_known_again(job):
    start(job, checkpoint="by all")
    start(job, checkpoint="by all", last=40)
    found = summary(job.journal())
    assert (found["attempts"], found["steps"], found["replayed_steps"]) == (2, 40, 10)


def replaying(_, last):
    import os

    import torch

    optimizer = torch.optim.Adam((model := torch.nn.Linear(2, 1)).parameters())
    if first := 10 * os.path.exists("saved"):
        optimizer.load_state_dict(torch.load("saved"))

    def wait_for_a_lock():
        time.sleep(3)

    for step in range(first, last):
        if step == 3:
            wait_for_a_lock()
        model.register_forward_hook(lambda *_: time.sleep(0.4)) if step == first else None
        model(torch.ones(2)).backward()
        optimizer.step()
        if step == 9:
            torch.save(optimizer.state_dict(), "saved")


def test_a_function_keeps_the_time_that_it_took_before_the_replayed_steps(job):
    for last in (15, 16):
        job.wait([job.spawn([*RUN, sys.executable, job.script(replaying, last=last)], PATIENT)])
    found = summary(job.journal())
    assert (found["replayed_steps"], found["code"][0]["function"]) == (5, "wait_for_a_lock")
    assert found["code"][0]["seconds"] == pytest.approx(3, abs=0.3)
