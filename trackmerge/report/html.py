"""Writes the HTML report: one file that holds its data, its script and the charting library."""

from __future__ import annotations

import json
import math
import os
import time
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from trackmerge.journal.attempt import Attempt, run_name
from trackmerge.report.account import words
from trackmerge.report.contents import RunContents
from trackmerge.report.gaps import folded_notes, gaps
from trackmerge.report.inventory import COLOURS
from trackmerge.report.packing import packed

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
    # Names reach the page as JSON only, and without "<" nothing in it can end the script element.
    data = json.dumps(_describe(contents), separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("report.html")).substitute(
        licence=_asset("uplot/LICENSE"),
        style=_asset("uplot/uPlot.min.css") + _asset("report.css"),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
        data=data,
    )


def _asset(name: str) -> str:
    return (resources.files("trackmerge.report") / "page" / name).read_text(encoding="utf-8")


def _describe(contents: RunContents) -> dict[str, Any]:
    windows, metrics = contents.windows, contents.inventory.metrics()
    findings = contents.findings()
    # Other ranks may log while rank 0 is still opening the run.
    first_value = float(windows.summaries.windows["start"].min(initial=math.inf))
    started = min(
        [
            contents.attempts[0].started(time.time()),
            first_value,
            *(each.finding.time for each in findings),
        ]
    )
    return {
        "name": run_name(contents.attempts),
        "run": contents.attempts[-1].folder.parent.name,
        "attempts": [attempt.folder.name for attempt in contents.attempts],
        "started": started,
        "written": time.time(),
        "ranks": _ranks(contents.attempts),
        "findings": [
            {**msgspec.to_builtins(finding), "ranks": finding.ranks, "attempt": attempt, "decisive": decisive}
            for finding, attempt, decisive in findings[:_MAX_FINDINGS]
        ],
        "notes": _notes(contents, sum(key not in windows.numbers for m in metrics for key in m.keys)),
        "account": _account(contents),
        "colours": COLOURS,
        **packed(metrics, windows, started),
    }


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


def _ranks(attempts: list[Attempt]) -> list[dict[str, Any]]:
    """A row for each rank and each series of attempts that it spent in one place, and ended in one state."""
    rows: list[dict[str, Any]] = []
    latest: dict[tuple[object, ...], dict[str, Any]] = {}
    for number, attempt in enumerate(attempts):
        for status in attempt.status().ranks:
            facts = {name: getattr(status, name) for name in ("rank", "node", "host", "gpu", "state")}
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
