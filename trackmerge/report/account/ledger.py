"""What the account needs of one attempt's points."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.records import RANK_MASK, Points, Scope, Table
from trackmerge.report.account.steps import StepSums

UTILIZATION, POWER = "gpu/utilization_percent", "gpu/power_watts"
MEMORY = ("gpu/memory_peak_gib", "gpu/memory_used_gib")
_MOST_INTERVALS = 5  # A sample stands for the time since the last, but not for a longer hole.


class CardSums:
    """For one stat, by member: the number of samples, their sum, their peak, and their sum over seconds."""

    def __init__(self) -> None:
        self.members: Table = np.empty(0, np.uint32)
        self.columns: Table = np.empty((4, 0))
        self.last_slot: int | None = None

    def add(self, shares: Table, seconds: float) -> None:
        shares = shares[np.isfinite(shares["value"])]
        if (
            not np.array_equal(shares["member"], self.members)
            and not np.isin(shares["member"], self.members).all()
        ):
            members = np.union1d(self.members, shares["member"])
            columns = np.zeros((4, len(members)))
            columns[:, np.searchsorted(members, self.members)] = self.columns
            self.members, self.columns = members, columns
        places, values = np.searchsorted(self.members, shares["member"]), shares["value"]
        count, total, peak, integral = self.columns
        count[places] += 1
        total[places] += values
        peak[places] = np.maximum(peak[places], values)
        integral[places] += values * seconds

    def by_member(self) -> dict[int, list[float]]:
        order = np.argsort(self.members & RANK_MASK, kind="stable")
        return dict(zip(self.members[order].tolist(), self.columns.T[order].tolist(), strict=True))


class Ledger:
    """It is given each block once, in order."""

    def __init__(self, config: Config) -> None:
        self.steps = StepSums()
        self.cards: dict[str, CardSums] = defaultdict(CardSums)
        self.rates: dict[str, list[float]] = defaultdict(
            lambda: [0.0, 0.0]
        )  # Points, and the sum of inverses.
        self.first_time, self.last_time = math.inf, -math.inf
        self.first_logged: tuple[float, int] | None = None  # The time and step of the user's first value.
        self._config = config

    def add(self, points: Points) -> None:
        if not len(table := points.table):
            return
        self.first_time = min(self.first_time, float(table["time"].min()))
        self.last_time = max(self.last_time, float(table["time"].max()))
        self.steps.add(points, self._config.every_n_steps)
        bounds: list[int] = []
        if self.first_logged is None:
            for first in table[np.array([key.scope == Scope.USER for key in points.keys])[table["key"]]][:1]:
                self.first_logged = float(first["time"]), int(first["step"])
        for number, key in enumerate(points.keys):
            if key.scope == Scope.DERIVED and not key.phase and key != keys.STEP_RATE_KEY:
                values = table["value"][
                    (table["key"] == number) & (table["revision"] == 0) & (table["value"] > 0)
                ]
                self.rates[key.name][0] += len(values)
                self.rates[key.name][1] += float((1 / values).sum())
            elif key.sampled and key.name in (UTILIZATION, POWER, *MEMORY) and len(points.shares):
                bounds = bounds or points.bounds()
                for index in np.flatnonzero((table["key"] == number) & (table["revision"] == 0)).tolist():
                    shares = points.shares[bounds[index] : bounds[index + 1]]
                    self._add_sample(self.cards[key.name], int(table["slot"][index]), shares)

    def _add_sample(self, sums: CardSums, slot: int, shares: Table) -> None:
        interval = self._config.sample_interval or 1.0
        since = interval if sums.last_slot is None else (slot - sums.last_slot) / 1000
        sums.last_slot = max(slot, sums.last_slot or slot)
        sums.add(shares, min(max(since, 0.0), _MOST_INTERVALS * interval))
