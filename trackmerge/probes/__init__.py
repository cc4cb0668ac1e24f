"""Each probe reads one GPU, process or host. A field that cannot be read is absent, never zero."""

from __future__ import annotations

from trackmerge.model.records import Key, Op, Scope

Readings = dict[Key, float]
GIB = 2**30
MIB = 2**20


def stat(name: str, *, adds_up: bool = False) -> Key:
    """The key of a stat. Its first word says what is measured: `gpu`, `process` or `host`."""
    subject = name.partition("/")[0]
    scope = Scope.NODE_SAMPLE if subject == "host" else Scope.RANK_SAMPLE
    return Key(name, scope, Op.SUM if adds_up else Op.MEAN, subject)


class Rates:
    """Turns growing counters into rates. A first reading, or one after a reset, gives none."""

    def __init__(self) -> None:
        self._last: dict[Key, tuple[float, float]] = {}

    def per_second(self, counters: Readings, now: float) -> Readings:
        rates = {}
        for key, count in counters.items():
            before, then = self._last.get(key, (count, now))
            if now > then and count >= before:
                rates[key] = (count - before) / (now - then)
            self._last[key] = (count, now)
        return rates
