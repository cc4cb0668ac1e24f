"""Keeps an attempt within its size limit, by letting old detail give way to new.

The oldest segments are *folded*: their findings and totals go into the file `folded`, and their values into windows
there, which grow coarser with age. A folded segment is then removed. If a sink has yet to take it, it is first cut
down to its merged points, and removed only when nothing else can give way. The newest half of the limit stays whole.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain

import numpy as np

from trackmerge.journal import blocks, codec, files, overview, recordlog
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.grid import LEAST_WIDTH
from trackmerge.journal.overview import FOLDED, Era, Summariser
from trackmerge.journal.recordlog import Segment
from trackmerge.journal.windows import MAX_KEYS, Windows
from trackmerge.model.config import Config
from trackmerge.model.notices import Once
from trackmerge.model.records import Key, Points, Record, Scope

# Shares of the limit. Folding begins early enough to leave room for what is written meanwhile.
_FOLD_ABOVE, _KEPT_WHOLE, _FOR_WINDOWS = 7 / 8, 1 / 2, 1 / 8
_MOST_WINDOW_BYTES = 32 * 2**20
_SEGMENTS_AT_ONCE = 4
_ERA_WIDTH = 64  # The windows of one key in one era, if there is room.
_LEAST_ERAS = 4  # With fewer, eras get fewer windows before they are joined.


class Retention:
    """Each step leaves the files valid, so after an `OSError` or a crash the next call carries on."""

    def __init__(self, attempt: Attempt, config: Config) -> None:
        self._attempt, self._config, self._limit = attempt, config, config.max_journal_size
        self._folded: int | None = None  # The position up to which records are folded.
        self._cut_down = 0  # Likewise, up to which they have only their merged points.
        self._closed_sizes: dict[str, int] = {}  # Of the segments that no longer grow.
        self._once = Once()

    def enforce(self, needed_from: int, untaken_from: float) -> bool:
        """Takes one step, and says whether there may be another.

        Records from `needed_from` on stay whole. Those from `untaken_from` on are still owed to some sink.
        """
        if self._folded is None:
            self._folded = overview.folded_position(self._attempt)
        segments = recordlog.segments(self._attempt.folder)
        folded = [segment for segment in segments if segment.stop <= self._folded]
        for segment in folded:
            if segment.stop <= untaken_from:
                files.remove(segment.path)
            elif segment.stop > self._cut_down:
                self._keep_merged_points(segment)
        sizes = self._sizes(segments)
        excess = sum(sizes.values()) - _FOLD_ABOVE * self._limit
        if excess <= 0:
            return False
        whole = segments[len(folded) :]
        if count := self._foldable(
            [sizes.get(each.path.name, 0) for each in whole], whole, needed_from, excess
        ):
            self._fold(whole[:count], whole[count])
            return True
        # Frames that wait to be merged will soon be gone, and are no reason to give up a sink's values.
        waiting = sum(size for name, size in sizes.items() if name.startswith(("frames-", "spool-")))
        held_up = sum(sizes.get(each.path.name, 0) for each in whole if each.stop > needed_from)
        owed = [segment for segment in folded if segment.path.name in sizes]
        if owed and excess > waiting + max(held_up - _KEPT_WHOLE * self._limit, 0):
            files.remove(owed[0].path)
            return True
        return False

    def _sizes(self, segments: list[Segment]) -> dict[str, int]:
        """Of all the attempt's files, by name."""
        folder, known = self._attempt.folder, self._closed_sizes
        sizes = {name: known.get(name) or files.size(folder / name) for name in files.names(folder)}
        self._closed_sizes = {each.path.name: sizes.get(each.path.name, 0) for each in segments[:-1]}
        return sizes

    def _foldable(self, sizes: list[int], whole: list[Segment], needed_from: int, excess: float) -> int:
        """How many of the oldest whole segments to fold now."""
        count, spare = 0, sum(sizes) - _KEPT_WHOLE * self._limit
        wanted = excess + self._limit / 16  # Folding a little more saves doing it again at once.
        for segment, freed in zip(whole[:_SEGMENTS_AT_ONCE], accumulate(sizes), strict=False):
            if segment.stop > needed_from or freed > spare:
                break
            count += 1
            if freed >= wanted:
                break
        return count

    def _fold(self, segments: list[Segment], following: Segment) -> None:
        self._once.warn(
            "the journal %s is near TRACKMERGE_MAX_JOURNAL_SIZE, so its oldest values are now folded into windows "
            "that keep their count, mean and extremes. The newest values, the findings and the totals stay whole.",
            self._attempt.folder,
        )
        folded, eras = overview.load(self._attempt, FOLDED, windows=True)
        windows = Windows.empty(eras[-1].widest if eras else _ERA_WIDTH, means=True)
        summariser, size = Summariser(self._config, folded, windows), 0
        # A correction may lie in the next segment. Those of the last call's next segment are noted twice, harmlessly.
        for record in self._read(following, folded.position):
            folded.revisions.note(record.points)
        for segment in segments:
            size += files.size(segment.path)
            for _ in summariser.add(self._read(segment, folded.position)):
                pass
        summariser.release()
        folded.position = following.start
        eras = _fitted([*eras, Era.of(size, windows)], min(_FOR_WINDOWS * self._limit, _MOST_WINDOW_BYTES))
        if len(folded.members) > MAX_KEYS:  # Keys without windows would only take room.
            kept = set(chain.from_iterable(era.unpack().numbers for era in eras))
            folded.members = {key: members for key, members in folded.members.items() if key in kept}
        overview.save(self._attempt.folder / FOLDED, folded, eras)
        self._folded = folded.position

    def _keep_merged_points(self, segment: Segment) -> None:
        """Every record keeps its place in the file, since that gives its position."""
        stored = {record.end: record for record in self._read(segment, 0)}
        kept = (stored.get(end + 1, Record()) for end in range(segment.start, max(stored, default=0)))
        data = b"".join(blocks.encode(*codec.encode(_merged_only(record))) for record in kept)
        files.replace(segment.path, blocks.PREAMBLE + data, durable=True)
        self._closed_sizes.pop(segment.path.name, None)
        self._cut_down = int(segment.stop)

    def _read(self, segment: Segment, position: int) -> Iterator[Record]:
        return recordlog.read(segment, position, self._attempt.report_damage)


def _merged_only(record: Record) -> Record:
    kept = np.flatnonzero(record.points.where_key(lambda key: not key.sampled))
    points = record.points.take(kept)
    bare = Points(points.keys, points.table, points.shares[:0], points.changes[:0])
    return dataclasses.replace(record, points=bare)


def _fitted(eras: list[Era], room: float) -> list[Era]:
    """Gives up resolution, the oldest first, until the eras fit. Keys are given up only when nothing else helps."""
    while sum(len(era.windows) for era in eras) > room:
        shape = eras[-1]
        if len(eras) > _LEAST_ERAS or (len(eras) > 1 and shape.widest <= LEAST_WIDTH):
            # Joins the two neighbours that are shortest for their age.
            ages = list(accumulate(era.size for era in reversed(eras)))[::-1]
            at = min(
                range(len(eras) - 1),
                key=lambda index: (eras[index].size + eras[index + 1].size) / ages[index],
            )
            eras[at : at + 2] = [_joined(eras[at : at + 2], shape.widest, shape.max_keys)]
        elif shape.widest > LEAST_WIDTH:
            eras = [_joined([era], shape.widest // 2, shape.max_keys) for era in eras]
        elif shape.max_keys > 1:
            present = len(eras[0].unpack().numbers)
            eras = [_joined(eras, shape.widest, max(min(shape.max_keys, present) * 3 // 4, 1))]
        else:
            break
    return eras


def _joined(eras: list[Era], widest: int, max_keys: int) -> Era:
    """If there are too many keys, those with the fewest points are left out."""
    windows = Windows.empty(widest, sys.maxsize, means=True)
    parts = [era.unpack() for era in eras]
    sizes: Counter[Key] = Counter()
    for part in parts:
        sizes.update(dict(zip(part.numbers, part.sizes().tolist(), strict=True)))
    ranked = [key for key, _ in sizes.most_common()]
    rarest = {key for key in ranked[max_keys:] if key.scope == Scope.USER}
    for part in parts:
        windows.add_windows(part, without=rarest)
    windows.max_keys = max_keys
    return Era.of(sum(era.size for era in eras), windows)
