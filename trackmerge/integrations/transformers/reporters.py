"""Finds the runs that `report_to` has opened."""

from __future__ import annotations

import functools
from typing import Any

from trackmerge.backends import registry
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import Framework, StockLoggers
from trackmerge.integrations import loggers
from trackmerge.model.config import Config
from trackmerge.model.notices import Once


class Reporters:
    """The Trainer's callbacks that write to a tracker for which there is a backend."""

    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer, self._config = trainer, config
        self._runs: dict[StockLoggers, Any] = {}
        self._once = Once()

    def loss_key(self) -> str:
        """Some callbacks log `loss` as it is, and others put `train/` before it."""
        names = {backend.logged_name(callback, "loss") for callback, backend in self._callbacks()}
        return names.pop() if len(names) == 1 else "train/loss"

    def open(self, training: bool) -> list[RunHandle]:
        self._warn_of_others()
        found = (self._run_of(callback, backend, training) for callback, backend in self._callbacks())
        return [handle for handle in found if handle]

    def _callbacks(self) -> list[tuple[Any, StockLoggers]]:
        callbacks = self._trainer.callback_handler.callbacks
        return [(each, backend) for each in callbacks if (backend := loggers.backend_under(each))]

    def _run_of(self, callback: Any, backend: StockLoggers, training: bool) -> RunHandle | None:
        trainer = self._trainer
        framework = Framework(self._config)
        if not training:
            arguments = (trainer.args, trainer.state, trainer.control)
            set_up = functools.partial(callback.on_train_begin, *arguments, model=trainer.model)
            framework = framework._replace(set_up=set_up, earlier=self._runs.get(backend))
        if handle := backend.run_under(callback, framework):
            self._runs[backend] = handle.wrapped
            if (own := backend.logged_name(callback, "loss")) != self.loss_key():
                handle.address.aliases = {self.loss_key(): own}
        return handle

    def _warn_of_others(self) -> None:
        names = set(self._trainer.args.report_to or ()) - {"none"}
        if others := sorted(name for name in names if not registry.backend_named(name)):
            self._once.warn(
                "report_to=%s gets the Trainer's own values only. Each rank's loss and the system stats go to "
                "%s and the journal.",
                others,
                ", ".join(backend.label for backend in loggers.backends()),
            )
