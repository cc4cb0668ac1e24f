"""What the hub does about its findings: it tells people, and if asked to it ends a job that has stalled."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
from pathlib import Path

import msgspec

from trackmerge.hub.notifier import Message, Notifier
from trackmerge.journal.attempt import attempts
from trackmerge.merge.roster import Roster
from trackmerge.model.findings import Finding, Found
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import Outcome

logger = logging.getLogger(__name__)

_PATIENCE = 8.0  # For the messages, when the job is about to end.
_FROZEN = 15.0  # After the order to exit, a rank 0 that has been silent for so long is killed.


class Alarm:
    """`now` is the hub's running time."""

    def __init__(self, manifest: Manifest, run: Path, roster: Roster, rank_zero: int) -> None:
        self._manifest, self._run, self._roster, self._rank_zero = manifest, run, roster, rank_zero
        self._attempt = len(attempts(run))
        self._notifier = Notifier(manifest.config)
        self._has_told_failure = self._has_ended = False
        self._hurried = self._ordered = math.inf

    def tell(self, finding: Finding) -> None:
        if finding.is_news and finding.kind != "aftermath":
            self._has_told_failure |= finding.kind in ("crash", "lost")
            self._send(Found.of(finding, self._attempt), finding.title)

    def end(self, outcome: Outcome) -> None:
        """Call it once the last findings are in. It may be repeated."""
        if not (self._has_ended or self._has_told_failure or outcome == "finished"):
            step, how = self._roster.last_step, "was killed" if outcome == "killed" else "has failed"
            how = "was ended because it had stalled" if self._roster.is_ending else how
            text = f"the job {how}{'' if step is None else f' after step {step}'}."
            self._send(
                Found("failed", [], None, text, since_step=step, attempt=self._attempt), f"The job {how}"
            )
        self._has_ended = True

    def is_through(self, now: float) -> bool:
        """Whether the messages have gone out, or have had their time."""
        if self._hurried == math.inf:
            self._hurried = now
            self._notifier.hurry()
        return self._notifier.is_idle or now - self._hurried > _PATIENCE

    def watch_stall(self, now: float) -> None:
        """Decides `roster.is_ending`, which the hub's answers pass on to the ranks."""
        roster, limit = self._roster, self._manifest.config.exit_on_stall
        if limit and not roster.is_ending and roster.stalled_for >= limit and self.is_through(now):
            roster.is_ending, self._ordered, self._hurried = True, now, math.inf
            logger.warning(
                "trackmerge: the job has made no progress for %.0f s, so its ranks now exit "
                "(TRACKMERGE_EXIT_ON_STALL).",
                roster.stalled_for,
            )
        # Once any rank has gone, the launcher ends the rest. But every rank may be frozen.
        first = roster.ranks[0]
        if min(now - self._ordered, now - first.heard) > _FROZEN and first.status.state in ("live", "silent"):
            self._ordered = math.inf
            with contextlib.suppress(OSError):
                os.kill(self._rank_zero, signal.SIGKILL)

    def _send(self, found: Found, title: str) -> None:
        hosts = list(dict.fromkeys(self._roster.ranks[rank].status.host for rank in found.ranks))
        name = self._manifest.name or self._run.name
        self._notifier.send(Message(**msgspec.structs.asdict(found), title=title, run=name, hosts=hosts))
