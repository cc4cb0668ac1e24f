"""Rates follow the steps that were really taken."""

import statistics

import pytest
import torch

from tests.timing import models
from tests.timing.test_step_axis import instrumented


def test_rates_after_a_resume_come_from_the_steps_since(timed_job):
    job = timed_job(2)
    for step in range(1_000_000, 1_000_004):
        for rank, tokens in zip(job.ranks, (200, 300), strict=True):
            rank.log({"tokens": tokens}, step, reduce="sum")
        job.advance(5)
    run = job.finish()
    assert run.history("rate/tokens_per_second") == [(1_000_001, 100), (1_000_002, 100), (1_000_003, 100)]
    assert run.values("ranks/rate/tokens_per_second/rank_1") == [60] * 3
    assert (
        run.values("rate/steps_per_second") == run.values("ranks/rate/steps_per_second/rank_0") == [0.2] * 3
    )


def test_rates_allow_for_micro_batches_and_sparse_logs(timed_job):
    job = timed_job()
    for step in range(0, 40, 10):
        for _ in range(2):
            job.ranks[0].log({"samples": 32}, step, reduce="sum")
            job.advance(1)
    run = job.finish()
    assert run.values("rate/samples_per_second") == [32] * 3
    assert run.values("rate/steps_per_second") == [5] * 3


def test_steps_a_second_needs_no_log(timed_job):
    job = timed_job()
    parts = instrumented(job, forward=10)
    for _ in range(8):
        models.train_step(*parts)
    run = job.finish()
    expected = 1000 / statistics.median(run.values("time/step_ms"))
    assert statistics.median(run.values("rate/steps_per_second")) == pytest.approx(expected, rel=0.3)


def test_steps_a_second_allows_for_time_in_eval_mode(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=10)
    for _ in range(4):
        models.train_step(model.train(), optimizer, pause)
        with torch.no_grad():
            model.eval()(torch.ones(2, 8))
    run = job.finish()
    assert max(run.values("rate/steps_per_second")) <= 50
    assert min(run.values("time/step_ms")) < 20
