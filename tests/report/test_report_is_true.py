"""What the report draws and says on hover is compared with `trackmerge export`."""

import re

import numpy as np
import pytest

from tests.support.journals import STARTED, Journal
from tests.support.report_page import Chart, exported, numbers, said
from trackmerge.journal import windows
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.probes import stat
from trackmerge.report import packing

POWER = stat("gpu/power_watts")


def noise(size, steps, ranks, seed=0):
    return np.random.default_rng(seed).normal(0, size, (len(steps), ranks))


def as_drawn(values, origin=0.0):
    return [(place - origin, pytest.approx(value, rel=1e-6)) for place, value in values.items()]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """16 ranks die at step 259. After 100 s, 8 ranks on other hosts resume at step 200."""
    run = tmp_path_factory.mktemp("resumed")
    for attempt, ranks, steps, later, host in (
        (1, 16, range(260), 0, "old{}"),
        (2, 8, range(200, 400), 160, "new{}"),
    ):
        journal = Journal(run, ranks, attempt=attempt, host=host)
        journal.log("loss", 4 - attempt + noise(0.02, steps, ranks), steps, later=later)
        is_weak = (np.arange(ranks) == 3) * (attempt == 1)
        journal.log(POWER, 500 - 250 * is_weak + noise(5, steps, ranks), steps, later=later).close()
    return run


def test_the_live_attempt_is_strong_the_abandoned_steps_are_faint_and_the_restart_is_marked(show, resumed):
    chart = Chart(show(resumed), "loss")
    dead, live = (exported(resumed, "loss", 3, attempt) for attempt in (1, 2))
    assert chart.strokes("rank 3") == [as_drawn(dead), as_drawn(live)]
    upper, lower = ((chart.down(level + 0.1), chart.down(level - 0.1)) for level in (3, 2))
    assert chart.ink((100, 190), upper) > 0.6 and chart.ink((210, 250), lower) > 0.6
    assert 0.1 < chart.ink((235, 255), upper) < 0.3
    assert chart.ink((199, 202), (0.3, 0.7)) > 0.3 > chart.ink((205, 300), (0.3, 0.7))
    tip = chart.hover(230, 3.5 / 16, heat=True)
    assert [line.partition(" · 0:")[0] for line in tip if "attempt" in line] == [
        "attempt 2 · step 230",
        "attempt 1, abandoned · step 230",
    ]
    assert said(tip, "rank 3 on new0") + said(tip, "rank 3 on old0") == pytest.approx(
        [live[230], dead[230]], rel=1e-5
    )
    assert "attempt 2 · step 230" in chart.hover(230)[1]


def test_steps_that_are_done_again_within_one_attempt_are_apart_too(show, tmp_path):
    journal = Journal(tmp_path, 1).log("loss", [3] * 100).log("loss", [2] * 20, range(80, 100), visit=1)
    journal.log("loss", [2] * 50, range(100, 150), later=1000)
    journal.log("once", [3] * 100).log("once", [3], [5], visit=1)
    page = show(journal.close())
    chart = Chart(page, "loss")
    assert [(part[0][0], part[-1][0]) for part in chart.strokes("rank 0")] == [(0, 99), (80, 149)]
    assert said(chart.hover(90), "rank 0 on node0") == [2]
    assert not [line for line in Chart(page, "once").hover(50) if "abandoned" in line]


def test_downtime_is_a_gap_in_the_lines_and_the_heat_map(show, resumed):
    chart = Chart(show(resumed), POWER.name)
    assert chart.strokes("rank 5") == [as_drawn(exported(resumed, POWER.name, 5, n), STARTED) for n in (1, 2)]
    assert chart.ink((263, 356), (0.1, 1)) < 0.1
    assert chart.ink((263, 356), heat=True) == 0 < chart.ink((250, 259), heat=True)
    assert chart.hover(310) == [POWER.name, "nothing was logged here"]


def test_a_pause_within_an_attempt_and_a_rank_that_is_absent_are_gaps(show, tmp_path):
    journal = Journal(tmp_path, 3).log(POWER, np.ones((100, 3)) * [1, 2, 3], [*range(50), *range(150, 200)])
    journal.log("loss", np.ones((20, 3)), range(20)).log("loss", np.ones((60, 2)), range(20, 80))
    page = show(journal.log("loss", np.ones((20, 3)), range(80, 100)).close())
    power, loss = Chart(page, POWER.name), Chart(page, "loss")
    assert [(part[0][0], part[-1][0]) for part in power.strokes("rank 0")] == [(0, 49), (150, 199)]
    assert power.ink((52, 147), heat=True) == 0
    assert [len(loss.strokes(f"rank {rank}")) for rank in range(3)] == [1, 1, 2]


def test_hosts_belong_to_their_attempt(show, resumed):
    page = show(resumed)
    assert page.locator("#odd .row").all_inner_texts() == [
        "rank 3 on old0, in attempt 1\ngpu/power_watts is low"
    ]
    rows = [
        row.split("\t")[:4]
        for row in page.locator("#ranks tbody tr").evaluate_all(
            "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent).join('\\t'))"
        )
    ]
    assert [row for row in rows if row[0] in ("3", "12")] == [
        ["3", "2", "0", "new0"],
        ["3", "1", "0", "old0"],
        ["12", "1", "1", "old1"],
    ]
    tip = Chart(page, POWER.name).hover(100, 12.5 / 16, heat=True)
    assert said(tip, "rank 12 on old1") == pytest.approx(
        [exported(resumed, POWER.name, 12)[STARTED + 100]], rel=1e-5
    )


def test_at_1024_ranks_a_spike_is_at_its_step_and_all_else_is_a_true_range(show, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_CELLS", 20_000)  # As with a hundred metrics: 64 steps share a column.
    monkeypatch.setattr(packing, "_FULL_PRECISION_CELLS", 0)
    values = 1 + noise(0.02, range(1000), 1024)
    values[667, 777] = 7
    page = show(Journal(tmp_path, 1024).log("loss", values).close())
    chart, true = Chart(page, "loss"), exported(tmp_path, "loss", 777)
    assert page.inner_text("#odd .row") == "rank 777 on node97\nloss spikes at step 667"
    (corners,) = chart.strokes("rank 777")
    tops, bottoms = corners[: len(corners) // 2], corners[len(corners) // 2 :][::-1]
    for edge, extreme in ((tops, max), (bottoms, min)):
        for (first, left), (last, right) in zip(edge[::2], edge[1::2], strict=True):
            assert last - first > 30
            assert (
                left
                == right
                == pytest.approx(extreme(true[s] for s in true if first <= s <= last), rel=0.004)
            )
    assert [step for step, value in chart.strokes("min to max")[0] if value > 2] == [666, 667]
    at_the_top = (chart.down(7) + 0.007, chart.down(7) + 0.008)
    assert chart.ink((666, 668), at_the_top) > 0.8 > chart.ink((680, 695), at_the_top)
    assert "max: 7, rank 777 on node97 at step 667" in chart.hover(667)
    assert chart.red((645, 700), 777, 1024) == 1


@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_a_loss_that_falls_far_gets_a_log_scale_and_its_late_odd_rank_stands_out(show, tmp_path, scale):
    steps = np.arange(400)
    values = scale * np.geomspace(100, 0.001, 400)[:, None] * (1 + noise(0.1, steps, 8))
    values[340:, 3] *= 10
    page = show(Journal(tmp_path, 8).log("loss", values).log("lr", 1 + np.cos(steps / 128)).close())
    chart, true = Chart(page, "loss"), exported(tmp_path, "loss", 3)
    assert chart.note == "rank 3 is high from step 340"
    assert chart.strokes("rank 3") == [as_drawn(true)]
    assert chart.down(values[380, 0]) - chart.down(true[380]) > 0.12
    assert chart.red((345, 399), 3, 8) == 1
    assert max(chart.red((0, 330), rank, 8) for rank in range(8)) < 0.02
    assert (chart.get("log"), Chart(page, "lr").get("log")) == (True, False)
    chart.node.get_by_role("button", name="log").click()
    assert chart.down(values[380, 0]) - chart.down(true[380]) < 0.01


def test_warm_up_sets_no_range_and_no_note_and_notes_agree_with_the_findings(show, tmp_path):
    steps, random = range(120), np.random.default_rng(0)
    data, forward = 20 + noise(1, steps, 4), 5 + random.exponential(2, (120, 4)) ** 2
    data[0], forward[0] = [3000, 2500, 900, 800], [4000, 3000, 700, 600]
    data[70:, 2] *= 5
    waits = np.where(np.arange(4) == 0, 90, 10) + noise(1, steps, 4)  # Rank 0 waits longest, for rank 2.
    journal = Journal(tmp_path, 4).log("own_timer", data)
    for phase, values in (("data", data), ("forward", forward), ("sync", waits)):
        journal.log(keys.phase_key(phase), values)
    journal.log(stat("process/memory_gib"), np.ones((120, 4)) * [2, 1, 1, 1])
    page = show(journal.find(Finding("straggler", 2, STARTED + 95, 95, "Rank 2 is slow", "It is.")).close())
    assert page.locator("#odd .row").all_inner_texts() == [
        "rank 2 on node0\nown_timer is high from step 70\ntime/data_ms is high from step 70"
    ]
    chart, true = Chart(page, "time/data_ms"), exported(tmp_path, "time/data_ms", 2)
    assert chart.down(20) - chart.down(true[100]) > 0.6
    assert "warm-up is off the scale" in chart.node.inner_text()
    assert said(chart.hover(0), "rank 2 on node0") == [true[0]]
    assert chart.strokes("rank 2") == [as_drawn(true)]


@pytest.mark.parametrize("ranks", [3, 4, 8, 200])
def test_healthy_ranks_get_no_note_whatever_their_noise(show, tmp_path, ranks):
    journal, random, shape = Journal(tmp_path, ranks), np.random.default_rng(ranks), (300, ranks)
    for number in range(5):
        journal.log(f"normal_{number}", random.normal(0, 1, shape))
        journal.log(f"long_tail_{number}", random.lognormal(0, 0.7, shape))
        journal.log(f"flag_{number}", random.random(shape) < 0.1)
        journal.log(keys.phase_key(f"phase_{number}"), 10 + random.pareto(1, shape))
    assert show(journal.close()).locator("#odd .row").all_inner_texts() == []


@pytest.mark.parametrize("rough", [False, True])
def test_values_are_readable_and_as_precise_as_the_docs_say(show, tmp_path, monkeypatch, rough):
    monkeypatch.setattr(packing, "_FULL_PRECISION_CELLS", 0 if rough else 10**6)
    journal = Journal(tmp_path, 4).log("small", [[-0.000122, -0.000125, -0.00012, -0.000121]] * 2)
    page = show(journal.log("large", [[16691, 16650, 16000, 16702]] * 2).close())
    for key in ("small", "large"):
        chart, true = Chart(page, key), [exported(tmp_path, key, rank)[0] for rank in range(4)]
        for rank, value in enumerate(true):
            error = 0.004 * abs(value - sorted(true)[2]) * rough + 5e-6 * abs(value)
            assert said(chart.hover(0, (rank + 0.5) / 4, heat=True), f"rank {rank} on node0") == [
                pytest.approx(value, abs=error, rel=0)
            ]
        left, width = chart.get("lineChart.plot.bbox.left"), chart.get("gutter")
        edge = chart.get("lineChart.plot.ctx.getImageData(0, 0, 2, 190).data.some(Boolean)")
        assert left == width and not edge, "no label touches the edge of the canvas"
        assert all(min(true) * 1.1 < n < 0 for n in numbers(" ".join(chart.get("lineChart.labels")))) == (
            key == "small"
        )


def test_no_time_is_negative_when_ranks_log_before_the_run_is_open(show, tmp_path):
    journal = Journal(tmp_path, 2).log(POWER, np.ones((20, 2)), later=-9).log("loss", [[1, 2]], later=-5)
    page = show(journal.find(Finding("stall", 1, STARTED - 9, None, "Stalled", "It has.")).close())
    assert page.inner_text(".finding .note").strip() == "0 s into the run"
    power = Chart(page, POWER.name)
    assert power.strokes("rank 1") == [as_drawn(exported(tmp_path, POWER.name, 1), STARTED - 9)]
    assert (power.hover(0)[1], Chart(page, "loss").hover(0)[1]) == ("0 s", "step 0 · 4 s")
    assert not re.search(r"-\d+ s", page.inner_text("body"))
