"""The sums behind an attempt's account: of its phases, its rates and its cards.

Each is a `Timeline`, whose rows are single moments at first. When there are too many, neighbours are added up, the
more the older they are. So the total of any column stays exact, and that of the latest hour or day nearly so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from trackmerge.model import columns, keys
from trackmerge.model.config import Config
from trackmerge.model.records import RANK_MASK, Key, Points, Scope, Table

PHASES = (
    "step",
    "data",
    "forward",
    "backward",
    "sync",
    "optimizer",
    "other",
    "wait",
    "evaluation",
    "checkpoint",
)
# Beside the seconds of those: the number of steps, of steps with measured waiting, and their length less data; and
# the seconds and number of steps by the logs, for a loop whose steps are not timed.
STEP_COLUMNS = (*PHASES, "steps", "sampled", "sampled_rest", "logged", "logged_steps")
UTILIZATION, POWER = "gpu/utilization_percent", "gpu/power_watts"
MEMORY = ("gpu/memory_peak_gib", "gpu/memory_used_gib")
CARD_COLUMNS = ("utilization_samples", "utilization_sum", "power_samples", "joules")

_COLUMN = {name: number for number, name in enumerate(STEP_COLUMNS)}
_SPAN = np.dtype([("start", "<f8"), ("end", "<f8"), ("first", "<i8"), ("last", "<i8")])  # Times, and steps.
_STEP = np.dtype(
    [("visit", "<i8"), ("slot", "<i8"), ("step", "<i8"), ("time", "<f8"), ("count", "<f8"), ("rest", "<f8")]
)
_Part = tuple[Table, Table | int, Table]
_MOST_ROWS, _LEAST_ROWS, _BYTES_PER_ROW = 2_048, 32, 4_096
_CELLS_PER_ROW = 32  # A timeline with more columns has fewer rows.
_MOST_INTERVALS = 5  # A sample stands for the time since the last, but not for a longer hole.


class Timeline(msgspec.Struct):
    """Rows in the order of time, and a column for each label. With `peaks` a cell is a maximum, and not a sum."""

    peaks: bool = False
    spans: Table = msgspec.field(default_factory=lambda: np.empty(0, _SPAN))
    labels: Table = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    cells: Table = msgspec.field(default_factory=lambda: np.empty((0, 0)))

    def add(self, times: Table, steps: Table, labels: Table, values: Table, most_rows: int) -> None:
        if not len(times):
            return
        moments, moment_of = np.unique(times, return_inverse=True)
        fresh = np.empty(len(moments), _SPAN)
        fresh["start"], fresh["end"], fresh["first"], fresh["last"] = moments, moments, 2**63 - 1, -(2**63)
        np.minimum.at(fresh["first"], moment_of, steps)
        np.maximum.at(fresh["last"], moment_of, steps)
        old_rows, old_labels, self.labels = len(self.spans), self.labels, np.union1d(self.labels, labels)
        most_rows = max(min(most_rows, most_rows * _CELLS_PER_ROW // len(self.labels)), _LEAST_ROWS // 2)
        rows = self._group(columns.concatenate([self.spans, fresh]), most_rows)
        combine = np.maximum if self.peaks else np.add
        cells = np.zeros((len(self.spans), len(self.labels)))
        combine.at(cells, np.ix_(rows[:old_rows], np.searchsorted(self.labels, old_labels)), self.cells)
        combine.at(cells, (rows[old_rows:][moment_of], np.searchsorted(self.labels, labels)), values)
        self.cells = cells

    def since(self, time: float) -> Timeline:
        """A row stands for the time since the row before it, and counts with the part of that which is late enough."""
        ends = self.spans["end"]
        first = int(np.searchsorted(ends, time, "right"))
        cells = self.cells[first:].copy()
        if 0 < first < len(ends) and not self.peaks:
            cells[0] *= (ends[first] - time) / (ends[first] - ends[first - 1])
        return Timeline(self.peaks, self.spans[first:], self.labels, cells)

    def totals(self) -> dict[int, float]:
        """By label."""
        found = self.cells.max(axis=0, initial=0) if self.peaks else self.cells.sum(axis=0)
        return dict(zip(self.labels.tolist(), found.tolist(), strict=True))

    def _group(self, spans: Table, most_rows: int) -> Table:
        """Makes the rows out of these spans, and returns the row of each."""
        order = np.argsort(spans["start"], kind="stable")
        spans = spans.take(order)
        ends = np.maximum.accumulate(spans["end"])
        opens = np.append(True, spans["start"][1:] > ends[:-1])
        if np.count_nonzero(opens) > most_rows:
            # Equal steps in the logarithm of the age make each row's length a fixed share of its age.
            ages = np.log1p(ends[-1] - (spans["start"] + spans["end"]) / 2)[opens]
            bands = np.floor(ages * ((most_rows - 2) / ages.max()))
            bands[0] = -1  # The first step stays apart, since the account looks for the start-up in it.
            opens[opens] = np.append(True, bands[1:] != bands[:-1])
        starts = np.flatnonzero(opens)
        self.spans = spans.take(starts)
        for name, combine in (("end", np.maximum), ("first", np.minimum), ("last", np.maximum)):
            self.spans[name] = combine.reduceat(spans[name], starts)
        rows = np.empty(len(order), np.int64)
        rows[order] = np.cumsum(opens) - 1
        return rows


class Totals(msgspec.Struct):
    """It is given each resolved point once."""

    # By `STEP_COLUMNS`. Seconds are summed over ranks.
    steps: Timeline = msgspec.field(default_factory=Timeline)
    rates: Timeline = msgspec.field(default_factory=Timeline)  # For each name, its points and their inverses.
    cards: Timeline = msgspec.field(default_factory=Timeline)  # For each member, the `CARD_COLUMNS`.
    memory: Timeline = msgspec.field(default_factory=lambda: Timeline(peaks=True))  # By member.
    rate_names: list[str] = []
    timed_ranks: set[int] = set()
    first_time: float = math.inf
    last_time: float = -math.inf
    first_logged: tuple[float, int] | None = None  # The time and step of the user's first value.
    # What the next batch needs of the last: the latest steps, whose waiting is measured later, and two positions.
    recent_steps: Table = msgspec.field(default_factory=lambda: np.empty(0, _STEP))
    last_logged_step: int | None = None
    last_power_slot: int | None = None

    def add(self, points: Points, config: Config) -> None:
        table = points.table
        self.first_time = min(self.first_time, float(table["time"].min()))
        self.last_time = max(self.last_time, float(table["time"].max()))
        users = points.where_key(lambda key: key.scope == Scope.USER)
        if self.first_logged is None:
            for first in table[users][:1]:
                self.first_logged = float(first["time"]), int(first["step"])
        if users.all():
            return
        points = points.take(np.flatnonzero(~users))
        rows = max(min(config.max_journal_size // _BYTES_PER_ROW, _MOST_ROWS), _LEAST_ROWS)
        self._add_phases(points, config.every_n_steps, rows)
        self._add_rates(points, rows)
        if len(points.shares):
            self._add_cards(points, config.sample_interval or 1.0, rows)

    def since(self, time: float) -> Totals:
        timelines = {name: getattr(self, name).since(time) for name in ("steps", "rates", "cards", "memory")}
        return msgspec.structs.replace(self, **timelines)

    def step_table(self) -> tuple[Table, dict[str, Table]]:
        """The span of each row, and the `STEP_COLUMNS` as means over the ranks."""
        cells = np.zeros((len(self.steps.spans), len(STEP_COLUMNS)))
        cells[:, self.steps.labels] = self.steps.cells
        cells[:, : _COLUMN["logged"]] /= max(len(self.timed_ranks), 1)
        return self.steps.spans, dict(zip(STEP_COLUMNS, cells.T, strict=True))

    def _add_phases(self, points: Points, every_n_steps: int, rows: int) -> None:
        phases = np.array([_COLUMN[key.phase] if key.phase in PHASES else -1 for key in points.keys])
        phases, values = phases[points.table["key"]], points.table["value"]
        chosen = np.flatnonzero((phases >= 0) & (values >= 0) & (values < np.inf))
        if not len(chosen):
            return
        points, phases = points.take(chosen), phases[chosen]
        table = points.table
        if len(points.shares):  # A share's weight is the number of steps that it stands for.
            starts, weights = columns.starts_of(points.counts), points.shares["weight"]
            self.timed_ranks.update(np.flatnonzero(np.bincount(points.shares["member"] & RANK_MASK)).tolist())
            counts = np.add.reduceat(weights, starts)
            seconds = np.add.reduceat(weights * points.shares["value"], starts) / 1000
        else:
            self.timed_ranks.update(range(table["count"].max()))
            counts = table["count"] * float(every_n_steps)
            seconds = table["value"] * counts / 1000
        is_step, is_wait = phases == _COLUMN["step"], phases == _COLUMN["wait"]
        known, owners = self._find_steps(table, is_step, counts, seconds, phases == _COLUMN["data"])
        self.recent_steps = known[-2 * rows :].copy()
        # A phase goes into the row of its step. Waiting is a mean over the ranks that measured it.
        times, steps, found = table["time"].copy(), table["step"].copy(), owners >= 0
        times[found] = known["time"][owners[found]]
        waits = np.flatnonzero(is_wait & found & (table["revision"] == 0))
        waited = known[owners[waits]]
        steps[waits] = waited["step"]
        parts = [
            (np.flatnonzero(~is_wait), phases[~is_wait], seconds[~is_wait]),
            (np.flatnonzero(is_step), _COLUMN["steps"], counts[is_step]),
            (waits, _COLUMN["wait"], table["value"][waits] / 1000 * waited["count"]),
            (waits, _COLUMN["sampled"], waited["count"]),
            (waits, _COLUMN["sampled_rest"], waited["rest"]),
        ]
        _add_parts(self.steps, times, steps, parts, rows)

    def _find_steps(
        self, table: Table, is_step: Table, counts: Table, seconds: Table, is_data: Table
    ) -> tuple[Table, Table]:
        """The recent steps with these points' own, and for each point the index of its step there, or -1."""
        whole = is_step & (table["revision"] == 0)
        fresh = np.zeros(np.count_nonzero(whole), _STEP)
        for name in ("visit", "slot", "step", "time"):
            fresh[name] = table[name][whole]
        known = columns.concatenate([self.recent_steps, fresh])
        indices = {place: index for index, place in enumerate(known[["visit", "slot"]].tolist())}
        owners = np.array([indices.get(place, -1) for place in table[["visit", "slot"]].tolist()])
        found = owners >= 0
        np.add.at(known["count"], owners[found & is_step], counts[found & is_step])
        np.add.at(known["rest"], owners[found], (seconds * is_step - seconds * is_data)[found])
        return known, owners

    def _add_rates(self, points: Points, rows: int) -> None:
        table = points.table
        usable = (table["revision"] == 0) & (table["value"] > 0)
        logged = table[usable & points.where_key(lambda key: key == keys.STEP_RATE_KEY)]
        if len(logged):
            before = logged["step"][0] if self.last_logged_step is None else self.last_logged_step
            steps = np.maximum(np.diff(logged["step"], prepend=before), 1)
            self.last_logged_step, every = int(logged["step"][-1]), np.arange(len(logged))
            parts = [
                (every, _COLUMN["logged"], steps / logged["value"]),
                (every, _COLUMN["logged_steps"], steps),
            ]
            _add_parts(self.steps, logged["time"], logged["step"], parts, rows)
        self.rate_names = list(
            dict.fromkeys([*self.rate_names, *(key.name for key in points.keys if _is_rate(key))])
        )
        numbers = {name: number for number, name in enumerate(self.rate_names)}
        chosen = np.flatnonzero(usable & points.where_key(_is_rate))
        labels = 2 * np.array([numbers.get(key.name, 0) for key in points.keys])[table["key"][chosen]]
        parts = [(chosen, labels, np.ones(len(chosen))), (chosen, labels + 1, 1 / table["value"][chosen])]
        _add_parts(self.rates, table["time"], table["step"], parts, rows)

    def _add_cards(self, points: Points, interval: float, rows: int) -> None:
        for name in (UTILIZATION, POWER, *MEMORY):
            wanted = [key.sampled and key.name == name for key in points.keys]
            if not any(wanted):
                continue
            own = points.take(np.flatnonzero(np.array(wanted)[points.table["key"]]))
            # A share with no weight repeats another rank's reading of the same card.
            counted = np.isfinite(own.shares["value"]) & (own.shares["weight"] > 0)
            owners, slots = np.repeat(np.arange(len(own.table)), own.counts)[counted], own.table["slot"]
            members, values = own.shares["member"][counted].astype(np.int64), own.shares["value"][counted]
            times, labels, ones = slots / 1000, len(CARD_COLUMNS) * members, np.ones(len(owners))
            if name == UTILIZATION:
                _add_parts(
                    self.cards, times, slots, [(owners, labels, ones), (owners, labels + 1, values)], rows
                )
            elif name == POWER:
                joules = values * self._seconds_covered(own.table, interval)[owners]
                _add_parts(
                    self.cards, times, slots, [(owners, labels + 2, ones), (owners, labels + 3, joules)], rows
                )
            else:
                _add_parts(self.memory, times, slots, [(owners, members, values)], rows)

    def _seconds_covered(self, table: Table, interval: float) -> Table:
        """For how long each sample of the power stands. A late share stands for one interval."""
        seconds, whole = np.full(len(table), interval), np.flatnonzero(table["revision"] == 0)
        if len(whole):
            whole = whole[np.argsort(table["slot"][whole], kind="stable")]
            slots, last = table["slot"][whole], self.last_power_slot
            gaps = np.diff(slots, prepend=slots[0] - 1000 * interval if last is None else last) / 1000
            seconds[whole] = np.clip(gaps, 0, _MOST_INTERVALS * interval)
            self.last_power_slot = int(slots[-1])
        return seconds


def _is_rate(key: Key) -> bool:
    return key.scope == Scope.DERIVED and not key.phase and key != keys.STEP_RATE_KEY


def _add_parts(timeline: Timeline, times: Table, steps: Table, parts: Sequence[_Part], rows: int) -> None:
    """Each part has indices into `times` and `steps`, and for each of those a label and a value."""
    indices = np.concatenate([at for at, _, _ in parts])
    labels = np.concatenate([np.broadcast_to(label, len(at)) for at, label, _ in parts])
    timeline.add(
        times[indices], steps[indices], labels, np.concatenate([values for _, _, values in parts]), rows
    )
