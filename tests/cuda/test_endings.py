"""How jobs on NCCL end: by a CUDA error, by NCCL's timeout, or out of memory."""

import signal
import time

import pytest

import trackmerge
from tests.cuda import blame
from tests.cuda.cards import serves_nccl2
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked
from trackmerge.journal.attempt import attempts

pytestmark = pytest.mark.simulated


def failing(rank, culprit, style):
    import contextlib

    import torch

    from tests.cuda import cards, layouts

    dist, value = layouts.join(), torch.ones(1, device="cuda")
    tracker = trackmerge.wrap(inside.FileSink, dir="run")
    inside.hear("connected run")
    with tracker if style != "unseen" else contextlib.nullcontext():
        for step in range(10):
            if (rank, step) == (culprit, 5):
                if style == "memory":
                    torch.empty(2**40, dtype=torch.uint8, device="cuda")
                cards.occupy(0.3)
                cards.fail()
            dist.all_reduce(value)
            tracker.log({f"of rank {rank}": step}, step=step)
            if (rank, step, style) == (culprit, 5, "unseen"):
                time.sleep(3600)  # Its own code never meets the error.
            value.item()


@pytest.mark.parametrize(("culprit", "style"), [(1, "with"), (1, "unseen"), (0, "unseen")])
def test_a_cuda_error_is_told_with_its_rank_and_last_values(job, culprit, style):
    parent = forked.start(job, failing, 2, optimizers=False, culprit=culprit, style=style)
    blame.await_ranks(job, "run")
    blame.tear_down_after(job, culprit)
    job.wait([parent], check=False)
    first, *later = findings_in(job.folder / "run")
    error = "CUDA error: an illegal memory access was encountered"
    if style == "unseen" and serves_nccl2():  # Its watchdog prints the error, and aborts with no exception.
        assert (first.kind, first.ranks, first.step) == ("lost", (culprit,), 5)
        assert "SIGABRT" in first.text and error in job.output()
    else:
        assert (first.kind, first.ranks, first.step) == ("crash", (culprit,), 5)
        assert error in first.text
        assert style == "with" or "terminate called after throwing" in job.output()
    assert blame.named(later) == set()
    assert style == "with" or job.hear("exit codes")[culprit] == -signal.SIGABRT
    if culprit:
        assert job.sink().values(f"of rank {culprit}") == list(range(6))
    else:
        (run,) = filter(type(job.folder).is_dir, (job.folder / "run").iterdir())
        assert attempts(run)[0].status().outcome == "failed"


def test_running_out_of_memory_is_told_with_the_last_readings(job):
    parent = forked.start(job, failing, 2, optimizers=False, culprit=1, style="memory")
    blame.await_ranks(job, "run")
    first = blame.first_finding(job, "run")
    assert first.ranks == (1,)
    assert "CUDA out of memory" in first.text and "Its last memory readings" in first.text
    assert parent.poll() is None


def timing_out(rank, compiled, progresses):
    import torch

    from tests.cuda import cards, layouts

    dist, value = layouts.join(timeout=10), torch.ones(1, device="cuda")
    dist.all_reduce(value)
    with trackmerge.wrap(None, dir="run") as tracker:
        inside.hear("connected run")
        tracker.log({"loss": 1}, step=0)
        while rank == 0 and not inside.told("over"):
            tracker.log({"score": 1}) if progresses else None
            time.sleep(0.1)
        if rank:
            dist.all_reduce(value)
            cards.launch_as_inductor(2_000 * compiled)
            value.item()


@pytest.mark.parametrize(("compiled", "progresses"), [(False, False), (True, False), (False, True)])
def test_ranks_that_nccls_timeout_aborts_are_not_blamed(job, compiled, progresses):
    """The timeout is far shorter than the stall timeout. Rank 0 is stuck, or evaluates alone for too long."""
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100, "TORCH_FR_DUMP_TEMP_FILE": str(job.folder / "dump")}
    # With its record on, torch's watchdog needs Python's lock to print a stack, and gives up only after minutes.
    env |= {"TORCH_FR_BUFFER_SIZE": 0} if compiled else {}
    options = {"compiled": compiled, "progresses": progresses}
    parent = forked.start(job, timing_out, 3, optimizers=False, env=lambda rank: env, **options)
    blame.await_ranks(job, "run")
    inside.until(lambda: any("NCCL's timeout" in each.text for each in findings_in(job.folder / "run")))
    job.tell("over")
    job.wait([parent], check=False)
    findings = findings_in(job.folder / "run")
    assert "the stall is over" not in job.output()
    assert job.hear("exit codes")[1:] == [-signal.SIGABRT] * 2
    assert [(each.kind, each.ranks) for each in findings if each.ranks] == [("stall", (0,))] * (
        not progresses
    )
    assert (
        "ranks 1, 2 ended without closing, after waiting for as long as NCCL's timeout of 10 s"
        in job.output()
    )
