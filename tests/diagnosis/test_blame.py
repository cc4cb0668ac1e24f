"""Real ranks under each kind of parallelism, with one of them slow. Each case is timed and merged alone."""

import functools
import statistics

import pytest
import torch

from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked, recorded

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"), reason="this torch does not record gloo"
)


def program(rank, size):
    import gc

    import torch

    from tests.timing import layouts, models, recorded

    dist = inside.group()

    def run(case, layout, slow=None, step=None, hooks=True, settings=None, **delays):
        pause = models.Pauses(**{"forward": 5, "backward": 5, **(delays if rank == slow else {})})
        training = layout(pause)
        taken = []
        with recorded.recording(case, **settings or {}) as tracker:
            if hooks:
                tracker.instrument(training.model)
            tracker.describe(stage=training.stage)
            for number in range(26):
                loss = step(tracker, training, pause, number) if step else training.step()
                tracker.log({"loss": loss}, step=100 + number)
                taken.append(pause.take())
        inside.tell(f"{case}-{rank}", taken)
        dist.barrier()

    def by_hand(tracker, training, pause, number):
        pause("untimed")
        with tracker.timed("forward"):
            loss = training.model(torch.randn(layouts.BATCH, layouts.WIDTH)).mean()
        with tracker.timed("backward"):
            loss.backward()
        with tracker.timed("optimizer"):
            training.optimizer.step()
        return loss

    def in_a_block(tracker, training, pause, number):
        pause("untimed")
        with tracker.timed("all_to_all"):
            dist.all_reduce(torch.ones(1))
        return 0.0

    def in_the_loss(tracker, training, pause, number):
        return training.step(lambda output: (dist.all_reduce(torch.ones(1)), output.mean())[1])

    def awaited_later(tracker, training, pause, number):
        training.model(torch.randn(layouts.BATCH, layouts.WIDTH)).mean().backward()
        pause("untimed")
        work = dist.all_reduce(torch.ones(1), async_op=True)
        training.optimizer.step()
        work.wait()
        return 0.0

    def collecting(tracker, training, pause, number):
        if number % size == rank:
            gc.collect()
        return training.step()

    def heavy(pause):
        pause.milliseconds["forward"] += 80 * (rank % 2)
        return layouts.pipeline_data(pause)

    unmeasured = {"disabled_checks": ("waiting",)}
    if size == 4:
        run("fsdp2", layouts.fsdp2, 3, backward=65)
        run("grid", layouts.fsdp2_tensor, 3, data=160)
        run("pipeline", layouts.pipeline_data, 2, forward=65)
        run("heavy", heavy)
    else:
        run("ddp", layouts.ddp, 1, forward=45)
        run("fsdp1", layouts.fsdp1, 1, forward=45)
        run("tensor", layouts.tensor, 0, sync=100)
        run("by_hand", lambda pause: layouts.ddp(pause, norm=True), 0, by_hand, hooks=False, untimed=30)
        run("block", layouts.ddp, 0, in_a_block, hooks=False, untimed=30)
        run("loss", layouts.ddp, 0, in_the_loss, sync=40)
        run("async", layouts.ddp, 0, awaited_later, untimed=40)
        heap = [[] for _ in range(400_000)]  # For the collector to look through.
        run("gc", layouts.ddp, None, collecting)
        del heap
        run("unmeasured_ddp", layouts.ddp, 1, settings=unmeasured, backward=45)
        run("unmeasured_fsdp2", layouts.fsdp2, 1, settings=unmeasured, forward=45)
        run("unmeasured_tensor", layouts.tensor, 0, settings=unmeasured, sync=40)
        run("unmeasured_loss", layouts.ddp, 0, in_the_loss, settings=unmeasured, sync=40)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    for count in (2, 4):
        forked.run(shared_job, program, count, size=count)
    shared_job.merged = functools.cache(functools.partial(recorded.merged, shared_job))
    return shared_job


def findings(job, case):
    job.merged(case)
    return findings_in(job.folder / case)


def slept(job, case, rank):
    """The milliseconds of a usual step's pauses, as the rank measured them."""
    return statistics.median(sum(taken.values()) for taken in job.hear(f"{case}-{rank}"))


def of_kind(job, case, kind):
    return [finding for finding in findings(job, case) if finding.kind == kind]


def blamed(job, case):
    return [rank for finding in findings(job, case) for rank in finding.ranks]


@pytest.mark.parametrize(
    ("case", "rank", "where"),
    [
        ("ddp", 1, "forward phase"),
        ("fsdp1", 1, "forward phase"),
        ("fsdp2", 3, "backward phase"),
        ("grid", 3, "data phase"),
        ("pipeline", 2, "forward phase"),
        ("tensor", 0, "between backward and the optimizer"),
        ("by_hand", 0, "outside the timed phases"),
        ("block", 0, "outside the timed phases"),
        ("loss", 0, "between backward and the optimizer"),
        ("async", 0, "between backward and the optimizer"),
        ("unmeasured_ddp", 1, "backward phase"),
        ("unmeasured_fsdp2", 1, "forward phase"),
    ],
)
def test_the_slow_rank_is_named_and_no_other(ranks, case, rank, where):
    assert blamed(ranks, case) == [rank]
    assert where in of_kind(ranks, case, "straggler")[0].text
    assert ranks.merged(case).values("health/straggler_rank") == [rank]


@pytest.mark.parametrize("case", ["unmeasured_tensor", "unmeasured_loss"])
def test_where_waiting_could_explain_it_no_one_is_named(ranks, case):
    assert blamed(ranks, case) == []
    assert "time/wait_ms" not in ranks.merged(case).keys


@pytest.mark.parametrize(("case", "slow"), [("ddp", 1), ("tensor", 0), ("grid", 3)])
def test_waiting_is_published_at_the_users_steps(ranks, case, slow):
    run = ranks.merged(case)
    assert [step for step, _ in run.history("time/wait_ms")] == list(range(100, 126))
    late, early = (statistics.median(run.values(f"ranks/time/wait_ms/rank_{r}")) for r in (slow, slow ^ 1))
    delay = slept(ranks, case, slow) - slept(ranks, case, slow ^ 1)
    assert early - late == pytest.approx(delay, rel=0.25)


def test_a_heavy_stage_is_found_and_no_rank_is_blamed(ranks):
    (finding,) = of_kind(ranks, "heavy", "heavy_stage")
    assert "stage 1 of the pipeline (ranks 1, 3)" in finding.text
    assert blamed(ranks, "heavy") == []


def test_a_pipelines_waiting_is_no_data(ranks):
    run = ranks.merged("heavy")
    delay = slept(ranks, "heavy", 1) - slept(ranks, "heavy", 0)
    # A busy machine can only lengthen a phase, so the quickest quarter of the steps shows what the timers did.
    for rank in range(4):
        assert statistics.quantiles(run.values(f"ranks/time/data_ms/rank_{rank}") or [0, 0])[0] < delay / 8
    assert statistics.quantiles(run.values("ranks/time/forward_ms/rank_0"))[0] < delay / 2
    assert statistics.median(run.values("ranks/time/wait_ms/rank_0")) > 0.75 * delay


def test_rotating_pauses_of_the_garbage_collector_are_named(ranks):
    (finding,) = of_kind(ranks, "gc", "imbalance")
    assert "garbage collector" in finding.text
    assert blamed(ranks, "gc") == []
