"""From where each rank stands in its process groups, finds the ranks that the others are waiting for.

A rank that has an unfinished operation, or is blocked in one, *waits*. Any other is *free*: it is in its own code.
The free ranks that others need are the culprits. If all wait, then a card has stopped, or the ranks wait in a circle.

A rank that is still in collectives which its groups have finished has a stopped card. Of ranks in different
collectives the minority is named, and so of two ranks neither. Where torch keeps no record, the culprit is the rank
that has begun the fewest operations in its groups.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trackmerge.model.frames import Pending, Queues
from trackmerge.model.words import list_ranks

_SAME_SIZES = ("all_reduce", "broadcast")  # In others the members' tensors may differ.
_MAX_DESCRIBED = 4
_AWAITED, _ELSEWHERE = "the others wait for it", "it is in another collective than the rest"
_FREE = "it waits for no other rank"
_LAGGING = "its card has not finished collectives that the others have"
_UNSTARTED = (
    "its card has not reached the operation in which the others wait, so it is stuck in an earlier kernel"
)


class Deadlock(NamedTuple):
    """With no `culprits`, the `lines` still say what is stuck."""

    culprits: list[int]
    lines: list[str]
    charge: str = _AWAITED
    all_wait: bool = False  # Of the ranks that were heard.
    # The heard ranks cannot be waiting for one of their own cards, so it must be for a rank that was not heard.
    points_outside: bool = False


class _Jam(NamedTuple):
    """One collective that is the oldest unfinished one of its group on some rank."""

    inside: dict[int, Pending]
    missing: list[int]
    passed: list[int]
    unseen: int  # Members that say nothing.


def analyse(queues: dict[int, Queues], blocked: Collection[int], silent: int = 0) -> Deadlock:
    """The ranks in `blocked` wait in a call that may have left no record. `silent` further ones may be waiting."""
    members: dict[str, list[int]] = defaultdict(list)
    for rank, own in queues.items():
        for group in own.groups:
            members[group].append(rank)
    # A send or a receive does not say for whom it waits.
    exchanging = {*blocked, *(rank for rank, own in queues.items() if own.exchanging)}
    free = {rank for rank, own in queues.items() if not own.pending} - exchanging
    few_free = sorted(free) if 2 * len(free) <= len(queues) + silent else []
    if not all(own.recorded for own in queues.values()):
        return _by_counts(queues, members, free, few_free, silent)
    holders = {
        (each.channel, each.number): (rank, each) for rank, own in queues.items() for each in own.pending
    }
    jams = [_jam(pending, queues, members[pending.group], rank) for rank, pending in holders.values()]
    for jam in jams:
        if mismatch := _mismatch(jam, queues):
            return mismatch
    culprits, charge = sorted(free & {rank for jam in jams for rank in jam.missing}), _AWAITED
    if len(culprits) > 1 and len(culprits) == len(queues) + silent - 1:
        culprits = []  # All the others may be slow, or the one may be early.
    elif not culprits and few_free and (exchanging or silent):
        culprits, charge = few_free, _FREE
    elif not culprits:
        culprits, charge = _among_waiting(jams, queues)
    jams.sort(key=lambda jam: (set(culprits).isdisjoint(jam.missing), -len(jam.inside)))
    lines = [_describe(jam, queues) for jam in jams[:_MAX_DESCRIBED]]
    if exchanging:
        lines.append(
            f"Waiting in a send, a receive or another call of torch: {list_ranks(sorted(exchanging))}."
        )
    # Two members in one collective show how a healthy rank fares, since hardly both their cards have stopped.
    witnesses = [len(jam.inside) for jam in jams if jam.unseen]
    outside = all(own.started for own in queues.values()) or (
        min(witnesses, default=0) > 1 and not exchanging
    )
    return Deadlock(culprits, lines, charge, not free, outside)


def _among_waiting(jams: list[_Jam], queues: dict[int, Queues]) -> tuple[list[int], str]:
    if lagging := _lagging(jams, queues):
        return lagging, _LAGGING
    others = [rank for rank, own in queues.items() if not own.started]
    if len(others) == 1 < len(queues) and queues[others[0]].started is False:
        return others, _UNSTARTED
    if len(jams) == 2:
        few, many = sorted(jams, key=lambda jam: len(jam.inside))
        in_a_circle = set(few.missing) >= many.inside.keys() and set(many.missing) >= few.inside.keys()
        if in_a_circle and len(few.inside) < len(many.inside):
            return sorted(few.inside), _ELSEWHERE
    return [], _AWAITED


def _lagging(jams: list[_Jam], queues: dict[int, Queues]) -> list[int]:
    """The ranks that are still in collectives which the other members have finished.

    A broadcast can end for the others while one member waits elsewhere, and NCCL's counters can mislead in a group
    that also sends. So unless the collective is known as the rank's oldest, it must be behind in several groups: in
    two where most members have passed, or in four where half have.
    """
    evidence: dict[int, float] = defaultdict(float)
    for jam in jams:
        lead = len(jam.passed) - len(jam.inside)
        for rank, pending in jam.inside.items() if jam.passed and not jam.missing else ():
            own = queues[rank]
            is_oldest = pending.operation and pending is own.pending[0] and not own.exchanging
            evidence[rank] += 1 if is_oldest else 1 / 2 if lead > 0 else 1 / 4 if lead == 0 else 0
    return sorted(rank for rank, weight in evidence.items() if weight >= 1)


def _jam(stuck: Pending, queues: dict[int, Queues], members: list[int], holder: int) -> _Jam:
    jam = _Jam({}, [], [], queues[holder].groups.get(stuck.group, ("", 0))[1] - len(members))
    for rank in members:
        own = queues[rank]
        pending = next((each for each in own.pending if each.channel == stuck.channel), None)
        if pending and pending.number == stuck.number:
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


def _by_counts(
    queues: dict[int, Queues], members: dict[str, list[int]], free: set[int], few_free: list[int], silent: int
) -> Deadlock:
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
    culprits = sorted((behind - ahead) & free) if lines else few_free
    are_few = 2 * len(culprits) <= len(queues) + silent
    return Deadlock(culprits if are_few else [], lines[:_MAX_DESCRIBED], all_wait=not free - ahead)


def _call(pending: Pending) -> str:
    same_sizes = pending.tensors and pending.operation in _SAME_SIZES
    return f"{pending.operation} of {pending.tensors}" if same_sizes else pending.operation


def _name(jam: _Jam, queues: dict[int, Queues]) -> str:
    """A number from NCCL's counters may be that of a send, so it is not told."""
    rank, pending = next(iter(jam.inside.items()))
    which = f"collective {pending.number:,}" if pending.operation else "a collective"
    return f"{which} of {_group_name(pending.group, queues[rank])}"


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
    what = filter(None, [_call(next(iter(jam.inside.values()))), _name(jam, queues)])
    return f"Stuck: {', '.join(what)}. {' '.join(parts)}"
