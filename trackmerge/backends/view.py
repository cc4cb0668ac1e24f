"""The part of a backend that shows charts. Its methods may wait on the network."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from trackmerge.model.records import Chart, Series
from trackmerge.model.redaction import brief


class Unavailable(Exception):
    """No view can be made until a person acts. The message says what they should do."""


class Link(NamedTuple):
    """Where the charts are. With a `command`, that has to be run first."""

    url: str
    command: str = ""

    def __str__(self) -> str:
        return f"{self.url} once you run: {self.command}" if self.command else self.url


class View(Protocol):
    """A tracker's saved view, and its place for the report. `show` and `attach` may run at the same time."""

    takes_report: bool
    waits_for: str  # A command that the user must run before the view can be made, if there is one.

    def prepare(self) -> None:
        """Loads what the other methods need, so that a short job does not wait for that at close."""

    def show(self, charts: list[Chart], single_rank_series: list[Series]) -> Link:
        """Creates the view or brings it up to date."""

    def attach(self, report: Path, *, last: bool) -> None: ...

    def record(self, figures: dict[str, float]) -> None:
        """Stores figures of the whole run, where the table of runs can sort by them."""


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unavailable) else brief(error)
