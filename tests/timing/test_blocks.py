"""Blocks that are timed by hand, alone and beside the hooks."""

import contextlib
import threading

import pytest
import torch

from tests.timing import models
from tests.timing.test_step_axis import assert_measured, instrumented, steps


def test_blocks_join_the_hooks_steps_and_replace_a_phase_of_their_name(timed_job):
    job = timed_job()
    timed = job.timers[0].timed
    model, optimizer, pause = instrumented(job, load=6, save=6, other=8)
    taken = []
    for step in range(3, 7):
        with timed("data"):
            pause("load")
        pause("other")
        job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, step)
        with timed("save"):
            pause("save")
        taken.append({**(real := pause.take()), "data": real["load"]})
    run = job.finish()
    assert steps(run, "data") == steps(run, "save") == steps(run) == [3, 4, 5, 6]
    assert_measured(run, "data", taken)
    assert_measured(run, "save", taken)


@pytest.mark.parametrize(
    ("micro_batches", "every", "start", "frame"),
    [(1, 1, 5, ""), (3, 1, 5, ""), (1, 4, 101, ""), (2, 4, 101, ""), (1, None, 0, "")]
    + [(2, None, 0, frame) for frame in ("step", "optimizer")],
)
def test_blocks_alone_find_the_steps(timed_job, micro_batches, every, start, frame):
    job = timed_job()
    timed, pause, taken = job.timers[0].timed, models.Pauses(work=6), []
    for step in range(start, start + 9):
        with timed("step") if frame == "step" else contextlib.nullcontext():
            for _ in range(micro_batches):
                with timed("outer"), timed("work"), timed("work"):
                    pause("work")
        if frame == "optimizer":
            with timed("optimizer"):
                pass
        if every and step % every == 0:
            job.ranks[0].log({"loss": 1}, step)
        taken.append(pause.take())
    run = job.finish()
    assert steps(run, "work") == steps(run, "outer") == list(range(start, start + 9))
    assert_measured(run, "work", taken)


def test_blocks_follow_logs_that_give_no_step(timed_job):
    job = timed_job()
    for _ in range(3):
        for _ in range(2):
            with job.timers[0].timed("work"):
                pass
        job.ranks[0].log({"loss": 1})
    assert steps(job.finish(), "work") == [0, 1, 2]


def test_a_rare_block_has_its_own_step(timed_job):
    job = timed_job()
    for step in range(30):
        if step % 12 == 5:
            with job.timers[0].timed("checkpoint"):
                pass
        job.ranks[0].log({"loss": 1}, step)
    assert steps(job.finish(), "checkpoint") == [5, 17, 29]


def test_a_block_may_raise_decorate_or_run_on_another_thread(timed_job):
    job = timed_job()
    timed, pause = job.timers[0].timed, models.Pauses(work=6)
    with pytest.raises(KeyError), timed("work"):
        pause("work")
        raise KeyError
    decorated = timed("work")(lambda: pause("work"))
    decorated()
    helper = threading.Thread(target=decorated)
    helper.start()
    helper.join()
    job.ranks[0].log({"loss": 1}, 8)
    ((step, measured),) = job.finish().history("time/work_ms")
    assert step == 8
    assert measured >= pause.take()["work"]


@pytest.mark.parametrize(("name", "error"), [(3, TypeError), ("", ValueError), ("x" * 1000, ValueError)])
def test_a_bad_name_raises_at_the_call(timed_job, name, error):
    with pytest.raises(error, match="trackmerge"):
        timed_job().timers[0].timed(name)


def test_instrument_refuses_what_it_cannot_time(timed_job):
    (timers,), model = timed_job().timers, torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="Module, not SGD"):
        timers.instrument(torch.optim.SGD(model.parameters(), lr=1), model)
    with pytest.raises(TypeError, match=r"optimizer.*not str"):
        timers.instrument(model, "adam")
