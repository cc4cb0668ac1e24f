"""The user's W&B run stays theirs."""

import os

import pytest

import trackmerge
from tests.support import inside
from tests.support.servers import WandbServer


def own_calls(rank):
    import wandb

    run = inside.open_wandb() if rank == 0 else None
    tracker = trackmerge.wrap([run, sink := inside.FileSink()], sample_interval="50ms", flush_interval="50ms")
    if rank == 0:
        wandb.define_metric("val/*", step_metric="epoch")
        run.log({"first": 1}, step=1)
        inside.until(lambda: len(sink.history("process/memory_gib/rank_0")) >= 50)
        wandb.log({"second": 2}, step=2)
        run.log({"a": 1}, step=5)
        run.log({"b": 2})
        run.log({"c": 3}, step=5)
        run.log({"held": 1}, commit=False)
        run.log({"next": 1})
        run.log({"val/own": 1, "epoch": 3})
        inside.tell("logged")
    inside.hear("logged")
    tracker.log(
        {"loss": rank, "val/acc": 1, "note": "text", "bins": wandb.Histogram([1, 2]), "a*b": 1}, step=9
    )
    tracker.close()
    if rank == 0:
        run.log({"after": 1}, step=10, commit=False)
        run.finish()


@pytest.fixture(scope="module")
def run(shared_job):
    shared_job.run(own_calls, 2)
    return shared_job.wandb()


def test_own_calls_keep_their_rows_beside_the_samples(run, shared_job):
    assert (run.history("first"), run.history("second")) == ([(1, 1)], [(2, 2)])
    times = run.system.times("proc.memory.rssMB/l:rank_0")
    assert len(times) >= 50 and times == sorted(set(times))
    assert [row["_step"] for row in run.rows] == [1, 2, 5, 6, 7, 9, 10]
    assert shared_job.warnings() == []


def test_calls_without_a_step_follow_wandbs_rules(run):
    assert [run.history(key) for key in "abc"] == [[(5, 1)], [(5, 2)], [(5, 3)]]
    assert run.history("held") == run.history("next") == [(6, 1)]


def test_a_given_run_stays_open_and_keeps_later_calls(run):
    assert run.history("after") == [(10, 1)]


def test_the_users_own_axis_stands(run):
    assert run.axes["val/*"] == "epoch"
    assert {run.axes.get(key, "epoch") for key in ("val/own", "val/acc")} == {"epoch"}
    assert "first" not in run.axes and "loss" not in run.axes


def test_text_and_media_pass_through_from_rank_zero(run):
    assert run.history("note") == [(9, "text")]
    assert any(key.startswith("bins") for key in run.keys)
    assert run.history("a*b") == [(9, 1)]


@pytest.mark.parametrize("other_sink", [False, True])
def test_finish_before_close_delivers_online(job, other_sink):
    def program(rank, other_sink):
        import wandb

        dist = inside.group()
        tracker = trackmerge.wrap([inside.open_wandb, *[inside.FileSink()] * other_sink], flush_interval=600)
        for step in range(3):
            tracker.log({"loss": step + rank}, step=step)
        dist.barrier()
        if rank == 0:
            wandb.finish()
        dist.barrier()
        if other_sink:
            tracker.log({"loss": 7}, step=3)
        tracker.close()

    with WandbServer() as server:
        job.run(program, 2, env=server.env, other_sink=other_sink)
    assert server.run().history("loss") == [(0, 0.5), (1, 1.5), (2, 2.5)]
    assert server.run().history("ranks/loss/rank_1") == [(0, 1), (1, 2), (2, 3)]
    assert server.exit_codes == [0]
    assert job.sink().values("loss") == [0.5, 1.5, 2.5, 7] * other_sink
    assert not any("unsent" in line for line in job.warnings())


def test_an_uncaught_error_keeps_its_exit_code_in_wandb(job):
    def program(rank):
        trackmerge.wrap(inside.open_wandb).log({"loss": 1})
        raise RuntimeError("the user's own")

    assert job.run(program, check=False) == [1]
    assert job.wandb().history("loss") == [(0, 1)]
    assert job.wandb().exit_codes == [1]


def test_a_lone_process_is_hooked_before_its_first_log(job):
    def program(rank):
        import wandb

        with trackmerge.wrap(inside.open_wandb()):
            wandb.log({"early": 1}, step=4)
            wandb.finish()
        with trackmerge.wrap(inside.open_wandb()) as tracker:
            wandb.define_metric("val/*", step_metric="epoch")
            tracker.log({"val/acc": 1, "epoch": 0})
            wandb.finish()

    job.run(program)
    assert job.wandb().history("early") == [(4, 1)]
    assert job.wandb().values("val/acc") == [1] and job.wandb().axes.get("val/acc", "epoch") == "epoch"


def test_sigterm_keeps_the_last_rows_of_a_given_run(job):
    def program(rank):
        trackmerge.wrap(inside.open_wandb()).log({"loss": 1})
        os.kill(os.getpid(), 15)
        inside.hear("never")

    assert job.run(program, check=False) == [-15]
    assert job.wandb().history("loss") == [(0, 1)]


def test_definitions_made_before_wrap_are_noticed(job):
    def program(rank):
        run = inside.open_wandb()
        run.define_metric("acc", step_metric="epoch")
        with trackmerge.wrap(run) as tracker:
            tracker.log({"loss": 1})
            run.log({"acc": 1, "epoch": 0})
        run.finish()

    job.run(program)
    assert job.wandb().axes["acc"] == "epoch"
