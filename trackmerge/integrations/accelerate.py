"""Makes `accelerator.log` count on every rank."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trackmerge.backends.handle import FrameworkCall, RunHandle
from trackmerge.backends.optional import Framework
from trackmerge.integrations import loggers
from trackmerge.integrations.relay import Relay, defining_class, split, try_lock
from trackmerge.model.config import Config
from trackmerge.rank.identity import Identity
from trackmerge.timing.parts import CHECKPOINT
from trackmerge.tracker.adapter import Adapter, Rule
from trackmerge.tracker.tracker import Tracker

_LOCK_TIMEOUT = 5.0


def wrap_accelerator(accelerator: Any, config: Config) -> Tracker:
    return (adapter_of(accelerator) or AcceleratorAdapter(accelerator, config)).tracker


def adapter_of(accelerator: Any) -> AcceleratorAdapter | None:
    return accelerator.log.adapter if isinstance(accelerator.log, _Replacement) else None


@dataclass(frozen=True)
class _Replacement:
    """Stands in for a method. In a copy of the accelerator, as a DataLoader worker gets, it is that method again."""

    accelerator: Any
    name: str
    adapter: AcceleratorAdapter | None = None
    ours: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.ours or partial(getattr(type(self.accelerator), self.name), self.accelerator)
        return call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replacement, (self.accelerator, self.name)


class AcceleratorAdapter(Adapter):
    """Replaces some of the accelerator's methods, on this one object."""

    def __init__(self, accelerator: Any, config: Config) -> None:
        super().__init__(config)
        self._accelerator = accelerator
        self._who = Identity(accelerator.process_index, accelerator.num_processes)
        self._trackers_lock = threading.RLock()
        self._has_trackers = bool(accelerator.trackers)
        self._own_log = self._replace("log", self._log)
        self._own_init_trackers = self._replace("init_trackers", self._init_trackers)
        self._own_end_training = self._replace("end_training", self._end_training)
        for name in ("prepare", "prepare_model"):
            self._replace(name, partial(self._prepare, getattr(accelerator, name)))
        for name in ("save_state", "save_model", "save"):
            self._replace(name, partial(self._save, getattr(accelerator, name)))
        self._begin_if_ready()
        self._time_trainable(getattr(accelerator, "_models", ()))  # It has no public list of them.

    def target(self) -> Any:
        return None if self._who.rank else self._accelerator

    def stand_down(self) -> None:
        super().stand_down()
        for name, method in list(vars(self._accelerator).items()):
            if isinstance(method, _Replacement):
                delattr(self._accelerator, name)

    def _replace(self, name: str, ours: Callable[..., Any]) -> Any:
        own = getattr(self._accelerator, name)
        setattr(self._accelerator, name, _Replacement(self._accelerator, name, self, ours))
        return own

    def _log(self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        if self.accepts_step(step) and self.merges():
            numbers, values = split(values)
            # Each tracker shows a nested dict in its own way, so it goes to them as well.
            nested = {key: _numbers_in(value) for key, value in values.items() if isinstance(value, Mapping)}
            self.log(
                {**numbers, **nested}, step, Rule(), FrameworkCall(step is not None, bool(values), log_kwargs)
            )
            if not values:
                return
        with try_lock(self._trackers_lock, _LOCK_TIMEOUT):
            self._own_log(values, step=step, log_kwargs=log_kwargs or {})

    def _prepare(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        prepared = own(*args, **kwargs)
        self._time_trainable(prepared if isinstance(prepared, tuple) else [prepared])
        return prepared

    def _save(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.pause(CHECKPOINT):
            return own(*args, **kwargs)

    def _time_trainable(self, things: Iterable[Any]) -> None:
        for thing in things:
            if isinstance(thing, torch.nn.Module) and any(p.requires_grad for p in thing.parameters()):
                self.time(thing)

    def _init_trackers(self, *args: Any, **kwargs: Any) -> None:
        if self._has_trackers:
            self.end_stage("finished")  # The next run of a sweep, whose values must not go to the last one.
        self._own_init_trackers(*args, **kwargs)
        self._has_trackers = True
        self._begin_if_ready()

    def _end_training(self) -> None:
        self.close()
        self._own_end_training()

    def _begin_if_ready(self) -> None:
        if self.can_bind(closing=False):
            self.begin_stage(self._who)
        else:
            self.close_at_exit()  # `init_trackers` may never come.

    def can_bind(self, *, closing: bool) -> bool:
        """Rank 0 waits for `init_trackers`. The others cannot, because many scripts call it on rank 0 alone."""
        accelerator = self._accelerator
        return bool(self._who.rank or accelerator.trackers or not accelerator.log_with or closing)

    def open_runs(self) -> list[RunHandle]:
        return [self._run_of(tracker) for tracker in self._accelerator.trackers]

    def _run_of(self, tracker: Any) -> RunHandle:
        beneath = _beneath(tracker, self.config)
        if beneath and loggers.backend_of_class(defining_class(tracker, "log")):
            return beneath

        def write(values: dict[str, float], step: int) -> None:
            tracker.log(values, step=step)

        return Relay(tracker, write, self.config, self._trackers_lock, beneath=beneath)


def _numbers_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    numbers, rest = split({str(key): value for key, value in values.items()})
    return numbers | {key: _numbers_in(value) for key, value in rest.items() if isinstance(value, Mapping)}


def _beneath(tracker: Any, config: Config) -> RunHandle | None:
    stock = {kind.__name__ for kind in type(tracker).__mro__ if kind.__module__.startswith("accelerate.")}
    if stock - {"GeneralTracker"}:
        return loggers.run_under(tracker, Framework(config))
    # The custom tracker in Accelerate's guide shows no run, but has its library's name.
    return loggers.run_shown_by(tracker, "tracker", Framework(config), tracker.name)
