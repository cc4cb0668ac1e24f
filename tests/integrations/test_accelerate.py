"""Accelerate on two ranks: first plain, then wrapped before `init_trackers`, which only rank 0 calls."""

import os

import pytest

import trackmerge
from tests.integrations.reading import assert_same_rows, theirs
from tests.integrations.starting import run_forked
from tests.support import inside, runs


def program(rank):
    import pickle

    import torch
    import wandb
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

    class Own(GeneralTracker):
        name, requires_logging_directory, tracker = "own", False, None

        def log(self, values, step=None):
            inside.FileSink(f"{kind}/rows.jsonl").write([trackmerge.Row(step, 0, values)])

    globals()["Own"], Own.__qualname__ = Own, "Own"  # So that it can be pickled.

    class OwnWandb(GeneralTracker):
        name, requires_logging_directory, tracker = "wandb", False, None

        def log(self, values, step=None):
            wandb.log(values, step=step)

    if rank == 0:
        os.mkdir("own")
        inside.open_wandb(dir="own")
    accelerator = Accelerator(cpu=True, log_with=OwnWandb())
    with trackmerge.wrap(accelerator, close_timeout=150):
        accelerator.init_trackers("own")
        accelerator.log({"ahead": 1}, step=9)
        accelerator.log({"behind": rank}, step=1)
    wandb.finish()

    for kind in ("plain", "wrapped"):
        os.makedirs(kind, exist_ok=True)
        accelerator = Accelerator(
            cpu=True, log_with=["mlflow", "wandb", "tensorboard", Own()], project_dir=kind
        )
        if kind == "wrapped":
            tracker = trackmerge.wrap(accelerator, close_timeout=150)
            assert trackmerge.wrap(accelerator) is tracker
            if rank:
                pickle.loads(pickle.dumps(accelerator)).log({"from a copy": 1}, step=0)
            tracker.log({"early": rank}, step=0)
        torch.manual_seed(0)
        layer = torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
        if accelerator.is_main_process:
            accelerator.init_trackers("board", init_kwargs={"wandb": {"dir": kind}})
        for step in range(10, 13):
            loss = model(torch.full((1, 1), 1.0 + rank)).square().sum()
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            accelerator.log({"loss": loss.item(), "rank": rank, "note": "text"}, step=step)
        accelerator.log({"last": 3} if rank else {}, 12)
        inside.tell(f"{kind}-{rank}", [layer.weight.tolist(), sorted(accelerator.get_state_dict(model))])
        accelerator.save_state(f"{kind}/checkpoint")
        if kind == "plain":
            for each in accelerator.trackers:  # `end_training` would destroy the process group as well.
                each.finish()
    folds = Accelerator(cpu=True, log_with="tensorboard", project_dir="folds")
    last = trackmerge.wrap(folds, close_timeout=150)
    for fold in range(2):
        folds.trackers.clear()
        folds.init_trackers(str(fold))
        folds.log({"score": 10 * fold + rank}, step=0)
    last.close()
    accelerator.end_training()
    assert wandb.run is None


@pytest.fixture(scope="module")
def found(shared_job):
    run_forked(shared_job.with_mlflow(), "accelerate,torch._dynamo,wandb", program)
    return {
        kind: {
            "mlflow": mlflow,
            "wandb": runs.read_wandb(shared_job.folder / kind),
            "board": runs.read_tensorboard(shared_job.folder / kind / "board"),
            "own": shared_job.sink(f"{kind}/rows.jsonl"),
        }
        for kind, mlflow in zip(("plain", "wrapped"), shared_job.mlflow_runs(), strict=True)
    }


def test_weights_and_checkpoints_are_as_without_wrap(found, shared_job):
    assert shared_job.hear("wrapped-1") == shared_job.hear("plain-1")
    plain, wrapped = (sorted(os.listdir(shared_job.folder / kind / "checkpoint")) for kind in found)
    assert plain == wrapped != []
    assert shared_job.warnings() == []


@pytest.mark.parametrize("tracker", ["mlflow", "wandb", "board", "own"])
def test_log_counts_on_every_rank(found, tracker):
    plain, wrapped = found["plain"][tracker], found["wrapped"][tracker]
    assert theirs(wrapped) == theirs(plain) | {"early", "last"}
    assert wrapped.history("rank") == [(step, 0.5) for step in (10, 11, 12)]
    assert wrapped.values("ranks/loss/rank_0") == plain.values("loss")
    assert (wrapped.history("early"), wrapped.history("last")) == ([(0, 0.5)], [(12, 3)])
    assert sorted(step for step, _ in wrapped.history("ranks/time/forward_ms/rank_1")) == [10, 11, 12]


def test_each_init_trackers_starts_a_run_of_its_own(found, shared_job):
    folds = [runs.read_tensorboard(shared_job.folder / "folds" / fold) for fold in "01"]
    assert [fold.values("score") for fold in folds] == [[0.5], [10.5]]


def test_own_tracker_around_wandb_loses_no_step(found, shared_job):
    run = runs.read_wandb(shared_job.folder / "own")
    assert (run.history("ahead"), run.history("behind")) == ([(9, 1)], [(1, 0.5)])
    assert all("trackmerge/seconds" in row for row in run.rows if "process/memory_gib/rank_0" in row)


def test_text_passes_through_and_runs_end(found):
    assert found["wrapped"]["wandb"].history("note") == [(step, "text") for step in (10, 11, 12)]
    assert found["wrapped"]["mlflow"].info.status == "FINISHED"


def test_no_rank_waits_at_exit_for_trackers_that_were_never_started(job):
    def program(rank):
        from accelerate import Accelerator

        accelerator = Accelerator(log_with="tensorboard", project_dir="board", cpu=True)
        tracker = trackmerge.wrap(accelerator, close_timeout=600)
        if rank:
            tracker.log({"score": 3})

    run_forked(job, "accelerate", program)
    assert "score" in job.command("export")[1]
    assert job.warnings() == []


def test_wandb_has_the_rows_of_its_unwrapped_twin(found):
    assert_same_rows(found, {"early", "last"})
