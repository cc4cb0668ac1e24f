"""The sums behind an attempt's account: of its phases, its functions, its rates and its cards."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from trackmerge.journal.timeline import Timeline
from trackmerge.model import columns, keys
from trackmerge.model.code import Code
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
PAUSES = ("evaluation", "checkpoint")
# Stored by position, so a new one goes to the end.
STEP_COLUMNS = (
    *PHASES,
    "steps",
    "sampled",  # The steps with measured waiting.
    "sampled_rest",  # Their seconds, less data and `keys.HOST`.
    "logged",  # The seconds and the steps by the logs, for a loop whose steps are not timed.
    "logged_steps",
    keys.HOST,
    "split",  # The steps that have all their phases.
    *(f"longest_{pause}" for pause in PAUSES),  # The seconds of whichever rank took longest.
)
_OF_THE_JOB = (
    "logged",
    "logged_steps",
    *(f"longest_{pause}" for pause in PAUSES),
)  # The rest are sums over ranks.
UTILIZATION, POWER = "gpu/utilization_percent", "gpu/power_watts"
MEMORY = ("gpu/memory_peak_gib", "gpu/memory_used_gib")
CARD_COLUMNS = ("utilization_samples", "utilization_sum", "power_samples", "joules")

_COLUMN = {name: number for number, name in enumerate(STEP_COLUMNS)}
_STEP = np.dtype(
    [("visit", "<i8"), ("slot", "<i8"), ("step", "<i8"), ("time", "<f8"), ("count", "<f8"), ("rest", "<f8")]
)
_Part = tuple[Table, Table | int, Table]
_MOST_ROWS, _LEAST_ROWS, _BYTES_PER_ROW = 2_048, 32, 4_096
_MAX_FUNCTIONS = 256
_MOST_INTERVALS = 5  # A sample stands for the time since the last, but not for a longer hole.


class Totals(msgspec.Struct):
    """It is given each resolved point once."""

    # By `STEP_COLUMNS`.
    steps: Timeline = msgspec.field(default_factory=Timeline)
    rates: Timeline = msgspec.field(default_factory=Timeline)  # For each name, an amount and its seconds.
    cards: Timeline = msgspec.field(default_factory=Timeline)  # For each member, the `CARD_COLUMNS`.
    memory: Timeline = msgspec.field(default_factory=lambda: Timeline(peaks=True))  # By member.
    code: Timeline = msgspec.field(default_factory=Timeline)  # By `functions`.
    functions: list[Code] = []  # Each with its seconds so far.
    rate_names: list[str] = []
    rate_times: dict[str, float] = {}  # Of the last point of each.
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
        rows = _rows(config)
        self._add_phases(points, config.every_n_steps, rows)
        self._add_rates(points, rows)
        if len(points.shares):
            self._add_cards(points, config.sample_interval or 1.0, rows)

    def add_code(self, time: float, code: list[Code], config: Config) -> None:
        """From the functions' seconds since the attempt began."""
        numbers = {(each.place, each.part): number for number, each in enumerate(self.functions)}
        changes = {}
        for each in code:
            if (number := numbers.get((each.place, each.part))) is not None:
                changes[number], self.functions[number] = each.seconds - self.functions[number].seconds, each
            elif len(self.functions) < _MAX_FUNCTIONS:
                changes[len(self.functions)] = each.seconds
                self.functions.append(each)
        labels, seconds = np.array(list(changes), np.int64), np.array(list(changes.values()))
        self.code.add(np.full(len(labels), time), np.zeros_like(labels), labels, seconds, _rows(config))

    def since(self, time: float) -> Totals:
        timelines = {
            name: getattr(self, name).since(time) for name in ("steps", "code", "rates", "cards", "memory")
        }
        return msgspec.structs.replace(self, **timelines)

    def step_table(self) -> tuple[Table, dict[str, Table]]:
        """The span of each row, and the `STEP_COLUMNS` as means over the ranks."""
        cells = np.zeros((len(self.steps.spans), len(STEP_COLUMNS)))
        cells[:, self.steps.labels] = self.steps.cells
        cells[:, [name not in _OF_THE_JOB for name in STEP_COLUMNS]] /= max(len(self.timed_ranks), 1)
        return self.steps.spans, dict(zip(STEP_COLUMNS, cells.T, strict=True))

    @property
    def has_host(self) -> bool:
        """Formats 1 and 2 do not say how much of `other` held the step up."""
        return _COLUMN[keys.HOST] in self.steps.labels

    def _add_phases(self, points: Points, every_n_steps: int, rows: int) -> None:
        phases = np.array(
            [_COLUMN[key.phase] if key.phase in (*PHASES, keys.HOST) else -1 for key in points.keys]
        )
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
            longest = np.maximum.reduceat(weights * points.shares["value"], starts) / 1000
        else:
            self.timed_ranks.update(range(table["count"].max()))
            counts = table["count"] * float(every_n_steps)
            seconds = table["value"] * counts / 1000
            longest = table["value"] * every_n_steps / 1000
        is_step, is_wait = phases == _COLUMN["step"], phases == _COLUMN["wait"]
        is_split, is_outside = (
            phases == _COLUMN["other"],
            np.isin(phases, [_COLUMN["data"], _COLUMN[keys.HOST]]),
        )
        known, owners = self._find_steps(table, is_step, counts, seconds, is_outside)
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
            (np.flatnonzero(is_split), _COLUMN["split"], counts[is_split]),
            (waits, _COLUMN["wait"], table["value"][waits] / 1000 * waited["count"]),
            (waits, _COLUMN["sampled"], waited["count"]),
            (waits, _COLUMN["sampled_rest"], waited["rest"]),
        ]
        for pause in PAUSES:
            own = np.flatnonzero((phases == _COLUMN[pause]) & (table["revision"] == 0))
            parts.append((own, _COLUMN[f"longest_{pause}"], longest[own]))
        _add_parts(self.steps, times, steps, parts, rows)

    def _find_steps(
        self, table: Table, is_step: Table, counts: Table, seconds: Table, is_outside: Table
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
        np.add.at(known["rest"], owners[found], (seconds * is_step - seconds * is_outside)[found])
        return known, owners

    def _add_rates(self, points: Points, rows: int) -> None:
        table = points.table
        usable = (table["revision"] == 0) & np.isfinite(table["value"])
        logged = table[
            usable & (table["value"] > 0) & points.where_key(lambda key: key == keys.STEP_RATE_KEY)
        ]
        if len(logged):
            before = logged["step"][0] if self.last_logged_step is None else self.last_logged_step
            steps = np.maximum(np.diff(logged["step"], prepend=before), 1)
            self.last_logged_step, every = int(logged["step"][-1]), np.arange(len(logged))
            parts = [
                (every, _COLUMN["logged"], steps / logged["value"]),
                (every, _COLUMN["logged_steps"], steps),
            ]
            _add_parts(self.steps, logged["time"], logged["step"], parts, rows)
        parts = []
        for index, key in enumerate(points.keys):
            if _is_rate(key) and len(own := np.flatnonzero(usable & (table["key"] == index))):
                # A rate counts for as long as it held, which is since its last point.
                own = own[np.argsort(table["time"][own], kind="stable")]
                times = table["time"][own]
                seconds = np.maximum(np.diff(times, prepend=self.rate_times.get(key.name, times[0])), 1e-9)
                self.rate_times[key.name] = float(times[-1])
                self.rate_names += [] if key.name in self.rate_names else [key.name]
                label = 2 * self.rate_names.index(key.name)
                parts += [(own, label, seconds * table["value"][own]), (own, label + 1, seconds)]
        if parts:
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


def _rows(config: Config) -> int:
    return max(min(config.max_journal_size // _BYTES_PER_ROW, _MOST_ROWS), _LEAST_ROWS)


def _is_rate(key: Key) -> bool:
    return key.scope == Scope.DERIVED and not key.phase and key != keys.STEP_RATE_KEY


def _add_parts(timeline: Timeline, times: Table, steps: Table, parts: Sequence[_Part], rows: int) -> None:
    """Each part has indices into `times` and `steps`, and for each of those a label and a value."""
    indices = np.concatenate([at for at, _, _ in parts])
    labels = np.concatenate([np.broadcast_to(label, len(at)) for at, label, _ in parts])
    timeline.add(
        times[indices], steps[indices], labels, np.concatenate([values for _, _, values in parts]), rows
    )
