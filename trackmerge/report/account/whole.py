"""The account of a whole run, over all its attempts. It is also what `trackmerge summary --json` prints."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import msgspec

from trackmerge.journal.attempt import Attempt, Status, run_name
from trackmerge.journal.totals import PAUSES, Totals
from trackmerge.model import keys
from trackmerge.model.code import Code, Place, largest
from trackmerge.model.findings import Finding, Found
from trackmerge.model.rank_status import RankStatus
from trackmerge.report.account.cards import GpuUse, cards
from trackmerge.report.account.split import Split, split
from trackmerge.report.findings import Told

_BETWEEN_FRAMES = 0.8
_SAME_START = 0.2
_LEAST_CODE_SHARE = 0.002  # Of the wall time.
IN_STEPS = ("compute", "data", "waiting")
PARTS = ("startup", *IN_STEPS, "evaluation", "checkpoint", "downtime", "replayed", "other")


class Account(msgspec.Struct):
    """`seconds` are means over the ranks, and its parts add up to its `wall`."""

    seconds: dict[str, float]
    goodput: float
    findings: list[Found]
    code: list[Code] = []  # The functions that took the time outside compute, the largest first.
    name: str = ""
    outcome: str = ""
    ranks: int = 0
    attempts: int = 0
    steps: int = 0
    replayed_steps: int = 0
    timed: bool = False  # Hooks or a block time the steps.
    step_ms: dict[
        str, float
    ] = {}  # The mean step under `step`, its phases, and the `wait` that overlaps them.
    rates: dict[str, float] = {}
    peak_flops: float | None = None
    gpus: list[GpuUse] = []
    estimates: list[str] = []  # The parts that are not measured in every step.
    unseen: list[str] = []  # The parts that could not be measured. Their time lies in others.
    notes: list[str] = []
    last: float | None = None  # If the account is of only the run's latest part, its seconds.


class _Life(NamedTuple):
    """When an attempt began and ended, and how long its start took."""

    start: float
    end: float
    startup: float
    lag: float = 0.0  # By how much that mean exceeds the quickest rank's start.


def account(
    attempts: list[Attempt], totals: list[Totals], findings: list[Told], last: float | None = None
) -> Account:
    """Of the whole run, or of its `last` seconds."""
    statuses = [attempt.status() for attempt in attempts]
    lives: list[_Life | None] = []
    for attempt, status, own in zip(attempts, statuses, totals, strict=True):
        lives.append(_life(attempt, status, own, first=not any(lives)))
    began = min((life.start for life in lives if life), default=0.0)
    ended = max((life.end for life in lives if life), default=0.0)
    is_part = last is not None and ended - last > began
    since = ended - last if last is not None and is_part else -math.inf
    totals = [own.since(since) for own in totals] if is_part else totals
    splits = _splits(statuses, totals, [life is None or life.start + life.startup >= since for life in lives])
    seconds = _outside_steps([life for life in lives if life], since)
    for in_steps, life in zip(splits, lives, strict=True):
        for part, amount in in_steps.seconds.items() if life else ():
            seconds[part] += amount
    wall = ended - max(began, since)
    # Ranks that wait for another's pause before their first step have counted that as start-up.
    lag = min(sum(life.lag for life in lives if life and life.start >= since), seconds["startup"])
    for pause, amount in (pair for each in splits for pair in each.unplaced.items()):
        moved = min(amount, lag)
        seconds["startup"], lag = seconds["startup"] - moved, lag - moved
        seconds[pause] += min(amount, max(wall - sum(seconds.values()), 0))
    recent = [
        Found.of(finding, attempt + 1)
        for finding, attempt, _ in findings
        if finding.time >= since or _lasts(finding, statuses)
    ]
    found = Account(_balanced(seconds, wall), 0.0, recent)
    found.goodput = found.seconds["compute"] / (found.seconds["wall"] or 1)
    found.name, found.outcome = (
        run_name(attempts) or attempts[-1].folder.parent.name,
        outcome_of(attempts[-1]),
    )
    found.ranks = len(statuses[-1].ranks)
    # A framework's stages in one process have one start.
    starts = sorted(life.start for life in lives if life and life.end > since)
    found.attempts = lives.count(None) + sum(
        b - a > _SAME_START for a, b in itertools.pairwise([-math.inf, *starts])
    )
    found.peak_flops = max((rank.peak_flops for each in statuses for rank in each.ranks), default=0) or None
    _add_steps(found, splits)
    _add_limits(found, splits, statuses, totals)
    _add_code(found, splits, totals)
    _add_rates(found, totals)
    found.gpus = cards(totals, statuses)
    if is_part:
        found.last = last
        if earlier := len(findings) - len(recent):
            found.notes.append(
                f"The run has {earlier:,} earlier finding{'s' * (earlier > 1)}. See the summary without --last."
            )
    return found


def outcome_of(attempt: Attempt) -> str:
    return attempt.status().outcome or ("running" if attempt.running() else "stopped")


def _lasts(finding: Finding, statuses: list[Status]) -> bool:
    """Whether it was found earlier in the last attempt, and still holds."""
    began = min((rank.wrapped for rank in statuses[-1].ranks if rank.wrapped), default=math.inf)
    return finding.cost is not None and finding.until_step is None and finding.time >= began


def _outside_steps(lives: list[_Life], since: float) -> dict[str, float]:
    """The seconds of start-up and of downtime."""
    seconds: dict[str, float] = defaultdict(float)
    ended = None
    for start, end, startup, _ in lives:
        if ended is None or start >= ended:  # Otherwise it is the same process, in a framework's next stage.
            seconds["startup"] += min(max(start + startup - since, 0), startup)
            seconds["downtime"] += max(start - max(ended or start, since), 0)
        ended = max(end, ended or end)
    return seconds


def _splits(statuses: list[Status], totals: list[Totals], from_start: list[bool]) -> list[Split]:
    splits: list[Split] = []
    again: list[tuple[int, int]] = []
    for status, sums, whole in reversed(list(zip(statuses, totals, from_start, strict=True))):
        ranks = status.ranks
        flags = {"gap_is_data": not any(r.loader for r in ranks), "old": not any(r.wrapped for r in ranks)}
        own = split(sums, again, alone=len(ranks) < 2, from_start=whole, **flags)
        splits.insert(0, _with_last_steps(own, status, again))
        # Without logs every attempt counts its steps from 0, and a framework's test counts its batches.
        if any(rank.counts_from_zero for rank in ranks):
            again = []
        elif own.span and sums.first_logged and (own.timed or not sums.step_table()[1]["evaluation"].any()):
            first = own.span[0] if own.timed else min(own.span[0], sums.first_logged[1])
            again = [*again, (first, own.span[1])]
    return splits


def _with_last_steps(own: Split, status: Status, again: list[tuple[int, int]]) -> Split:
    """A rank holds a step's times until the next has ended, so one that is killed has done more than it has sent."""
    killed = any(rank.state != "closed" for rank in status.ranks)
    if not (killed and own.span and own.replayed_steps):
        return own
    reached = max([own.span[1] + 1, *(rank.step or 0 for rank in status.ranks)])
    more = max(min(reached, max(last for _, last in again)) - own.span[1], 0) + own.unsent
    own.seconds["replayed"] *= 1 + more / own.replayed_steps
    return own._replace(replayed_steps=own.replayed_steps + more)


def _end_of(rank: RankStatus) -> float:
    """A rank that was killed has lived on since its last frame, but not for longer than until the next was due."""
    return min(max(rank.died, rank.seen), rank.seen + _BETWEEN_FRAMES) if rank.state == "lost" else rank.seen


def _life(attempt: Attempt, status: Status, totals: Totals, *, first: bool) -> _Life | None:
    ranks = [rank for rank in status.ranks if rank.wrapped]
    if ranks:
        start = statistics.fmean(rank.wrapped for rank in ranks)
    else:
        start = min(attempt.started(math.inf) if first else math.inf, totals.first_time)
    end = max([totals.last_time, *(_end_of(rank) for rank in status.ranks)])
    if not start <= end:
        return None
    if startups := [rank.startup for rank in ranks if rank.startup is not None]:
        return _Life(start, end, mean := statistics.fmean(startups), mean - min(startups))
    if not totals.first_logged:
        return _Life(start, end, end - start)
    first_step = 0.0 if ranks else sum(totals.step_table()[1]["step"][:1])
    return _Life(start, end, max(totals.first_logged[0] - start - first_step, 0.0))


def _balanced(seconds: dict[str, float], wall: float) -> dict[str, float]:
    """Ranks begin and end at different times, so their means may slightly exceed the whole."""
    known = sum(seconds[part] for part in PARTS[:-1])
    scale = min(wall / known, 1.0) if known else 1.0
    parts = {part: float(seconds[part] * scale) for part in PARTS[:-1]}
    return {"wall": wall, **parts, "other": max(wall - sum(parts.values()), 0.0)}


def _add_steps(found: Account, splits: list[Split]) -> None:
    steps = sum(each.steps for each in splits)
    found.steps, found.replayed_steps = round(steps), round(sum(each.replayed_steps for each in splits))
    found.timed = any(each.timed for each in splits)
    if not steps:
        return
    names = next(each.phases for each in splits if each.phases)
    phases = {name: sum(each.phases.get(name, 0.0) for each in splits) for name in names}
    phases["wait"] = sum(each.seconds["waiting"] for each in splits)
    found.step_ms = {name: 1000 * seconds / steps for name, seconds in phases.items() if seconds}


def _add_limits(found: Account, splits: list[Split], statuses: list[Status], totals: list[Totals]) -> None:
    """Says which parts are estimates, and which could not be seen."""
    steps, sampled = sum(each.steps for each in splits), sum(each.sampled for each in splits)
    ranks = [rank for status in statuses for rank in status.ranks]
    is_hooked = any(rank.instrumented for rank in ranks)
    is_seen = {
        "data": any(rank.loader for rank in ranks),
        "waiting": found.ranks < 2 or bool(sampled),
        "evaluation": is_hooked,
        "checkpoint": is_hooked,
    }
    found.unseen = [part for part, seen in is_seen.items() if not (seen or found.seconds[part])]
    if not steps:
        return
    if any(rank.state == "lost" for rank in ranks):
        found.notes.append(
            "A rank died before it had sent the times of its last steps, so those lie in other."
        )
    if not found.timed:
        found.estimates = ["compute"]
        found.notes.append(
            "Steps are not timed, so compute is all the time between your logs that no block accounts for. "
            "Call tracker.instrument(model) to split it."
        )
        return
    if found.ranks > 1 and sampled < steps - 0.5:
        found.estimates = [part for part in ("compute", "waiting") if part not in found.unseen]
        if sampled:
            note = f"Waiting and compute are estimates: waiting was measured in {sampled:,.0f} of {steps:,.0f} steps."
        elif "waiting" in found.unseen:
            note = "Waiting for other ranks could not be measured, so compute includes it."
        else:
            note = "Waiting and compute are estimates: waiting was not measured, so the sync phase stands for it."
        found.notes.append(note)
    if "data" in found.unseen and is_hooked:
        found.notes.append('No DataLoader or timed("data") was seen, so any loading is part of other.')
    elif not is_seen["data"] and found.seconds["data"] and not any(own.has_host for own in totals):
        found.notes.append("No DataLoader was seen, so data is the whole gap before the model is called.")


def _add_code(found: Account, splits: list[Split], totals: list[Totals]) -> None:
    """What a function took in steps that were replayed is left out, as it is from the parts."""
    seconds: dict[tuple[Place, str], float] = defaultdict(float)
    for own, in_steps in zip(totals, splits, strict=True):
        kept = in_steps.steps / (in_steps.steps + in_steps.replayed_steps) if in_steps.replayed_steps else 1.0
        late = own.code.since(in_steps.replayed_from).totals()
        for number, amount in own.code.totals().items():
            code = own.functions[number]
            # The functions' seconds arrive with a lag, so their times give only a bound.
            replayed = 0.0 if code.part in PAUSES else min(amount * (1 - kept), max(late[number], 0))
            seconds[code.place, code.part] += amount - replayed
    seconds = {(place, part): min(amount, found.seconds[part]) for (place, part), amount in seconds.items()}
    found.code = [
        code for code in largest(seconds) if code.seconds >= _LEAST_CODE_SHARE * found.seconds["wall"]
    ]


def _add_rates(found: Account, totals: list[Totals]) -> None:
    if step := found.step_ms.get("step"):
        found.rates[keys.STEP_RATE] = 1000 / step
    # The amount, and its seconds.
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for own in totals:
        for label, amount in own.rates.totals().items():
            sums[own.rate_names[label // 2]][label % 2] += amount
    found.rates |= {name: amount / seconds for name, (amount, seconds) in sums.items() if seconds}


def headline(found: Account) -> dict[str, float]:
    """The figures that are stored with the run. Where steps are not timed they would be guesses."""
    if not (found.timed and found.steps and (wall := found.seconds["wall"])):
        return {}
    figures = {"goodput": found.goodput, "wall_seconds": wall, "step_ms": found.step_ms.get("step", 0.0)}
    seen = (part for part in ("data", "waiting") if part not in found.unseen)
    figures |= {f"{part}_percent": 100 * found.seconds[part] / wall for part in seen}
    if mfu := found.rates.get(keys.MFU_KEY.name):
        figures["mfu_percent"] = mfu
    return {keys.ASIDE + name: value for name, value in figures.items()}
