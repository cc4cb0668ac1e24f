"""Where each value lands in a real W&B run, in simulated jobs that last minutes or hours."""

import json
import math

import pytest

from tests.support.wandb_job import WandbJob
from trackmerge.backends.wandb import channel
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.records import Record
from trackmerge.probes import stat
from trackmerge.publish import thinner

STEP_TIME, UTILIZATION = keys.phase_key("step"), stat("gpu/utilization_percent")


@pytest.fixture
def start(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "90")
    yield lambda ranks=2, **settings: WandbJob(tmp_path, ranks, **settings)
    wandb.teardown()


def numbers(run):
    return [row["_step"] for row in run.rows]


def test_a_merged_call_and_a_direct_one_share_their_row_and_we_add_none(start):
    job = start(8)
    for step in range(50):
        job.log({"loss": step}, step)
        job.wandb.log({"lr": step / 100}, step=step)
        for rank in job.ranks:
            rank.recorder.record_times({STEP_TIME: 200.0}, step, None)
            rank.sample({UTILIZATION: 90.0})
        job.advance(0.2, interval=0.2)
        job.deliver()
    assert job.queue.written > 60, "rows are written while the job runs"
    run, companion = job.finish()
    assert [(row["_step"], row["loss"], row["lr"]) for row in run.rows] == [
        (s, s + 3.5, s / 100) for s in range(50)
    ]
    assert run.values("time/step_ms") == [200] * 50 and run.values("ranks/loss/rank_7") == list(range(7, 57))
    assert len(run.values("gpu/utilization_percent/rank_7")) >= 10 and not companion.rows


def test_an_axis_that_no_64_bits_can_hold_arrives(start):
    job = start(1)
    job.wandb.define_metric("loss", step_metric="flops")
    for step in range(3):
        job.wandb.log({"flops": 2**70 * step}, step=step)
        job.log({"loss": step}, step)
    job.log({"flops": 2**72, "loss": 3}, 3)
    run, _ = job.finish()
    assert [(row["flops"], row["loss"]) for row in run.rows] == [(0, 0), (2**70, 1), (2**71, 2), (2**72, 3)]


def test_times_of_steps_without_a_row_are_averaged_into_the_next_and_rates_by_their_length(start):
    job = start()
    for step in range(1, 41):
        for rank in job.ranks:
            length = (100 if step % 2 else 300) * (1 + rank.number)
            rank.recorder.record_times(
                {STEP_TIME: length, keys.STEP_RATE_KEY: 10 if step % 2 else 10 / 3}, step, None
            )
            rank.frames._aggregator._gives_step_rate = False
        job.log({"loss": 1}, step) if step % 10 == 0 else None
        job.advance()
    run, _ = job.finish()
    assert run.history("time/step_ms") == [(step, 300) for step in (10, 20, 30, 40)]
    assert run.values("ranks/time/step_ms/rank_1") == run.values("ranks/time/step_ms/max") == [400] * 4
    assert run.values("rate/steps_per_second") == pytest.approx([5] * 4)


@pytest.mark.parametrize("rank_zero_logs", ["each step", "now and then", "never"])
def test_a_key_of_another_rank_gets_the_row_of_its_step(start, rank_zero_logs):
    job = start()
    for step in range(120):
        job.ranks[1].log({"loss": step, **({"rare": step} if step % 50 == 7 else {})}, step)
        if rank_zero_logs == "each step" or (rank_zero_logs == "now and then" and step % 60 == 59):
            job.wandb.log({"lr": 1}, step=step)
        job.advance(1)
    run, companion = job.finish()
    assert [(row["_step"], row["loss"]) for row in run.rows] == [(step, step) for step in range(120)]
    assert (run.history("rare"), companion.rows) == ([(7, 7), (57, 57), (107, 107)], [])
    assert "loss" not in run.axes and "rare" not in run.axes


def test_a_key_at_step_epoch_gets_an_axis_and_changes_no_row(start):
    job = start()
    for step in range(60):
        job.log({"loss": 1, "epoch": step // 20}, step)
        if step % 20 == 19:
            job.log({"val": step, "epoch": step // 20}, step // 20)
            job.wandb.log({"note": f"epoch {step // 20}"}, step=step // 20)
        job.advance(1)
    run, _ = job.finish()
    assert numbers(run) == list(range(60)) and "loss" not in run.axes and "epoch" not in run.axes
    assert run.history("val") == [(0, 19.5), (1, 39.5), (2, 59.5)]
    assert run.history("ranks/val/rank_1") == [(0, 20), (1, 40), (2, 60)]
    assert run.history("note") == [(epoch, f"epoch {epoch}") for epoch in range(3)]
    assert run.values("trackmerge/epoch") == [0.5, 1.5, 2.5]


def test_a_burst_at_step_batch_idx_fits_into_the_next_rows(start):
    job = start()
    for step in range(60):
        job.log({"loss": 1}, step)
        for batch in range(10) if step == 30 else ():
            job.log({"val": batch}, batch)
        job.advance(1)
    run, _ = job.finish()
    assert (numbers(run), run.history("val")) == (list(range(60)), [(n, n + 0.5) for n in range(10)])


def test_a_key_with_more_values_than_there_are_rows_gets_further_rows(start):
    job = start()
    for epoch in range(4):
        for batch in range(100):
            job.log({"loss": epoch}, batch)
            job.wandb.log({"lr": epoch}, step=batch)
            job.advance(1)
    job.deliver()
    assert job.queue.written > 750, "they do not wait for the job's end"
    run, _ = job.finish()
    expected = [(batch, epoch + 0.5, epoch) for epoch in range(4) for batch in range(100)]
    assert [(row["trackmerge/step"], row["loss"], row["lr"]) for row in run.rows] == expected
    assert run.axes["loss"] == run.axes["lr"] == run.axes["ranks/loss/max"] == "trackmerge/step"


def test_one_value_that_fits_no_row_does_not_wait_for_the_end(start):
    job = start()
    for step in range(300):
        job.log({"loss": step}, step)
        job.wandb.log({"lr": step}, step=step)
        if step == 10:  # The second picture takes the row of step 11.
            job.wandb.log({"picture": 1}), job.wandb.log({"picture": 2})
        job.advance(1)
    job.deliver()
    assert job.queue.written > 550
    run, _ = job.finish()
    assert sorted(run.history("lr")) == [(step, step) for step in range(300)]
    assert sorted(run.history("loss")) == [(step, step + 0.5) for step in range(300)]


def test_a_key_that_stays_at_one_step_holds_up_no_other(start):
    job = start()
    for step in range(400):
        job.log({"loss": 1}, step)
        job.log({"mean of the epoch": step}, 0)
        job.advance(1)
    job.deliver()
    assert job.queue.written > 720
    run, _ = job.finish()
    assert (numbers(run), run.history("mean of the epoch")) == (list(range(400)), [(0, 200)])


def test_replayed_steps_go_to_the_companion_with_one_message(start, caplog):
    caplog.set_level("INFO")
    job = start(opening={"fork_from": "other?_step=9"})
    if not channel.asks_service(job.wandb):
        pytest.skip("this wandb forks only online")
    for step in range(5, 15):
        job.log({"loss": step}, step)
        job.wandb.log({"lr": step}, step=step)
        job.advance(1)
        job.deliver()
    run, companion = job.finish()
    assert [(row["_step"], row["loss"], row["lr"]) for row in run.rows] == [
        (s, s + 0.5, s) for s in range(10, 15)
    ]
    assert companion.history("loss") == [(step, step + 0.5) for step in range(5, 10)]
    assert companion.history("lr") == [(step, step) for step in range(5, 10)]
    assert caplog.text.count("companion run") == 1


def test_a_rank_that_is_late_corrects_its_points_in_the_companion(start):
    job = start(stall_timeout=5)
    for step in range(3):
        job.ranks[0].log({"loss": 0}, step)
    job.advance(45, ranks=[0])
    for step in range(3):
        job.ranks[1].log({"loss": 2}, step)
    job.advance(5)
    run, companion = job.finish()
    assert (run.history("loss"), companion.history("loss")) == tuple(
        [(s, v) for s in range(3)] for v in (0, 1)
    )


def test_rows_that_another_writer_has_passed_are_not_discarded(start):
    job = start()
    for step in range(5):
        job.log({"loss": step}, step)
    with job.handle._calls.unobserved():  # As a child process would.
        job.wandb.log({"theirs": 1}, step=2, commit=True)
    run, companion = job.finish()
    assert companion.history("loss") + run.history("loss") == [(step, step + 0.5) for step in range(5)]


def test_a_finding_goes_to_the_summary_at_once_and_to_the_next_row(start):
    job = start()
    job.pipeline.records.append(Record(1.0, findings=[Finding("stall", 1, job.clock.wall(), 0, "", "")]))
    job.advance()
    job.deliver()
    assert job.wandb.summary["health/stalled_rank"] == 1
    job.log({"loss": 1}, 4)
    assert job.finish()[0].history("health/stalled_rank") == [(4, 1)]


def test_the_summary_shows_the_users_own_calls_before_the_hub_has_written_them(start):
    job = start(1)
    job.wandb.define_metric("acc", summary="max")
    job.wandb.summary["best"] = {"epoch": 1}
    job.wandb.summary["best"]["score"] = 2
    for value in (3, 1):
        job.wandb.log({"acc": value, "lr": value})
    job.wandb.log({"lr": 7}, commit=False)
    summary = job.wandb.summary
    assert (dict(summary["best"]), summary["acc"]["max"], summary["lr"]) == ({"epoch": 1, "score": 2}, 3, 1)
    job.finish()


def test_in_the_runs_layout_the_ranks_series_keep_their_keys_axis(start):
    job = start(layout="runs")
    job.wandb.define_metric("loss", step_metric="epoch")
    for step in range(3):
        job.log({"loss": step}, step)
        job.wandb.log({"epoch": 10 * step}, step=step)
    run, companion = job.finish()
    assert "ranks/loss/max" not in run.keys and companion.axes["ranks/loss/max"] == "epoch"
    rows = [row for row in companion.rows if "ranks/loss/max" in row]
    assert [(row["epoch"], row["ranks/loss/max"]) for row in rows] == [(0, 1), (10, 2), (20, 3)]


@pytest.mark.parametrize("chosen", [(), ("sample_interval",)])
def test_spikes_survive_thinning_at_their_own_steps_and_a_chosen_interval_is_kept(start, monkeypatch, chosen):
    monkeypatch.setattr(thinner, "_IN_ROWS", (500, 200_000))
    monkeypatch.setattr(thinner, "_IN_SYSTEM_METRICS", (50, 20_000))
    job = start(chosen=chosen)
    for step in range(300):
        for rank in job.ranks:
            is_spike = (step, rank.number) == (222, 1)
            rank.log({"loss": 1 + math.sin(step) / 100 + 50 * is_spike}, step)
            rank.sample({stat("gpu/power_watts"): 300 + math.sin(step) + 200 * is_spike})
        job.advance(1)
    run, _ = job.finish()
    assert len(run.values("loss")) == 300 and len(run.values("ranks/loss/rank_1")) < 150
    assert max(run.history("ranks/loss/rank_1"), key=lambda point: point[1])[0] == 222
    power = run.system.values("gpu.power_watts/l:rank_1")
    assert max(power) > 490 and (len(power) == 300 if chosen else len(power) < 100)


def test_a_new_hub_gives_the_same_rows(start):
    job = start()
    for step in range(30):
        job.log({"loss": step}, step)
        job.wandb.log({"text": json.dumps(step)}, step=step)
        job.advance()
        job.crash_hub() if step % 7 == 3 else None
    run, _ = job.finish()
    assert [(row["loss"], row["text"]) for row in run.rows] == [(step + 0.5, str(step)) for step in range(30)]


def test_uncommitted_values_keep_their_steps_when_a_direct_call_comes_between(start):
    job = start()
    for step in range(6):
        job.wandb.log({"lr": step}, commit=False)
        job.wandb.log({"note": 1}, step=step) if step == 2 else None
        job.log({"loss": step}, step)
    assert job.finish()[0].history("lr") == [(step, step) for step in range(6)]
