"""Journals open whole, or up to their damage."""

import json
import logging
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from tests.support.commands import command, export, stdout, summary
from tests.support.simulation import any_sink, replayed
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal import legacy
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import VERSION, JournalError
from trackmerge.journal.runs import find_run
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, Key, Row, Scope, Series, Statistic
from trackmerge.probes import stat
from trackmerge.publish.resend import has_unsent
from trackmerge.publish.router import Router

# Two ranks logged loss = step + rank. The hub was killed with steps 4 and 5 received but not yet published.
SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(params=range(1, VERSION + 1))
def attempt(request, tmp_path):
    shutil.copytree(SAMPLES / f"v{request.param}", tmp_path / "run")
    (attempt,) = attempts(find_run(tmp_path))
    return attempt


def curve(attempt, key="loss"):
    return replayed(attempt).history(key)


def records_file(attempt):
    (path,) = [*attempt.folder.glob("rows"), *attempt.folder.glob("records-*")]
    return path


def test_the_sample_of_each_version_opens_whole(attempt, caplog):
    assert curve(attempt) == [(step, step + 0.5) for step in range(4)]
    merge_remainder(attempt)
    assert curve(attempt) == [(step, step + 0.5) for step in range(6)]
    assert curve(attempt, "gpu/utilization_percent/rank_1")[0] == (None, 20)
    assert math.isnan(curve(attempt, "odd")[0][1])
    records = list(attempt.records())
    assert [(finding.kind, finding.rank) for record in records for finding in record.findings] == [
        ("nonfinite", 1)
    ]
    points = next(record.points for record in records if len(record.points.table))
    assert points.keys[points.table["key"][0]].name == "loss"
    assert points.shares[:2].tolist() == [(0, 0.0, 2.0), (1, 1.0, 2.0)]
    manifest = attempt.manifest()
    assert (manifest.world_size, manifest.sinks[0].kind) == (2, "mlflow")
    assert has_unsent(attempt, 0, any_sink())
    assert [rank.host for rank in attempt.status().ranks] == ["host", "host"]
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_old_samples_give_what_the_release_of_format_2_gave(version, tmp_path, synced):
    run, results = shutil.copytree(SAMPLES / version, tmp_path / "run"), SAMPLES / f"{version}-results"
    assert stdout("export", run) == (results / "export.csv").read_text()
    released = json.loads((results / "summary.json").read_text())
    found = summary(run)  # It may have further fields.
    found["findings"] = [{name: each[name] for name in released["findings"][0]} for each in found["findings"]]
    assert {name: value for name, value in found.items() if name in released} == released
    assert "sent 117 values" in command("sync", run)
    lines = [
        f"{name} {step} {time!r} {value!r}\n"
        for name in synced.keys
        for step, value, time in synced.points[name]
    ]
    assert "".join(sorted(lines)) == (results / "sync.txt").read_text()


def test_what_the_release_of_format_2_has_synced_is_not_sent_again(tmp_path, synced):
    run = shutil.copytree(SAMPLES / "v2", tmp_path / "run")
    shutil.copytree(SAMPLES / "v2-synced", run / "1", dirs_exist_ok=True)
    assert "nothing was left" in command("sync", run) and not synced.keys
    assert stdout("export", run) == (SAMPLES / "v2-results/export.csv").read_text()


def test_the_folded_sample_opens_whole(tmp_path, synced):
    """Two ranks did 460 steps under a limit of 60 kB. Their sink stopped taking values at step 300."""
    run = shutil.copytree(SAMPLES / "v3-folded", tmp_path / "run")
    lines, found = export(run, "-k", "k0"), summary(run)
    assert sum(int(line["folded"] or 1) for line in lines) == 2 * 460
    assert max(float(line["max"] or 0) for line in lines) > 50
    assert (found["steps"], [each["kind"] for each in found["findings"]]) == (460, ["nonfinite"])
    command("sync", run)
    assert [step for step, _ in synced.history("k0")] == list(range(299, 460))
    assert len(synced.history("ranks/k0/rank_1")) < 160


def test_each_version_gives_its_series_as_fields(attempt):
    router = Router(attempt.manifest(), any_sink())
    found = {
        series
        for record in attempt.records(rows=True)
        for row in router.rows(record)
        for series in row.values
    }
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
    names = legacy.Names(map(legacy.upgrade_key, stored))
    assert list(names.upgrade(Row(0, 0.0, dict.fromkeys(expected, 1.0))).values) == list(expected.values())
    (series,) = names.upgrade(Row(None, 0.0, {"gpu/power/rank_3_gpu_1": 1.0})).values
    assert series == Series(power, Statistic.MEMBER, 3 | 2 << PART_SHIFT)


def test_a_newer_format_is_refused_by_name(attempt):
    data = bytearray(records_file(attempt).read_bytes())
    data[8] = VERSION + 1
    records_file(attempt).write_bytes(data)
    with pytest.raises(JournalError, match="newer format"):
        curve(attempt)


@seed(2026)
@settings(max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([1, 3]),
    st.sampled_from(["records", "frames"]),
    st.integers(0, 10**6),
    st.integers(0, 255),
)
@example(1, "records", 0, 1)
def test_a_damaged_journal_opens_up_to_the_damage_and_says_so(
    tmp_path_factory, caplog, version, name, place, flip
):
    """A `flip` of 0 cuts the file instead."""
    attempt = Attempt(shutil.copytree(SAMPLES / f"v{version}/1", tmp_path_factory.mktemp("damage") / "1"))
    whole = curve(attempt)
    path = records_file(attempt) if name == "records" else attempt.folder / "frames-00000001"
    data = bytearray(path.read_bytes())
    place %= len(data)
    data[place] ^= flip
    path.write_bytes(data if flip else data[:place])
    caplog.clear()
    try:
        with caplog.at_level(logging.WARNING):
            found = curve(attempt)
            merge_remainder(attempt)
    except JournalError:
        assert flip and 8 <= place < 12  # The version number.
        return
    assert found == [point for point in whole if point in found]
    assert "damaged" in caplog.text or not flip
    if name == "records":  # The frames are still there, and make up for it.
        assert sorted(curve(attempt)) == [(step, step + 0.5) for step in range(6)]


def test_the_sample_with_calls_gives_a_wandb_run_its_rows(job):
    """Two ranks logged loss = step + rank, and rank 0 also called wandb.log. The hub was killed before it wrote."""
    shutil.copytree(SAMPLES / "v3-calls", job.folder / "run")
    job.command("sync", "run")
    run = job.wandb()
    assert [(row["_step"], row["loss"], row["note"]) for row in run.rows] == [
        (s, s + 0.5, f"at {s}") for s in range(6)
    ]
    assert run.system.values("gpu.3.gpu/l:node_0") == [21] * 6
