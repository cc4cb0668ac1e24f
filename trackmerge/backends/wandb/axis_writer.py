"""Writes each row as it comes, against axes of its own, so that `_step` only counts the rows.

That suits a run of ours, such as the companion. It also completes a run from the rows that formats 1 and 2 stored.
"""

from __future__ import annotations

import msgspec

from trackmerge.backends.wandb.writer import WandbWriter
from trackmerge.model import keys
from trackmerge.model.records import SeriesRow


class AxisWriter(WandbWriter):
    """Rows may come in any order of steps."""

    def write(self, rows: list[SeriesRow]) -> None:
        self._catch_up()
        self._send_stats([row for row in rows if row.seats is not None])
        for row in rows:
            if row.call:
                with self._defining:
                    for name in row.call.names:
                        self._define_theirs(name)
                self._send_call(row.call)
            if row.seats is None:
                self.run.log(self._encode(row))
        # `log` only queues. Once this round trip is back, W&B's own service has the rows.
        self.run.status()

    def _usual_axis(self, name: str) -> str:
        return self.address.options["axis"]

    def _define_theirs(self, name: str) -> None:
        theirs = self._theirs.of(name)
        if name != self.address.options["axis"]:
            self._define(name, msgspec.structs.replace(theirs, axis=theirs.axis or self._usual_axis(name)))

    def _encode(self, row: SeriesRow) -> dict[str, float]:
        places: dict[str, float]
        if row.step is None:
            places, encoded = {keys.SECONDS_AXIS: max(row.time - self._started, 0.0)}, {}
        else:
            usual = self.address.options["axis"]
            places = {usual: row.step, keys.STEP_AXIS: row.step, **row.axes}
            encoded = {usual: places[usual]}
        values = {}
        for series, value in row.values.items():
            name, axis = self._line(series)
            values[name] = value
            if axis in places:
                encoded[axis] = places[axis]
        return {**encoded, **values, "_timestamp": row.time}
