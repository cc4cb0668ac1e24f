"""An error anywhere in timing costs one warning. Training and logging go on, and the user's errors stay theirs."""

import contextlib
import inspect
import threading
from unittest.mock import MagicMock

import pytest
import torch

from tests.timing import models
from trackmerge.timing import (
    adding,
    books,
    inference,
    instrument,
    ledger,
    naming,
    optimizers,
    passes,
    replicas,
    step_aligner,
    steps,
    stopwatch,
    surveyor,
    timeline,
    works,
)

STEPS = 18
CLASSES = [
    adding.Adder,
    books.Books,
    inference.Inferences,
    ledger.Ledger,
    naming.Namer,
    optimizers.Optimizers,
    passes.Passes,
    replicas.Replicas,
    step_aligner.StepAligner,
    steps.Steps,
    stopwatch.Stopwatch,
    surveyor.Surveyor,
    timeline.Timeline,
    works.Works,
]
# These would leave hooks or threads behind for the next test, or run on the sampler's thread.
ON_THEIR_OWN = ("remove", "close", "is_in_model")
METHODS = [
    (instrument.Instruments, "__init__"),
    (instrument.Instruments, "add"),
    *(
        (owner, name)
        for owner in CLASSES
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and not name.startswith("_") and name not in ON_THEIR_OWN
    ),
]


def train(job, closure=False):
    """Uses every kind of hook and block. Returns the weights."""
    torch.manual_seed(0)
    timers, pause = job.timers[0], models.Pauses(forward=5)
    model = models.Model(pause)
    optimizer = models.Optimizer(model.parameters(), pause)
    timers.instrument(model, optimizer)

    def prefetch():
        with timers.timed("prefetch"):
            done.append(True)

    for step, _ in enumerate(torch.utils.data.DataLoader(range(STEPS))):
        with timers.timed("work"):
            if closure and step % 2:
                optimizer.step(lambda: models.backward(model, pause))
            else:
                models.train_step(model, optimizer, pause)
        with timers.timed("checkpoint"), torch.no_grad():
            model(torch.ones(8))
        done, helper = [], threading.Thread(target=prefetch)
        helper.start()
        helper.join()
        assert done
        timers.note_work(1.0, 1.0)
        job.ranks[0].log({"loss": step}, step)
        timers.flush()
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.fixture(scope="module")
def weights():
    """After the same training, with no timing."""
    return train(MagicMock(**{"timers.__getitem__.return_value.timed": contextlib.nullcontext}), closure=True)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("owner", "name"), METHODS, ids=lambda part: getattr(part, "__name__", part))
def test_an_error_in_any_method_costs_one_warning(timed_job, monkeypatch, caplog, weights, owner, name):
    def fail(*_, **__):
        calls.append(name)
        raise ZeroDivisionError("injected")

    job, calls = timed_job(), []
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        assert train(job, closure=True) == weights
        run = job.finish()
    assert run.history("loss") == [(step, step) for step in range(STEPS)]
    assert caplog.text.count("has failed") == bool(calls)


@pytest.mark.parametrize("name", ["timing.surveyor.Surveyor.survey", "rank.context.Facts.mfu"])
def test_the_times_stay_whole_if_only_their_analysis_fails(timed_job, monkeypatch, name):
    monkeypatch.setattr(f"trackmerge.{name}", lambda *_, **__: 1 / 0)
    train(job := timed_job())
    assert job.finish().values("time/forward_ms")[:STEPS] == pytest.approx([5] * STEPS, abs=0.1)


def test_timing_that_keeps_failing_is_switched_off(timed_job, monkeypatch):
    calls, job = [], timed_job()
    monkeypatch.setattr("trackmerge.timing.guard._MAX_ERRORS", 3)
    monkeypatch.setattr(passes.Passes, "_begin_forward", lambda *_, **__: calls.append(1) or 1 / 0)
    train(job)
    assert len(calls) == 3
    assert len(job.finish().history("loss")) == STEPS


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("where", ["block", "forward", "backward", "closure", "loader"])
def test_the_users_own_error_passes_unchanged(timed_job, monkeypatch, caplog, where, broken):
    error = ValueError("the user's own")

    def pause(phase, *_):
        if phase == where:
            raise error

    if broken:
        monkeypatch.setattr(stopwatch.Stopwatch, "lap", lambda *_, **__: 1 / 0)
    timers, model = timed_job().timers[0], models.Model(pause)
    optimizer = models.Optimizer(model.parameters(), pause)
    timers.instrument(model, optimizer)
    with pytest.raises(ValueError) as raised, timers.timed("work"):
        pause("block")
        list(torch.utils.data.DataLoader([0], collate_fn=lambda batch: pause("loader")))
        optimizer.step(lambda: (pause("closure"), models.backward(model, pause)))
    assert raised.value is error and error.__context__ is None
    assert caplog.text.count("has failed") == broken
