"""Every rank's metrics and GPU stats in one W&B or MLflow run."""

import typing as _typing

from trackmerge.backends.custom import Sink
from trackmerge.collectives import gather, reduce
from trackmerge.model.records import Row
from trackmerge.tracker.tracker import Tracker
from trackmerge.wrap import prepare_torch as _prepare_torch
from trackmerge.wrap import wrap

__all__ = ["Row", "Settings", "Sink", "Tracker", "gather", "reduce", "wrap"]

_prepare_torch()

if _typing.TYPE_CHECKING:
    from trackmerge.settings import Settings
else:

    def __getattr__(name: str) -> object:
        # pydantic would double the time that this import takes.
        if name != "Settings":
            raise AttributeError(f"module 'trackmerge' has no attribute {name!r}")
        from trackmerge.settings import Settings

        return Settings
