"""Decides who tracks this process: the script's own tracker, a framework's, or that of a plain loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trackmerge.auto import frameworks
from trackmerge.backends import registry
from trackmerge.backends.base import Backend
from trackmerge.backends.optional import SideRuns
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.rank import identity
from trackmerge.tracker import claims
from trackmerge.wrap import configure

if TYPE_CHECKING:
    from trackmerge.auto.loop import LoopWatcher


class Attacher:
    """Each public method is an event from `sitecustomize`, which catches its errors. Others go to `give_up`."""

    def __init__(self, runs: list[Any], give_up: Callable[[Exception], None]) -> None:
        self._config = Config() if claims.claimed else configure({})
        self._give_up = give_up
        self._addresses: dict[Backend, Address] = {}  # Of the script's first run in each tracker.
        self._loop: LoopWatcher | None = None
        self._by_framework = self._has_trainer = False
        self._undo: list[Callable[[], None]] = []
        claims.listeners.append(self._stand_down)
        for run in runs:
            self.run_opened(run)

    def group_wanted(self, _: object) -> None:
        """This event only gets trackmerge imported, which turns torch's flight recorder on in time."""

    def group_made(self, _: object) -> None:
        if loop := self._plain_loop():
            loop.join(identity.settled())

    def optimizer_made(self, optimizer: Any) -> None:
        if loop := self._plain_loop():
            loop.watch(optimizer)

    def run_opened(self, run: Any) -> None:
        backend = registry.backend_for(run)
        if not isinstance(backend, SideRuns) or backend in self._addresses:
            return
        if self._is_wanted and not self._by_framework:
            if address := backend.address_of(run, self._config):
                address.layout = "beside"
                self._addresses[backend] = backend.without_credentials(address)
            if self._loop:
                self._loop.share_runs()

    def lightning(self, trainer: Any) -> None:
        if trainer.loggers:
            self._hand_over(frameworks.lightning, trainer)

    def fabric(self, fabric: Any) -> None:
        if fabric.loggers:
            self._hand_over(frameworks.fabric, fabric)

    def trainer_made(self, _: object) -> None:
        self._has_trainer = True

    def trainer(self, trainer: Any) -> None:
        self._hand_over(frameworks.trainer, trainer)

    def accelerator(self, accelerator: Any) -> None:
        if not self._has_trainer:  # A Trainer makes one for itself.
            self._hand_over(frameworks.accelerator, accelerator)

    @property
    def _is_wanted(self) -> bool:
        return not (claims.claimed or self._config.disabled or identity.is_loader_worker())

    def _plain_loop(self) -> LoopWatcher | None:
        if not self._is_wanted or self._by_framework:
            return None
        if self._loop is None:
            from trackmerge.auto.loop import LoopWatcher  # It imports torch.

            self._loop = LoopWatcher(self._config, self._addresses, self._give_up)
        return self._loop

    def _hand_over(self, adapt: Callable[[Any, Config], Callable[[], None] | None], host: Any) -> None:
        if self._is_wanted:
            self._by_framework = True
            self._end_loop()
            with claims.automatic():
                self._undo += filter(None, [adapt(host, self._config)])

    def _end_loop(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.stand_down()

    def _stand_down(self) -> None:
        try:
            self._end_loop()
            while self._undo:
                self._undo.pop()()
        except Exception as error:
            self._give_up(error)
