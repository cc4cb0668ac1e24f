"""The latest state of each rank, as a table for the terminal."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from trackmerge.journal.attempt import Attempt
from trackmerge.journal.overview import Summariser
from trackmerge.journal.revisions import Revisions
from trackmerge.model import keys
from trackmerge.model.findings import Finding, latest
from trackmerge.model.rank_status import RankStatus
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Points, Scope
from trackmerge.model.redaction import printable
from trackmerge.report.findings import arrange
from trackmerge.report.states import job_state, rank_states

# A column appears once some rank has a value for it.
_STATS = {
    keys.STEP_RATE: ("steps/s", ".3g"),
    "gpu/utilization_percent": ("GPU %", ".0f"),
    "gpu/memory_used_gib": ("GPU GiB", ".1f"),
    "gpu/power_watts": ("W", ".0f"),
    "gpu/temperature_celsius": ("°C", ".0f"),
    "process/cpu_percent": ("CPU %", ".0f"),
    "process/memory_gib": ("RAM GiB", ".1f"),
}
_FINDINGS_SHOWN = 3
_BRIEF_LINES = 6


class RankTable:
    """Follows one attempt, and each time reads only what is new."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._findings: list[Finding] = []
        self._states: dict[int, str] = {}
        self._blamed: set[int] = set()
        self._findings_read: int | None = None
        self._points_read = 0
        self._revisions = Revisions()
        self._latest: dict[
            str, dict[int, dict[int, tuple[float, float]]]
        ] = {}  # By key, rank and GPU: time, value.

    def read_findings(self) -> Iterator[float]:
        """Without an overview the first call reads the whole journal. Yields the share that is done."""
        if self._findings_read is None:
            saved = Summariser.resume(self.attempt, self.attempt.config(), windows=False).overview
            self._note_findings(saved.findings)
            self._findings_read = saved.position
        progress = self.attempt.progress()
        for record in self.attempt.records(self._findings_read):
            self._note_findings(record.findings)
            self._findings_read = record.end
            yield progress(record.end)

    def render(self, height: int | None) -> Group:
        """With a `height`, the ranks that need attention come first if not all fit."""
        status, running = self.attempt.status(), self.attempt.running()
        for record in self.attempt.records(max(self._points_read, status.recent)):
            self._revisions.note(record.points)
            for points in self._revisions.resolve([record]):
                self._note(points)
            self._points_read = record.end
        findings = [each.finding for each in arrange([(self._findings, status.outcome or "")])]
        state: str = job_state(self.attempt, findings)
        state = state if running or status.outcome else f"not closed; last heartbeat: {_ago(status.time)}"
        self._states = {rank.rank: own for rank, own in rank_states(self.attempt, findings)}
        count = f"{len(status.ranks):,} rank{'' if len(status.ranks) == 1 else 's'}"
        head = [Text(f"{printable(self.attempt.folder.parent.name)}: {count}, {state}", "bold")]
        self._blamed = {
            rank for each in findings if each.until_step is None or not running for rank in each.ranks
        }
        head += _finding_lines(findings, brief=height is not None)
        ranks = status.ranks
        if height is not None and len(ranks) > (room := max(height - len(head) - 3, 1)):
            ranks = self._by_urgency(ranks)[:room]
        hidden = len(status.ranks) - len(ranks)
        foot = [Text(f"{hidden:,} more ranks. --once lists them all.", "dim")] if hidden else []
        return Group(*head, self._table(ranks), *foot)

    def _note_findings(self, findings: list[Finding]) -> None:
        if findings:
            self._findings = latest([*self._findings, *findings])

    def _note(self, points: Points) -> None:
        bounds = points.bounds()
        for index, (number, moment) in enumerate(points.table[["key", "time"]].tolist()):
            key = points.keys[number]
            if key.scope == Scope.USER or key.name not in _STATS:
                continue
            by_rank = self._latest.setdefault(key.name, {})
            for member, value, _ in points.shares[bounds[index] : bounds[index + 1]].tolist():
                parts, part = by_rank.setdefault(member & RANK_MASK, {}), member >> PART_SHIFT
                if part not in parts or moment >= parts[part][0]:
                    parts[part] = moment, value

    def _by_urgency(self, ranks: list[RankStatus]) -> list[RankStatus]:
        usual = statistics.median_low([rank.step or 0 for rank in ranks])
        return sorted(
            ranks,
            key=lambda r: (
                r.state in ("live", "closed"),
                r.rank not in self._blamed,
                min(r.step or 0, usual),
            ),
        )

    def _table(self, ranks: list[RankStatus]) -> Table:
        stats = [name for name in _STATS if name in self._latest or name == keys.STEP_RATE]
        phases = any(rank.phase for rank in ranks)
        table = Table(box=None, pad_edge=False, collapse_padding=True)
        for title in (
            "rank",
            "host",
            "state",
            "step",
            *["phase"] * phases,
            *(_STATS[n][0] for n in stats),
            "seen",
        ):
            words = title in ("host", "state", "phase")
            table.add_column(title, justify="left" if words else "right", no_wrap=True, max_width=40)
        for rank in ranks:
            cells = [
                rank.rank,
                rank.host,
                self._states.get(rank.rank, rank.state),
                "" if rank.step is None else rank.step,
            ]
            cells += [
                *[rank.phase] * phases,
                *(self._stat(name, rank.rank) for name in stats),
                _ago(rank.seen),
            ]
            troubled = rank.state in ("lost", "silent") or rank.rank in self._blamed
            table.add_row(*(Text(printable(str(cell))) for cell in cells), style="red" if troubled else None)
        return table

    def _stat(self, name: str, rank: int) -> str:
        parts = self._latest.get(name, {}).get(rank, {})
        form = _STATS[name][1]
        return "/".join(format(v, ".0f" if v >= 1000 else form) for _, (_, v) in sorted(parts.items())) or "-"


def _finding_lines(findings: list[Finding], *, brief: bool) -> list[Text]:
    lines = []
    for finding in findings[:_FINDINGS_SHOWN]:
        first, *rest = map(printable, finding.text.split("\n"))
        if brief:  # Only the first keeps the end of its stack, which is where the rank is.
            rest = rest[-_BRIEF_LINES:] if finding is findings[0] else []
        lines += [
            Text(first, "red" if finding.until_step is None else "dim"),
            *(Text(line, "dim") for line in rest),
        ]
    more = len(findings) - _FINDINGS_SHOWN
    return [*lines, Text(f"{more:,} more findings are in the report.", "dim")] if more > 0 else lines


def _ago(seen: float) -> str:
    if not seen:
        return "never"
    seconds = max(time.time() - seen, 0)
    size, unit = next(
        (s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")) if seconds >= 2 * s or s == 1
    )
    return f"{seconds // size:.0f}{unit} ago"
