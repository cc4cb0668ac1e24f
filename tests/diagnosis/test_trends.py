"""Jobs that get slower, and memory that runs out."""

import numpy as np
import pytest

from tests.benchmarks import long_jobs
from tests.support.findings import findings_in
from tests.timing import models
from tests.timing.test_step_axis import instrumented


def slowed(timed_job, lengths):
    job = timed_job()
    model, optimizer, pause = instrumented(job, backward=40)
    for step, length in enumerate(lengths):
        pause.milliseconds["forward"] = length - 40
        job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, 1_000 + step)
        if step % 8 == 0:
            job.receive(job.ranks[0].frame())
            job.pipeline.tick(job.now)
    job.finish()
    return findings_in(job.attempt.folder.parents[1])


def test_a_step_time_that_doubles_is_reported_within_150_steps(timed_job):
    (finding,) = slowed(timed_job, [67] * 110 + [134] * 140)
    assert (finding.kind, finding.phase, finding.since_step, finding.ranks) == (
        "slowdown",
        "forward",
        1_110,
        (),
    )
    assert finding.cost == pytest.approx(0.5, abs=0.01)


def test_a_gradual_slowdown_is_reported(timed_job):
    (finding,) = slowed(timed_job, np.linspace(67, 119, 400).tolist())
    assert (finding.kind, finding.phase, finding.until_step) == ("slowdown", "forward", None)


def test_a_slowdown_that_is_over_says_so(timed_job):
    (finding,) = slowed(timed_job, [67] * 100 + [150] * 140 + [67] * 200)
    assert (finding.since_step, finding.until_step) == (1_100, 1_239)


def test_warm_up_and_a_short_spell_raise_nothing(timed_job):
    assert slowed(timed_job, [900] * 10 + [67] * 200 + [130] * 30 + [67] * 200) == []


def test_simulated_days_have_the_findings_that_were_planted_and_no_others():
    found = long_jobs.measure(healthy=3, planted=3)
    assert (found["their_findings"], found["slowdowns"], found["leaks"]) == (0, 3, 3)


def test_pauses_within_a_short_spell_do_not_make_it_last():
    lengths = np.full(20_000, 0.5)
    lengths[15_000:15_240] *= 1.45
    lengths[[15_050, 15_150]] += 290
    assert long_jobs.slowdowns(lengths) == []
