"""Makes `accelerator.log` count on every rank."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trackmerge.integrations.hosted import HostedTracker
from trackmerge.integrations.relay import Relay, defining_class, split, turn, wandb_beneath
from trackmerge.records import Config, Outcome
from trackmerge.tracker import (
    Identity,
    MlflowTarget,
    Target,
    TensorBoardTarget,
    WandbTarget,
    address_of,
    exits,
)

_PATIENCE = 5.0


def wrap_accelerator(accelerator: Any, config: Config) -> HostedTracker:
    earlier = accelerator.log.tracker if isinstance(accelerator.log, _Replacement) else None
    return earlier or AcceleratorTracker(accelerator, config)


@dataclass(frozen=True)
class _Replacement:
    """Stands in for a method. In a copy of the accelerator, as a DataLoader worker gets, it is that method again."""

    accelerator: Any
    name: str
    tracker: AcceleratorTracker | None = None
    ours: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.ours or partial(getattr(type(self.accelerator), self.name), self.accelerator)
        return call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replacement, (self.accelerator, self.name)


class AcceleratorTracker(HostedTracker):
    """Replaces some of the accelerator's methods, on this one object."""

    def __init__(self, accelerator: Any, config: Config) -> None:
        super().__init__(config)
        self._accelerator = accelerator
        self._who = Identity(accelerator.process_index, accelerator.num_processes)
        self._trackers_lock = threading.RLock()
        self._closing = False
        self._has_trackers = bool(accelerator.trackers)
        self._own_log = self._replace("log", self._log)
        self._own_init_trackers = self._replace("init_trackers", self._init_trackers)
        self._own_end_training = self._replace("end_training", self._end_training)
        for name in ("prepare", "prepare_model"):
            self._replace(name, partial(self._prepare, getattr(accelerator, name)))
        self._begin_if_ready()
        self._time_trainable(getattr(accelerator, "_models", ()))  # It has no public list of them.

    @property
    def target(self) -> Any:
        return None if self._who.rank else self._accelerator

    def _replace(self, name: str, ours: Callable[..., Any]) -> Any:
        own = getattr(self._accelerator, name)
        setattr(self._accelerator, name, _Replacement(self._accelerator, name, self, ours))
        return own

    def _log(self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        if self._can_place(step) and self._merges():
            numbers, values = split(values)
            # Each tracker shows a nested dict in its own way, so it goes to them as well.
            nested = {key: _numbers_in(value) for key, value in values.items() if isinstance(value, Mapping)}
            self._log_reduced({**numbers, **nested}, step)
            if not values:
                return
        with turn(self._trackers_lock, _PATIENCE):
            self._own_log(values, step=step, log_kwargs=log_kwargs or {})

    def _prepare(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        prepared = own(*args, **kwargs)
        self._time_trainable(prepared if isinstance(prepared, tuple) else [prepared])
        return prepared

    def _time_trainable(self, things: Iterable[Any]) -> None:
        for thing in things:
            if isinstance(thing, torch.nn.Module) and any(p.requires_grad for p in thing.parameters()):
                self._time(thing)

    def _init_trackers(self, *args: Any, **kwargs: Any) -> None:
        if self._has_trackers:
            self._end("finished")  # The next run of a sweep, whose values must not go to the last one.
        self._own_init_trackers(*args, **kwargs)
        self._has_trackers = True
        self._begin_if_ready()

    def _end_training(self) -> None:
        self._shut("finished")
        self._own_end_training()

    def _begin_if_ready(self) -> None:
        if self._can_bind():
            self._begin(self._who)
        else:
            exits.add(self)  # If `init_trackers` never comes, the other ranks still need a hub at exit.

    def _can_bind(self) -> bool:
        """Rank 0 waits for `init_trackers`. The others cannot, because many scripts call it on rank 0 alone."""
        accelerator = self._accelerator
        return bool(self._who.rank or accelerator.trackers or not accelerator.log_with or self._closing)

    def _close(self, outcome: Outcome, at_exit: bool) -> None:
        self._closing = True
        try:
            super()._close(outcome, at_exit)
        finally:
            self._closing = False

    def _open_targets(self) -> list[Target]:
        return [self._target_of(tracker) for tracker in self._accelerator.trackers]

    def _target_of(self, tracker: Any) -> Target:
        beneath = _beneath(tracker, self._config)
        if beneath and _is_stock(defining_class(tracker, "log")):
            return beneath

        def write(values: dict[str, float], step: int) -> None:
            tracker.log(values, step=step)

        return Relay(tracker, write, self._config, self._trackers_lock, beneath=beneath)


def _numbers_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    numbers, rest = split({str(key): value for key, value in values.items()})
    return numbers | {key: _numbers_in(value) for key, value in rest.items() if isinstance(value, Mapping)}


def _is_stock(kind: type | None) -> bool:
    return kind is not None and kind.__module__.startswith("accelerate.")


def _beneath(tracker: Any, config: Config) -> Target | None:
    kinds = {kind.__name__ for kind in type(tracker).__mro__ if _is_stock(kind)}
    if "WandBTracker" in kinds and not tracker.tracker.disabled:
        return WandbTarget(tracker.tracker, time.time())
    if "MLflowTracker" in kinds:
        import mlflow

        return MlflowTarget(tracker, address_of(tracker.tracker.info.run_id, mlflow.get_tracking_uri()))
    if "TensorBoardTracker" in kinds:
        return TensorBoardTarget(tracker.tracker, time.time(), config.sample_interval or 1.0)
    if kinds - {"GeneralTracker"}:
        return None
    # The custom tracker in Accelerate's guide has this name, and calls `wandb.log`.
    current = wandb_beneath(sys.modules.get("wandb"), "run") if tracker.name == "wandb" else None
    return wandb_beneath(tracker, "tracker") or current
