"""The part of a backend that takes rows."""

from __future__ import annotations

import enum
import math

import msgspec

from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome, Row, Series, SeriesRow, Statistic


class Fault(enum.Enum):
    """What a failed write says about trying again."""

    PASSING = enum.auto()  # An outage. The same batch will go through later.
    REFUSED = enum.auto()  # Something in this batch, or its size, is not accepted.
    LASTING = enum.auto()  # Nothing will be accepted until a person acts.
    SEVERED = enum.auto()  # The connection through rank 0 is gone for good, and the run has to be reopened.
    UNKNOWN = enum.auto()


class Writer:
    """Takes rows for one run, from one thread at a time. It connects in its first write, so that is retried too."""

    def __init__(self, address: Address) -> None:
        self.address = address

    @property
    def parts(self) -> tuple[Writer, ...]:
        """The writer of the user's own run, and then that of any runs beside it."""
        return (self,)

    @property
    def has_runs_beside(self) -> bool:
        """Whether it may have opened runs of ours, which need an `end`."""
        return self.address.layout != "keys"

    def holder(self, series: Series) -> Writer:
        """The writer of the run that holds this series."""
        return self

    def name(self, series: Series) -> str:
        """What the series is called in this run."""
        alias = self.address.aliases.get(series.key.name)
        if alias and series.statistic != Statistic.MERGED:
            series = msgspec.structs.replace(series, key=series.key._replace(name=alias))
        return keys.name_of(series)

    def prepare(self) -> None:
        """Does slow set-up ahead of the first rows."""

    def write(self, rows: list[SeriesRow]) -> None:
        """If it raises, the same values are offered again."""
        raise NotImplementedError

    def after_page(self) -> None:
        """Called when a page of rows has been written. If it raises, the next call makes up for it."""

    def expect_repeats(self, address: Address, ended: float) -> None:
        """The next rows may have been written before, by the attempt that had this address and ended then."""

    def take_refused(self) -> int:
        """How many values `write` has passed over since the last call, because the tracker would refuse them."""
        return 0

    def awaits_users_keys(self) -> bool:
        """While true, the series that we add are held back, so that they cannot use up a limit on names."""
        return False

    def authorise(self, credentials: dict[str, str]) -> None:
        """Takes what the handle's `credentials` gave. It may be called during a write."""

    def memory(self) -> bytes:
        """JSON that a later writer for the same run gets through `recall`."""
        return b""

    def recall(self, memory: bytes) -> None:
        """Called before the first write."""

    def judge(self, error: Exception) -> Fault:
        return Fault.PASSING if isinstance(error, OSError) else Fault.UNKNOWN

    def announce(self, finding: Finding) -> None:
        """Shows a finding where the tracker has a place for one. It also gets later versions, of which few are news."""

    def abandon(self) -> None:
        """No more is written. A write may still be under way in another thread, which nobody will wait for."""

    def end(self, outcome: Outcome) -> None:
        """Ends the runs that trackmerge opened, if that can be done from outside rank 0."""

    def close(self, outcome: Outcome) -> None:
        """Lets go of a run that this writer had to reopen, once the job is over."""


def step_or_sample_number(row: Row | SeriesRow, started: float, interval: float) -> int:
    """For trackers that need a step. A sample's counts sample intervals from the start of the run."""
    if row.step is not None:
        return row.step
    return max(round(row.time / interval) - math.floor(started / interval), 0)
