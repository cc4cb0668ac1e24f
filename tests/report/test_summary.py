"""`trackmerge summary` and `list`, on journals of real timers under a clock that the test moves."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import command, summary
from tests.support.journals import STARTED, Journal
from tests.timing import models
from trackmerge.journal import totals
from trackmerge.journal.attempt import Cursor
from trackmerge.model import keys
from trackmerge.model.manifest import Address
from trackmerge.probes import stat


@pytest.fixture
def simulated(timed_job, monkeypatch):
    def run(every_n_steps=1, **changes):
        job = timed_job(every_n_steps=every_n_steps)
        monkeypatch.setattr("time.time", job.clock.wall)
        usual = {"start": 2000, "load": 50, "forward": 100, "backward": 200, "save": 500, "evaluate": 400}
        pause = models.Pauses(**usual | changes)
        model = models.Model(pause)
        optimizer, timed = models.Optimizer(model.parameters(), pause), job.timers[0].timed
        pause("start", 0.5)
        job.timers[0].instrument(model, None)
        pause("start", 0.5)
        for step in range(20):
            with timed("data"):
                pause("load")
            job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, step)
            for name, part in (("evaluation", "evaluate"), ("checkpoint", "save")) if step % 10 == 9 else ():
                with timed(name):
                    pause(part)
        job.finish()
        return job.attempt.folder.parent

    return run


@pytest.mark.parametrize(("every_n_steps", "rows"), [(1, 2_048), (5, 2_048), (1, 6)])
def test_the_parts_add_up_to_the_wall_time(simulated, monkeypatch, every_n_steps, rows):
    monkeypatch.setattr(totals, "_MOST_ROWS", rows)
    monkeypatch.setattr(totals, "_LEAST_ROWS", rows)
    found = summary(run := simulated(every_n_steps))
    expected = {"wall": 10.8, "startup": 2, "compute": 6, "data": 1, "evaluation": 0.8, "checkpoint": 1}
    rest = dict.fromkeys(("waiting", "downtime", "replayed", "other"), 0)
    assert found["seconds"] == pytest.approx(expected | rest, abs=0.01)
    assert (found["goodput"], found["steps"]) == (pytest.approx(6 / 10.8, abs=0.01), 20)
    text = command("summary", run)
    assert text.startswith("The largest loss is starting up: 2.0 s of the run's 10.8 s (19%).\n")
    assert "Mean step: 350 ms (data 50, forward 100, backward 200" in text


@pytest.mark.parametrize(
    ("change", "part", "words"),
    [
        (
            {"load": 250, "backward": 210},
            "data",
            "this run's steps are 210 ms slower than the other run's, of which 200 ms are data.",
        ),
        ({"backward": 300}, "compute", "of which 100 ms are compute, most of all in backward."),
        ({"save": 3000}, "checkpoint", "5.0 s more on saving checkpoints"),
        ({"evaluate": 2400}, "evaluation", "4.0 s more on evaluation"),
        ({"start": 500}, "startup", "1.5 s less on starting up"),
    ],
)
def test_a_comparison_names_the_cause_first(simulated, change, part, words):
    yesterday, today = simulated(), simulated(**change)
    assert words in command("summary", today, "--against", yesterday).splitlines()[0]
    assert summary(today, "--against", yesterday)["against"]["differences"][0]["part"] == part


def timed_journal(run, steps, *, began, attempt=1, ranks=2, wait=0.0, **options):
    """Each step takes a second, and its waiting is measured in the first twenty."""
    journal, later = Journal(run, ranks, attempt=attempt, **options), began - steps[0]
    journal.log("loss", np.ones((len(steps), ranks)), steps, later=later)
    for name, value, count in (("step", 1000, len(steps)), ("forward", 1000, len(steps)), ("wait", wait, 20)):
        journal.log(keys.phase_key(name), np.full((count, ranks), value), steps[:count], later=later)
    for rank in journal.ranks:
        rank.wrapped, rank.seen, rank.startup = STARTED + began, STARTED + began + len(steps), 0.0
    return journal


def test_a_restart_costs_its_downtime_and_the_steps_done_again(tmp_path):
    timed_journal(tmp_path, range(60), began=0).close()
    found = summary(timed_journal(tmp_path, range(44, 100), began=71, attempt=2).close())
    assert [found["seconds"][part] for part in ("wall", "downtime", "replayed", "compute")] == [
        127,
        11,
        16,
        100,
    ]
    assert "with 100 steps, and 16 steps replayed" in command("summary", tmp_path)


def test_sampled_waiting_stands_for_all_steps_and_is_called_an_estimate(tmp_path):
    quick, slow = (timed_journal(tmp_path / str(ms), range(100), began=0, wait=ms).close() for ms in (0, 300))
    assert summary(slow)["seconds"]["waiting"] == pytest.approx(30)
    assert summary(slow)["estimates"] == ["compute", "waiting"]
    assert "waiting was measured in 20 of 100 steps" in command("summary", slow)
    assert summary(slow, "--against", quick)["against"]["differences"][0]["part"] in ("waiting", "compute")


def test_each_gpu_has_its_utilization_memory_and_energy(tmp_path):
    journal = timed_journal(tmp_path, range(3600), began=0)
    for name, values in (
        ("utilization_percent", [90, 40]),
        ("memory_used_gib", [70, 30]),
        ("power_watts", [600, 300]),
    ):
        journal.log(stat(f"gpu/{name}"), np.tile(values, (3600, 1)))
    text = command("summary", journal.close())
    assert "GPU of rank 1: 40% busy, 30 GiB at the peak, 0.3 kWh." in text
    assert "All 2 GPUs: 65% busy, 70 GiB at the peak, 0.9 kWh." in text


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_released_journals_have_an_account(version):
    seconds = summary(Path(__file__).parents[1] / "journal" / "samples" / version)["seconds"]
    assert sum(seconds.values()) == pytest.approx(2 * seconds["wall"])
    assert min(seconds.values()) >= 0 < seconds["wall"]


def test_runs_are_listed_and_found_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMERGE_DIR", str(tmp_path))
    for folder, name in (("a", "Brisk Heron"), ("b", "twin"), ("c", "twin"), ("d", "")):
        sinks = [Address("mlflow", "MLflow", folder, name=name)] if name else []
        journal = timed_journal(tmp_path / folder, range(20), began=0, sinks=sinks)
        journal.close()
        if folder != "b":
            journal.attempt.save_cursor(0, Cursor(journal.records.end))
    lines = {Path(line.split()[-1]).name: line for line in command("list").splitlines()}
    assert all(part in lines["a"] for part in ("Brisk Heron", " 2 ", "finished", "kB", "can be deleted"))
    assert "has unsent values" in lines["b"]
    assert "the only copy" in lines["d"]
    assert summary("brisk heron ")["name"] == summary("a")["name"] == "Brisk Heron"
    assert "2 runs are named twin" in command("export", "twin", code=1)
    assert "trackmerge list" in command("report", "nobody", code=1)


@pytest.mark.parametrize("senders", [[0], [0, 1]])
def test_a_replayed_step_counts_whole_however_many_ranks_sent_it_before_the_kill(tmp_path, senders):
    first = timed_journal(tmp_path, range(24), began=0)
    first.log(keys.phase_key("step"), [[1000] * len(senders)], [24], senders)
    for rank in first.ranks:
        rank.state, rank.step, rank.seen = "lost", 26, STARTED + 27
    first.close()
    found = summary(timed_journal(tmp_path, range(20, 50), began=60, attempt=2).close())
    assert (found["replayed_steps"], found["seconds"]["replayed"]) == (7, pytest.approx(7))
