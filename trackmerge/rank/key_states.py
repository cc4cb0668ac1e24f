"""What a rank knows about each of its keys, in memory that stays bounded however many keys a run uses.

About 20,000 keys are *active*. When a call needs room for more, those that were logged longest ago are *archived*:
their state is packed into about 100 bytes, under the hash of the key. An archived key that is logged again goes on
exactly where it was, so ranks agree on its steps and visits even if they archived it at different times.

The archive is bounded too. It gives up the keys that were logged at only one step first, and a key that comes back
after that starts anew.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import msgspec

from trackmerge.model.records import MAX_KEYS_PER_JOB, MAX_USER_KEYS_PER_RANK, WEIGHTED, Key
from trackmerge.model.visits import Visits
from trackmerge.rank.outbox import Cell, Outbox

# The open cells of all active keys must fit into one frame.
_MAX_ACTIVE = MAX_USER_KEYS_PER_RANK + 500
MAX_CHARACTERS = 4_000_000  # Of the active keys together.
_FILL_AFTER_ARCHIVING = 0.75  # Of those two limits, so that keys are archived in batches.
_MAX_ARCHIVED, _MAX_ARCHIVED_REPEATING = MAX_KEYS_PER_JOB, 50_000

# The fields of a KeyState that the archive holds as they are.
_PLAIN_FIELDS = (
    *("label", "slot", "visit", "count", "cells", "batches", "step", "sealed"),
    *("value", "total", "weight", "first_time", "last_time", "arrived"),
)
_plain_fields = attrgetter(*_PLAIN_FIELDS)


class PreviousCell(NamedTuple):
    """Where a key's previous cell ended, when the key got to that step, and when it was last logged there."""

    step: int
    arrived: float
    left: float


class KeyState:
    """One key on this rank, with its latest cell."""

    __slots__ = (*_PLAIN_FIELDS, "key", "number", "op", "open", "previous", "visits", "weighted")

    def __init__(self, key: Key, number: int) -> None:
        self.key, self.number, self.op = key, number, key.op
        self.weighted = key.op in WEIGHTED
        self.visits = Visits()
        self.label: int | None = None  # The step to publish, where `step` is only a count of iterations.
        self.slot: int | None = None
        self.visit = self.count = self.cells = self.batches = 0
        self.step = -1
        self.value = self.total = self.weight = self.first_time = self.last_time = 0.0
        self.open = False
        self.sealed = False  # Another value at this step starts a new point.
        self.arrived = 0.0  # When it was first logged at `step`. Micro-batches may log it there again.
        self.previous: PreviousCell | None = None

    def cell(self) -> Cell:
        value = self.total / self.weight if self.count > 1 and self.weighted else self.value
        step = self.step if self.label is None else self.label
        return (self.number, 0, self.visit, self.slot, step, value, self.weight, self.first_time)


class KeyStates:
    """The active keys and the archive. `finish` is called with each open key before it is archived."""

    def __init__(self, outbox: Outbox, finish: Callable[[KeyState], None]) -> None:
        self.version = object()  # It is replaced when keys are archived, which makes their states stale.
        self._outbox, self._finish = outbox, finish
        self._active: dict[Key, KeyState] = {}
        self._characters = 0
        # Both have the oldest first. A flood of keys that are logged once cannot push out a repeating one.
        self._archived: dict[int, bytes] = {}
        self._archived_repeating: dict[int, bytes] = {}
        self._seals = 0

    def of_call(self, keys: list[Key], keep: KeyState | None) -> list[KeyState | None]:
        """The state of each key, or None for those past the limit of one call. `keep` is not archived for them."""
        totals = itertools.accumulate(len(key.name) for key in keys[:MAX_USER_KEYS_PER_RANK])
        allowed = keys[: sum(total <= MAX_CHARACTERS for total in totals)]
        if new := [key for key in allowed if key not in self._active]:
            count = len(self._active) + len(new)
            characters = self._characters + sum(len(key.name) for key in new)
            if count > _MAX_ACTIVE or characters > MAX_CHARACTERS:
                self._archive(self._least_recent(count, characters, {*allowed, keep.key if keep else None}))
        return [*map(self.find, allowed), *[None] * (len(keys) - len(allowed))]

    def find(self, key: Key) -> KeyState:
        """Makes the key active. It archives no other, so it is safe in the middle of a call."""
        if (state := self._active.get(key)) is None:
            state = self._active[key] = KeyState(key, self._outbox.number(key))
            self._characters += len(key.name)
            if packed := self._archived_repeating.pop(hash(key), None) or self._archived.pop(hash(key), None):
                self._unpack(packed, state)
        return state

    def seal(self) -> None:
        """From now on, another value at a key's latest step starts a new point."""
        self._seals += 1
        for state in self._active.values():
            state.sealed = True

    def _least_recent(self, count: int, characters: int, needed: set[Key | None]) -> list[KeyState]:
        """Which keys to archive, if there would otherwise be `count` active ones with so many characters."""
        chosen = []
        for state in sorted(self._active.values(), key=attrgetter("last_time")):
            if max(count / _MAX_ACTIVE, characters / MAX_CHARACTERS) <= _FILL_AFTER_ARCHIVING:
                break
            if state.key not in needed:
                chosen.append(state)
                count -= 1
                characters -= len(state.key.name)
        return chosen

    def _archive(self, states: list[KeyState]) -> None:
        # Finishing a cell updates the state of its rate, so all are finished before any is packed.
        for state in states:
            if state.open:
                self._finish(state)
        for state in states:
            archive = self._archived_repeating if state.cells > 1 else self._archived
            archive[hash(state.key)] = self._pack(state)
            del self._active[state.key]
            self._characters -= len(state.key.name)
        self._archived.update(_pop_oldest(self._archived_repeating, _MAX_ARCHIVED_REPEATING))
        _pop_oldest(self._archived, _MAX_ARCHIVED)
        self._outbox.forget([state.key for state in states])
        self.version = object()

    def _pack(self, state: KeyState) -> bytes:
        fields = _plain_fields(state), state.previous, state.visits.dump(), self._seals
        return msgspec.msgpack.encode(fields)

    def _unpack(self, packed: bytes, state: KeyState) -> None:
        plain, previous, visits, seals = msgspec.msgpack.decode(packed)
        for name, value in zip(_PLAIN_FIELDS, plain, strict=True):
            setattr(state, name, value)
        state.previous = PreviousCell(*previous) if previous else None
        state.visits = Visits.load(visits)
        state.sealed |= seals != self._seals


def _pop_oldest(archive: dict[int, bytes], keep: int) -> dict[int, bytes]:
    oldest = list(itertools.islice(archive, max(len(archive) - keep, 0)))
    return {key_hash: archive.pop(key_hash) for key_hash in oldest}
