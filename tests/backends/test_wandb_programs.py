"""Whatever a program does with its W&B run, its own keys come out as they would without `wrap`."""

import json
import sys

import pytest

import trackmerge
from tests.backends import compare
from tests.support import inside, runs


@pytest.mark.skipif(not compare.has_leet(), reason="this wandb has no reader of its own")
def test_random_programs_give_the_same_run_with_and_without_wrap(job):
    seed, count = 10, 12
    process = job.spawn(
        [sys.executable, "-m", "tests.backends.compare", f"--seed={seed}", f"--programs={count}"]
    )
    job.wait([process], timeout=280)
    assert json.loads(process.log.read_text().splitlines()[-1]) == {"programs": count, "different": 0}


def cases(rank):
    import torch
    import wandb

    def open_run():
        run = inside.open_wandb()
        run.define_metric("loss", step_metric="epoch")
        run.define_metric("val/*", summary="max")
        return run

    dist = inside.group()
    tracker = trackmerge.wrap(open_run, flush_interval=0.1, sample_interval=0.05)
    run = tracker.target
    if run:
        wandb.define_metric("test/*", summary="min")
    for step in range(1, 13):
        tracker.log({"plain": step}, step=step)
    if run:
        wandb.log({"at run.step": 1}, step=wandb.run.step)
    for epoch, value in enumerate([0.25, 0.75, 0.5]):
        step = 99 + 100 * epoch
        if run:
            wandb.log({}, commit=True)
            wandb.log({"uncommitted": f"text {epoch}"}, commit=False)
        tracker.log({"loss": value + rank, "epoch": epoch, "val/acc": value, "test/error": value}, step=step)
        tracker.log({"of rank 1": value} if rank else {}, step=step)
    if run:
        wandb.log({})
        run.summary["plain"] = "the best"
        run.summary["of rank 1"] = 100
    picture, per_class = wandb.Image(torch.zeros(2, 2, 3).numpy()), [0, 0.5, 1]
    tracker.log({"per_class": per_class, "pictures": [picture, picture], "caption": "both"}, step=300)
    per_class.clear()
    tracker.log(
        {"score": "0.93" if rank else 0.9, "everywhere": "0.5", **({"remark": "r1"} if rank else {})},
        step=300,
    )
    dist.barrier()
    if run:
        finish, run.finish = run.finish, lambda **_: None  # So that the summary can still be read.
    tracker.close()
    if run:
        names = ("val/acc", "test/error", "plain", "of rank 1", "epoch")
        values = [run.summary[name] for name in names]
        # In older W&B versions, a nested summary has `keys` but no `items`.
        plain = [{k: v[k] for k in v.keys()} if hasattr(v, "keys") else v for v in values]  # noqa: SIM118
        inside.tell("summary", plain)
        finish()


@pytest.fixture(scope="module")
def run(shared_job):
    shared_job.run(cases, 2)
    return runs.read_wandb(shared_job.folder)


def on_axis(run, key):
    return [(row[run.axes[key]], row[key]) for row in run.rows if key in row]


def test_summaries_follow_globs_from_before_and_after_wrap_and_the_users_writes(run, shared_job):
    assert shared_job.hear("summary") == [{"max": 0.75}, {"min": 0.25}, "the best", 100, 2]


def test_an_axis_from_inside_the_callable_holds_for_the_key_and_for_each_rank(run):
    assert run.axes["loss"] == run.axes["ranks/loss/rank_1"] == run.axes["ranks/loss/max"] == "epoch"
    assert on_axis(run, "loss") == [(0, 0.75), (1, 1.25), (2, 1.0)]
    assert on_axis(run, "ranks/loss/rank_1") == [(0, 1.25), (1, 1.75), (2, 1.5)]
    assert run.history("of rank 1") == [(99, 0.25), (199, 0.75), (299, 0.5)]


def test_run_step_counts_the_users_steps(run):
    assert run.history("at run.step") == [(12, 1)]


def test_uncommitted_values_take_the_step_of_the_next_log(run):
    assert run.history("uncommitted") == [(99, "text 0"), (199, "text 1"), (299, "text 2")]


def test_lists_pass_through_from_rank_zero(run):
    assert run.history("per_class") == [(300, [0, 0.5, 1])]
    assert run.history("pictures.count") == [(300, 2)]


def test_text_that_only_other_ranks_have_or_that_spells_a_number_gives_one_warning(run, shared_job):
    assert sorted(line.split("'")[1] for line in shared_job.warnings()) == ["everywhere", "remark", "score"]
    assert all("from rank 1 is skipped" in line for line in shared_job.warnings())
