"""Keys that are no longer logged make room for new ones, in the ranks and in the hub."""

import gc
import itertools
import random
import tracemalloc

import pytest

from tests.merge.ranks import Merging
from trackmerge.model.records import MAX_KEYS_PER_RANK, MAX_USER_KEYS_PER_RANK

_names = (f"sample/{number}" for number in itertools.count())


def flood(job, count, step=None, ranks=None):
    """The ranks log so many keys that never come again."""
    for size in [1_000] * (count // 1_000) + [count % 1_000]:
        values = dict.fromkeys(itertools.islice(_names, size), 1)
        for rank in job.ranks if ranks is None else ranks:
            rank.log(values, step)


def history(points):
    return [(point.step, point.visit, point.value) for point in points]


@pytest.fixture
def small(monkeypatch):
    """Limits of about a hundredth."""
    for name, value in {
        "rank.key_states._MAX_ACTIVE": 200,
        "rank.key_states._MAX_ARCHIVED": 2_000,
        "rank.key_states._MAX_ARCHIVED_REPEATING": 500,
        "rank.recorder._MAX_LAYOUT_KEYS": 1_000,
        "merge.merger.MAX_KEYS_PER_JOB": 2_000,
        "merge.merger.MAX_KEYS_PER_RANK": 200,
        "merge.merger._MAX_RECENT_KEYS": 4_000,
        "merge.merger._KEYS_FORGOTTEN_AT_ONCE": 500,
        "merge.frame_keys._MAX_KEYS_IN_USE": 10_000,
    }.items():
        monkeypatch.setattr(f"trackmerge.{name}", value)


def test_a_key_after_more_keys_than_a_rank_holds_is_kept(caplog):
    job = Merging(1)
    flood(job, 30_000)
    job.advance()
    job.ranks[0].log({"test/accuracy": 0.9})
    found = job.close()
    assert history(found["test/accuracy"]) == [(0, 0, 0.9)]
    assert (len(found), {len(points) for points in found.values()}) == (30_001, {1})
    assert (job.dropped, caplog.messages) == (0, [])


def test_long_keys_make_room_too():
    job = Merging(1)
    for call in range(10):
        job.ranks[0].log({f"{call}/{index}".ljust(1_000, "x"): 1 for index in range(1_000)})
    assert (len(job.close()), job.dropped) == (10_000, 0)
    assert max(map(len, job.frames)) < 5_000_000


def test_the_rest_of_a_call_with_too_many_keys_is_counted_and_named(caplog):
    job = Merging(1)
    job.ranks[0].log({**{f"k{index}": 1 for index in range(MAX_KEYS_PER_RANK)}, "test/accuracy": 1})
    assert len(job.close()) == MAX_USER_KEYS_PER_RANK
    assert job.dropped == MAX_KEYS_PER_RANK + 1 - MAX_USER_KEYS_PER_RANK
    (message,) = caplog.messages
    assert "'test/accuracy'" in message


@pytest.mark.parametrize("every", [1, 2])
def test_archiving_changes_no_step_visit_value_or_rate(monkeypatch, every):
    def run():
        dice, job, step = random.Random(every), Merging(2, every_n_steps=every), 0
        for turn in range(400):
            step = dice.choices([step, step + 1, 0], [5, 5, 1])[0]
            reduce, given = dice.choice(["mean", "sum", "max"]), dice.random() < 0.7
            values = {f"{reduce}/{given}/{dice.randrange(20)}": dice.randrange(9) for _ in range(4)}
            for rank in job.ranks:
                rank.log(values, step if given else None, 1 + rank.number, reduce)
            if dice.random() < 0.03:
                for rank in job.ranks:
                    rank.recorder.flush()
            flood(job, dice.randrange(9), ranks=job.ranks[:1])  # So the ranks archive at different times.
            job.clock.now += 0.01
            if turn % 20 == 0:
                job.advance(0)
        points = job.close()
        # Which key gives the rate of steps depends on the order in which cells are finished.
        names = [name for name in points if not name.startswith(("sample/", "rate/steps"))]
        return {name: {(p.step // every, p.visit): p.shares for p in points[name]} for name in names}

    unlimited = run()
    monkeypatch.setattr("trackmerge.rank.key_states._MAX_ACTIVE", 40)
    assert run() == unlimited


def test_a_repeating_key_goes_on_after_the_hub_has_forgotten_it(small):
    job = Merging(2, stall_timeout=5)
    for epoch in range(3):
        for _ in range(2):
            for rank in job.ranks:
                rank.log({"counted": epoch + rank.number})
                rank.log({"revisited": epoch + rank.number}, 7)
                rank.recorder.flush()
        for _ in range(30):
            flood(job, 100)
            job.advance(5)
        assert not any(key.name == "counted" for key in job.merger.numbering.keys)
    found, values = job.close(), [0.5, 0.5, 1.5, 1.5, 2.5, 2.5]
    assert history(found["counted"]) == [(step, 0, value) for step, value in enumerate(values)]
    assert history(found["revisited"]) == [(7, visit, value) for visit, value in enumerate(values)]
    # No new key was taken for the old one whose number it has.
    samples = [points for name, points in found.items() if name.startswith("sample/")]
    assert (len(samples), job.dropped) == (9_000, 0)
    assert all(points == [(0, 0, 0, 1, [(0, 1, 1), (1, 1, 1)])] for points in samples)


def test_a_key_that_a_lagging_rank_has_yet_to_log_is_not_forgotten(small):
    job = Merging(2)
    job.ranks[0].log({"loss": 1}, 0)
    for _ in range(30):
        flood(job, 100, ranks=job.ranks[:1])
        job.ranks[0].recorder.flush()
        job.advance(2)
    job.ranks[1].log({"loss": 3}, 0)
    assert [(point.revision, point.value) for point in job.close()["loss"]] == [(0, 1), (1, 2)]


def test_memory_and_checkpoints_stop_growing(small):
    def memory_after(turns):
        for _ in range(turns):
            flood(job, 150)
            job.advance(60)
            job.frames.clear()
            job.published.clear()
        job.keys.take_new_names()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    job = Merging(1, stall_timeout=5)
    tracemalloc.start()
    try:
        early, late = memory_after(20), memory_after(40)
    finally:
        tracemalloc.stop()
    assert late < 1.25 * early
    assert len(job.merger.dump_visits()) == 200
    assert job.dropped == 0


def test_keys_that_wait_for_a_dead_hub_count_against_the_buffer(small, caplog):
    job = Merging(1, max_buffered_values=20_000)
    for _ in range(100):
        flood(job, 100)
        job.ranks[0].frames.gather()
    kept = len(job.close())
    assert 1_000 < kept < 5_000 and kept + job.dropped == 10_000
    (message,) = caplog.messages
    assert "its buffer is full" in message and "'sample/" in message


def test_too_many_keys_at_once_in_the_hub_are_counted_and_named(small, caplog):
    job = Merging(1)
    flood(job, 10_500)
    assert (len(job.close()), job.dropped) == (10_000, 500)
    (message,) = caplog.messages
    assert "'sample/" in message


def test_a_value_that_comes_too_late_is_named(monkeypatch, caplog):
    monkeypatch.setattr("trackmerge.merge.history._RECENT_BYTES", 0)
    monkeypatch.setattr("trackmerge.merge.history._RECENT_BYTES_PER_RANK", 0)
    job = Merging(2, stall_timeout=5)
    job.ranks[0].log({"loss": 1}, 0)
    for _ in range(10):
        job.advance(5)
    job.ranks[1].log({"loss": 3}, 0)
    assert (history(job.close()["loss"]), job.dropped) == ([(0, 0, 1)], 1)
    (message,) = caplog.messages
    assert "too long after" in message and "'loss'" in message
