"""Keeps the tracker's saved view and the report up to date, beside the hub's own work."""

from __future__ import annotations

from trackmerge.journal.attempt import Attempt
from trackmerge.records import Manifest
from trackmerge.sinks.base import Destination


class Presenter:
    """The hub's loop calls these methods, so none of them may wait."""

    def __init__(self, attempt: Attempt, manifest: Manifest, destinations: list[Destination]) -> None:
        pass

    def withdraw(self, destination: Destination) -> None:
        """This sink can no longer be written to."""

    def finish(self, deadline: float) -> bool:
        """Starts the last update, and says whether it is over. It is polled until the monotonic `deadline`."""
        return True

    def close(self) -> None:
        """The hub exits next."""
