"""Writes the HTML report: one file that holds its data, its script and the charting library."""

from __future__ import annotations

import math
import os
import time
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from trackmerge.journal.attempt import Attempt, run_name
from trackmerge.model.findings import Finding
from trackmerge.report import packing
from trackmerge.report.account import words
from trackmerge.report.contents import RunContents
from trackmerge.report.findings import Told
from trackmerge.report.gaps import folded_notes, gaps
from trackmerge.report.inventory import COLOURS
from trackmerge.report.states import job_state, rank_states

FILE_NAME = "report.html"
_MAX_FINDINGS = 200
_SCRIPTS = (
    "uplot/uPlot.iife.min",
    "text",
    "data",
    "comparison",
    "lines",
    "heat",
    "tips",
    "input",
    "card",
    "head",
    "page",
)


def write(contents: RunContents, path: Path) -> None:
    """A reader of `path` sees the old report or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(render(contents), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def render(contents: RunContents) -> str:
    return page(describe(contents))


def page(description: str, version: str = "") -> str:
    """A page with a `version` asks its server for a newer one. Any other may make no request at all."""
    scripts = (*_SCRIPTS, "live") if version else _SCRIPTS
    return Template(_asset("report.html")).substitute(
        licence=_asset("uplot/LICENSE"),
        connect="'self'" if version else "'none'",
        style=_asset("uplot/uPlot.min.css") + _asset("report.css"),
        script="\n".join(_asset(f"{name}.js") for name in scripts),
        data=description,
        version=version,
    )


def _asset(name: str) -> str:
    return (resources.files("trackmerge.report") / "page" / name).read_text(encoding="utf-8")


def describe(contents: RunContents) -> str:
    """The page's data. Names reach it as JSON only, and without "<" nothing in that can end its element."""
    return msgspec.json.encode(_facts(contents)).decode().replace("<", "\\u003c")


def started(contents: RunContents) -> float:
    """The page's times count from here. Other ranks may log while rank 0 is still opening the run."""
    first_value = float(contents.windows.summaries.windows["start"].min(initial=math.inf))
    found = (each.finding.time for each in contents.findings())
    return min([contents.attempts[0].started(time.time()), first_value, *found])


def _facts(contents: RunContents) -> dict[str, Any]:
    windows, metrics, attempts = contents.windows, contents.inventory.metrics(), contents.attempts
    findings, began = contents.findings(), started(contents)
    statuses = [attempt.status() for attempt in attempts]
    steps = [rank.step for rank in statuses[-1].ranks if rank.step is not None]
    starts_again = any(rank.counts_from_zero for status in statuses[1:] for rank in status.ranks)
    return {
        "name": run_name(attempts),
        "run": attempts[-1].folder.parent.name,
        "attempts": [attempt.folder.name for attempt in attempts],
        "beginnings": packing.beginnings(windows, len(attempts), began),
        "state": job_state(attempts[-1], _findings_of(findings, len(attempts) - 1)),
        "step": max(steps, default=None),
        "started": began,
        "written": time.time(),
        "ranks": _ranks(attempts, findings),
        "findings": [
            {**msgspec.to_builtins(finding), "ranks": finding.ranks, "attempt": attempt, "decisive": decisive}
            for finding, attempt, decisive in findings[:_MAX_FINDINGS]
        ],
        "notes": _notes(contents, sum(key not in windows.numbers for m in metrics for key in m.keys)),
        "account": _account(contents),
        "colours": COLOURS,
        **packing.packed(packing.curves_of(metrics, windows), began, steps_continue=not starts_again),
    }


def _findings_of(findings: list[Told], attempt: int) -> list[Finding]:
    return [each.finding for each in findings if each.attempt == attempt]


def _account(contents: RunContents) -> dict[str, Any] | None:
    account = contents.account()
    if not account.seconds["wall"]:
        return None
    lines = [*words.figures(account), *account.notes]
    return {
        "sentence": words.sentence(account),
        "parts": words.rows(account),
        "functions": words.functions(account),
        "lines": lines,
    }


def _ranks(attempts: list[Attempt], findings: list[Told]) -> list[dict[str, Any]]:
    """A row for each rank and each series of attempts that it spent in one place, and ended in one state."""
    rows: list[dict[str, Any]] = []
    latest: dict[tuple[object, ...], dict[str, Any]] = {}
    for number, attempt in enumerate(attempts):
        for status, state in rank_states(attempt, _findings_of(findings, number)):
            facts = {name: getattr(status, name) for name in ("rank", "node", "host", "gpu")} | {
                "state": state
            }
            row = latest.get(identity := tuple(facts.values()))
            if row is None or row["last"] != number - 1:
                rows.append(row := {**facts, "first": number})
            row["last"], row["step"], latest[identity] = number, status.step, row
    return sorted(rows, key=lambda row: (-row["last"], row["rank"]))


def _notes(contents: RunContents, left_out: int) -> list[str]:
    notes = gaps(contents.attempts) + folded_notes(contents.attempts)
    if left_out:
        notes.append(
            f"{left_out:,} more keys did not fit in this report. `trackmerge export` has the journal's values of them."
        )
    if (count := len(contents.findings())) > _MAX_FINDINGS:
        notes.append(f"These are the first {_MAX_FINDINGS} of {count:,} findings.")
    if contents.windows.without_detail:
        notes.append("The journal came near its size limit. From then on only the extreme ranks are known.")
    return notes
