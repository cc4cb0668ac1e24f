"""The account of a whole run, over all its attempts. It is also what `trackmerge summary --json` prints."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict

import msgspec

from trackmerge.journal.attempt import Attempt, Status, run_name
from trackmerge.journal.blocks import JournalError
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.records import Finding, Key, RankStatus, Scope
from trackmerge.report.account.ledger import MEMORY, POWER, UTILIZATION, Ledger
from trackmerge.report.account.split import Split, split

_BETWEEN_FRAMES = 0.8
USEFUL = ("compute", "data", "waiting")
PARTS = ("startup", *USEFUL, "evaluation", "checkpoint", "downtime", "replayed", "other")


class Found(msgspec.Struct):
    """A finding, as programs read it."""

    kind: str
    ranks: list[int]
    cost: float | None
    text: str


class Card(msgspec.Struct):
    """One GPU over the whole run. None marks what was not read."""

    name: str
    utilization_percent: float | None
    peak_memory_gib: float | None
    energy_kwh: float | None


class Account(msgspec.Struct):
    """`seconds` are means over the ranks, and its parts add up to its `wall`."""

    seconds: dict[str, float]
    goodput: float
    findings: list[Found]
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
    gpus: list[Card] = []
    estimates: list[str] = []  # The parts that are not measured in every step.
    notes: list[str] = []


def ledger_for(attempt: Attempt) -> Ledger:
    try:
        return Ledger(attempt.manifest().config)
    except JournalError:  # The hub could not write it.
        return Ledger(Config())


def account(attempts: list[Attempt], ledgers: list[Ledger], findings: list[Finding]) -> Account:
    statuses = [attempt.status() for attempt in attempts]
    splits = _splits(statuses, ledgers)
    seconds: dict[str, float] = defaultdict(float)
    began = ended = None
    for attempt, status, ledger, own in zip(attempts, statuses, ledgers, splits, strict=True):
        if (life := _life(attempt, status, ledger, first=began is None)) is None:
            continue
        start, end, startup = life
        began = start if began is None else began
        if ended is None or start >= ended:  # Otherwise it is the same process, in a framework's next stage.
            seconds["startup"] += startup
            seconds["downtime"] += start - (ended or start)
        for part, amount in own.seconds.items():
            seconds[part] += amount
        ended = max(end, ended or end)
    found = Account(_balanced(seconds, (ended or 0.0) - (began or 0.0)), 0.0, _found(findings))
    found.goodput = sum(found.seconds[part] for part in USEFUL) / (found.seconds["wall"] or 1)
    found.name, found.outcome = (
        run_name(attempts) or attempts[-1].folder.parent.name,
        outcome_of(attempts[-1]),
    )
    found.ranks, found.attempts = len(statuses[-1].ranks), len(attempts)
    found.peak_flops = max((rank.peak_flops for each in statuses for rank in each.ranks), default=0) or None
    _add_steps(found, splits, statuses)
    _add_rates(found, ledgers)
    found.gpus = _cards(ledgers)
    return found


def outcome_of(attempt: Attempt) -> str:
    return attempt.status().outcome or ("running" if attempt.running() else "stopped")


def _splits(statuses: list[Status], ledgers: list[Ledger]) -> list[Split]:
    splits: list[Split] = []
    again: list[tuple[int, int]] = []
    for status, ledger in zip(reversed(statuses), reversed(ledgers), strict=True):
        ranks = status.ranks
        flags = {"gap_is_data": not any(r.loader for r in ranks), "old": not any(r.wrapped for r in ranks)}
        own = split(ledger.steps, again, alone=len(ranks) < 2, **flags)
        splits.insert(0, _with_last_steps(own, status, again))
        # Without logs every attempt counts its steps from 0, and a framework's test counts its batches.
        if (
            own.span
            and ledger.first_logged
            and (own.timed or not ledger.steps.table()[1]["evaluation"].any())
        ):
            first = own.span[0] if own.timed else min(own.span[0], ledger.first_logged[1])
            again = [*again, (first, own.span[1])]
    return splits


def _with_last_steps(own: Split, status: Status, again: list[tuple[int, int]]) -> Split:
    """A rank holds a step's times until the next has ended, so one that is killed has done more than it has sent."""
    killed = any(rank.state != "closed" for rank in status.ranks)
    if not (killed and own.span and own.replayed_steps):
        return own
    reached = max([own.span[1] + 1, *(rank.step or 0 for rank in status.ranks)])
    more = max(min(reached, max(last for _, last in again)) - own.span[1], 0)
    own.seconds["replayed"] *= 1 + more / own.replayed_steps
    own.seconds["replayed"] += _end_of(status.ranks[0]) - status.ranks[0].seen
    return own._replace(replayed_steps=own.replayed_steps + more)


def _end_of(rank: RankStatus) -> float:
    """A rank that was killed has lived on since its last frame, but not for longer than until the next was due."""
    return min(max(rank.died, rank.seen), rank.seen + _BETWEEN_FRAMES) if rank.state == "lost" else rank.seen


def _life(
    attempt: Attempt, status: Status, ledger: Ledger, *, first: bool
) -> tuple[float, float, float] | None:
    """When an attempt began and ended, and how long its start took."""
    ranks = [rank for rank in status.ranks if rank.wrapped]
    if ranks:
        start = statistics.fmean(rank.wrapped for rank in ranks)
    else:
        start = min(attempt.started(math.inf) if first else math.inf, ledger.first_time)
    end = max([ledger.last_time, *(_end_of(rank) for rank in status.ranks)])
    if not start <= end:
        return None
    if startups := [rank.startup for rank in ranks if rank.startup is not None]:
        return start, end, statistics.fmean(startups)
    first_step = 0.0 if ranks else sum(ledger.steps.table()[1]["step"][:1])
    return (
        start,
        end,
        max(ledger.first_logged[0] - start - first_step, 0.0) if ledger.first_logged else end - start,
    )


def _balanced(seconds: dict[str, float], wall: float) -> dict[str, float]:
    """Ranks begin and end at different times, so their means may slightly exceed the whole."""
    known = sum(seconds[part] for part in PARTS[:-1])
    scale = min(wall / known, 1.0) if known else 1.0
    parts = {part: float(seconds[part] * scale) for part in PARTS[:-1]}
    return {"wall": wall, **parts, "other": max(wall - sum(parts.values()), 0.0)}


def _found(findings: list[Finding]) -> list[Found]:
    """What only follows up on a finding is added to that one's text."""
    found: list[Found] = []
    for finding in findings:
        leads = {"resumed": ("stall",), "aftermath": ("crash", "lost")}.get(finding.kind)
        if leads is None:
            kind = "lost" if finding.kind == "cut_off" else finding.kind
            found.append(Found(kind, sorted(finding.ranks), finding.cost, finding.text))
        elif lead := next((each for each in reversed(found) if each.kind in leads), None):
            lead.text += f"\nLater, {finding.text}"
    return found


def _add_steps(found: Account, splits: list[Split], statuses: list[Status]) -> None:
    steps, sampled = sum(each.steps for each in splits), sum(each.sampled for each in splits)
    found.steps, found.replayed_steps = round(steps), round(sum(each.replayed_steps for each in splits))
    found.timed = any(each.timed for each in splits)
    if not steps:
        return
    names = next(each.phases for each in splits if each.phases)
    phases = {name: sum(each.phases.get(name, 0.0) for each in splits) for name in names}
    phases["wait"] = sum(each.seconds["waiting"] for each in splits)
    found.step_ms = {name: 1000 * seconds / steps for name, seconds in phases.items() if seconds}
    if not found.timed:
        found.estimates = ["compute"]
        found.notes.append(
            "Steps are not timed, so compute is all the time between your logs that no block accounts for. "
            "Call tracker.instrument(model) to split it."
        )
        return
    if found.ranks > 1 and sampled < steps - 0.5:
        found.estimates = ["compute", "waiting"]
        found.notes.append(
            f"Waiting and compute are estimates: waiting was measured in {sampled:,.0f} of {steps:,.0f} steps."
            if sampled
            else "Waiting and compute are estimates: waiting was not measured, so the sync phase stands for it."
        )
    if phases["data"] and not any(rank.loader for status in statuses for rank in status.ranks):
        found.notes.append("No DataLoader was seen, so data is the whole gap before the model is called.")


def _add_rates(found: Account, ledgers: list[Ledger]) -> None:
    """A harmonic mean weighs each step by its time."""
    if step := found.step_ms.get("step"):
        found.rates[keys.STEP_RATE] = 1000 / step
    for name in dict.fromkeys(name for ledger in ledgers for name in ledger.rates):
        count, inverses = map(
            sum, zip(*(each.rates[name] for each in ledgers if name in each.rates), strict=True)
        )
        if inverses:
            found.rates[name] = count / inverses


def _cards(ledgers: list[Ledger]) -> list[Card]:
    sums: dict[int, dict[str, list[float]]] = {}
    for ledger in ledgers:
        for name, stat in ledger.cards.items():
            for member, new in stat.by_member().items():
                old = sums.setdefault(member, {}).get(name, [0.0] * 4)
                sums[member][name] = [old[0] + new[0], old[1] + new[1], max(old[2], new[2]), old[3] + new[3]]
    return [
        Card(
            keys.member_label(Key(POWER, Scope.RANK_SAMPLE), member),
            own[UTILIZATION][1] / own[UTILIZATION][0] if UTILIZATION in own else None,
            max((own[name][2] for name in MEMORY if name in own), default=None),
            own[POWER][3] / 3.6e6 if POWER in own else None,
        )
        for member, own in sums.items()
    ]


def headline(found: Account) -> dict[str, float]:
    """The figures that are stored with the run. Where steps are not timed they would be guesses."""
    if not (found.timed and found.steps and (wall := found.seconds["wall"])):
        return {}
    figures = {"goodput": found.goodput, "wall_seconds": wall, "step_ms": found.step_ms.get("step", 0.0)}
    figures |= {f"{part}_percent": 100 * found.seconds[part] / wall for part in ("data", "waiting")}
    if mfu := found.rates.get(keys.MFU_KEY.name):
        figures["mfu_percent"] = mfu
    return {keys.ASIDE + name: value for name, value in figures.items()}
