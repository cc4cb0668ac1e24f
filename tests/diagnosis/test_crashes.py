"""The rank that raised first reaches the run, and the errors that follow are told apart."""

import numpy as np
import pytest
import torch

import trackmerge
from tests.diagnosis.hub import Hub, points
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked
from trackmerge.model.frames import Crash, Heartbeat
from trackmerge.model.records import Key, Scope
from trackmerge.rank import crash

TOKEN = "hf_0123456789abcdef"


def program(rank, style, token):
    import contextlib
    import gc
    import os
    import time

    from tests.timing import layouts, models

    os.environ["HF_TOKEN"] = token
    dist = inside.group()
    training = layouts.ddp(models.Pauses())
    tracker = trackmerge.wrap(inside.open_mlflow if style == "with" else inside.FileSink)

    def read_a_bad_shard(private):
        raise OSError(f"<b>s3://me:{'hunter' + '2'}@bucket/shard</b> refused {os.environ['HF_TOKEN']}\x1b[2J")

    with tracker if style == "with" else contextlib.nullcontext():
        try:
            for step in range(9):
                if (rank, step) == (2, 5):
                    read_a_bad_shard("-".join(["a", "local", "value"]))
                tracker.log({"loss": training.step()}, step=step)
        finally:
            if style == "late" and rank == 2:  # The others fail, and end, before this rank does.
                del training
                dist.destroy_process_group()
                gc.collect()
                time.sleep(1)


@pytest.mark.parametrize("style", ["with", "late"])
def test_the_first_error_reaches_the_run_with_its_traceback(job, style):
    job = job.with_mlflow() if style == "with" else job
    forked.start(job, program, 3, style=style, token=TOKEN).wait(200)
    assert job.hear("exit codes") == [1, 1, 1]
    first, *later = findings_in(job.folder / ".trackmerge")
    assert (first.kind, first.ranks, first.step) == ("crash", (2,), 4)
    assert "raised first, after step 4: OSError: <b>s3://bucket/shard</b> refused ...\\x1b[2J" in first.text
    assert "in read_a_bad_shard" in first.text
    assert not any(secret in first.text for secret in (TOKEN, "hunter2", "a-local-value"))
    assert {finding.kind for finding in later} <= {"aftermath"}
    assert "only follows from the error on rank 2" in "".join(finding.text for finding in (first, *later))
    run = job.mlflow() if style == "with" else job.sink()
    assert run.history("health/failed_rank") == [(4, 2)]
    if style == "with":
        assert run.data.tags["trackmerge.crash.rank_2"] == f"Rank 2 failed: {first.text}"
    (report,) = job.folder.glob(".trackmerge/*/report.html")
    assert "read_a_bad_shard" in report.read_text()


def raised(error, **options):
    try:
        raise error
    except BaseException as caught:
        return crash.describe(caught, 1.0, **{"with_traceback": True, **options})


def test_without_tracebacks_only_the_type_is_sent():
    assert raised(KeyError("private"), with_traceback=False) == Crash(1.0, "KeyError")


def test_a_long_traceback_keeps_both_ends():
    text = raised(ValueError("x" * 100_000 + "end")).traceback
    assert text.startswith("Traceback") and text.endswith("end") and len(text) < 3_500


def test_an_exit_stands_for_the_error_that_it_handled():
    error = SystemExit(1)
    error.__context__ = ValueError("bad batch")
    assert raised(error).summary == "ValueError: bad batch"


def fail(hub, rank, error):
    hub.hear(rank, Heartbeat(7), closed=True, crash=error)


def test_running_out_of_memory_adds_the_last_readings():
    hub = Hub(2)
    hub.show(
        points([Key("gpu/memory_reserved_gib", Scope.RANK_SAMPLE)], np.array([[[10, 60]], [[10, 79.5]]]))
    )
    fail(hub, 1, raised(torch.cuda.OutOfMemoryError("CUDA out of memory")))
    hub.wait(3)
    assert "Its last memory readings: 79.5 GiB reserved." in hub.findings[0].text


def test_an_error_that_comes_late_is_still_the_cause_of_earlier_broken_connections():
    hub = Hub(3)
    fail(hub, 0, Crash(1.0, "RuntimeError", in_communication=True))
    hub.wait(8)
    fail(hub, 2, Crash(9.0, "KeyError"))
    hub.wait(3)
    assert [(finding.kind, finding.ranks) for finding in hub.findings] == [("crash", (2,))]


@pytest.mark.parametrize(("lost", "kind"), [(True, "aftermath"), (False, "crash")])
def test_a_failed_collective_alone_blames_no_one(lost, kind):
    hub = Hub(2)
    if lost:
        hub.lose(1)
    fail(hub, 0, Crash(1.0, "DistBackendError: timed out", in_communication=True))
    hub.wait(20)
    assert [(finding.kind, finding.ranks) for finding in hub.findings] == [(kind, ())]
