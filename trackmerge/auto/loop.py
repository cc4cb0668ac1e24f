"""Tracks a plain training loop through its optimizers and its calls of `backward`."""

from __future__ import annotations

import functools
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from trackmerge.auto.models import models_of
from trackmerge.backends.base import Backend
from trackmerge.backends.handle import RunHandle
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.rank import identity
from trackmerge.rank.identity import Identity
from trackmerge.timing.hooks import Hook
from trackmerge.tracker import claims
from trackmerge.tracker.adapter import Adapter

_MAX_SEARCHES = 8  # Some loops make an optimizer in every step.
_MAX_EARLY_LOSSES = 1_024


class _LoopAdapter(Adapter):
    """The whole loop is one stage. The hub learns of the script's runs from whichever rank has opened one."""

    def __init__(self, config: Config, name: str, addresses: dict[Backend, Address]) -> None:
        super().__init__(config, name)
        self.has_stepped, self._addresses = False, addresses

    def open_runs(self) -> list[RunHandle]:
        return []

    def share_runs(self) -> None:
        self.context.reports.beside = list(self._addresses.values())

    def has_trained(self) -> bool:
        return self.has_stepped

    def before_close(self) -> None:
        self.share_runs()


class LoopWatcher:
    """The first step shows which models are trained, so phases are timed from the second."""

    def __init__(
        self, config: Config, addresses: dict[Backend, Address], give_up: Callable[[Exception], None]
    ) -> None:
        self._config, self._addresses, self._give_up = config, addresses, give_up
        self._adapter: _LoopAdapter | None = None
        self._who = Identity()
        self._pid = self._groups = self._searches = self._step = 0
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._covered: set[int] = set()  # The parameters of the timed models.
        self._timed_from = 0
        self._stepped = self._in_backward = self._off = False
        self._early: deque[Any] = deque(maxlen=_MAX_EARLY_LOSSES)  # Until a lone process becomes a rank.
        self._once = Once()
        self._watch_backward()

    def join(self, who: Identity) -> None:
        if self._running() and who == self._who:
            return  # The script has made its group anew.
        if earlier := self._running():
            earlier.stand_down()
        self._groups += who.world_size > 1
        self._seen.clear()
        self._who, self._pid, self._covered, self._searches = who, os.getpid(), set(), 0
        with claims.automatic():
            self._adapter = _LoopAdapter(self._config, f"auto.{self._groups}", self._addresses)
        self._adapter.begin_stage(who)

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.register_step_post_hook(self._hook(self._after_step))

    def share_runs(self) -> None:
        """Not before training has begun: a tracker that stands down until then must leave no run."""
        if (adapter := self._running()) and adapter.has_stepped:
            adapter.share_runs()

    def stand_down(self) -> None:
        self._off = True
        if torch.autograd.backward is self._backward:
            torch.autograd.backward = self._backward.__wrapped__
        if adapter := self._running():
            adapter.stand_down()

    def _running(self) -> _LoopAdapter | None:
        adapter = self._adapter
        return adapter if adapter and adapter.is_running and self._pid == os.getpid() else None

    def _hook(self, action: Callable[..., None]) -> Hook:
        def guarded(*arguments: Any) -> None:
            try:
                if not self._off:
                    action(*arguments)
            except Exception as error:
                self._off = True
                self._give_up(error)

        return Hook(guarded)

    def _watch_backward(self) -> None:
        own, note = torch.autograd.backward, self._hook(self._note_loss)

        @functools.wraps(own)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            nested, self._in_backward = self._in_backward, True
            try:
                if grad_tensors is None and not nested:
                    note(tensors)
                return own(tensors, grad_tensors, *args, **kwargs)
            finally:
                self._in_backward = nested

        self._backward = backward
        torch.autograd.backward = backward  # `Tensor.backward` calls it.

    def _note_loss(self, tensors: Any) -> None:
        loss = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return
        # Reading a distributed tensor whole would be a collective.
        loss = getattr(loss, "_local_tensor", loss).detach()
        if type(loss) is not torch.Tensor or loss.numel() != 1:
            return
        if adapter := self._running():
            updates = adapter.timers.updates
            self._step = self._step + self._stepped if updates is None else self._timed_from + updates
            self._stepped = False
            adapter.context.recorder.record({keys.BACKWARD_LOSS: loss}, self._step, 1.0, "mean")
        elif self._adapter is None:
            self._early.append(loss)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepped = True
        if optimizer in self._seen:
            return
        if self._adapter is None and not identity.is_loader_worker():
            self.join(Identity())  # Its RANK, if it has one, may be that of the rank that started it.
        self._seen.add(optimizer)
        if not (adapter := self._running()):
            return
        while self._early:
            adapter.context.recorder.record({keys.BACKWARD_LOSS: self._early.popleft()}, 0, 1.0, "mean")
        adapter.has_stepped = True
        adapter.share_runs()
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if self._config.instrument and self._covered.isdisjoint(held) and self._searches < _MAX_SEARCHES:
            self._searches += 1
            self._time(adapter, models_of(optimizer, held))

    def _time(self, adapter: _LoopAdapter, models: list[torch.nn.Module]) -> None:
        timers = adapter.timers
        if timers.updates is None:
            self._timed_from = self._step + 1
        for model in models:
            timers.instrument(model, None)
            self._covered.update(map(id, model.parameters()))
        if timers.updates is None and self._who.rank == 0:
            self._once.warn(
                "no module holds the optimizer's parameters, so phases are not timed. Call trackmerge.wrap and "
                "instrument in the script to get them.",
                level=logging.INFO,
            )
