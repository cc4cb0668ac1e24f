"""Chooses the display for a sink."""

from __future__ import annotations

from trackmerge.sinks.base import Destination
from trackmerge.sinks.mlflow import MlflowDestination
from trackmerge.sinks.wandb import WandbDestination
from trackmerge.views.base import Display
from trackmerge.views.mlflow import MlflowDisplay
from trackmerge.views.wandb import WandbDisplay


def display_for(destination: Destination | None, *, live: bool) -> Display | None:
    if isinstance(destination, MlflowDestination):
        return MlflowDisplay(destination)
    return WandbDisplay(destination, live=live) if isinstance(destination, WandbDestination) else None
