"""Gives MLflow 3's logged models the merged values of their step.

`log_model` copies the values that the run has at the model's step, and `mlflow.log_metric` adds later ones. A merged
value may come too late for the former, and does not pass through the latter. So the run's models are looked up after
values have been written: a model that is logged after that finds the values by itself.
"""

from __future__ import annotations

from collections import deque
from typing import Any

_MAX_UNCHECKED = 100_000


class LoggedModels:
    """The metrics here are MLflow's own `Metric` objects."""

    def __init__(self) -> None:
        self._unchecked: deque[Any] = deque(maxlen=_MAX_UNCHECKED)

    @property
    def has_unchecked(self) -> bool:
        return bool(self._unchecked)

    def note_written(self, metrics: list[Any]) -> None:
        self._unchecked.extend(metrics)

    def owed(self, run: Any) -> list[Any]:
        """Copies of the values that were written since the last `settle`, for the models of their steps."""
        outputs = getattr(getattr(run, "outputs", None), "model_outputs", None) or ()  # MLflow 2 has none.
        ids: dict[int, list[str]] = {}
        for output in outputs:
            ids.setdefault(output.step, []).append(output.model_id)
        return [
            type(metric)(metric.key, metric.value, metric.timestamp, metric.step, model_id=model)
            for metric in self._unchecked
            for model in ids.get(metric.step, ())
        ]

    def settle(self) -> None:
        self._unchecked.clear()
