"""However long an attempt lasts, it stays within its limit, with its newest values whole and its totals true."""

import collections
import math
import types

import numpy as np
import pytest

from tests.support.commands import command, export, summary
from tests.support.long_run import SPIKE, SPIKE_RANK, SPIKE_STEP, LongRun, figures_of
from tests.support.report_page import Chart
from tests.support.simulation import Simulation
from trackmerge.journal.attempt import Cursor
from trackmerge.model.frames import Crash
from trackmerge.model.manifest import Address

LIMIT, STEPS = 400_000, 1_900
MLFLOW = Address("mlflow", "MLflow", "run", {"uri": "sqlite:///none"})


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """8 GPUs and 20 keys. Rank 2's first value of `odd` is not finite."""
    job, sizes = LongRun(tmp_path_factory.mktemp("long"), max_journal_size=LIMIT), []
    for rank in job.ranks:
        rank.log({"odd": math.nan if rank.number == 2 else 1.0}, 0)
    for _ in range(STEPS // 2):
        job.train(2)
        sizes.append(job.size())
    job.close()
    return types.SimpleNamespace(job=job, run=job.attempt.folder.parent, sizes=[*sizes, job.size()])


def test_ten_times_the_limit_stays_within_it(long):
    assert long.job.pipeline.records.appended_bytes > 10 * LIMIT
    assert max(long.sizes) <= LIMIT


@pytest.mark.parametrize("last", [None, 30, 1_200])
def test_the_totals_are_true_for_the_whole_run_and_for_its_latest_part(long, last):
    found = summary(long.run, *(["--last", last] if last else []))
    # The run ends a second after its last step was logged.
    assert figures_of(found) == pytest.approx(long.job.ledger(last and last - 1), rel=0.01)
    assert found["seconds"]["wall"] == pytest.approx(last or STEPS)
    assert [gpu["peak_memory_gib"] for gpu in found["gpus"]] == [40 if last else 70] * 8
    assert [each["kind"] for each in found["findings"]] == ([] if last else ["nonfinite"])


def test_the_newest_half_of_the_limit_is_whole_and_the_windows_hold_all_the_rest(long):
    lines, logged = export(long.run, "-k", "k0"), np.array(long.job.logged)[:, :, 0]
    whole = {
        (int(line["step"]), int(line["rank"])): float(line["value"]) for line in lines if not line["folded"]
    }
    first = min(step for step, _ in whole)
    assert whole == {(step, rank): logged[step, rank] for step in range(first, STEPS) for rank in range(8)}
    assert (STEPS - first) / STEPS * long.job.pipeline.records.appended_bytes >= 0.49 * LIMIT
    counts = collections.Counter()
    for line in filter(lambda line: line["folded"], lines):
        values = logged[int(line["step"]) : int(line["last_step"]) + 1, int(line["rank"])]
        found = [float(line[name]) for name in ("folded", "value", "min", "max")]
        assert found == pytest.approx([len(values), values.mean(), values.min(), values.max()])
        counts[line["rank"]] += len(values)
    assert list(counts.values()) == [first] * 8
    assert "are folded" in command("export", long.run, "-k", "odd")


def test_a_spike_from_the_start_is_still_in_the_report(long, show):
    page = show(long.run)
    peak = max(value for stroke in Chart(page, "k0").strokes(f"rank {SPIKE_RANK}") for _, value in stroke)
    assert peak == pytest.approx(long.job.logged[SPIKE_STEP][SPIKE_RANK, 0], rel=1e-3) and peak > SPIKE
    assert "are folded" in page.inner_text("#findings") and "rank 2" in page.inner_text("#findings")


def test_top_has_the_newest_readings_and_the_oldest_finding(long):
    lines = command("top", long.run).splitlines()
    assert "odd" in lines[1]
    assert f" {long.job.watts[-1][7]:.0f} " in lines[-1] and f" {STEPS - 1} " in lines[-1]


def test_older_windows_are_coarser(tmp_path):
    job = LongRun(tmp_path, ranks=1, key_count=1, steps_per_frame=20, max_journal_size=200_000)
    job.train(10_000)
    job.close()
    lengths = [int(line["folded"]) for line in export(tmp_path, "-k", "k0") if line["folded"]]
    assert np.mean(lengths[:3]) > 4 * np.mean(lengths[-3:])


def go_down(job):
    """The sink has all that there is, and takes no more."""
    records = job.pipeline.records
    job.attempt.save_cursor(0, Cursor(records.end, points=records.points))
    return [records.end]


def test_a_full_journal_keeps_the_last_steps_the_crash_and_what_is_unsent(tmp_path, synced):
    job = LongRun(tmp_path, ranks=2, key_count=100, sinks=[MLFLOW], max_journal_size=1_000_000)
    job.train(560)
    owed = go_down(job)
    job.train(40, owed)
    job.ranks[1].context.reports.crash = Crash(job.clock.wall(), "ValueError: boom")
    job.close("failed", owed)
    assert "folded" in export(tmp_path, "-k", "k0")[0] and export(tmp_path, "-k", "k0")[-1]["step"] == "599"
    assert [found["kind"] for found in summary(tmp_path)["findings"]] == ["crash"]
    assert "boom" in command("top", tmp_path) and "has unsent values" in command("list", tmp_path)
    command("sync", tmp_path)
    assert synced.history("k0")[-40:] == [
        (step, pytest.approx(job.logged[step][:, 0].mean())) for step in range(560, 600)
    ]
    assert "can be deleted" in command("list", tmp_path)


@pytest.mark.parametrize(("steps", "loses"), [(190, False), (600, True)])
def test_merged_points_that_a_sink_lacks_go_last_and_then_count_as_dropped(
    tmp_path, synced, caplog, steps, loses
):
    job = LongRun(tmp_path, sinks=[MLFLOW], max_journal_size=LIMIT)
    job.train(steps, owed := go_down(job))
    job.close(owed_from=owed)
    assert job.size() <= LIMIT and export(tmp_path)[0]["folded"]
    command("sync", tmp_path)
    lacking = steps - len(synced.history("k0"))
    assert synced.history("k0") == [
        (step, pytest.approx(job.logged[step][:, 0].mean())) for step in range(lacking, steps)
    ]
    assert bool(lacking) == loses == ("MLflow lacks" in caplog.text)
    assert ("the only copy of a folded part" if loses else "can be deleted") in command("list", tmp_path)
    curves = sum(len(found) for name, found in synced.points.items() if name.startswith(("k", "time/")))
    assert sum(synced.values("health/dropped_values")[-1:]) == 23 * steps - curves


def test_a_sink_that_lags_behind_a_small_journal_is_served_from_memory(tmp_path):
    job = Simulation(tmp_path, 2, max_journal_size=20_000)
    for step in range(300):
        for rank in job.ranks:
            rank.log({"loss": step + rank.number}, step)
        job.advance()
        job.pipeline.note_readers([0])
        job.pipeline.upkeep.run()
    assert job.close().history("ranks/loss/rank_1") == [(step, step + 1) for step in range(300)]


def test_hubs_that_are_killed_once_the_journal_is_full_lose_and_double_nothing(tmp_path):
    job = LongRun(tmp_path, ranks=2, key_count=100, max_journal_size=300_000)
    for steps in (200, 33, 1, 66):
        job.train(steps)
        job.crash_hub()
    run = job.close()
    assert run.history("k9") == [(step, pytest.approx(job.logged[step][:, 9].mean())) for step in range(300)]
    assert "health/dropped_values" not in run.keys
    assert figures_of(summary(tmp_path)) == pytest.approx(job.ledger(), rel=1e-6)
    assert sum(int(line["folded"] or 1) for line in export(tmp_path, "-k", "k9")) == 600


def test_keys_that_have_no_room_even_as_windows_are_counted(tmp_path):
    job = Simulation(tmp_path, 1, max_journal_size=100_000)
    for step in range(100):
        job.ranks[0].log({f"{step}/{index}": index / 7 for index in range(100)}, step)
        job.ranks[0].recorder.flush()
        job.advance()
        job.keep_up()
    job.close()
    found = sum(int(line["folded"] or 1) for line in export(tmp_path))
    assert f"{10_000 - found:,} values are absent" in command("export", tmp_path)


@pytest.mark.parametrize("kills", [1, 2])
def test_a_new_hub_can_add_a_lagging_ranks_values_to_a_full_journal(tmp_path, kills):
    job, dice = Simulation(tmp_path, 2, max_journal_size=40_000), np.random.default_rng(0)
    for second in range(140):
        for rank, step in zip(job.ranks, (second, second - 70), strict=True):
            if 0 <= step < 70:
                rank.log({f"k{index}": dice.random() for index in range(30)}, step)
        job.advance(1, interval=1)
        job.keep_up()
        if second in (72, 110)[:kills]:
            job.crash_hub()
    assert "health/dropped_values" not in job.close().keys and job.size() <= 40_000
    assert sum(int(line["folded"] or 1) for line in export(tmp_path, "-k", "k0")) == 140


def test_keys_that_never_repeat_take_no_room_from_those_that_do(tmp_path):
    job = Simulation(tmp_path, 1, max_journal_size=100_000)
    for step in range(120):
        once, late = {f"{step}/{index}": index / 7 for index in range(50)}, {"late": 1} if step >= 60 else {}
        job.ranks[0].log({**once, "loss": step, **late}, step)
        job.advance()
        job.keep_up()
    job.close()
    lines = export(tmp_path, "-k", "loss", "-k", "late")
    counts = [
        sum(int(line["folded"] or 1) for line in lines if line["key"] == key) for key in ("loss", "late")
    ]
    assert counts == [120, 60] and "values are absent" in command("export", tmp_path)


def test_values_that_a_rank_has_dropped_are_stated_afterwards(tmp_path):
    job = Simulation(tmp_path, 1, max_buffered_values=60)
    for step in range(100):
        job.ranks[0].log({"loss": step}, step)
    dropped = job.close().values("health/dropped_values")[-1]
    assert dropped and f"{dropped:.0f} values were dropped" in command("export", tmp_path)
    assert f"{dropped:.0f} values were dropped" in command("summary", tmp_path)
