"""Tells apart the times that a job comes back to one step, as with `step=batch_idx`."""

from __future__ import annotations


class Visits:
    """Counts how often each slot has been visited, in memory that does not grow with a regular schedule.

    Slots are kept as arithmetic runs. When irregular steps make too many runs, they collapse into one
    range that counts as visited more often than any of its slots was. So a count may be too high, but it
    never repeats, and two visits never share a number.
    """

    __slots__ = ("_floor", "_length", "_runs", "_start", "_stride", "_top", "highest")
    _MAX_RUNS = 256

    def __init__(self) -> None:
        self._runs: dict[range, int] = {}
        self._start = self._length = self._top = 0
        self._stride = 1
        self.highest = -(2**64)
        self._floor = (range(0), 0)

    def count(self, slot: int) -> int:
        if slot > self.highest:
            return 0
        span, level = self._floor
        earlier = sum(times for run, times in self._runs.items() if slot in run)
        return earlier + (slot in self._current()) + (level if slot in span else 0)

    def add(self, slot: int) -> int:
        """Records a visit, and returns how many came before it."""
        if slot > self.highest:
            self.highest, before = slot, 0
        else:
            before = self.count(slot)
            self._top = max(self._top, before)
        if self._length == 1 and slot != self._start:
            self._stride = slot - self._start
        if self._length and slot == self._start + self._stride * self._length:
            self._length += 1
        else:
            self._begin_run(slot)
        return before

    def dump(self) -> list[int]:
        span, level = self._floor
        head = [self._start, self._stride, self._length, self._top, max(self.highest, -(2**63))]
        runs = [n for run, times in self._runs.items() for n in (run.start, run[-1], run.step, times)]
        return [*head, span.start, span.stop - 1, level, *runs]

    @classmethod
    def load(cls, numbers: list[int]) -> Visits:
        self = cls()
        self._start, self._stride, self._length, self._top, self.highest, low, high, level = numbers[:8]
        self._floor = (range(low, high + 1), level)
        for index in range(8, len(numbers), 4):
            first, last, stride, times = numbers[index : index + 4]
            self._runs[range(first, last + stride, stride)] = times
        return self

    def _current(self) -> range:
        return range(self._start, self._start + self._stride * self._length, self._stride)

    def _begin_run(self, slot: int) -> None:
        if self._length:
            run = self._current()
            self._runs[run] = self._runs.get(run, 0) + 1
        if len(self._runs) > self._MAX_RUNS:
            ends = [end for run in (*self._runs, self._floor[0]) if run for end in (run[0], run[-1])]
            self._floor = (range(min(ends), max(ends) + 1), self._top + 1)
            self._runs.clear()
        self._start, self._stride, self._length = slot, 1, 1
