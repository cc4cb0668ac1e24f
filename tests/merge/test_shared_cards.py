"""A card's own readings count once in a sample, however many ranks read the card."""

import pytest

from tests.merge.ranks import Merging
from trackmerge.model.frames import pack_cards
from trackmerge.model.records import PART_SHIFT
from trackmerge.probes import stat
from trackmerge.rank.sampler import Sample

POWER, HEAT = stat("gpu/power_watts", adds_up=True), stat("gpu/temperature_celsius")
ALLOCATED, CPU = stat("gpu/memory_allocated_gib", adds_up=True), stat("process/cpu_percent", adds_up=True)
READINGS = {"GPU-a": 300, "GPU-b": 100, "GPU-c": 50, "MIG-1": 7, "MIG-2": 9}


def sample(job, *cards):
    """Each rank reads its cards, which are given by part. A rank with None takes no sample."""
    for rank, own in zip(job.ranks, cards, strict=True):
        if own is not None:
            parts = {
                part: {POWER: READINGS[uuid], HEAT: READINGS[uuid], ALLOCATED: 2, CPU: 90}
                for part, uuid in own.items()
            }
            rank.frames.sampler.cards = pack_cards(own)
            rank.frames.sampler.samples.append(Sample(job.clock.wall(), parts))


def weights(point):
    return [weight for _, _, weight in point.shares]


def test_two_ranks_on_one_card_count_its_readings_once_and_their_own_twice():
    sample(job := Merging(3), {0: "GPU-a"}, {0: "GPU-a"}, {0: "GPU-b"})
    found = job.close()
    for key, value in ((POWER, 400), (HEAT, 200)):
        (point,) = found[key.name]
        assert (point.value, point.shares) == (value, [(0, 300, 1), (1, 300, 0), (2, 100, 1)])
    assert [(found[key.name][0].value, weights(found[key.name][0])) for key in (ALLOCATED, CPU)] == [
        (6, [1, 1, 1]),
        (270, [1, 1, 1]),
    ]


@pytest.mark.parametrize(
    ("cards", "total"),
    [(("GPU-a", "GPU-b"), 400), (("MIG-1", "MIG-2"), 16), (("MIG-1", "MIG-2", "MIG-1"), 16)],
    ids=["own cards", "slices of one card", "a shared slice"],
)
def test_cards_and_slices_are_told_apart_by_their_uuid(cards, total):
    sample(job := Merging(len(cards)), *({0: uuid} for uuid in cards))
    assert job.close()[POWER.name][0].value == total


def test_a_rank_with_several_cards_may_share_only_one():
    sample(job := Merging(2), {1: "GPU-a", 2: "GPU-b"}, {2: "GPU-b", 3: "GPU-c"})
    (point,) = job.close()[POWER.name]
    assert point.value == 450
    assert [member for member, _, weight in point.shares if not weight] == [1 | 2 << PART_SHIFT]


def test_the_card_still_counts_when_the_first_of_its_ranks_has_no_sample():
    sample(job := Merging(3), None, {0: "GPU-a"}, {0: "GPU-a"})
    job.ranks[0].frames.sampler.cards = pack_cards({0: "GPU-a"})
    (point,) = job.close()[POWER.name]
    assert (point.value, weights(point)) == (300, [1, 0])


def test_a_rank_that_moves_to_its_own_card_counts_from_then_on():
    job = Merging(2)
    for card in ("GPU-a", "GPU-b"):
        sample(job, {0: "GPU-a"}, {0: card})
        job.advance(2)
        job.advance(2)
    assert [point.value for point in job.close()[POWER.name]] == [300, 400]


def test_a_late_reading_of_the_same_card_leaves_the_sum_as_it_was():
    job = Merging(2, stall_timeout=5)
    sample(job, {0: "GPU-a"}, {0: "GPU-a"})
    for _ in range(10):
        job.advance(ranks=[1])
    assert [(point.revision, point.value) for point in job.close()[POWER.name]] == [(0, 300), (1, 300)]


def test_a_new_hub_does_not_publish_a_shared_card_again():
    sample(job := Merging(2), {0: "GPU-a"}, {0: "GPU-a"})
    job.advance(2)
    job.advance(2)
    assert job.merger.idle
    job.start_hub()
    for points in job.published:
        job.merger.restore(points, job.clock.now)
    for data in job.frames:
        job.receive(data)
    assert [weights(point) for point in job.close()[POWER.name]] == [[1, 0]]
