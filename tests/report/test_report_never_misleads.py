"""What a person would wrongly conclude from the page, compared with `trackmerge export`."""

import csv
import io
import math
import re

import numpy as np
import pytest

import trackmerge
from tests.support import inside
from tests.support.commands import stdout as command
from tests.support.journals import STARTED, Journal
from tests.support.long_run import LongRun
from tests.support.report_page import Chart, exported, said
from tests.support.simulation import Simulation
from trackmerge.journal.attempt import Status
from trackmerge.model import keys
from trackmerge.model.findings import Finding


def states(page):
    return page.inner_text("#state"), page.locator("#ranks td:last-child").all_text_contents()


def test_a_nan_on_a_log_scale_gets_only_its_own_mark_and_a_legend(show, tmp_path):
    values = np.geomspace(100, 0.001, 400)[:, None] * np.ones(2)
    values[300:] = math.nan
    chart = Chart(show(Journal(tmp_path, 2).log("loss", values).close()), "loss")
    true = exported(tmp_path, "loss", 1)
    assert chart.get("log")
    assert chart.signs() == {"✕": [step for step, value in true.items() if math.isnan(value)]}
    assert chart.strokes("rank 1") == [[(step, pytest.approx(true[step], rel=1e-6)) for step in range(300)]]
    assert chart.ink((305, 395), (0.2, 1)) < 0.1
    assert chart.node.locator(".remark").inner_text() == "✕ and black: NaN or infinite"


def test_a_zero_on_a_log_scale_is_marked_as_that(show, tmp_path):
    values = np.geomspace(100, 0.001, 400)
    values[200] = 0
    chart = Chart(show(Journal(tmp_path, 1).log("loss", values).close()), "loss")
    assert chart.signs() == {"▼": [200]} and chart.node.locator(".remark").inner_text() == "▼ zero or less"


@pytest.mark.parametrize("ranks", [1, 3, 100])
def test_finite_extremes_are_drawn_beside_an_infinity(show, tmp_path, ranks):
    once, often = np.full((4000, ranks), 30.0), np.full((4000, ranks), 30.0)
    once[2001, 0], once[2002, 0], once[2001, 1:2] = 900, math.inf, math.inf
    often[::3], often[1000] = math.inf, 50
    page = show(Journal(tmp_path, ranks).log("once", once).log("often", often).close())
    for key in ("once", "often"):
        chart, true = Chart(page, key), [v for v in exported(tmp_path, key, 0).values() if math.isfinite(v)]
        (corners,) = chart.strokes("min to max" if ranks > 64 else "rank 0")
        drawn = [value for _, value in corners]
        assert (min(drawn), max(drawn)) == pytest.approx((min(true), max(true))) and chart.signs()["✕"]
    if ranks < 64:
        tip = Chart(page, "once").hover(2002)
        assert "rank 0 on node0: 30 to 900, and not finite" in tip


def test_what_ended_the_run_comes_first_and_ranks_lost_together_are_one_finding(show, tmp_path):
    journal = (
        Journal(tmp_path, 8).log("loss", np.ones((200, 8))).log(keys.phase_key("data"), np.ones((200, 8)))
    )
    for number in range(6):
        slow = Finding("straggler", number, STARTED + number, 20 * number, "Slow", "It is.", phase="data")
        journal.find(slow)
    journal.find(Finding("crash", 6, STARTED + 199, 199, "Rank 6 failed", "It raised."))
    for rank in range(3):
        journal.find(Finding("lost", rank, STARTED + 200, 199, f"Rank {rank} was lost", "It was."))
    page = show(journal.close())
    assert page.locator("#verdict strong").all_inner_texts() == ["Rank 6 failed", "Rank 0 was lost"]
    assert "With it went ranks 1, 2" in page.inner_text("#verdict")
    tops = [
        page.locator(part).bounding_box()["y"] for part in ("#state", "#verdict", "#account", "#findings")
    ]
    assert tops == sorted(tops)
    page.get_by_role("link", name="time/data_ms at step 80").click()
    chart = Chart(page, "time/data_ms")
    assert chart.get("view") == [55, 105] and page.input_value("#pinned") == "4"
    assert chart.ink((79.7, 80.3), (0.1, 0.4)) > 0.3 > chart.ink((82, 88), (0.1, 0.4))


def raising(rank):
    import json

    def hook(pairs):
        raise KeyError("a_missing_column " * 400)

    def load(depth):
        return descend(depth) if depth else json.loads("{}", object_pairs_hook=hook)

    def descend(depth):
        return load(depth - 1)

    with trackmerge.wrap(None) as tracker:
        tracker.log({"loss": 1}, 0)
        inside.group().barrier()
        load(60) if rank else None


def test_a_long_traceback_begins_with_the_error_and_the_users_line(show, job):
    job.run(raising, 2, check=False)
    page = show(job.journal())
    error, line = page.locator("#verdict p").all_inner_texts()[:2]
    assert "KeyError: 'a_missing_column" in error
    assert re.search(r"raising_script\.py:\d+, in hook: raise KeyError", line)
    words = set(re.findall(r"\w*_\w*", page.inner_text("#verdict").rpartition("[...]")[2]))
    assert "a_missing_column" in words and not words & {"a_missing_column"[n:] for n in range(1, 10)}
    assert states(page) == ("failed at step 0", ["closed", "failed"])


def test_a_job_whose_processes_were_all_killed_has_no_live_rank(show, tmp_path):
    journal = Journal(tmp_path, 2).log("loss", np.ones((8, 2)))
    for rank in journal.ranks:
        rank.state, rank.step = "live", 7
    journal.close()
    journal.attempt.save_status(Status(1.0, ranks=journal.ranks))
    assert states(show(tmp_path)) == ("killed at step 7", ["killed", "killed"])


NOISES = {
    "uniform": lambda random, shape: random.random(shape),
    "log-normal": lambda random, shape: random.lognormal(0, 1, shape),
}


@pytest.mark.parametrize(
    ("noise", "ranks", "steps"),
    [
        ("uniform", 3, 30),
        ("uniform", 3, 500),
        ("log-normal", 4, 30),
        ("log-normal", 4, 500),
        ("log-normal", 8, 200),
    ],
)
def test_noise_in_600_keys_gets_no_note_and_a_planted_spike_gets_one(show, tmp_path, noise, ranks, steps):
    journal, random = Journal(tmp_path, ranks), np.random.default_rng(steps)
    for number in range(600):
        values = NOISES[noise](random, (steps, ranks))
        values[20, 1] += (number == 77) * (50 if noise == "uniform" else 20_000)
        journal.log(f"key_{number}", values)
    page = show(journal.close())
    assert page.locator("#odd .row").all_text_contents() == ["rank 1 on node0key_77 spikes at step 20"]
    true = exported(tmp_path, "key_77", 1)
    assert max(true, key=true.get) == 20


def test_a_resume_without_steps_abandons_and_replays_nothing(show, tmp_path):
    for attempt, value in ((1, 3.0), (2, 2.0)):
        journal = Journal(tmp_path, 1, attempt=attempt).log("loss", [value] * 50, later=100 * (attempt - 1))
        journal.ranks[0].counts_from_zero = True
        journal.close()
    page = show(tmp_path)
    chart = Chart(page, "loss")
    assert [[value for _, value in part] for part in chart.strokes("rank 0")] == [
        pytest.approx(list(exported(tmp_path, "loss", 0, attempt).values())) for attempt in (1, 2)
    ]
    assert chart.ink((10, 40)) > 0.6 and said(tip := chart.hover(20), "rank 0 on node0") == [3]
    assert not re.search("abandoned|replayed", " ".join(tip) + page.text_content("#account"))


def test_logs_without_steps_are_known_to_count_from_zero(tmp_path):
    job = Simulation(tmp_path, 1)
    job.ranks[0].log({"loss": 1})
    job.close()
    assert job.attempt.status().ranks[0].counts_from_zero


def test_a_rare_key_has_its_restart_marked_where_the_attempt_began(show, tmp_path):
    first = Journal(tmp_path, 1).log("loss", [3] * 260).log("score", [1, 2, 3], [50, 150, 250])
    first.log("by_epoch", [1, 2, 3]).close()
    second = Journal(tmp_path, 1, attempt=2).log("loss", [2] * 200, range(200, 400), later=100)
    second.log("score", [4, 5], [300, 390], later=100).log("by_epoch", [4, 5], [3, 4], later=400).close()
    page = show(tmp_path)
    rows = csv.DictReader(io.StringIO(command("export", tmp_path, "-k", "loss")))
    began = min(int(row["step"]) for row in rows if row["attempt"] == "2")
    chart = Chart(page, "score")
    assert chart.ink((began - 1, began + 1), (0.8, 0.95)) > 0.3 > chart.ink((295, 305), (0.8, 0.95))
    assert "attempt 1, abandoned" in chart.hover(250)[1]
    assert Chart(page, "by_epoch").get("summary.stretches[1].begins") == 3


def test_a_healthy_run_says_so(show, tmp_path):
    job = LongRun(tmp_path, ranks=2, key_count=1)
    for step in range(100):
        for rank in job.ranks:
            rank.log({"loss": 1}, step)
            times = {"step": 1000.0, "data": 20.0, "forward": 980.0}
            rank.recorder.record_times({keys.phase_key(name): ms for name, ms in times.items()}, step, None)
        job.advance(1, interval=1)
    job.close()
    sentence = show(job.attempt.folder.parent).inner_text("#account strong")
    assert sentence.startswith("The job is healthy: 98% of ")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    journal, random = Journal(tmp_path_factory.mktemp("many"), 16), np.random.default_rng(0)
    for number in range(30):
        journal.log(
            f"key_{number}", random.normal(9, 0.1, (60, 16)) + 9 * (np.arange(16) == 5) * (number % 10 == 9)
        )
    return journal.close()


@pytest.mark.parametrize("key", ["key_19", "key_29"])
def test_on_a_phone_a_link_brings_its_chart_into_view(show, many, key):
    page = show(many, width=360, height=640, has_touch=True, is_mobile=True)
    page.get_by_role("link", name=f"{key} is high").tap()
    card = page.locator(".card").filter(has=page.get_by_role("heading", name=key, exact=True))
    card.locator("canvas").first.wait_for()
    for _ in range(10):  # Cards that are drawn meanwhile must not push it away.
        page.evaluate("new Promise(requestAnimationFrame)")
    box, bar = card.locator("canvas").first.bounding_box(), page.locator("nav").bounding_box()
    assert bar["y"] + bar["height"] <= box["y"] <= 640 - box["height"]


def test_every_chart_is_drawn_on_paper(show, many):
    page = show(many)
    assert page.locator(".card.waiting").count() > 10
    assert len(re.findall(rb"/ColorSpace /DeviceRGB", page.pdf())) >= 30, "a heat map is an image"
    assert page.locator(".card.waiting").count() == 0
    true = exported(many, "key_29", 5)
    assert Chart(page, "key_29").strokes("rank 5") == [[(s, pytest.approx(v)) for s, v in true.items()]]
