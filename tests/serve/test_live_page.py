"""The served page, in a real browser."""

import contextlib
import re
import sys
import time

import numpy as np
import psutil
import pytest

import trackmerge
from tests.support import inside
from tests.support.journals import STARTED, Journal
from tests.support.long_run import LongRun
from tests.support.report_page import Chart, exported, said
from trackmerge.probes import stat

POWER = stat("gpu/power_watts")


def zoomed(page, title, view):
    chart = Chart(page, title)
    chart.get(f"zoom({list(view)})")
    inside.until(lambda: chart.get("wantedDetail()") is None)
    return chart


def within(corners, low, high):
    return [(place, pytest.approx(value, rel=1e-6)) for place, value in corners if low <= place <= high]


def test_a_zoom_shows_every_value_and_the_address_restores_the_view(serve, page, tmp_path):
    run, random = tmp_path / "run", np.random.default_rng(0)
    for attempt, steps, later in ((1, range(6000), 0), (2, range(5000, 9000), 2000)):
        journal = Journal(run, 3, attempt=attempt)
        for at in np.array_split(steps, 20):
            journal.log("loss: a&b", random.random((len(at), 3)), at, later=later)
            journal.log(POWER, random.random((len(at), 3)), at, later=later)
        journal.close()
    page.goto(serve(tmp_path))
    chart = zoomed(page, POWER.name, (100, 300))
    true = [(time - STARTED, value) for time, value in exported(run, POWER.name, 2).items()]
    assert within(chart.strokes("rank 2")[0][:400], 100, 300)[:201] == [
        each for each in true if 100 <= each[0] <= 300
    ]
    zoomed(page, "loss: a&b", (5900, 6100))
    page.fill("#filter", "loss")
    page.fill("#pinned", "1")
    address = page.evaluate("location.href")
    page.goto("about:blank")
    page.goto(address)
    chart = Chart(page, "loss: a&b")
    inside.until(lambda: chart.get("wantedDetail()") is None)
    assert (page.input_value("#filter"), page.input_value("#pinned"), chart.get("view")) == (
        "loss",
        "1",
        [5900, 6100],
    )
    assert page.locator(".card:visible").count() == 1
    first, second = (exported(run, "loss: a&b", 1, attempt) for attempt in (1, 2))
    assert within(chart.strokes("rank 1")[-1], 5900, 6100)[:201] == [
        (step, second[step]) for step in range(5900, 6101)
    ]
    tip = [said([line], "rank 1 on node0")[0] for line in chart.hover(5950) if line.startswith("rank 1")]
    assert tip == pytest.approx([second[5950], first[5950]], rel=1e-5)
    assert "attempt 1, abandoned" in " ".join(chart.hover(5950, heat=True) + chart.hover(5950))


def test_a_zoom_into_a_folded_journal_leaves_no_gap(serve, page, tmp_path):
    job = LongRun(tmp_path / "run", ranks=2, key_count=2, max_journal_size=300_000)
    job.train(1500)
    job.close()
    assert job.attempt.first_position()
    page.goto(serve(job.attempt.folder.parent.parent))
    chart = zoomed(page, "k1", (100, 1499))
    (corners,) = chart.strokes("rank 0")
    logged = [job.logged[step][0, 1] for step in range(1500)]
    assert (min(corners)[0], max(corners)[0]) == (0, 1499)
    assert (min(v for _, v in corners), max(v for _, v in corners)) == pytest.approx(
        (min(logged), max(logged))
    )
    assert sum(chart.get("shares.points.values().toArray()")) == 1500


def training(rank, first):
    import itertools

    import mlflow

    dist = inside.group()
    with trackmerge.wrap(lambda: mlflow.start_run(run_id=inside.hear("run")), stall_timeout=3) as tracker:
        for step in itertools.count(first):
            with tracker.timed("step"):
                time.sleep(600 if rank == 1 and not first and inside.told("hang") else 0.1)
                dist.barrier()
            tracker.log({"loss": step + rank, "other": 1}, step)


def test_a_job_is_watched_from_its_start_through_a_stall_and_a_kill_into_its_second_attempt(job, page):
    from mlflow import MlflowClient

    def state():
        return page.inner_text("#state").split()

    job.tell("run", MlflowClient(job.with_mlflow().env["MLFLOW_TRACKING_URI"]).create_run("0").info.run_id)
    server = job.spawn([sys.executable, "-m", "trackmerge", "serve"])
    inside.until(lambda: "ssh" in job.output())
    page.goto(re.search(r"http\S+", job.output())[0])
    assert "no run yet" in page.inner_text("body")
    job.start(training, 2, first=0)
    page.wait_for_selector("#state.running")
    page.evaluate("window.neverReloaded = true")
    chart = Chart(page, "loss")
    inside.until(lambda: chart.get("extent[1]") > 20)
    page.fill("#filter", "loss")
    page.fill("#pinned", "1")
    chart.get("zoom([5, 15])")

    job.tell("hang")
    inside.until(lambda: "the odd one out" in job.output())
    found = time.monotonic()
    inside.until(lambda: state()[0] == "stalled")
    assert time.monotonic() - found < 10
    assert "Rank 1" in page.inner_text("#verdict strong") and "in training" in page.inner_text("#verdict")
    last = int(state()[-1])
    for process in job.survivors({server.pid}):
        with contextlib.suppress(psutil.Error):
            process.suspend()
    for process in job.survivors({server.pid}):
        with contextlib.suppress(psutil.Error):
            process.kill()
    inside.until(lambda: state() == ["killed", "at", "step", str(last)])
    assert page.locator("#ranks td:last-child").all_text_contents() == ["killed"] * 2

    job.start(training, 2, first=10)
    inside.until(lambda: state()[0] == "running" and chart.get("summary.stretches.length") == 2)
    inside.until(lambda: chart.get("summary.last.at(-1)") > 15)
    assert "2 attempts" in page.inner_text("#facts") and not page.inner_text("#verdict")
    assert (chart.get("view"), page.input_value("#pinned"), page.locator(".card:visible").count()) == (
        [5, 15],
        "1",
        1,
    )
    assert page.evaluate("window.neverReloaded") and page.url.endswith(
        "#filter=loss&ranks=1&zoom=loss%3A5%3A15"
    )
    assert within(chart.strokes("rank 1")[0], 0, last) == list(exported(job.journal(), "loss", 1).items())
    server.kill()
    page.wait_for_selector("#offline:has-text('out of date')")
