"""Reads what version 1 stored: names only, where later versions keep fields. Nothing else parses our names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, Key, Row, Scope, Series, SeriesRow, Statistic

_PHASE = re.compile(r"time/(.+)_ms", re.S)
_MEMBER = re.compile(r"(?:rank|node)_(\d+)(?:_gpu_(\d+))?")
_ENDINGS = {statistic.name.lower(): statistic for statistic in Statistic if statistic > Statistic.MEMBER}
_HEALTH = [Key(name, Scope.HEALTH) for name in (*keys.HEALTH.values(), keys.DROPPED_VALUES)]


def upgrade_key(key: Key) -> Key:
    if key.sampled:
        return key._replace(subject=key.name.partition("/")[0])
    phase = _PHASE.fullmatch(key.name) if key.scope == Scope.DERIVED else None
    return key._replace(subject=phase[1]) if phase else key


class Names:
    """Finds the series behind each name, among the keys of the whole file. `keys.name_of` gives the name back."""

    def __init__(self, known: Iterable[Key]) -> None:
        # Of two keys with one name, the user's has it.
        ordered = sorted({*known, *_HEALTH}, key=lambda key: key.scope == Scope.USER)
        self._keys = {(key.name, key.sampled): key.without_op() for key in ordered}
        self._ours = {
            key.name: key.without_op() for key in ordered if key.scope in (Scope.DERIVED, Scope.HEALTH)
        }
        self._found: dict[tuple[str, bool], Series] = {}

    def upgrade(self, row: Row) -> SeriesRow:
        sampled = row.step is None
        return SeriesRow(
            row.step, row.time, {self._series(name, sampled): v for name, v in row.values.items()}
        )

    def _series(self, name: str, sampled: bool) -> Series:
        if (name, sampled) not in self._found:
            exact = (series for series in self._readings(name, sampled) if keys.name_of(series) == name)
            unknown = Series(Key(name, Scope.RANK_SAMPLE if sampled else Scope.USER))
            self._found[name, sampled] = next(exact, unknown)
        return self._found[name, sampled]

    def _readings(self, name: str, sampled: bool) -> Iterator[Series]:
        for key, key_aside in self._keys_named(name, sampled):
            yield Series(key, key_aside=key_aside)
        for rest, aside in _without_asides(name):
            prefix, _, ending = rest.rpartition("/")
            member = _MEMBER.fullmatch(ending)
            if not member and ending not in _ENDINGS:
                return
            number = int(member[1]) | (int(member[2]) + 1 if member[2] else 0) << PART_SHIFT if member else 0
            for key, key_aside in self._keys_named(
                prefix if sampled else prefix.removeprefix("ranks/"), sampled
            ):
                yield Series(key, _ENDINGS.get(ending, Statistic.MEMBER), number, key_aside, aside)

    def _keys_named(self, name: str, sampled: bool) -> Iterator[tuple[Key, int]]:
        for rest, aside in _without_asides(name):
            if key := self._ours.get(rest) if aside else self._keys.get((rest, sampled)):
                yield key, aside


def _without_asides(name: str) -> Iterator[tuple[str, int]]:
    count = 0
    yield name, count
    while name.startswith(keys.ASIDE):
        name, count = name.removeprefix(keys.ASIDE), count + 1
        yield name, count
