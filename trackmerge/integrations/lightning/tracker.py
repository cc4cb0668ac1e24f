"""The tracker behind one wrapped logger."""

from __future__ import annotations

import multiprocessing.context
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from trackmerge.integrations.hosted import HostedTracker
from trackmerge.integrations.lightning import private, targets
from trackmerge.records import Config, Outcome
from trackmerge.tracker import Identity, Target, current_identity

living: weakref.WeakValueDictionary[str, LoggerTracker] = weakref.WeakValueDictionary()


class LoggerTracker(HostedTracker):
    def __init__(
        self, logger: Any, config: Config, name: str | None = None, token: str | None = None
    ) -> None:
        super().__init__(config, name, token)
        self._logger = logger
        self._logger_lock = threading.RLock()  # Few loggers expect calls from two threads.
        self._trainer: Any = None
        self._last_step: int | None = None
        self._earlier_rules: dict[str, private.Rule] = {}
        self._expects_ranks = self._expects_trainer = False
        living[self._token] = self

    @property
    def target(self) -> Any:
        who = self._binding.who if self._binding else current_identity()
        return None if (who.rank if who else private.launcher_rank()) else self._logger

    def __reduce__(self) -> tuple[Any, ...]:
        self._travelled = True
        if multiprocessing.context.get_spawning_popen() is not None and self._is_launcher():
            self._prepare_for_spawn()
        return _arrive, (self._logger, self._config, self._name, self._token, self._expects_ranks)

    def _enter(self, trainer: Any) -> None:
        if self._trainer is not trainer or self._state != "open":
            self._begin(Identity(trainer.global_rank, trainer.world_size))
            self._trainer, self._earlier_rules = trainer, {}
            self._timers.framework_step = self._current_step

    def _end(self, outcome: Outcome) -> None:
        try:
            super()._end(outcome)
        finally:
            if self._trainer:
                self._models.clear()
            self._trainer = self._timers.framework_step = None

    def _merges(self) -> bool:
        # Outside a Trainer's stages, a process alone has nothing to merge. It may be about to fork the ranks,
        # and must not go on writing beside them.
        for_trainer = (self._expects_trainer or self._has_run) and not self._expects_ranks
        if for_trainer and not self._binding_is_open() and self._is_launcher():
            return False
        return super()._merges()

    def _expect_trainer(self) -> None:
        if not self._expects_ranks:
            self._expects_trainer = True
            self._stop_logging_alone()

    def _expect_ranks(self) -> None:
        """Fabric has no hook at launch, and a rank must join even if it never logs."""
        if not self._expects_ranks:
            self._stop_logging_alone()
            self._expects_ranks = True
            if not (self._binding or self._paused or self._config.disabled):
                self._start()

    def _log_numbers(self, numbers: Mapping[str, Any], step: int | None) -> None:
        trainer, name = self._trainer, targets.namer(self._logger)
        rules = private.rules(trainer, self._earlier_rules) if trainer else {}
        calls: dict[private.Rule, dict[str, Any]] = defaultdict(dict)
        for key, value in numbers.items():
            calls[rules.get(key, private.Rule())][name(key)] = value
        if step is None and trainer:
            step = private.logging_step(trainer)
        for rule, values in calls.items():
            if not (rule.rank_zero_only and trainer.global_rank):
                self._log_reduced(values, step, rule.weight, rule.op, rule.batches)
        self._last_step = step

    def _current_step(self) -> int | None:
        trainer = self._trainer
        return private.logging_step(trainer) if trainer else self._last_step

    def _open_targets(self) -> list[Target]:
        target = targets.open_target(self._logger, self._config, self._logger_lock, self._current_step)
        target.journal_name = self._token[:12]
        return [target]

    def _can_bind(self) -> bool:
        # Lightning's launcher runs the whole script again in each rank, and sets no RANK.
        return bool(current_identity() or self._seen) or private.launcher_rank() == 0

    def _is_launcher(self) -> bool:
        """A rank spawns processes too, for its DataLoader."""
        return not (self._running or self._config.disabled or current_identity())

    def _binding_is_open(self) -> bool:
        return self._binding is not None and self._state == "open"

    def _stop_logging_alone(self) -> None:
        if self._binding_is_open() and self._is_launcher():
            self._end("finished")

    def _prepare_for_spawn(self) -> None:
        self._stop_logging_alone()
        if targets.family(self._logger) == "MLFlowLogger":
            # Otherwise each launch would open a run that this process never hears of.
            _ = self._logger.run_id


def _arrive(logger: Any, config: Config, name: str, token: str, expects_ranks: bool) -> LoggerTracker:
    if (tracker := living.get(token)) is None:
        tracker = LoggerTracker(logger, config, name, token)
        if expects_ranks:
            tracker._expect_ranks()
    return tracker
