"""Journals open whole, or up to their damage."""

import logging
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal import version1
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import VERSION, JournalError
from trackmerge.journal.runs import find_run
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, Key, Row, Scope, Series, Statistic
from trackmerge.probes import stat

# Two ranks logged loss = step + rank. The hub was killed with steps 4 and 5 received but not yet published.
SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "v1"


@pytest.fixture(params=range(1, VERSION + 1))
def attempt(request, tmp_path):
    shutil.copytree(SAMPLES / f"v{request.param}", tmp_path / "run")
    (attempt,) = attempts(find_run(tmp_path))
    return attempt


def curve(attempt, key="loss"):
    return [
        (row.step, row.values[key]) for entry in attempt.entries() for row in entry.rows if key in row.values
    ]


def test_the_sample_of_each_version_opens_whole(attempt, caplog):
    assert curve(attempt) == [(step, step + 0.5) for step in range(4)]
    merge_remainder(attempt)
    assert curve(attempt) == [(step, step + 0.5) for step in range(6)]
    assert curve(attempt, "gpu/utilization_percent/rank_1")[0] == (None, 20)
    assert math.isnan(curve(attempt, "odd")[0][1])
    entries = list(attempt.entries())
    assert [(finding.kind, finding.rank) for entry in entries for finding in entry.findings] == [
        ("nonfinite", 1)
    ]
    points = next(entry.points for entry in entries if len(entry.points.table))
    assert points.keys[points.table["key"][0]].name == "loss"
    assert points.shares[:2].tolist() == [(0, 0.0, 2.0), (1, 1.0, 2.0)]
    manifest = attempt.manifest()
    assert (manifest.world_size, manifest.sinks[0].kind, attempt.cursor(0).position) == (2, "mlflow", 12)
    assert [rank.host for rank in attempt.status().ranks] == ["host", "host"]
    assert "damaged" not in caplog.text


def test_each_version_gives_its_series_as_fields(attempt):
    found = {series for entry in attempt.entries() for row in entry.series_rows for series in row.values}
    assert {
        Series(Key("loss")),
        Series(Key("loss"), Statistic.MAX_RANK),
        Series(stat("gpu/utilization_percent"), Statistic.MEMBER, 1),
    } <= found


def test_names_of_version_1_are_told_from_the_users_that_look_like_ours():
    theirs = [Key("time/a_ms"), Key("ranks/x/max"), Key("x")]
    phase, power = keys.phase_key("a"), stat("gpu/power")
    expected = {
        "time/a_ms": Series(theirs[0]),
        "trackmerge/time/a_ms": Series(phase, key_aside=1),
        "ranks/trackmerge/time/a_ms/rank_2": Series(phase, Statistic.MEMBER, 2, key_aside=1),
        "ranks/x/max": Series(theirs[1]),
        "trackmerge/ranks/x/max": Series(theirs[2], Statistic.MAX, aside=1),
        "health/lost_rank": Series(Key("health/lost_rank", Scope.HEALTH)),
    }
    stored = [*theirs, Key(phase.name, phase.scope), Key(power.name, power.scope)]
    names = version1.Names(map(version1.upgrade_key, stored))
    assert list(names.upgrade(Row(0, 0.0, dict.fromkeys(expected, 1.0))).values) == list(expected.values())
    (series,) = names.upgrade(Row(None, 0.0, {"gpu/power/rank_3_gpu_1": 1.0})).values
    assert series == Series(power, Statistic.MEMBER, 3 | 2 << PART_SHIFT)


def test_a_newer_format_is_refused_by_name(attempt):
    data = bytearray(attempt.rows_path.read_bytes())
    data[8] = VERSION + 1
    attempt.rows_path.write_bytes(data)
    with pytest.raises(JournalError, match="newer format"):
        curve(attempt)


@seed(2026)
@settings(max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["rows", "frames-00000001"]), st.integers(0, 10**6), st.integers(0, 255))
@example("rows", 0, 1)
def test_a_damaged_journal_opens_up_to_the_damage_and_says_so(tmp_path_factory, caplog, name, place, flip):
    """A `flip` of 0 cuts the file instead."""
    attempt = Attempt(shutil.copytree(SAMPLE / "1", tmp_path_factory.mktemp("damage") / "1"))
    whole = curve(attempt)
    data = bytearray((attempt.folder / name).read_bytes())
    place %= len(data)
    data[place] ^= flip
    (attempt.folder / name).write_bytes(data if flip else data[:place])
    caplog.clear()
    try:
        with caplog.at_level(logging.WARNING):
            found = curve(attempt)
            merge_remainder(attempt)
    except JournalError:
        assert flip and 8 <= place < 12  # The version number.
        return
    assert found == whole[: len(found)]
    assert "damaged" in caplog.text or not flip
    if name == "rows":  # The frames are still there, and make up for it.
        assert curve(attempt) == [(step, step + 0.5) for step in range(6)]
