"""Phase timing, by hand and by hooks."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from trackmerge.model import keys
from trackmerge.rank.calls import Call
from trackmerge.rank.context import RankContext
from trackmerge.rank.values import check_key
from trackmerge.timing.blocks import Blocks
from trackmerge.timing.compiling import is_compiling
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.iterations import Iterations
from trackmerge.timing.parts import KINDS, kind_by_name
from trackmerge.timing.phases import Phases
from trackmerge.timing.stopwatch import Stopwatch
from trackmerge.timing.surveyor import Surveyor

if TYPE_CHECKING:
    from trackmerge.timing.instrument import Instruments

_DEVICE_WAIT = 2.0


class Timers:
    """Records nothing before `start`, after `stop` or `disown`, or when trackmerge is disabled.

    A framework may set `framework_step` to a callable that gives the step under way, or None if there is none.
    It is asked at each forward and before the optimizer steps, and then logs no longer decide the step.

    Only a wrong argument raises. Any other error costs one warning.
    """

    def __init__(self, context: RankContext) -> None:
        self.framework_step: Callable[[], int | None] | None = None
        self._context, self._recorder, self._activity = context, context.recorder, context.activity
        self._stopwatch = Stopwatch(context.clock, context.devices)
        self._guard = TimingGuard()
        self._iterations: Iterations | None = None
        self._blocks: Blocks | None = None
        self._surveyor: Surveyor | None = None
        self._instruments: Instruments | None = None
        self._thread: int | None = None  # The one that trains.

    def start(self, world_size: int = 1) -> None:
        """The tracker is bound. A framework may stop and start it again, and must then instrument again."""
        context = self._context
        if self._iterations is not None or context.config.disabled:
            return
        with self._guard:
            iterations = Iterations(
                context, lambda: self.framework_step() if self.framework_step else None, self._guard
            )
            blocks = Blocks(context, iterations, self._stopwatch)
            surveyor = Surveyor(context, blocks, world_size)
            iterations.on_end = surveyor.add
            self._iterations, self._blocks, self._surveyor = iterations, blocks, surveyor

    @property
    def updates(self) -> int | None:
        """How often the optimizers of the instrumented models have stepped, if any is instrumented."""
        return self._iterations.updates if self._iterations and self._instruments else None

    def flush(self) -> None:
        """Records the steps that are over, without waiting for a device."""
        if self._iterations:
            with self._guard:
                self._iterations.flush(ask_device=self._thread == threading.get_ident())

    def stop(self) -> None:
        """Records what is pending, and removes all hooks. It may be called on any thread."""
        iterations, blocks, surveyor = self._iterations, self._blocks, self._surveyor
        self.disown()
        if iterations and blocks and surveyor:
            training = self._thread == threading.get_ident()
            with self._guard:
                blocks.finish()
                if blocks.phases:
                    blocks.phases.finish()
            with self._guard:
                iterations.flush(patience=_DEVICE_WAIT, ask_device=training, everything=True)
            with self._guard:
                iterations.close()  # The flush may have begun to watch the garbage collector again.
            with self._guard.minor:
                surveyor.survey(ask_device=training)
            self._activity.phase, self._activity.paused = "", False

    def disown(self) -> None:
        """In a forked child."""
        with self._guard:
            if self._instruments:
                self._instruments.remove()
            if self._iterations:
                self._iterations.close()
        self._iterations = self._blocks = self._surveyor = self._instruments = None
        self._recorder.stop_listening(self._logged)

    def timed(self, name: str, kind: str | None = None) -> AbstractContextManager[None]:
        if is_compiling():
            return contextlib.nullcontext()
        if not isinstance(name, str):
            raise TypeError(f"trackmerge: timed takes the name of a phase, not {name!r}")
        if not name:
            raise ValueError("trackmerge: timed takes the name of a phase, which cannot be empty")
        if kind is not None and kind not in KINDS:
            raise ValueError(f"trackmerge: kind must be 'work', 'wait' or 'pause', not {kind!r}")
        check_key(keys.phase(name))
        return self._block(name, kind or kind_by_name(name))

    def instrument(self, model: Any, optimizer: Any) -> None:
        """`optimizer` may be one, several or None. Any that steps the model's parameters is found as well."""
        optimizers = _checked(model, optimizer)
        with self._guard:
            self._instrument(model, optimizers)

    def _instrument(self, model: Any, optimizers: list[Any]) -> None:
        iterations, blocks, context = self._iterations, self._blocks, self._context
        if iterations is None or blocks is None:
            return
        from trackmerge.timing.instrument import Instruments  # These import torch.
        from trackmerge.timing.replicas import Replicas

        self._thread = threading.get_ident()
        self._recorder.listen(self._logged)
        if self._instruments is None:
            blocks.begin_steps()
            blocks.phases = Phases(iterations, blocks.timeline, self._stopwatch, self._activity)
            iterations.hooked = context.facts.timed = True
            replicas = None if "divergence" in context.config.disabled_checks else Replicas(context.reports)
            self._instruments = Instruments(
                blocks.phases, self._stopwatch, self._loading, replicas, self._guard
            )
        self._instruments.add(model, optimizers)
        self._activity.model = self._instruments.likeness

    def note_work(self, flops: float, tokens: float) -> None:
        if self._iterations:
            with self._guard:
                self._iterations.note_work(flops, tokens)

    def _loading(self, begins: bool) -> None:
        if (blocks := self._blocks) and self._thread == threading.get_ident():
            blocks.loading(begins)

    def _logged(self, call: Call) -> None:
        iterations, blocks = self._iterations, self._blocks
        if iterations and blocks and self._thread == threading.get_ident() and not self._guard.off:
            try:
                iterations.logged(call.step if isinstance(call.step, int) else None)
                if blocks.phases:
                    blocks.phases.logged()
            except Exception:
                with self._guard:
                    raise

    @contextlib.contextmanager
    def _block(self, name: str, kind: str) -> Iterator[None]:
        if self._thread is None or threading.current_thread() is threading.main_thread():
            self._thread = self._thread if self._instruments else threading.get_ident()
        iterations, blocks = self._iterations, self._blocks
        self._recorder.listen(self._logged)
        if iterations is None or blocks is None or self._guard.off:
            yield
        elif self._thread != threading.get_ident():
            # A helper thread's block gets the host's clock only, and has no say in where a step ends.
            start = None
            with self._guard:
                start = self._stopwatch.mark_on_host()
            try:
                yield
            finally:
                with self._guard:
                    if start is not None:
                        iterations.add_block(name, start, self._stopwatch.mark_on_host())
        elif name in blocks:
            yield
        else:
            try:
                blocks.enter(name, kind)
            except Exception:
                with self._guard:
                    raise
            try:
                yield
            finally:
                try:
                    blocks.leave(name)
                except Exception:
                    with self._guard:
                        raise


def _checked(model: Any, optimizer: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"trackmerge: instrument takes a torch.nn.Module, not {type(model).__name__}")
    optimizers = (
        [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    )
    for each in optimizers:
        if not (callable(getattr(each, "step", None)) and hasattr(each, "param_groups")):
            raise TypeError(
                f"trackmerge: instrument takes an optimizer, a list of them or None, not {type(each).__name__}"
            )
    return list(optimizers)
