"""The report, read in a real browser."""

import math

import numpy as np
import pytest

from tests.benchmarks.report_size import MAX_BYTES
from tests.support import journals
from tests.support.journals import STARTED, Journal
from tests.support.report_page import Chart
from trackmerge.journal.attempt import attempts
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.report import html as report
from trackmerge.report.contents import RunContents

HOSTILE = "</script><!--<img src=x onerror='window.hacked=1'>$data"


def lines(page, title, label):
    return [
        [(x, pytest.approx(y, rel=1e-6, abs=1e-9)) for x, y in part]
        for part in Chart(page, title).strokes(label)
    ]


@pytest.mark.parametrize(("ranks", "steps"), [(2, 100), (8, 3000), (64, 1000)])
def test_the_odd_rank_stands_out_and_its_spike_survives_thinning(show, tmp_path, ranks, steps):
    odd = ranks * 5 // 8
    page = show(journals.training(tmp_path, ranks, steps, odd=odd).close())
    (corners,) = Chart(page, "train/loss").strokes(f"rank {odd}")
    step, peak = max(corners, key=lambda corner: corner[1])
    assert peak == pytest.approx(6.64, abs=0.2)
    assert step == pytest.approx(steps * 2 / 3, rel=0.03)
    times = Chart(page, "time/forward_ms")
    assert times.red((0, steps - 1), odd, ranks) > 0.95
    assert times.red((0, steps - 1), 0, ranks) == 0
    notes = [Chart(page, title).note for title in ("train/loss", "train/accuracy")]
    assert notes == [f"rank {odd} spikes at step {steps * 2 // 3:,}" if ranks > 2 else "", ""]
    assert page.locator("#ranks tbody tr").count() == ranks


def test_names_stay_text_and_findings_come_first(show, tmp_path):
    stall = Finding(
        "stall", 1, STARTED + 5, 7, HOSTILE, f"rank 1 has stalled.\n  File {HOSTILE}\n    sleep(9)"
    )
    page = show(Journal(tmp_path, 2, host=HOSTILE).log(HOSTILE, [[1, 2]]).find(stall).close())
    chart = Chart(page, HOSTILE)
    assert chart.hover(0)[0] == HOSTILE
    assert page.inner_text(".finding pre") == f"  File {HOSTILE}\n    sleep(9)"
    assert page.locator(".finding").bounding_box()["y"] < chart.node.bounding_box()["y"]
    assert page.locator("tr.trouble td").all_text_contents() == [
        "1",
        "1",
        "0",
        HOSTILE,
        "GPU 1",
        "0",
        "closed",
    ]
    assert page.locator("img").count() == 0


def test_a_finding_marks_every_rank_that_it_blames_and_allows_their_notes_only(show, tmp_path):
    times = np.full((50, 16), 100.0) * np.where(np.arange(16) < 3, 2, 1)
    slow = Finding("straggler", 1, STARTED + 30, 30, "Two are slow", "They are.", others=(2,))
    page = show(Journal(tmp_path, 16).log(keys.phase_key("forward"), times).find(slow).close())
    assert page.locator("#odd strong").all_inner_texts() == ["rank 1 on node0", "rank 2 on node0"]
    assert page.locator("tr.trouble button").all_text_contents() == ["1", "2"]


def test_corrections_epochs_attempts_and_odd_values(show, tmp_path):
    first = Journal(tmp_path, 3).log("late", [[9]]).log("late", [[9, 1, 2]], revision=1)
    first.log("resumed", [[1, 2, 3]]).log("nan", [[1, 2, 3], [1, math.nan, 3], [1, 2, 3]])
    first.log("huge", [[1e300, 0, -1e300]]).log("never", [[math.nan] * 3]).log("one", [5, 6], members=[2])
    for visit in range(3):
        first.log("epochs", np.full((2, 3), visit), visit=visit).log(
            f"util_{visit}", [visit], members=[visit]
        )
    first.close()
    page = show(Journal(tmp_path, 3, attempt=2).log("resumed", [[4, 5, 6]], [1]).close())
    assert lines(page, "late", "mean") == [[(0, 4)]]
    assert lines(page, "resumed", "rank 1") == [[(0, 2)], [(1, 5)]]
    assert [value for part in lines(page, "epochs", "mean") for _, value in part] == [0, 0, 1, 1, 2, 2]
    assert lines(page, "nan", "rank 1") == [[(0, 2)], [(2, 2)]]
    assert Chart(page, "nan").note == "rank 1 is not finite at step 1, in attempt 1"
    assert lines(page, "huge", "rank 0") == [[(0, 1e300)]]
    assert lines(page, "never", "mean") == []
    assert (Chart(page, "one").legend, lines(page, "one", "rank 2")) == (["rank 2"], [[(0, 5), (1, 6)]])
    assert [lines(page, "util_<rank>", f"rank {rank}") for rank in range(3)] == [
        [[(0, rank)]] for rank in range(3)
    ]


def test_values_that_differ_only_by_rounding_are_drawn(show, tmp_path):
    page = show(Journal(tmp_path, 1).log("clipped_norm", [1, 1.0000001, 1]).close())
    chart = Chart(page, "clipped_norm")
    assert 0.4 < chart.down(1) < 0.6 and chart.ink((0, 2), (0.4, 0.6)) > 0.4


def test_an_empty_run_says_so(show, tmp_path):
    assert "Nothing has been logged" in show(Journal(tmp_path, 2).close()).inner_text("#findings")


def test_size_is_bounded_however_many_metrics_there_are(tmp_path):
    journal, values = Journal(tmp_path, 1024), np.random.default_rng(0).random((120, 1024))
    for number in range(30):
        journal.log(f"metric_{number}", values)
    contents = RunContents(windows=True)
    list(contents.read(attempts(journal.close())))
    assert MAX_BYTES / 2 < len(report.render(contents)) < MAX_BYTES
