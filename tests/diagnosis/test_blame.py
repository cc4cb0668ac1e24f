"""Real ranks under each kind of parallelism, with one of them slow. Each case is timed and merged alone."""

import contextlib
import functools
import shutil
import statistics

import pytest

from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked, recorded

pytestmark = pytest.mark.skipif(not inside.records_gloo(), reason="this torch does not record gloo")


def program(rank, size, only=None, scale=1):
    import gc
    import time

    import torch

    from tests.timing import layouts, models, recorded

    dist = inside.group()

    def run(case, layout, slow=None, step=None, hooks=True, settings=None, **delays):
        if only not in (None, case):
            return
        delays = {phase: delay * scale for phase, delay in delays.items() if rank == slow}
        pause = models.Pauses(**{"forward": 5, "backward": 5, **delays})
        training = layout(pause)
        steps = []
        with recorded.recording(case, **settings or {}) as tracker:
            if hooks:
                tracker.instrument(training.model)
            tracker.describe(stage=training.stage)
            for number in range(26):
                began = time.perf_counter()
                loss = step(tracker, training, pause, number) if step else training.step()
                tracker.log({"loss": loss}, step=100 + number)
                steps.append(
                    {"slept": sum(pause.take().values()), "whole": (time.perf_counter() - began) * 1000}
                )
        inside.tell(f"{case}-{rank}", steps)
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

    def named_like_a_wait(tracker, training, pause, number):
        with tracker.timed("gather_logits"):
            pause("untimed")
        return training.step()

    def collecting(tracker, training, pause, number):
        if number % size == rank:
            gc.collect()
        return training.step()

    def heavy(pause):
        pause.milliseconds["forward"] += 80 * scale * (rank % 2)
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
        heap = [[] for _ in range(400_000 * scale)]  # For the collector to look through.
        run("gc", layouts.ddp, None, collecting)
        del heap
        run("unmeasured_ddp", layouts.ddp, 1, settings=unmeasured, backward=45)
        run("unmeasured_fsdp2", layouts.fsdp2, 1, settings=unmeasured, forward=45)
        run("unmeasured_tensor", layouts.tensor, 0, settings=unmeasured, forward=40)
        run("gather_logits", layouts.ddp, 1, named_like_a_wait, untimed=40)
        run("unmeasured_loss", layouts.ddp, 0, in_the_loss, settings=unmeasured, sync=40)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    for count in (2, 4):
        forked.run(shared_job, program, count, size=count)
    shared_job.runs = {}
    return shared_job


def merged(job, case):
    if case not in job.runs:
        job.runs[case] = recorded.merged(job, case)
    return job.runs[case]


def findings(job, case):
    merged(job, case)
    return findings_in(job.folder / case)


def slept(job, case, rank):
    """The milliseconds of a usual step's pauses, as the rank measured them."""
    return statistics.median(step["slept"] for step in job.hear(f"{case}-{rank}"))


def repeated_if_noisy(check):
    """A busy machine can hide the planted delay, and then it is right that no rank is named.

    So a case whose own steps show such noise runs again with a longer delay. On a quiet machine one failure counts.
    """

    @functools.wraps(check)
    def test(ranks, case, **others):
        size = len(list(ranks.folder.glob(f"{case}-*.frames")))
        for scale in (2, 5):
            pauses = [slept(ranks, case, rank) for rank in range(size)]
            deciles = statistics.quantiles([step["whole"] for step in ranks.hear(f"{case}-0")], n=10)
            if deciles[-1] - deciles[0] < (max(pauses) - min(pauses)) / 4:
                break
            with contextlib.suppress(AssertionError):
                return check(ranks, case, **others)
            shutil.rmtree(ranks.folder / case)
            del ranks.runs[case]
            forked.run(ranks, program, size, size=size, only=case, scale=scale)
        return check(ranks, case, **others)

    return test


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
        ("tensor", 0, "outside the timed phases, before the optimizer"),
        ("by_hand", 0, "outside the timed phases"),
        ("block", 0, "outside the timed phases"),
        ("loss", 0, "outside the timed phases, before the optimizer"),
        ("async", 0, "outside the timed phases, before the optimizer"),
        ("unmeasured_ddp", 1, "backward phase"),
        ("unmeasured_fsdp2", 1, "forward phase"),
        ("unmeasured_loss", 0, "before the optimizer"),
        ("gather_logits", 1, "gather_logits phase"),
    ],
)
@repeated_if_noisy
def test_the_slow_rank_is_named_and_no_other(ranks, case, rank, where):
    assert blamed(ranks, case) == [rank]
    assert where in of_kind(ranks, case, "straggler")[0].text
    assert merged(ranks, case).values("health/straggler_rank") == [rank]


@pytest.mark.parametrize("case", ["unmeasured_tensor"])
def test_where_waiting_could_explain_it_no_one_is_named(ranks, case):
    assert blamed(ranks, case) == []
    assert "time/wait_ms" not in merged(ranks, case).keys


@pytest.mark.parametrize(("case", "slow"), [("ddp", 1), ("tensor", 0), ("grid", 3)])
@repeated_if_noisy
def test_waiting_is_published_at_the_users_steps(ranks, case, slow):
    run = merged(ranks, case)
    assert [step for step, _ in run.history("time/wait_ms")] == list(range(100, 126))
    late, early = (statistics.median(run.values(f"ranks/time/wait_ms/rank_{r}")) for r in (slow, slow ^ 1))
    delay = slept(ranks, case, slow) - slept(ranks, case, slow ^ 1)
    assert early - late == pytest.approx(delay, rel=0.25)


@pytest.mark.parametrize("case", ["heavy"])
@repeated_if_noisy
def test_a_heavy_stage_is_found_and_no_rank_is_blamed(ranks, case):
    (finding,) = of_kind(ranks, case, "heavy_stage")
    assert "stage 1 of the pipeline (ranks 1, 3)" in finding.text
    assert blamed(ranks, case) == []


@pytest.mark.parametrize("case", ["heavy"])
@repeated_if_noisy
def test_a_pipelines_waiting_is_no_data(ranks, case):
    run = merged(ranks, case)
    delay = slept(ranks, case, 1) - slept(ranks, case, 0)
    # A busy machine can only lengthen a phase, so the quickest quarter of the steps shows what the timers did.
    for rank in range(4):
        assert statistics.quantiles(run.values(f"ranks/time/data_ms/rank_{rank}") or [0, 0])[0] < delay / 8
    assert statistics.quantiles(run.values("ranks/time/forward_ms/rank_0"))[0] < delay / 2
    assert statistics.median(run.values("ranks/time/wait_ms/rank_0")) > 0.75 * delay


@pytest.mark.parametrize("case", ["gc"])
@repeated_if_noisy
def test_rotating_pauses_of_the_garbage_collector_are_named(ranks, case):
    (finding,) = of_kind(ranks, case, "imbalance")
    assert "garbage collector" in finding.text
    assert blamed(ranks, case) == []
