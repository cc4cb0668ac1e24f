"""An overview counts each point once, with its last revision, and is the same however it is saved and resumed."""

import numpy as np
import pytest

from tests.support.commands import export, summary
from tests.support.journals import Journal, points
from tests.support.long_run import LongRun, figures_of
from trackmerge.journal import overview
from trackmerge.journal.overview import Overview, Summariser
from trackmerge.journal.windows import Windows
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.records import Change, Key, Record

LOSS = Key("loss")


def summarised(batches):
    summariser = Summariser(Config(), Overview(), Windows.empty(means=True))
    list(summariser.add(Record(points=batch) for batch in batches))
    return summariser.completed()


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(overview, "_HELD_VALUES", 5_000)
    monkeypatch.setattr(overview, "_BATCH_VALUES", 2_000)


def test_windows_are_exact_and_bounded_in_a_long_run(short_memory):
    values, batches = np.random.default_rng(0).normal(size=(50_000, 3)), []
    for start in range(0, len(values), 100):
        steps = np.arange(start, start + 100) - 1000
        batches.append(points(LOSS, values[start : start + 100, :1] + 100, steps))
        batches.append(points(LOSS, values[start : start + 100], steps, revision=1))
    grid = summarised(batches).windows.curves()[LOSS].shares
    assert 400 <= len(grid.windows) <= 800
    spans = [values[first + 1000 : last + 1001] for first, last in grid.windows[["first", "last"]].tolist()]
    assert sum(map(len, spans)) == len(values)
    assert np.array_equal(grid.cells["low"], [span.min(axis=0) for span in spans])
    assert np.array_equal(grid.cells["high"], [span.max(axis=0) for span in spans])
    assert np.allclose(grid.cells["sum"] / grid.cells["count"], [span.mean(axis=0) for span in spans])


def test_a_correction_that_comes_after_its_point_was_summed_adds_only_the_late_rank(short_memory):
    step = keys.phase_key("step")
    late = points(step, [[1000, 3000]], [0], revision=1)
    late.changes[0] = Change.SAME_VALUE
    found = summarised(
        [points(step, [1000], [0]), points(LOSS, np.ones(5_000), range(5_000)), points(LOSS, [1], [0]), late]
    )
    assert found.windows.curves()[step].shares.cells["count"].tolist() == [[1, 1]]
    column = found.overview.totals.step_table()[1]
    assert (column["steps"].sum(), column["step"].sum()) == (1, 2)


def test_a_value_that_is_not_finite_hides_no_finite_one_in_its_window():
    values = np.ones(10_000)
    values[100:103] = np.nan, 9, np.inf
    cells = summarised([points(LOSS, values, range(10_000))]).windows.curves()[LOSS].shares.cells
    assert (cells["high"].max(), cells["nonfinite"].sum(), cells["count"].sum()) == (9, 2, 9_998)


def test_attempts_never_share_a_window_however_many_there_are():
    joined = Windows.empty(widest=4)
    for attempt in range(10):
        joined.add_windows(summarised([points(LOSS, np.full((50, 2), attempt), range(50))]).windows, attempt)
    grid = joined.curves()[LOSS].shares
    assert (
        grid.windows["attempt"].tolist()
        == grid.cells["low"][:, 0].tolist()
        == grid.cells["high"][:, 0].tolist()
    )
    assert set(grid.windows["attempt"]) == set(range(10)) and len(grid.windows) <= 20


def test_a_reader_needs_no_record_that_the_saved_overview_covers(tmp_path):
    job = LongRun(tmp_path, ranks=2, key_count=1)
    job.train(50)
    job.close()
    whole = summary(tmp_path)
    assert figures_of(whole) == pytest.approx(job.ledger())
    cache = (job.attempt.folder / overview.CACHE).rename(tmp_path / "aside")
    assert summary(tmp_path) == whole
    cache.rename(job.attempt.folder / overview.CACHE)
    for segment in job.attempt.folder.glob("records-*"):
        segment.unlink()
    assert summary(tmp_path) == whole


def test_a_damaged_overview_is_made_again_from_the_records(tmp_path, caplog):
    journal = Journal(tmp_path, 2).log(keys.phase_key("step"), np.full((20, 2), 1000))
    journal.close(upkeep=True)
    path = journal.attempt.folder / overview.CACHE
    path.write_bytes(path.read_bytes()[:-40])
    assert summary(tmp_path)["steps"] == 20 == len(export(tmp_path)) / 2
    assert caplog.text.count("is damaged") == 1
