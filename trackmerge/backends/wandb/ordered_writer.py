"""Makes rank 0's calls on the user's run, in their order, and lets W&B do the counting.

W&B discards a call whose step is behind its counter, with only a warning. So the counter is read around each batch. A
row that is behind it is either a repeat, after a hub or a job has died, or has lost its place to another writer. The
former is skipped, and the latter goes to the companion run.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackmerge.backends.wandb import channel, earlier
from trackmerge.backends.wandb.companion import Companion
from trackmerge.backends.wandb.definitions import Definition
from trackmerge.backends.wandb.writer import WandbWriter
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome, Scope, Series, SeriesRow, Turn

_TIME_SLACK = 1.0  # A call's own time differs a little from the one that W&B has given it.
_HUB_SILENCE = 3.0  # An attempt may have logged this long after its hub last said that it was running.

# Hands values and their step to a logger of the user's. Whatever that logs is added to the open row.
Through = Callable[[dict[str, float], int], object]


class _Written(NamedTuple):
    """The rows that an earlier writer has written: those below this number, up to this time."""

    number: int = 0
    time: float = -math.inf


class OrderedWriter(WandbWriter):
    """In the `runs` layout, the series that we add go to the `companion` too. A writer in rank 0 has none."""

    def __init__(
        self,
        address: Address,
        started: float,
        companion: Companion | None,
        through: Through | None = None,
        **options: Any,
    ) -> None:
        super().__init__(address, started, **options)
        self._companion, self._through = companion, through
        self._has_all = address.layout == "keys" or companion is None
        self._bindings: dict[str, str] = {}
        self._doubt: tuple[Address, float] | None = None
        self._written = _Written()
        self._open_row: int | None = None  # The number of the row that has been begun and not committed.
        self._latest: dict[str, float] = {}  # Of each of the user's axes.
        # The last batch that the user's run has had, and what the companion still lacks of it.
        self._batch: list[SeriesRow] | None = None
        self._aside: list[SeriesRow] = []
        self._once = Once()

    @property
    def parts(self) -> tuple[Writer, ...]:
        return (self, self._companion) if self._companion else (self,)

    @property
    def has_runs_beside(self) -> bool:
        return self._companion is not None

    def holder(self, series: Series) -> Writer:
        stays = self._has_all or series.is_users or series.key.scope == Scope.HEALTH
        return self if stays or self._companion is None else self._companion

    def expect_repeats(self, address: Address, ended: float) -> None:
        self._doubt, self._written = (address, ended), _Written()
        for writer in (self, self._companion or self):
            writer.media_file = address.options.get("file", "")

    def write(self, rows: list[SeriesRow]) -> None:
        if rows is not self._batch:
            self._aside = []
            try:
                with self._guard():
                    self._aside = self._write_own(rows)
            except Exception:
                self._doubt = self._doubt or (self.address, math.inf)
                raise
            self._batch = rows
        if self._aside and self._companion:
            self._companion.write(self._aside)
        self._batch, self._aside = None, []

    def take_refused(self) -> int:
        return self._companion.take_refused() if self._companion else 0

    def judge(self, error: Exception) -> Fault:
        return self._companion.judge(error) if self._aside and self._companion else super().judge(error)

    def end(self, outcome: Outcome) -> None:
        if self._companion:
            self._companion.end(outcome)

    def close(self, outcome: Outcome) -> None:
        super().close(outcome)
        self.end(outcome)

    def _write_own(self, rows: list[SeriesRow]) -> list[SeriesRow]:
        """Returns the rows for the companion."""
        self._catch_up()
        counter = channel.counter_of(self.run)
        self._resolve_doubt(counter)
        stats = [row for row in rows if row.seats is not None and self._has_all]
        self._send_stats(stats)
        displaced: list[SeriesRow] = []
        numbered: list[SeriesRow] = []  # Those that W&B has discarded if another writer was faster.
        added: list[SeriesRow] = []
        for row in rows:
            if (turn := row.turn) is None:
                if row.seats is None or not self._has_all:
                    (displaced if _has_users(row) else added).append(row)
                continue
            if not self._has_all and row.step is not None:
                row = self._split_off_ours(row, added)
            if turn.number < self._written.number and row.time <= self._written.time:
                continue
            if turn.explicit and turn.number < counter and self._companion:
                displaced.append(row)
                continue
            counter = self._write_turn(row, turn, counter)
            numbered += [row] * turn.explicit
        if channel.counter_of(self.run) > counter:
            displaced += numbered
        if displaced := [row for row in displaced if _has_users(row)]:
            self._say_displaced()
        return [*displaced, *added]

    def _write_turn(self, row: SeriesRow, turn: Turn, counter: int) -> int:
        """Returns W&B's counter after it."""
        run, call = self.run, row.call
        if turn.to_summary:
            run.summary.update({self.name(series): value for series, value in row.values.items()})
            return counter
        if row.step is None:
            if call:
                self._send_call(call)
            return counter
        if self._open_row is not None and self._open_row < turn.number <= counter:
            run.log({}, commit=True)  # The part that would have committed it has been refused.
            counter += 1
        step = turn.number if turn.number > counter or (turn.explicit and turn.number == counter) else None
        self._bind(turn.bindings, row.axes)
        if call:
            self._send_call(call, step, turn.aside)
        values = {self._line(series)[0]: value for series, value in row.values.items()}
        if self._through:
            stepped = {self._line(series)[0] for series in row.values if not series.key.sampled}
            if stepped:
                if step is not None:
                    run.log({}, step=step, commit=False)
                self._through({name: values.pop(name) for name in list(values) if name in stepped}, row.step)
                step = None  # The logger may have given a later one.
        run.log({**row.axes, **values, "_timestamp": row.time}, step=step, commit=turn.commit)
        self._open_row = None if turn.commit else turn.number
        return max(counter, turn.number) + turn.commit

    def _resolve_doubt(self, counter: int) -> None:
        """If the run's last row is later than the attempt's end, another program has logged there since."""
        if self._doubt is None:
            return
        address, ended = self._doubt
        if (
            self._resume
            and not counter
            and address.options.get("offline")
            and (file := address.options.get("file"))
        ):
            last = earlier.last_row(Path(file))  # Offline, a run that is reopened begins a new file.
            number, time = last.get("_step", -1) + 1, last.get("_timestamp")
        else:
            number, time = counter, self.run.summary.get("_timestamp") if counter else None
        if isinstance(time, int | float) and time <= ended + _HUB_SILENCE:
            self._written = _Written(number, time + _TIME_SLACK)
        self._doubt = None

    def _bind(self, bindings: dict[str, str], axes: dict[str, float]) -> None:
        with self._defining:
            for axis in axes:
                if axis.startswith(keys.ASIDE):
                    self._define(axis, Definition(hidden=True))
            if new := {name: axis for name, axis in bindings.items() if self._bindings.get(name) != axis}:
                self._bindings |= new
                for name in new:
                    self._define_theirs(name)
                for series in [series for series in self._lines if series.key.name in new]:
                    self._define_line(series)

    def _usual_axis(self, name: str) -> str:
        order = self.address.order
        if order and order.axis:
            return order.axis
        if name in self._bindings:
            return self._bindings[name]
        if name in self._earlier and self._earlier[name].axis.startswith(keys.STEP_AXIS):
            return self._earlier[name].axis
        return keys.STEP_AXIS if order and order.next_step is not None else ""

    def _define_theirs(self, name: str) -> None:
        """The user's keys are left to their own definitions, unless their steps are not their rows' numbers."""
        has_no_steps = self.address.order is not None and self.address.order.axis == keys.STEP_AXIS
        axis = self._bindings.get(name) or keys.STEP_AXIS * has_no_steps
        if axis and not (theirs := self._theirs.of(name)).axis:
            self._define(name, msgspec.structs.replace(theirs, axis=axis))

    def _split_off_ours(self, row: SeriesRow, added: list[SeriesRow]) -> SeriesRow:
        """Returns the user's part. Ours joins `added`, with the latest values of the user's axes."""
        axes = self._theirs.axes()
        own = {series: value for series, value in row.values.items() if self.holder(series) is self}
        if row.call and axes.intersection(row.call.names):
            log = channel.decode(row.call.payload)
            self._latest |= log.values(axes) if isinstance(log, channel.Log) else {}
        self._latest |= {series.key.name: value for series, value in own.items() if series.key.name in axes}
        if ours := {series: value for series, value in row.values.items() if series not in own}:
            added.append(SeriesRow(row.step, row.time, ours))
        for each in reversed(added):  # An axis may be logged after its key, in the same row.
            if each.step != row.step:
                break
            each.axes = {name: v for name, v in self._latest.items() if name != self.address.options["axis"]}
        return msgspec.structs.replace(row, values=own)

    def _say_displaced(self) -> None:
        self._once.warn(
            "some values are for steps that W&B has closed already, as after a resume from an earlier checkpoint, "
            "or from a rank that was late. W&B cannot amend a row, so they go to the companion run %s-ranks.",
            self.address.run,
            level=logging.INFO,
        )


def _has_users(row: SeriesRow) -> bool:
    return row.call is not None or any(series.is_users for series in row.values)
