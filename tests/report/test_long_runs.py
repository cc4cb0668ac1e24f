"""The account of a run's latest part, of many attempts, and of cards that ranks share."""

import shutil
import tracemalloc

import numpy as np
import pytest

from tests.support.commands import command, summary
from tests.support.journals import Journal
from tests.support.long_run import POWER, LongRun, figures_of
from tests.support.simulation import Simulation
from trackmerge.journal.attempt import attempts
from trackmerge.model.frames import pack_cards
from trackmerge.report.contents import RunContents


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Two attempts of 100 s, with 50 s between them."""
    folder, jobs = tmp_path_factory.mktemp("resumed"), []
    for number in range(2):
        jobs.append(job := LongRun(folder, 2, 1, 100 * number, attempt=number + 1, now=150.0 * number))
        job.train(100)
        job.close()
    return folder, jobs


@pytest.mark.parametrize("text", ["90", "90s", "1.5min", "1m30s", " 90 S ", "90 seconds", "'90s'"])
def test_the_latest_part_is_given_as_people_write_durations(resumed, text):
    folder, jobs = resumed
    found = summary(folder, "--last", text)
    assert (found["last"], found["attempts"], found["seconds"]["wall"]) == (90, 1, pytest.approx(90))
    assert figures_of(found) == pytest.approx(jobs[1].ledger(89), rel=0.02)


@pytest.mark.parametrize("text", ["0", "-1h", "1,5h", "1:30", "soon", "", "nan"])
def test_a_part_that_is_no_duration_is_refused(resumed, text):
    assert "is not a duration above zero" in command("summary", resumed[0], f"--last={text}", code=2)


def test_the_latest_part_may_begin_between_attempts_or_before_the_run(resumed):
    assert summary(resumed[0], "--last", "120s")["seconds"]["downtime"] == pytest.approx(20)
    assert summary(resumed[0], "--last", "2 days") == summary(resumed[0])


def test_memory_is_nearly_flat_in_the_attempts_and_each_is_in_the_report(tmp_path):
    journal, dice = Journal(tmp_path, 8), np.random.default_rng(0)
    for index in range(20):
        journal.log(f"k{index}", dice.random((800, 8)))
    journal.close(upkeep=True)
    for number in range(2, 101):
        shutil.copytree(tmp_path / "1", tmp_path / str(number))
    peaks = []
    for count in (5, 100):
        tracemalloc.start()
        list((contents := RunContents(windows=True)).read(attempts(tmp_path)[:count]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    for curve in contents.windows.curves().values():
        assert set(curve.shares.windows["attempt"]) == set(range(100))
        assert curve.shares.windows["points"].sum() == 80_000


def test_a_card_that_two_ranks_share_counts_once_in_the_tracker_and_the_account(tmp_path):
    job = Simulation(tmp_path, 3)
    for rank, card in zip(job.ranks, "aab", strict=True):
        rank.frames.sampler.gpu, rank.frames.sampler.cards = card, pack_cards({0: f"GPU-{card}"})
    for _ in range(36):
        for rank, watts in zip(job.ranks, (300, 300, 100), strict=True):
            rank.sample({POWER: watts})
        job.advance(1)
    run = job.close()
    assert set(run.values("gpu/power_watts/sum")) == {400} and set(run.values("gpu/power_watts/mean")) == {
        200
    }
    energy = {gpu["name"]: gpu["energy_kwh"] for gpu in summary(tmp_path)["gpus"]}
    assert energy == pytest.approx({"rank_0": 0.003, "rank_2": 0.001})
