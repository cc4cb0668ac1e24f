"""Puts a run's findings in the order in which a person needs them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from trackmerge.model.findings import Finding, latest
from trackmerge.model.words import list_ranks

_TOGETHER = 15.0  # Ranks that are lost within so many seconds of the first have fallen with it.
_LEADS = {"resumed": ("stall",), "aftermath": ("crash", "lost", "stall")}
_LOSSES = ("lost", "cut_off")


class Told(NamedTuple):
    """A finding with all that followed from it."""

    finding: Finding
    attempt: int
    is_decisive: bool  # It has ended its attempt, or holds it up now.


def arrange(attempts: Iterable[tuple[list[Finding], str]]) -> list[Told]:
    """From each attempt's findings and outcome. What ended or holds the last one comes first, and then what lasts."""
    told = [
        Told(finding, number, _is_decisive(finding))
        for number, (findings, outcome) in enumerate(attempts)
        for finding in _joined(latest(findings), outcome)
    ]
    return sorted(
        told, key=lambda each: (-each.attempt, not each.is_decisive, each.finding.until_step is not None)
    )


def _is_decisive(finding: Finding) -> bool:
    return finding.kind in ("crash", "lost") or finding.is_lasting_stall


def _joined(findings: list[Finding], outcome: str) -> list[Finding]:
    joined: list[Finding] = []
    for finding in findings:
        leads = (finding.kind,) if finding.kind in _LOSSES else _LEADS.get(finding.kind, ())
        place = next((n for n in reversed(range(len(joined))) if joined[n].kind in leads), None)
        lead = None if place is None else joined[place]
        if (
            place is None
            or lead is None
            or (finding.kind in _LOSSES and finding.time - lead.time > _TOGETHER)
        ):
            is_told = finding.text and not finding.is_withdrawn and finding.kind not in _LEADS
            joined += [finding] if is_told else []
        elif finding.kind in _LOSSES:
            joined[place] = replace(lead, others=(*lead.others, *finding.ranks))
        elif finding.kind == "resumed":  # Some readers show only the first line.
            first, *rest = lead.text.split("\n")
            text = "\n".join([f"{first} {finding.text.capitalize()}", *rest])
            joined[place] = replace(lead, text=text, until_step=lead.step or 0)
        else:
            joined[place] = replace(lead, text=f"{lead.text}\nLater, {finding.text}")
    return [_completed(finding, outcome) for finding in joined]


def _completed(finding: Finding, outcome: str) -> Finding:
    first, *rest = finding.text.split("\n")
    if finding.kind in _LOSSES and finding.others:
        first += f" With it went {list_ranks(sorted(finding.others))}."
    elif finding.is_lasting_stall and outcome in ("killed", "failed"):
        first += " The job was killed while hung." if outcome == "killed" else " The job ended while hung."
    elif finding.is_lasting_stall and outcome == "finished":
        return replace(finding, until_step=finding.step or 0)
    return replace(finding, text="\n".join([first, *rest]))
