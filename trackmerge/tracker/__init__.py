"""The public `Tracker` and its life cycle. The other names here are for the integrations."""

from trackmerge.sinks.base import Target
from trackmerge.sinks.mlflow import MlflowTarget, address_of
from trackmerge.sinks.wandb import WandbTarget
from trackmerge.tracker.core import Tracker

__all__ = ["MlflowTarget", "Target", "Tracker", "WandbTarget", "address_of"]
