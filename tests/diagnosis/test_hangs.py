"""Four real ranks get stuck in several ways. The test lets each case go on once it has seen the finding."""

import os
import signal

import pytest

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked
from trackmerge.journal.attempt import attempts

pytestmark = pytest.mark.skipif(not inside.records_gloo(), reason="this torch does not record gloo")
STUCK = ("early", "grid", "pipeline", "save", "extra")


def program(rank):
    import contextlib
    import time

    import torch

    from tests.timing import layouts, models

    dist = inside.group()

    class Hanging(models.Pauses):
        where = case = None

        def __call__(self, phase, share=1):
            if phase == self.where:
                stuck_in_my_own_code(self.case)

    def stuck_in_my_own_code(case):
        inside.until(lambda: inside.told(case), 250)

    @contextlib.contextmanager
    def tracking(case):
        with trackmerge.wrap(None, dir=case, stall_timeout=3) as tracker:
            inside.hear(f"connected {case}", timeout=250)  # A slow start must not count as a gap in progress.
            yield tracker
            dist.barrier()

    def train(tracker, training, steps=range(3)):
        tracker.instrument(training.model)
        for step in steps:
            tracker.log({"loss": training.step()}, step=step)

    with tracking("early") as tracker:
        if rank in (1, 3):
            stuck_in_my_own_code("early")
        train(tracker, layouts.ddp(Hanging()))

    for case, layout, culprits in [
        ("grid", layouts.fsdp2_tensor, [3]),
        ("pipeline", layouts.pipeline_data, [0]),
    ]:
        training = layout(pause := Hanging())
        training.step()
        with tracking(case) as tracker:
            train(tracker, training)
            pause.where, pause.case = "forward" if rank in culprits else None, case
            train(tracker, training, range(3, 6))

    training = layouts.ddp(Hanging())
    with tracking("save") as tracker:
        train(tracker, training, range(100, 103))
        if rank == 0:
            tracker.log({"epoch_loss": 1}, step=0)
        stuck_in_my_own_code("save")

    with tracking("alone") as tracker:
        train(tracker, training)
        began = time.monotonic()
        while rank == 0 and time.monotonic() < began + 5:
            with torch.no_grad():
                training.model.module.eval()(torch.ones(2, layouts.WIDTH))
            time.sleep(0.2)
        with open(f"weights-{rank}", "wb", buffering=0) as file:
            while rank == 0 and time.monotonic() < began + 10:
                file.write(b"\0" * 100)
                time.sleep(0.2)

    with tracking("extra") as tracker:
        tracker.log({"loss": 1})
        if rank == 1:
            dist.broadcast(torch.ones(3), 0)
        dist.all_reduce(torch.ones(5))


@pytest.fixture(scope="module")
def ranks(shared_job):
    job = shared_job
    parent = forked.start(job, program, 4)

    def connected(case):
        statuses = [attempt.status() for run in (job.folder / case).glob("*") for attempt in attempts(run)]
        return statuses and statuses[0].ranks and all(rank.state == "live" for rank in statuses[0].ranks)

    for case in (*STUCK[:-1], "alone", STUCK[-1]):
        inside.until(lambda: connected(case), 200, f"the ranks of {case}")  # noqa: B023
        job.tell(f"connected {case}")
        if case in STUCK:
            inside.until(lambda: findings_in(job.folder / case), 100, f"a finding in {case}")  # noqa: B023
            job.tell(case)
    for pid in job.hear("pids"):  # Nothing ends the last hang.
        os.kill(pid, signal.SIGKILL)
    parent.wait()
    return job


def stalls(job, case):
    return [finding for finding in findings_in(job.folder / case) if finding.kind == "stall"]


@pytest.mark.parametrize(
    ("case", "culprits", "place"),
    [
        ("early", (1, 3), "before the first step"),
        ("grid", (3,), "in phase forward after step 2"),
        ("pipeline", (0,), "in phase forward after step 2"),
    ],
)
def test_the_missing_rank_is_named_with_its_own_frames(ranks, case, culprits, place):
    (finding,) = stalls(ranks, case)
    assert finding.ranks == culprits
    for part in (place, "in stuck_in_my_own_code", "in program", "Stuck: ", "In it: ", "Missing: "):
        assert part in finding.text


@pytest.mark.parametrize("case", ["early", "grid"])
def test_one_line_says_that_the_stall_is_over(ranks, case):
    assert [finding.kind for finding in findings_in(ranks.folder / case)] == ["stall", "resumed"]


def test_a_long_save_on_all_ranks_names_no_one(ranks):
    assert [finding.ranks for finding in stalls(ranks, "save")] == [()]


def test_a_rank_that_evaluates_and_saves_alone_raises_nothing(ranks):
    assert findings_in(ranks.folder / "alone") == []


def test_a_collective_too_many_names_the_rank_and_both_operations(ranks):
    (finding,) = stalls(ranks, "extra")
    assert finding.ranks == (1,)
    assert "ranks 0, 2, 3 called all_reduce of [5]; rank 1 called broadcast of [3]" in finding.text
