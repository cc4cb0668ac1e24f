"""Tracks a plain training loop through its optimizers, its calls of `backward` and its logs."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from trackmerge.auto import mailbox
from trackmerge.auto.losses import Losses
from trackmerge.auto.restarts import Restarts
from trackmerge.backends.handle import RunHandle
from trackmerge.journal import lineage
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.model.records import Op
from trackmerge.rank import identity
from trackmerge.rank.identity import Identity
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook, Patch
from trackmerge.tracker import claims
from trackmerge.tracker.adapter import Adapter
from trackmerge.tracker.targets import journal_root

_MAIL_INTERVAL = 0.5
# The loops in which the workers of multiprocessing, concurrent.futures and joblib take their tasks.
_POOLS = (
    ("multiprocessing.pool", "worker"),
    ("concurrent.futures.process", "_process_worker"),
    ("joblib.externals.loky.process_executor", "_process_worker"),
)


class _LoopAdapter(Adapter):
    """The whole loop is one stage."""

    def __init__(self, config: Config, name: str, before_close: Callable[[], None]) -> None:
        super().__init__(config, name)
        self.has_stepped, self._before_close = False, before_close

    def open_runs(self) -> list[RunHandle]:
        return []

    def has_trained(self) -> bool:
        return self.has_stepped

    def before_close(self) -> None:
        self._before_close()


class LoopWatcher:
    """A process becomes a rank with its process group. A lone one does at its first backward pass or optimizer step."""

    def __init__(self, config: Config, loaded: Iterable[Any], give_up: Callable[[Exception], None]) -> None:
        self._config, self._loaded, self._give_up = config, loaded, give_up
        self._adapter: _LoopAdapter | None = None
        self._who, self._pid, self._groups = Identity(), 0, 0
        self._has_optimizer = self._off = False
        self._runs: dict[str, Address] = {}  # The script's first in each tracker.
        self._mail: list[mailbox.Reader] = []
        self._mail_lock = threading.Lock()
        self._updates = self._position = 0  # And how many losses the latest update has had.
        self._given: tuple[int, int] | None = (
            None  # The script's latest `step=`, and the update that it came in.
        )
        self._restarts = Restarts(journal_root(config))
        self._losses = Losses(self._guarded(self._join_alone))
        self._saving: Patch | None = None
        self.own_mailbox: Callable[[], str] = str  # What this process has posted before it became a rank.

    @property
    def is_rank(self) -> bool:
        return self._running() is not None

    @property
    def updates(self) -> int:
        return self._updates

    def join(self, who: Identity) -> None:
        if self._running() and who == self._who:
            return  # The script has made its group anew.
        if earlier := self._running():
            earlier.stand_down()
        self._groups += who.world_size > 1
        self._who, self._pid, self._updates, self._given = who, os.getpid(), 0, None
        with claims.automatic():
            adapter = self._adapter = _LoopAdapter(self._config, f"auto.{self._groups}", self._before_close)
        adapter.context.facts.sets_own_steps = True
        if who.rank == 0:
            follows = self._restarts.names(self._groups, ()).follows
            adapter.context.journal_name = lineage.continued(journal_root(self._config), follows)
            self._saving = self._saving or Patch(
                torch, "save", lambda given: given[1:2], self._saved, TimingGuard()
            )
        adapter.begin_stage(who)
        if self._config.instrument:
            adapter.timers.instrument_any(self._guarded(self._updated))
        self._open_mail()
        self._share()

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer = True
        optimizer.register_step_post_hook(Hook(self._guarded(self._stepped)))
        optimizer.register_load_state_dict_post_hook(Hook(self._guarded(self._restored)))
        if adapter := self._running():
            adapter.timers.note_optimizer(optimizer)

    def add_run(self, address: Address) -> None:
        if address.kind not in self._runs:
            self._runs[address.kind] = address
            self._share()

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        """Numbers that the script has logged. Without a `step` they go to the one that training is at."""
        if (adapter := self._running()) is None:
            return
        update = max(self._updates - (not adapter.timers.is_within_step), 0)
        if step is not None:
            self._given, adapter.context.facts.counts_from_zero = (step, update), False
        elif self._given:
            step = self._given[0] + update - self._given[1]
        else:
            step = self._first_step + update
        adapter.context.recorder.record_any(values, step, 1.0, Op.MEAN)

    def stand_down(self) -> None:
        self._off = True
        self._losses.remove()
        if self._saving:
            self._saving.remove()
        if adapter := self._running():
            adapter.stand_down()

    @property
    def _first_step(self) -> int:
        """Where nothing else tells, a resumed W&B run's own count keeps the attempts apart."""
        resumed_at = max((int(run.options.get("starting_step", 0)) for run in self._runs.values()), default=0)
        return self._restarts.first_step or resumed_at

    def _running(self) -> _LoopAdapter | None:
        adapter = self._adapter
        return adapter if adapter and adapter.is_running and self._pid == os.getpid() else None

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                if not self._off:
                    action(*arguments)
            except Exception as error:
                self._off = True
                self._give_up(error)

        return guarded

    def _join_alone(self) -> None:
        if self._adapter is None and self._has_optimizer and not identity.is_loader_worker():
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any((frame.f_globals.get("__name__"), frame.f_code.co_name) in _POOLS for frame in frames):
                self.join(Identity())  # Its RANK, if it has one, may be that of the rank that started it.

    def _share(self, *, closing: bool = False) -> None:
        """Tells the timers and the hub what is known. A tracker that stands down before training must leave no run."""
        if (adapter := self._running()) is None:
            return
        context, is_first = adapter.context, self._who.rank == 0
        adapter.timers.expect_steps(self._first_step if is_first else None, from_logs=bool(self._runs))
        if not self._given:
            is_restored = self._restarts.first_step != 0
            context.facts.counts_from_zero = self._restarts.first_step is None or (
                self._first_step > 0 and not is_restored
            )
        if adapter.has_stepped or closing:
            runs = [f"{run.kind} {run.run}" for run in self._runs.values()]
            context.reports.lineage = self._restarts.names(self._groups, runs) if is_first or runs else None
            context.reports.beside = list(self._runs.values())

    def _before_close(self) -> None:
        self._restarts.look_again()
        self._read_mail()
        self._share(closing=True)

    def _open_mail(self) -> None:
        """A lone child is a job of its own, and has nothing to do with its parent's run."""
        inherits = self._who.rank == 0 and self._who.world_size > 1
        paths = {self.own_mailbox(), mailbox.inherited() if inherits else ""}
        self._mail = [mailbox.Reader(path) for path in paths if path]
        self._read_mail()
        if paths - {self.own_mailbox(), ""}:
            threading.Thread(target=self._follow_mail, name="trackmerge-mail", daemon=True).start()

    def _follow_mail(self) -> None:
        adapter, pause = self._adapter, threading.Event()
        while not pause.wait(_MAIL_INTERVAL) and self._running() is adapter and not self._off:
            self._guarded(self._read_mail)()

    def _read_mail(self) -> None:
        with self._mail_lock:
            for letter in (letter for reader in self._mail for letter in reader.letters()):
                if letter.run:
                    self.add_run(letter.run)
                else:
                    self.log(letter.values, letter.step)

    def _restored(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._updates:
            self._restarts.restored(optimizer, reversed(list(self._loaded)))
            self._share()

    def _saved(self, files: tuple[Any, ...]) -> None:
        if files and (adapter := self._running()) and (attempt := adapter.context.attempt) and self._updates:
            self._restarts.saved(files[0], attempt, self._first_step + self._updates)

    def _stepped(self, *_: Any) -> None:
        self._join_alone()
        self._restarts.look_again()
        if (adapter := self._running()) and adapter.timers.updates is None:  # No timer counts the updates.
            self._updates += 1
            self._begin_training(adapter)
            if (loss := self._losses.take()) is not None:
                self.log({keys.BACKWARD_LOSS: loss}, None)

    def _updated(self, updates: int) -> None:
        """An optimizer has stepped. A further loss in the same update, as in a GAN, gets its own key."""
        if (adapter := self._running()) is None:
            return
        self._position *= updates == self._updates
        self._updates, activity = updates, adapter.context.activity
        activity.step = None if self._given else self._first_step + updates - 1
        if activity.step is not None:
            activity.on_step(activity.step)
        self._begin_training(adapter)
        if (loss := self._losses.take()) is not None:
            self._position += 1
            adapter.timers.note_value(keys.backward_loss(self._position), loss)

    def _begin_training(self, adapter: _LoopAdapter) -> None:
        if not adapter.has_stepped:
            adapter.has_stepped = True
            self._share()
