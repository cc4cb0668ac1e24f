"""What differs between two runs, the largest cause first."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from trackmerge.model.code import Code, Place
from trackmerge.model.redaction import printable
from trackmerge.model.words import duration
from trackmerge.report.account.whole import IN_STEPS, PARTS, Account
from trackmerge.report.account.words import CAUSES, number

_ONCE = ("startup", "downtime", "replayed")  # These do not grow with the number of steps.
_COMPUTE = ("forward", "backward", "optimizer")
_LEAST_SHARE = 0.02  # Of the wall time.
_LEAST_SECONDS = 0.2
_MAX_CAUSES = 5


class Difference(msgspec.Struct):
    """By how much a part is longer than it would be at the other run's pace."""

    part: str
    seconds: float
    ms_per_step: float | None


class Comparison(msgspec.Struct):
    """The `differences` are ordered by size, whatever their sign."""

    name: str
    text: str
    differences: list[Difference]
    code: list[Code]  # Their seconds are differences too.


def compare(run: Account, other: Account) -> Comparison:
    """Runs may differ in length, so what recurs is compared step for step."""
    scale = run.steps / other.steps if run.steps and other.steps else 1.0
    differences = []
    for part in PARTS:
        seconds = run.seconds[part] - other.seconds[part] * (1.0 if part in _ONCE else scale)
        recurs = part not in _ONCE and run.steps and other.steps
        differences.append(Difference(part, seconds, 1000 * seconds / run.steps if recurs else None))
    differences.sort(key=lambda each: -abs(each.seconds))
    code = _functions(run, other, scale)
    name = other.name
    if run.name == name:
        run = msgspec.structs.replace(run, name=f"this {name}")
        other = msgspec.structs.replace(other, name=f"the other {name}")
    text = "\n".join(map(printable, _lines(run, other, differences, code)))
    return Comparison(name, text, differences, code)


def _functions(run: Account, other: Account, scale: float) -> list[Code]:
    """A function may have moved within its file since the other run, so its line does not count."""
    places: dict[tuple[str, str, str], Place] = {}
    seconds: dict[tuple[str, str, str], float] = defaultdict(float)
    for account, factor in ((run, 1.0), (other, -scale)):
        for code in account.code:
            places.setdefault(key := (code.function, code.file, code.part), code.place)
            seconds[key] += factor * code.seconds
    changes = [Code(*places[key], key[2], amount) for key, amount in seconds.items()]
    return sorted(changes, key=lambda each: -abs(each.seconds))


def _lines(run: Account, other: Account, differences: list[Difference], code: list[Code]) -> list[str]:
    least = max(_LEAST_SHARE * max(run.seconds["wall"], other.seconds["wall"]), _LEAST_SECONDS)
    causes = [each for each in differences if abs(each.seconds) >= least][:_MAX_CAUSES]
    if causes:
        lines = [_lead(run, other, causes[0]) + _culprit(causes[0], code)]
        for cause in causes:
            lines.append(f"  {cause.part:<11}{_amount(cause)}")
            own = [each for each in code if each.part == cause.part and abs(each.seconds) >= least]
            lines += [f"    {each.place}: {_signed(each.seconds)}" for each in own[:_MAX_CAUSES]]
    else:
        lines = [f"No part of {run.name} differs from {other.name} by more than {duration(least)}."]
    facts = {"ranks": (run.ranks, other.ranks), "steps": (run.steps, other.steps)}
    lines += [
        f"It has {own:,} {what}, against {theirs:,}."
        for what, (own, theirs) in facts.items()
        if own != theirs
    ]
    for one, two in ((run, other), (other, run)):
        known = {(found.kind, *found.ranks) for found in two.findings}
        alone = [found for found in one.findings if (found.kind, *found.ranks) not in known]
        lines += [f"Only in {one.name}, {found.kind}: {found.text.splitlines()[0]}" for found in alone[:3]]
    if unlike := sorted(set(run.unseen) ^ set(other.unseen)):
        lines.append(
            f"Only one of the two has measured {' and '.join(unlike)}. In the other that time is elsewhere."
        )
    if run.timed != other.timed:
        lines.append("Only one of the two has timed steps, so their parts do not mean the same.")
    return lines


def _culprit(cause: Difference, code: list[Code]) -> str:
    main = next(
        (each for each in code if each.part == cause.part and each.seconds / cause.seconds > 0.5), None
    )
    return f" Most of that is in {main.place}." if main else ""


def _lead(run: Account, other: Account, cause: Difference) -> str:
    if cause.part not in (*IN_STEPS, "other") or cause.ms_per_step is None:
        more = "more" if cause.seconds > 0 else "less"
        return f"{run.name} spent {duration(abs(cause.seconds))} {more} on {CAUSES[cause.part]} than {other.name}."
    step = run.step_ms.get("step", 0.0) - other.step_ms.get("step", 0.0)
    what = "data" if cause.part == "data" else CAUSES[cause.part]
    if cause.part == "compute":
        changes = {name: run.step_ms.get(name, 0.0) - other.step_ms.get(name, 0.0) for name in _COMPUTE}
        phase = max(changes, key=lambda name: changes[name] * cause.seconds)
        what += f", most of all in {phase}" if changes[phase] * cause.seconds > 0 else ""
    pace = f"{run.name}'s steps are {number(abs(step))} ms {'slower' if step > 0 else 'faster'} than {other.name}'s"
    if step * cause.ms_per_step > 0 and abs(cause.ms_per_step) <= 1.05 * abs(step):
        return f"{pace}, of which {number(min(abs(cause.ms_per_step), abs(step)))} ms are {what}."
    return (
        f"{pace}, with {number(abs(cause.ms_per_step))} ms {'more' if cause.seconds > 0 else 'less'} {what}."
    )


def _amount(difference: Difference) -> str:
    sign = "+" if difference.seconds > 0 else "-"
    each = (
        "" if difference.ms_per_step is None else f" ({sign}{number(abs(difference.ms_per_step))} ms a step)"
    )
    return f"{_signed(difference.seconds)}{each}"


def _signed(seconds: float) -> str:
    return f"{'+' if seconds > 0 else '-'}{duration(abs(seconds))}"
