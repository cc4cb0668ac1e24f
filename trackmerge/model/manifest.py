"""How an attempt at a run was set up: its settings and its sinks. A new field needs a default."""

from __future__ import annotations

import math
from typing import Literal

import msgspec

from trackmerge.model.config import Config, Layout
from trackmerge.model.run_calls import Order


class Volume(msgspec.Struct, frozen=True):
    """How much we may add to a run whose tracker suffers from too many values. See `publish/thinner.py`."""

    daily: bool = True  # The daily allowance applies.
    spares_samples: bool = False  # The daily allowance leaves samples out.
    quota: int | None = None  # The most that we may add in the whole run.
    has_system_metrics: bool = False  # Samples have a place outside the rows, and an allowance of their own.

    @classmethod
    def of(cls, config: Config, quota: int | None = None, *, has_system_metrics: bool = False) -> Volume:
        """A setting lifts the allowance only if it asks for at least as much as its default."""
        usual = Config()
        more_values = config.max_values_per_minute >= usual.max_values_per_minute
        more_samples = (config.sample_interval or math.inf) <= (usual.sample_interval or 0)
        return cls(
            daily=not (more_values and "max_values_per_minute" in config.chosen),
            spares_samples=more_samples and "sample_interval" in config.chosen,
            quota=quota,
            has_system_metrics=has_system_metrics,
        )


class Address(msgspec.Struct):
    """Enough to reopen a sink in another process. Only its backend knows what the `options` mean."""

    kind: str
    label: str
    run: str = ""
    options: dict[str, str] = {}
    owned: bool = False  # trackmerge opened the run, and so ends it.
    aliases: dict[str, str] = {}  # Keys that a framework names differently here than in its other trackers.
    volume: Volume | None = None
    layout: Layout | Literal["beside"] = "keys"  # With `beside`, no curve goes to the run itself.
    name: str = ""  # What the tracker calls the run, if that is known.
    order: Order | None = None


class Manifest(msgspec.Struct):
    """What a journal says about one attempt at a run."""

    world_size: int
    started: float  # When the run's first attempt began, in Unix seconds.
    config: Config
    sinks: list[Address]

    @property
    def name(self) -> str:
        """What the first tracker that has a name for the run calls it."""
        return next((address.name for address in self.sinks if address.name), "")
