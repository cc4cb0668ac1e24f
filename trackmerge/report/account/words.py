"""Puts an account into words."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Iterator

from trackmerge.model import keys
from trackmerge.model.code import Code
from trackmerge.model.redaction import printable
from trackmerge.model.words import duration
from trackmerge.report.account.cards import GpuUse
from trackmerge.report.account.whole import PARTS, Account

CAUSES = {
    "startup": "starting up",
    "compute": "compute",
    "data": "waiting for data",
    "waiting": "waiting for other ranks",
    "evaluation": "evaluation",
    "checkpoint": "saving checkpoints",
    "downtime": "downtime between attempts",
    "replayed": "steps that were replayed after a restart",
    "other": "time outside the timed phases",
}
_BAR = 30
_MAX_CARDS, _MAX_FINDINGS, _MAX_FUNCTIONS = 8, 6, 6
_LEAST_FUNCTION = 0.01  # Of the wall time.
_SMALL_LOSS = 0.1  # Likewise.
_WIDTH = 110


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def sentence(account: Account) -> str:
    """On the largest loss, or that there is none to speak of."""
    seconds, wall = account.seconds, account.seconds["wall"]
    if not wall:
        return "Nothing has been logged yet."
    part = max((part for part in PARTS if part != "compute"), key=seconds.__getitem__)
    whole = f"the run's {'last ' * bool(account.last)}{duration(wall)}"
    if account.steps and seconds[part] < _SMALL_LOSS * wall and account.goodput > 1 - 2 * _SMALL_LOSS:
        is_well = not account.findings and account.outcome in ("running", "finished")
        verdict = "The job is healthy" if is_well else "Little time was lost"
        return f"{verdict}: {account.goodput:.0%} of {whole} went to compute."
    share = seconds[part] / wall
    code = next((each for each in account.code if each.part == part), None)
    where = (
        f", most of it in {code.place}"
        if code and part == "other" and code.seconds > seconds[part] / 2
        else ""
    )
    has_hung = any(each.kind == "stall" and each.until_step is None for each in account.findings)
    cause = CAUSES[part] + ", which includes a hang" * (has_hung and part == "other")
    return f"The largest loss is {cause}: {duration(seconds[part])} of {whole} ({share:.0%}){where}."


def rows(account: Account) -> list[tuple[str, str, float]]:
    """Each part's name, its time in words, and its share. An estimate has a ≈."""
    wall = account.seconds["wall"] or 1
    return [
        (
            part,
            "not seen"
            if part in account.unseen
            else "≈ " * (part in account.estimates) + duration(account.seconds[part]),
            account.seconds[part] / wall,
        )
        for part in PARTS
    ]


def functions(account: Account) -> list[str]:
    """A line for each function that took a noticeable share of the run."""
    shown = [code for code in account.code if code.seconds >= _LEAST_FUNCTION * account.seconds["wall"]]
    return [_function(account, code) for code in shown[:_MAX_FUNCTIONS]]


def _function(account: Account, code: Code) -> str:
    recurs = account.steps and code.part in ("data", "other")
    each = f", {number(1000 * code.seconds / account.steps)} ms a step on average" if recurs else ""
    return f"{code.place}: {duration(code.seconds)} of {code.part}{each}"


def figures(account: Account) -> Iterator[str]:
    """The lines on goodput, the step, the rates and the GPUs."""
    replayed = f", and {account.replayed_steps:,} steps replayed" if account.replayed_steps else ""
    goodput = f"Goodput: {account.goodput:.0%}, with {account.steps:,} steps{replayed}."
    yield goodput if account.steps else "No steps were seen, so the goodput is not known."
    if phases := dict(account.step_ms):
        step, wait = phases.pop("step", 0.0), phases.pop("wait", 0.0)
        listed = ", ".join(f"{name} {number(value)}" for name, value in phases.items())
        overlap = f" Waiting within those: {number(wait)} ms." if wait else ""
        yield f"Mean step: {number(step)} ms{f' ({listed})' if listed else ''}.{overlap}"
    rates = dict(account.rates)
    mfu = rates.pop(keys.MFU_KEY.name, None)
    if rates:
        units = (name.removeprefix("rate/").removesuffix("_per_second") for name in rates)
        yield f"Each second: {', '.join(f'{number(v)} {u}' for u, v in zip(units, rates.values(), strict=True))}."
    if mfu and account.peak_flops:
        yield f"MFU: {mfu:.1f}% of a peak of {number(account.peak_flops / 1e12)} TFLOP/s."
    yield from _cards(account.gpus)


def _cards(cards: list[GpuUse]) -> Iterator[str]:
    shown = cards
    if len(cards) > _MAX_CARDS:
        ordered = sorted(cards, key=lambda card: card.utilization_percent or 0)
        shown = [*ordered[:3], ordered[-1]]
    for card in shown:
        yield f"GPU of {card.name.replace('_', ' ')}: {_readings(card)}."
    if len(cards) > 1:
        busy, memory, energy = (
            [value for card in cards if (value := getattr(card, name)) is not None]
            for name in ("utilization_percent", "peak_memory_gib", "energy_kwh")
        )
        whole = GpuUse(
            "", statistics.fmean(busy) if busy else None, max(memory, default=None), sum(energy) or None
        )
        which = "" if shown is cards else " Above are the three least busy, and the busiest."
        yield f"All {len(cards):,} GPUs: {_readings(whole)}.{which}"


def _readings(card: GpuUse) -> str:
    forms = (
        (card.utilization_percent, "{}% busy"),
        (card.peak_memory_gib, "{} GiB at the peak"),
        (card.energy_kwh, "{} kWh"),
    )
    return ", ".join(form.format(number(value)) for value, form in forms if value is not None)


def screen(account: Account) -> str:
    facts = [account.name, f"{account.ranks:,} rank{'s' * (account.ranks != 1)}", account.outcome]
    facts += [f"{account.attempts} attempts"] if account.attempts > 1 else []
    lines = [sentence(account), "", " · ".join(facts)]
    lines += [
        f"  {part:<11}{words:>16}"
        + f" {share:>4.0%}  {'█' * round(share * _BAR)}".rstrip() * (part not in account.unseen)
        for part, words, share in rows(account)
    ]
    lines += [f"  {'wall':<11}{duration(account.seconds['wall']):>16}", ""]
    if named := functions(account):
        lines += ["Outside compute, the mean rank's time went to:", *(f"  {line}" for line in named), ""]
    lines += [*figures(account), *account.notes]
    lines += ["", "Findings:" if account.findings else f"No findings{' in this part' * bool(account.last)}."]
    for found in account.findings[:_MAX_FINDINGS]:
        first = printable(found.text.partition("\n")[0])
        during = f", in attempt {found.attempt}" * (account.attempts > 1)
        lines += textwrap.wrap(
            f"{found.kind}{during}: {first}", _WIDTH, initial_indent="  ", subsequent_indent="    "
        )
    if len(account.findings) > _MAX_FINDINGS or any("\n" in found.text for found in account.findings):
        lines.append("  The report and --json have all findings, with their stacks.")
    return "\n".join(map(printable, lines))
