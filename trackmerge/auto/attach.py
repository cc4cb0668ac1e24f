"""Decides who tracks this process: the script's own tracker, a framework's, or that of a plain loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from trackmerge.auto import endings, frameworks
from trackmerge.auto.mailbox import Letter, Mailbox
from trackmerge.backends import registry
from trackmerge.backends.optional import SideRuns
from trackmerge.integrations.relay import split
from trackmerge.model.config import Config
from trackmerge.rank import identity
from trackmerge.rank.values import flatten, read_step
from trackmerge.tracker import claims
from trackmerge.wrap import configure

if TYPE_CHECKING:
    from trackmerge.auto.loop import LoopWatcher

Call = tuple[tuple[Any, ...], dict[str, Any]]  # The arguments and the keywords.


class Attacher:
    """Each public method is an event from `sitecustomize`, which catches its errors. Others go to `give_up`."""

    def __init__(self, loaded: Iterable[Any], give_up: Callable[[Exception], None]) -> None:
        self._config = Config() if claims.claimed else configure({})
        self._loaded, self._give_up = loaded, give_up
        self._mailbox: Mailbox | None = None
        self._last_run: object = None
        self._loop: LoopWatcher | None = None
        self._by_framework = self._has_trainer = False
        self._undo: list[Callable[[], None]] = []
        claims.listeners.append(self._stand_down)
        endings.watch_exit()

    def group_wanted(self, _: object) -> None:
        """This event only gets trackmerge imported, which turns torch's flight recorder on in time."""

    def group_made(self, _: object) -> None:
        if loop := self._plain_loop():
            loop.join(identity.settled())

    def optimizer_made(self, optimizer: Any) -> None:
        if loop := self._plain_loop():
            loop.watch(optimizer)

    def run_opened(self, run: Any) -> None:
        backend, self._last_run = registry.backend_for(run), id(run)
        if not (isinstance(backend, SideRuns) and self._is_wanted) or self._by_framework:
            return
        if address := backend.address_of(run, self._config):
            address.layout = "beside"
            if self._loop and self._loop.is_rank:
                self._loop.add_run(backend.without_credentials(address))
            else:
                self._post(Letter(backend.without_credentials(address)))

    def wandb_logged(self, call: Call) -> None:
        def read(run: Any, data: Any, step: Any = None, *_: Any, **__: Any) -> None:
            if id(run) != self._last_run:  # It was opened in another process, and handed to this one.
                self.run_opened(run)
            self._copy({key: value for key, value in data.items() if not str(key).startswith("_")}, step)

        read(*call[0], **call[1])

    def mlflow_logged(self, call: Call) -> None:
        def read(
            client: Any,
            run_id: str,
            key: str,
            value: Any,
            timestamp: Any = None,
            step: Any = None,
            *_: Any,
            **__: Any,
        ) -> None:
            self._copy_from_mlflow({key: value}, step)

        read(*call[0], **call[1])

    def mlflow_batch_logged(self, call: Call) -> None:
        def read(client: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> None:
            by_step: dict[int, dict[str, Any]] = defaultdict(dict)
            for metric in metrics:
                by_step[metric.step][metric.key] = metric.value
            for step, values in by_step.items():
                self._copy_from_mlflow(values, step)

        read(*call[0], **call[1])

    def ray_trainer_made(self, trainer: Any) -> None:
        for name in ("train_loop_per_worker", "_train_loop_per_worker"):
            if callable(train := vars(trainer).get(name)):
                setattr(trainer, name, endings.close_after(train))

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

    def _copy_from_mlflow(self, values: dict[str, Any], step: int | None) -> None:
        """MLflow's own monitor logs under `system/`. A step that is not given arrives here as 0."""
        has_trained = self._loop is not None and self._loop.updates > 1
        own = {key: value for key, value in values.items() if not key.startswith("system/")}
        self._copy(own, None if has_trained and not step else step)

    def _copy(self, values: Mapping[str, Any], step: Any) -> None:
        if not self._is_wanted or self._by_framework:
            return
        try:
            numbers, step = split(dict(flatten(values)))[0], None if step is None else read_step(step)
        except (TypeError, ValueError):
            return  # The script's tracker takes keys and steps that ours does not.
        if numbers and self._loop and self._loop.is_rank:
            self._loop.log(numbers, step)
        elif numbers and self._mailbox:
            self._post(Letter(None, {key: float(value) for key, value in numbers.items()}, step))

    def _post(self, letter: Letter) -> None:
        if self._mailbox is None or not (self._mailbox.is_own or letter.values):
            self._mailbox = Mailbox()
        self._mailbox.post(letter)

    def _plain_loop(self) -> LoopWatcher | None:
        if not self._is_wanted or self._by_framework:
            return None
        if self._loop is None:
            from trackmerge.auto.loop import LoopWatcher  # It imports torch.

            self._loop = LoopWatcher(self._config, self._loaded, self._give_up)
            self._loop.own_mailbox = lambda: (
                self._mailbox.path if self._mailbox and self._mailbox.is_own else ""
            )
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
