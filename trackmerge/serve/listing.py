"""The page that lists a folder's runs."""

from __future__ import annotations

import time
from html import escape
from pathlib import Path
from urllib.parse import quote

from trackmerge.journal.attempt import attempts, run_name
from trackmerge.journal.blocks import JournalError
from trackmerge.model.redaction import printable
from trackmerge.report.contents import RunContents
from trackmerge.report.states import job_state

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="{refresh}">
<title>trackmerge runs</title>
<link rel="icon" href="data:,">
<style>
body {{ margin: 16px; font: 14px/1.4 system-ui, sans-serif; color: #1c2430; overflow-wrap: anywhere; }}
th, td {{ padding: 4px 16px 4px 0; text-align: left; }}
</style>
<h1>Runs in {folder}</h1>
{body}
</html>
"""
_HEADINGS = "".join(f"<th>{name}</th>" for name in ("Run", "Started", "Ranks", "Attempts", "State"))


def link_to(run: Path) -> str:
    return f"runs/{quote(run.name, safe='')}/"


def page(folder: Path, runs: list[Path]) -> str:
    """The newest comes first. Without any, it soon looks again."""
    table = f"<table><tr>{_HEADINGS}</tr>{''.join(map(_row, reversed(runs)))}</table>"
    body = table if runs else "<p>There is no run yet. This page opens the first one that starts.</p>"
    return _PAGE.format(refresh=30 if runs else "1; url=./", folder=escape(printable(str(folder))), body=body)


def _row(run: Path) -> str:
    journal, contents = attempts(run), RunContents(windows=False)
    try:
        # Only the findings can tell a stalled job from a running one.
        list(contents.read([last] if (last := journal[-1]).running() else []))
        state: str = job_state(last, [each.finding for each in contents.findings()])
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(journal[0].manifest().started))
        cells = started, f"{last.world_size():,}", str(len(journal)), state
    except (JournalError, OSError, IndexError):
        cells = "", "", "", "cannot be read"
    link = f'<a href="{link_to(run)}">{escape(printable(run_name(journal) or run.name))}</a>'
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in (link, *cells))}</tr>"
