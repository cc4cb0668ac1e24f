"""The adapter behind one wrapped logger."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from trackmerge.backends.handle import FrameworkCall, RunHandle
from trackmerge.backends.optional import Framework
from trackmerge.integrations import loggers
from trackmerge.integrations.lightning import private, targets
from trackmerge.model.config import Config
from trackmerge.model.notices import Once
from trackmerge.model.records import Op
from trackmerge.rank import identity
from trackmerge.rank.calls import Signal
from trackmerge.rank.identity import Identity
from trackmerge.timing.parts import CHECKPOINT
from trackmerge.tracker.adapter import Adapter, Rule

_once = Once()
living: weakref.WeakValueDictionary[str, LoggerAdapter] = weakref.WeakValueDictionary()  # By token.


class LoggerAdapter(Adapter):
    """Follows whichever Trainer or Fabric uses the logger. It is pickled with the logger for spawned ranks."""

    def __init__(
        self, logger: Any, config: Config, name: str | None = None, token: str | None = None
    ) -> None:
        super().__init__(config, name, token)
        self.logger = logger
        self.logger_lock = threading.RLock()  # Few loggers expect calls from two threads.
        self.earlier_rules: dict[str, Rule] = {}  # Of the loaders that an evaluation has finished.
        self.evaluation = contextlib.ExitStack()  # Holds the pause between two of the Trainer's hooks.
        self._trainer: Any = None
        self._expects_ranks = self._expects_trainer = False
        # Lightning numbers the batches of all evaluations in a row, each rank for itself.
        self._batches_agree = self._will_agree = True
        living[self.token] = self

    def enter(self, trainer: Any) -> None:
        """Begins the Trainer's stage, unless it has begun already."""
        if self._trainer is not trainer or not self.is_open:
            self.begin_stage(Identity(trainer.global_rank, trainer.world_size), self._current_step)
            self._trainer, self.earlier_rules = trainer, {}
            self.context.remarks.by_lightning = trainer.world_size > 1
            self.pause_in(trainer, "save_checkpoint", CHECKPOINT)

    def merges(self) -> bool:
        # Outside a Trainer's stages, a process alone has nothing to merge. It may be about to fork the ranks,
        # and must not go on writing beside them.
        for_trainer = (self._expects_trainer or self.has_run) and not self._expects_ranks
        if for_trainer and not self.is_running and self._is_launcher():
            return False
        return super().merges()

    def expect_trainer(self) -> None:
        """A Trainer has been made, which may launch ranks from this process."""
        if not self._expects_ranks:
            self._expects_trainer = True
            self._stop_logging_alone()

    def expect_ranks(self) -> None:
        """Fabric has no hook at launch, and a rank must join even if it never logs."""
        if not self._expects_ranks:
            self._stop_logging_alone()
            self._expects_ranks = True
            self.bind_when_launched()

    def begin_evaluation(self, *, is_even: bool) -> None:
        if self._trainer and self._trainer.world_size > 1 and not self._trainer.sanity_checking:
            self._batches_agree, self._will_agree = self._will_agree, self._will_agree and is_even

    def watch_monitors(self, trainer: Any) -> None:
        name = targets.namer(self.logger)
        for key, watcher in private.monitored(trainer).items() if trainer.world_size > 1 else ():
            self.monitor(name(key), watcher)

    def log_numbers(self, numbers: Mapping[str, Any], step: int | None, *, has_more: bool) -> None:
        trainer, name = self._trainer, targets.namer(self.logger)
        known = private.rules(trainer, self.earlier_rules) if trainer else {}
        rules = {key: known.get(key, Rule()) for key in numbers}
        if not self._batches_agree and trainer and trainer.evaluating:
            self._leave_batches_to_rank_zero(rules)
        if (
            "epoch" in known
            and len(rules) > 1
            and all(rules[key].rank_zero_only for key in rules if key != "epoch")
        ):
            # The other ranks may not make this call at all.
            rules["epoch"] = Rule(Op.SAME, rank_zero_only=True)
        calls: dict[Rule, dict[str, Any]] = defaultdict(dict)
        for key, value in numbers.items():
            calls[rules[key]][name(key)] = value
        has_step = step is not None
        if trainer and step is None:
            step = private.logging_step(trainer)
        elif trainer and step != private.logging_step(trainer):
            self.context.recorder.signal(Signal.RATE_FROM_TIMERS)  # These steps are not the optimizer's.
        parts = [part for part in calls.items() if not (part[0].rank_zero_only and trainer.global_rank)]
        for number, (rule, values) in enumerate(parts or [(Rule(), {})], 1):
            self.log(values, step, rule, FrameworkCall(has_step, has_more or number < len(parts)))

    def _leave_batches_to_rank_zero(self, rules: dict[str, Rule]) -> None:
        """The same number may by now stand for batches of different epochs."""
        for key, rule in rules.items():
            if rule.batches and not rule.rank_zero_only:
                rules[key] = rule._replace(rank_zero_only=True)
                if self._trainer.global_rank == 0:
                    _once.warn(
                        "%r is logged for each batch of an evaluation in which the ranks may have unequal numbers of "
                        "batches. From the second evaluation on, its curve is rank 0's alone. Values for the whole "
                        "epoch are merged as usual.",
                        key,
                    )

    def open_runs(self) -> list[RunHandle]:
        self.context.journal_name = self.token[:12]
        return [targets.open_run(self.logger, Framework(self.config), self.logger_lock)]

    def target(self) -> Any:
        who = self.who
        return None if (who.rank if who else private.launcher_rank()) else self.logger

    def can_bind(self, *, closing: bool) -> bool:
        # Lightning's launcher runs the whole script again in each rank, and sets no RANK.
        return self.who is not None or private.launcher_rank() == 0

    def stage_ended(self) -> None:
        self.evaluation.close()
        if self._trainer:
            self.forget_models()
        self._trainer = None

    def reduce_tracker(self) -> tuple[Any, ...]:
        return getattr, (self, "tracker")

    def __reduce__(self) -> tuple[Any, ...]:
        self.note_handed_on()
        if multiprocessing.context.get_spawning_popen() is not None and self._is_launcher():
            self._stop_logging_alone()
            if backend := loggers.backend_under(self.logger):
                backend.before_spawn(self.logger)
        return _unpickle, (self.logger, self.config, self.name, self.token, self._expects_ranks)

    def _current_step(self) -> int | None:
        trainer = self._trainer
        return private.logging_step(trainer) if trainer else None

    def _is_launcher(self) -> bool:
        """Whether this process may start ranks. One that is a rank already spawns only DataLoader workers."""
        return not (self.in_stage or self.config.disabled or identity.current())

    def _stop_logging_alone(self) -> None:
        if self.is_running and self._is_launcher():
            self.end_stage("finished")


def _unpickle(logger: Any, config: Config, name: str, token: str, expects_ranks: bool) -> LoggerAdapter:
    if (adapter := living.get(token)) is None:
        adapter = LoggerAdapter(logger, config, name, token)
        if expects_ranks:
            adapter.expect_ranks()
    return adapter
