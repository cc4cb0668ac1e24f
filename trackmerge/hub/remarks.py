"""Warns of mistakes that show only when ranks are compared."""

from __future__ import annotations

import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import Remarks
from trackmerge.model.notices import Once
from trackmerge.model.records import Op, Points, Scope

_MEDIA_PATIENCE = 60.0  # Rank 0 may be about to log the same key.
_MAX_KEYS = 1_000
_PLACEHOLDERS = 10  # A score of single samples may well be zero a few times.


class RemarkChecks:
    """Each warning is given once for a key, however many ranks have cause."""

    def __init__(self) -> None:
        self._passed_through: set[str] = set()
        self._left_out: dict[str, tuple[int, float]] = {}  # The first rank with text for a key, and when.
        self._monitored: dict[str, str] = {}
        self._by_lightning = False
        # For each key, how often only rank 0's value was not zero, or None once another rank's was not.
        self._placeholders: dict[str, int | None] = {}
        self._once = Once()

    def hear(self, rank: int, remarks: Remarks, now: float) -> None:
        for key in remarks.media[:_MAX_KEYS]:
            if rank == 0:
                self._passed_through.add(key)
            elif len(self._left_out) < _MAX_KEYS:
                self._left_out.setdefault(key, (rank, now))
        self._by_lightning |= remarks.by_lightning
        if len(self._monitored) < _MAX_KEYS:
            self._monitored.update(remarks.monitored)

    def observe(self, points: Points) -> None:
        if self._by_lightning and len(points.shares):
            self._count_placeholders(points)
        if not self._monitored:
            return
        table = points.table
        for point in table[np.flatnonzero(table["min"] < table["max"])]:
            key = points.keys[point["key"]]
            if key.scope == Scope.USER and key.name in self._monitored:
                self._once.warn(
                    "%s monitors %r, which differs between the ranks (%g to %g at step %d). Each rank acts on its "
                    "own value, not on the merged one. Log it with sync_dist=True, or compute it with "
                    "trackmerge.reduce.",
                    self._monitored[key.name],
                    key.name,
                    point["min"],
                    point["max"],
                    point["step"],
                    topic=("monitored", key.name),
                )

    def _count_placeholders(self, points: Points) -> None:
        shares, starts = points.shares, columns.starts_of(points.counts)
        on_others = np.add.reduceat((shares["value"] != 0) & (shares["member"] != 0), starts) > 0
        is_alone = ~on_others & (points.table["count"] > 1) & (points.table["value"] != 0)
        for number, key in enumerate(points.keys):
            count = self._placeholders.get(key.name, 0 if len(self._placeholders) < _MAX_KEYS else None)
            if key.scope == Scope.USER and key.op == Op.MEAN and count is not None:
                own = points.table["key"] == number
                self._placeholders[key.name] = (
                    None if on_others[own].any() else count + int(is_alone[own].sum())
                )

    def check(self, now: float, *, closing: bool) -> None:
        for key, count in self._placeholders.items():
            if count and (closing or count >= _PLACEHOLDERS):
                self._once.warn(
                    "%r is 0 on every rank but rank 0, and its curve is the mean over all of them. If the zeros are "
                    "placeholders, log it on rank 0 alone, with rank_zero_only=True.",
                    key,
                    topic=("placeholder", key),
                )
        for key, (rank, since) in self._left_out.items():
            if key not in self._passed_through and (closing or now - since > _MEDIA_PATIENCE):
                self._once.warn(
                    "%r from rank %d is skipped, because it is no number. Text, lists and media are logged from "
                    "rank 0 only. If it stands for a number, convert it with float().",
                    key,
                    rank,
                    topic=("media", key),
                )
