"""What hosted MLflow services allow in one run, and which of our series fit."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from trackmerge.model import keys
from trackmerge.model.records import Scope, Series, Statistic

SMALLEST_BATCH = 250  # Azure ML's. A request of this size is never refused for its size.
_MODEL_VALUES = 1_000  # On Databricks.
_REMEMBERED_STEPS = 1_000
_OUR_SHARE = 5  # We use one part in so many.
# Where names are scarce, only these get one.
_ESSENTIAL = {
    (keys.STEP_RATE, Statistic.MERGED),
    (keys.phase("step"), Statistic.MERGED),
    ("gpu/utilization_percent", Statistic.MEAN),
    ("gpu/utilization_percent", Statistic.MIN),
    ("gpu/memory_used_gib", Statistic.MAX),
    ("process/memory_gib", Statistic.MAX),
}
_ESSENTIAL_KEYS = {name for name, _ in _ESSENTIAL}
_SPEAKS_OF_A_LIMIT = re.compile(r"limit|quota|maximum|too many|at most|exceed", re.IGNORECASE)


class Limits(NamedTuple):
    """None where no limit is known."""

    names: int | None = None
    points: int | None = None
    batch: int = 1_000  # Values in one request.
    # A logged model takes all the values of its step, and may have only so many. `log_model` raises above that.
    model_values: int | None = None

    @property
    def our_points(self) -> int | None:
        return None if self.points is None else self.points // _OUR_SHARE


def limits_of(uri: str) -> Limits:
    parts = urlsplit(uri)
    if parts.scheme == "azureml":
        return Limits(names=50, batch=SMALLEST_BATCH)
    if is_databricks(uri) or (parts.hostname or "").endswith((".databricks.com", ".azuredatabricks.net")):
        return Limits(points=1_000_000, model_values=_MODEL_VALUES)
    return Limits()


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def is_limit(error: Exception) -> bool:
    """Whether the server gives a limit as its reason. MLflow has no error code for that."""
    return bool(_SPEAKS_OF_A_LIMIT.search(str(error)))


def names_allowed(series: Series, limit: int) -> int:
    """One of our series gets a name in the user's run while that has fewer than so many."""
    return limit - limit // _OUR_SHARE if _is_essential(series) else 0


def names_allowed_in_child(series: Series, limit: int, *, of_a_rank: bool) -> int:
    """Likewise. Samples come before the first step, so they must leave room for what is logged then."""
    if of_a_rank:
        return limit // 2 if series.key.sampled and series.key.name not in _ESSENTIAL_KEYS else limit
    if series.statistic == Statistic.MERGED or _is_essential(series):
        return limit
    wanted = (Statistic.MEAN,) if series.key.sampled else (Statistic.MIN, Statistic.MAX)
    return limit * 2 // 3 if series.statistic in wanted and series.key.scope != Scope.DERIVED else 0


def _is_essential(series: Series) -> bool:
    return series.key.scope == Scope.HEALTH or (series.key.name, series.statistic) in _ESSENTIAL


class Room(msgspec.Struct):
    """What we have used of a run's limits, and what its server has refused. It is remembered across writers."""

    points: int = 0
    refused: set[str] = set()
    no_more_names: bool = False  # What names are left are the user's.
    no_more_points: bool = False
    at_step: dict[int, int] = {}  # How many values each recent step has, where a model could take too many.

    def refuses(self, new_name: str) -> bool:
        """For a series of ours."""
        return self.no_more_names or new_name in self.refused

    def fits_model(self, step: int, limits: Limits) -> bool:
        """Whether one more value of ours leaves the user half of what a model of this step may have."""
        return self.at_step.get(step, 0) < (limits.model_values or _MODEL_VALUES) // 2

    def count(self, step: int, limits: Limits) -> None:
        """Step 0 is the default of `log_model`. It is counted on any server, since a URI may not say which it is."""
        if limits.model_values or step == 0:
            self.at_step[step] = self.at_step.get(step, 0) + 1
            if len(self.at_step) > _REMEMBERED_STEPS:
                del self.at_step[next(each for each in self.at_step if each)]
