"""From where each rank stands in its process groups, finds the ranks that the others are waiting for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trackmerge.diagnosis.rule import list_ranks
from trackmerge.model.frames import Pending, Queues

_SAME_SIZES = ("all_reduce", "broadcast")  # In others the members' tensors may differ.
_MAX_DESCRIBED = 4
_AWAITED, _ELSEWHERE = "the others wait for it", "it is in another collective than the rest"


class Deadlock(NamedTuple):
    """With no `culprits`, the `lines` still say what is stuck."""

    culprits: list[int]
    lines: list[str]
    charge: str = _AWAITED


class _Jam(NamedTuple):
    """One collective that is the oldest unfinished one of some rank."""

    inside: dict[int, Pending]
    missing: list[int]
    passed: list[int]
    unseen: int  # Members that say nothing.


def analyse(queues: dict[int, Queues], exchanging: Collection[int]) -> Deadlock:
    """The ranks in `exchanging` are blocked in a send or receive that has left no record."""
    members: dict[str, list[int]] = defaultdict(list)
    for rank, own in queues.items():
        for group in own.groups:
            members[group].append(rank)
    excused = {*exchanging, *(rank for rank, own in queues.items() if own.exchanging)}
    if not all(own.recorded for own in queues.values()):
        return _by_counts(queues, members, excused)
    oldest = {rank: own.pending[0] for rank, own in queues.items() if own.pending and not own.exchanging}
    places = {(pending.channel, pending.number): (rank, pending) for rank, pending in oldest.items()}
    jams = [_jam(pending, queues, members[pending.group], rank) for rank, pending in places.values()]
    for jam in jams:
        if mismatch := _mismatch(jam, queues):
            return mismatch
    # A rank whose collective the other members have finished waits for no one: its own device has stopped.
    stopped = {rank for jam in jams if jam.passed and not jam.missing for rank in jam.inside}
    stopped -= {rank for jam in jams if jam.missing or not jam.passed for rank in jam.inside}
    awaited = {rank for jam in jams for rank in jam.missing}
    culprits = {rank for rank in awaited if rank in stopped or not (rank in oldest or rank in excused)}
    charge = _AWAITED
    if len(oldest) == 1 and len(culprits) > 1 and len(culprits) == len(queues) - 1:
        culprits = set()  # All the others may be slow, or the one may be early.
    elif not culprits and (not jams or awaited & excused - oldest.keys()):
        culprits = _not_waiting(queues, excused | oldest.keys())
    elif not culprits and len(jams) == 2:
        few, many = sorted(jams, key=lambda jam: len(jam.inside))
        in_a_circle = set(few.missing) >= many.inside.keys() and set(many.missing) >= few.inside.keys()
        if in_a_circle and len(few.inside) < len(many.inside):
            culprits, charge = set(few.inside), _ELSEWHERE
    jams.sort(key=lambda jam: (culprits.isdisjoint(jam.missing), -len(jam.inside)))
    lines = [_describe(jam, queues) for jam in jams[:_MAX_DESCRIBED]]
    return Deadlock(sorted(culprits), lines, charge)


def _not_waiting(queues: dict[int, Queues], waiting: set[int]) -> set[int]:
    """A send or a receive does not say for whom it waits. So those are suspected that wait for no one, if few."""
    free = queues.keys() - waiting
    return free if 2 * len(free) <= len(queues) else set()


def _jam(stuck: Pending, queues: dict[int, Queues], members: list[int], holder: int) -> _Jam:
    jam = _Jam({}, [], [], queues[holder].groups.get(stuck.group, ("", 0))[1] - len(members))
    for rank in members:
        own = queues[rank]
        pending = next((each for each in own.pending if each.channel == stuck.channel), None)
        if pending and pending.number == stuck.number and pending is own.pending[0] and not own.exchanging:
            jam.inside[rank] = pending
        elif pending.number > stuck.number if pending else own.begun.get(stuck.channel, 0) >= stuck.number:
            jam.passed.append(rank)
        else:
            jam.missing.append(rank)
    if not jam.inside:
        jam.inside[holder] = stuck
    return jam


def _mismatch(jam: _Jam, queues: dict[int, Queues]) -> Deadlock | None:
    calls = {rank: _call(pending) for rank, pending in jam.inside.items()}
    counts = Counter(calls.values()).most_common()
    if len(counts) < 2:
        return None
    sides = [
        f"{list_ranks([rank for rank in calls if calls[rank] == call])} called {call}"
        for call, _ in counts[:_MAX_DESCRIBED]
    ]
    line = f"The ranks disagree on {_name(jam, queues)}: {'; '.join(sides)}."
    odd = [rank for rank in calls if calls[rank] != counts[0][0]] if 2 * counts[0][1] > len(calls) else []
    return Deadlock(odd, [line], _ELSEWHERE)


def _by_counts(queues: dict[int, Queues], members: dict[str, list[int]], excused: set[int]) -> Deadlock:
    """With no record, the culprit has begun fewer operations than its group, and more than no one."""
    behind: set[int] = set()
    ahead: set[int] = set()
    lines = []
    for group, ranks in members.items():
        begun = {rank: queues[rank].begun.get(group, 0) for rank in ranks}
        least, most = min(begun.values()), max(begun.values())
        if least < most:
            last = [rank for rank in ranks if begun[rank] == least]
            behind.update(last)
            ahead.update(begun.keys() - last)
            name = _group_name(group, queues[ranks[0]])
            lines.append(
                f"In {name}, {list_ranks(last)} began {least:,} operations, and others up to {most:,}."
            )
    culprits = sorted(behind - ahead - excused if lines else _not_waiting(queues, excused))
    return Deadlock(culprits if 2 * len(culprits) <= len(queues) else [], lines[:_MAX_DESCRIBED])


def _call(pending: Pending) -> str:
    same_sizes = pending.tensors and pending.operation in _SAME_SIZES
    return f"{pending.operation} of {pending.tensors}" if same_sizes else pending.operation


def _name(jam: _Jam, queues: dict[int, Queues]) -> str:
    rank, pending = next(iter(jam.inside.items()))
    return f"collective {pending.number:,} of {_group_name(pending.group, queues[rank])}"


def _group_name(key: str, queues: Queues) -> str:
    description = queues.groups.get(key, ("", 0))[0]
    return f"group {key.rpartition('@')[0]}" + (
        f" ({description})" if description not in ("", "undefined") else ""
    )


def _describe(jam: _Jam, queues: dict[int, Queues]) -> str:
    parts = [f"In it: {list_ranks(sorted(jam.inside))}."]
    parts += [f"Missing: {list_ranks(jam.missing)}."] if jam.missing else []
    parts += [f"Past it: {list_ranks(jam.passed)}."] if jam.passed else []
    parts += [f"Not heard from: {jam.unseen:,} of its ranks."] if jam.unseen > 0 else []
    return f"Stuck: {_call(next(iter(jam.inside.values())))}, {_name(jam, queues)}. {' '.join(parts)}"
