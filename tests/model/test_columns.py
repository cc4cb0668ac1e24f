"""The columns in which cells travel and points wait give what plain Python gives."""

import collections

import numpy as np
import pytest

from tests.support.simulation import Simulation, unpacked
from trackmerge.merge import places
from trackmerge.merge.inbox import group
from trackmerge.merge.roster import Roster
from trackmerge.model.frames import Cells, frame_interval
from trackmerge.model.records import CELL


def random_cells(dice, count, keys, slots):
    cells = np.zeros(count, CELL)
    cells["key"], cells["value"] = dice.integers(keys, size=count), dice.normal(size=count)
    for name, choices in (("slot", slots), ("visit", [0, 2**32 - 1]), ("weight", [1, 2.5])):
        cells[name] = np.repeat(dice.choice(choices, count), dice.integers(1, 9, count))[:count]
    return cells


@pytest.mark.parametrize(("count", "keys", "slots"), [(0, 1, 1), (50, 3, 2), (5_000, 900, 200)])
def test_cells_are_packed_and_grouped_without_loss(count, keys, slots):
    dice, frames, wanted = np.random.default_rng(count), [], collections.defaultdict(list)
    slots = [-(2**62), 1_800_000_000_000, *range(-1, slots)]
    for rank in range(3):
        # The last key is past the end of the frame's list.
        cells = random_cells(dice, count + (rank == 0), keys + 1, slots)
        numbers = dice.permutation(keys) - 1
        frames.append((rank, numbers, Cells.pack(cells)))
        assert frames[-1][2].is_sound() and unpacked(frames[-1][2]).tobytes() == cells.tobytes()
        for key, visit, slot, value in cells[["key", "visit", "slot", "value"]].tolist():
            if key < keys and numbers[key] >= 0:
                wanted[numbers[key], visit, slot].append(value)
    grouped = group(frames)
    values = np.concatenate([unpacked(cells)["value"] for _, _, cells in frames])[grouped.order]
    found = zip(
        zip(*places.split(grouped.places), strict=True), np.split(values, grouped.starts[1:]), strict=False
    )
    assert [(place, own.tolist()) for place, own in found] == sorted(wanted.items())


def test_one_turn_of_the_hub_takes_on_a_bounded_part_of_a_backlog(tmp_path, monkeypatch):
    monkeypatch.setattr("trackmerge.merge.merger._POINTS_PER_BATCH", 500)
    job = Simulation(tmp_path, 2)
    for rank in job.ranks:
        for step in range(6):
            rank.log({f"k{index}": rank.number for index in range(2_000)}, step)
        job.receive(rank.frame())
    sizes = [len(merged.table) for merged in job.pipeline.merger.publish(job.now)]
    assert max(sizes) == 500 and sum(sizes) >= 5 * 2_000


@pytest.mark.parametrize("ranks", [2, 4_096, 16_384])
def test_a_rank_is_not_taken_for_silent_between_two_frames(ranks):
    roster = Roster(ranks, 1.0, 0.0)
    roster.expire(2 * frame_interval(ranks))
    assert len(roster.expected()) == ranks
    assert frame_interval(ranks) < 1 or ranks > 4_096
