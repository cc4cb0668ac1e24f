"""Chooses the adapter for a target."""

from __future__ import annotations

import os
from typing import Any

from trackmerge.records import Config
from trackmerge.tracker import Tracker


def wrap(target: Any = None, **settings: Any) -> Any:
    """Makes a logger count on every rank. Call it on every rank.

    `target` is a W&B run, an MLflow run, a `SummaryWriter`, a `Sink`, a list of these, or a callable that
    makes one and is called on rank 0 only. Other ranks may pass None; None on rank 0 keeps the journal only.
    Each keyword overrides the `TRACKMERGE_*` variable of the same name.
    """
    tracker = Tracker(target, _configure(settings))
    tracker._start()
    return tracker


def _configure(keywords: dict[str, Any]) -> Config:
    # Loading pydantic takes longer than all the rest of `wrap`, so it is left until there is a value to check.
    if not keywords and not any(name.upper().startswith("TRACKMERGE_") for name in os.environ):
        return Config()
    from trackmerge import settings

    return settings.load(keywords)
