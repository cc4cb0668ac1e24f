"""Names the ranks that hold their peers up, step after step, and says when they no longer do.

Whole steps say nothing, because ranks that wait for each other all take equally long. So it compares their work.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.throttling import Throttling
from trackmerge.diagnosis.work import Peers, Work, blame_collector, by_function, phase_of, place_of
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.records import Table
from trackmerge.model.words import list_ranks

_LEAST_SHARE = 0.08  # Of a step.
_LEAST_MS = 2.0
_LATE_STEPS = 0.8
_COMPARED = 16  # So many peers show what is usual for a function.
# What a rank must have cost the job in all, in milliseconds, to be named, and to stay named once it has recovered.
_WORTH_SAYING, _WORTH_KEEPING = 250.0, 600.0
_JUMP = 1.5  # If the cost grows by this factor, the finding is of the new level.
_RECOVERED_STEPS = 12


class _Verdict(NamedTuple):
    """Ranks are columns of the peers' tables, and times are milliseconds a step."""

    slow: list[int]  # The costliest comes first.
    usual: Table  # Marks the others.
    cost: float
    step_time: float


@dataclass
class _Spell:
    """The steps in which some ranks are slow."""

    finding: Finding
    cost: float
    total: float  # The milliseconds that it has cost so far.
    counted: int  # The number of the last step in that total.
    last_late: int
    is_told: bool = False


class Stragglers:
    """A rank that is slow again later continues its finding."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._throttling = Throttling()
        self._spells: dict[tuple[object, ...], _Spell] = {}  # By the group of peers.

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.points is not None and len(evidence.points.shares):
            self._throttling.observe(evidence.points)
        if (work := evidence.work) is None:
            return []
        findings = []
        for peers in work.groups:
            group = peers.stage, self._roster.ranks[peers.ranks[0]].heartbeat.model
            verdict = _judge(peers) if len(peers.ranks) > 1 else None
            if (spell := self._spells.get(group)) and _is_over(spell, work, peers, verdict):
                del self._spells[group]
                findings += [self._ended(spell)] * spell.is_told
            if verdict:
                spell = self._spells[group] = self._follow(
                    self._spells.get(group), work, peers, verdict, evidence.wall
                )
                spell.is_told |= spell.total >= _WORTH_SAYING
                findings += [spell.finding] * spell.is_told
        return findings

    def _follow(
        self, spell: _Spell | None, work: Work, peers: Peers, verdict: _Verdict, wall: float
    ) -> _Spell:
        excess, ranks = (
            _excess(peers.work, verdict.slow[0], verdict.usual),
            [peers.ranks[n] for n in verdict.slow],
        )
        since = spell.finding.since_step if spell else None
        if spell is None or verdict.cost >= _JUMP * spell.cost:
            since = work.steps[_first_of_level(excess, (verdict.cost + (spell.cost if spell else 0.0)) / 2)]
        part, text = self._explain(peers, verdict, since)
        title = f"{list_ranks(ranks).capitalize()} {'are' if ranks[1:] else 'is'} slow"
        first = spell.finding if spell else None
        finding = Finding(
            "straggler",
            ranks[0],
            first.time if first else wall,
            work.step,
            title,
            text,
            tuple(ranks[1:]),
            verdict.cost / verdict.step_time,
            phase_of(part),
            since,
            subject=first.subject if first else f"straggler {ranks[0]}",
        )
        spell = spell or _Spell(finding, verdict.cost, 0.0, -1, work.steps[-1])
        spell.total += verdict.cost * sum(number > spell.counted for number in work.numbers)
        spell.finding, spell.cost, spell.counted = finding, verdict.cost, work.numbers[-1]
        spell.last_late = work.steps[int(np.flatnonzero(excess > verdict.cost / 2)[-1])]
        return spell

    def _ended(self, spell: _Spell) -> Finding:
        finding, until = spell.finding, spell.last_late
        who = list_ranks(finding.ranks)
        was = f"{who} {'were' if finding.others else 'was'} slow from step {finding.since_step} until step {until}"
        where = f", most of all in {finding.phase}" if finding.phase else ""
        text = f"{was}{where}. That cost the job {spell.cost:,.0f} ms a step ({finding.cost:.0%}) then, and is over."
        is_nothing = spell.total < _WORTH_KEEPING
        return replace(finding, title=was.capitalize(), text=text, until_step=until, is_withdrawn=is_nothing)

    def _explain(self, peers: Peers, verdict: _Verdict, since: int | None) -> tuple[str, str]:
        """The part of the step that is most to blame, if any is, and the text."""
        suspect, usual, cost = verdict.slow[0], verdict.usual, verdict.cost
        status = self._roster.ranks[peers.ranks[suspect]].status
        extras = {
            name: float(np.median(_excess(times, suspect, usual))) for name, times in peers.parts.items()
        }
        part = max(extras, key=extras.__getitem__)
        what, times, extra = place_of(part), peers.parts[part], extras[part]
        if extra < cost / 3:
            part, what, times, extra = "", "own work", peers.work, cost
        own = float(np.median(times[:, suspect]))
        sentences = [
            f"rank {status.rank} on {status.host}{f' ({status.gpu})' if status.gpu else ''} is slow: its {what} "
            f"takes {own:,.0f} ms a step, against {max(own - extra, 0):,.0f} ms on the other ranks, since step "
            f"{since}.",
            f"That costs the job {cost:,.0f} ms of each {verdict.step_time:,.0f} ms step "
            f"({cost / verdict.step_time:.0%}).",
            _blame_function(peers, verdict),
            blame_collector(cost, float(np.median(_excess(peers.collecting, suspect, usual)))),
            self._throttling.describe(status.rank, peers.ranks),
        ]
        if others := verdict.slow[1:]:
            most = float(np.median(_excess(peers.work, others[0], usual)))
            also = list_ranks([peers.ranks[column] for column in others])
            sentences.append(f"Also slow, by {'up to ' * (len(others) > 1)}{most:,.0f} ms: {also}.")
        return part, " ".join(filter(None, sentences))


def _judge(peers: Peers) -> _Verdict | None:
    levels = np.median(peers.work, axis=0)
    suspect = int(levels.argmax())
    step_time = float(np.median(peers.length[:, suspect]))
    least = max(_LEAST_SHARE * step_time, _LEAST_MS)
    beyond = levels - np.median(np.delete(levels, suspect))
    usual = beyond < least
    if usual[suspect] or (2 * usual.sum() <= len(levels) and len(levels) > 2):
        return None
    excess = _excess(peers.work, suspect, usual)
    cost = float(np.median(excess))
    late = excess > max(cost / 4, least / 2)
    if cost < least or late.mean() < _LATE_STEPS or late[-3:].sum() < 2:
        return None
    # Where nobody waits for it, a rank with more work holds no one up.
    if -np.median(_excess(peers.length - peers.work, suspect, usual)) < cost / 2:
        return None
    # The rest must agree, or there is no telling what is usual.
    if np.count_nonzero(beyond <= -max(cost / 4, least)) > (len(levels) - 1) // 8:
        return None
    typical = np.median(peers.work[:, usual], axis=1, keepdims=True)
    is_slow = ~usual & ((peers.work - typical > least / 2).mean(axis=0) >= _LATE_STEPS)
    others = [column for column in np.argsort(-levels).tolist() if is_slow[column] and column != suspect]
    return _Verdict([suspect, *others], usual, cost, step_time)


def _is_over(spell: _Spell, work: Work, peers: Peers, verdict: _Verdict | None) -> bool:
    """It also notes the last step in which the spell's rank was late."""
    if verdict and not {peers.ranks[column] for column in verdict.slow}.isdisjoint(spell.finding.ranks):
        return False
    if spell.finding.rank not in peers.ranks or len(peers.ranks) < 2:
        return False
    usual = ~np.isin(peers.ranks, spell.finding.ranks)
    late = _excess(peers.work, peers.ranks.index(spell.finding.rank), usual) > spell.cost / 2
    for index in np.flatnonzero(late[1:] & late[:-1])[-1:].tolist():  # A single late step is noise.
        spell.last_late = max(spell.last_late, work.steps[index + 1])
    return verdict is not None or bool(late[-_RECOVERED_STEPS:].mean() <= 1 - _LATE_STEPS)


def _first_of_level(excess: Table, threshold: float) -> int:
    """Where the steps change from being mostly below the threshold to being mostly above it."""
    return int(np.argmin(np.append(0, np.cumsum(np.where(excess > threshold, 1, -1)))[:-1]))


def _excess(times: Table, suspect: int, usual: Table) -> Table:
    """For each step, how far the suspect is above the median of the usual ranks."""
    excess: Table = times[:, suspect] - np.median(times[:, usual], axis=1)
    return excess


def _blame_function(peers: Peers, verdict: _Verdict) -> str:
    """A sentence, if one function makes up a third of the cost."""
    others = [by_function(peers.code[column]) for column in np.flatnonzero(verdict.usual)[:_COMPARED]]
    extras = {
        place: own - float(np.median([other.get(place, 0.0) for other in others]))
        for place, own in by_function(peers.code[verdict.slow[0]]).items()
    }
    place = max(extras, key=extras.__getitem__, default=None)
    return f"The extra time is in {place}." if place and extras[place] >= verdict.cost / 3 else ""
