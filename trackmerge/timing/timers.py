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
from trackmerge.timing.compiling import is_compiling
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.parts import FORWARD, KINDS, OTHER, PAUSE, STEP, Span, block
from trackmerge.timing.works import Works

if TYPE_CHECKING:
    from trackmerge.timing.instrument import Instruments


class Timers:
    """Records nothing before `start`, after `stop` or `disown`, or when trackmerge is disabled.

    A framework may set `framework_step` to a callable that gives the step under way, or None if there is none.
    It is asked at each forward and backward, and then logs no longer decide the step.

    Only a wrong argument raises. Any other error costs one warning.
    """

    def __init__(self, context: RankContext) -> None:
        self.framework_step: Callable[[], int | None] | None = None
        self._context, self._recorder = context, context.recorder
        self._guard = TimingGuard()
        self._works: Works | None = None
        self._instruments: Instruments | None = None
        self._maker = threading.get_ident()

    def start(self, world_size: int = 1) -> None:
        """The tracker is bound. A framework may stop and start it again, and must then instrument again."""
        if self._works is None and not self._context.config.disabled:
            with self._guard:
                self._works = Works(self._context, world_size, self._ask_framework, self._guard)

    @property
    def updates(self) -> int | None:
        """How often the optimizers of the instrumented models have stepped, if any is instrumented."""
        return self._works.steps.updates if self._works and self._instruments else None

    def flush(self) -> None:
        """Records the steps that are over, without waiting for a device."""
        if self._works:
            with self._guard:
                self._works.flush()

    def stop(self) -> None:
        """Records what is pending, and removes all hooks. It may be called on any thread."""
        works = self._works
        self.disown()
        if works:
            with self._guard:
                works.finish()
            with self._guard:
                works.close()  # Finishing may have begun to watch the garbage collector again.

    def disown(self) -> None:
        """In a forked child."""
        with self._guard:
            if self._instruments:
                self._instruments.remove()
            if self._works:
                self._works.close()
        self._works = self._instruments = None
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
        return self._block(block(name, kind))

    def instrument(self, model: Any, optimizer: Any) -> None:
        """`optimizer` may be one, several or None. Any that steps the model's parameters is found as well."""
        optimizers = _checked(model, optimizer)
        with self._guard:
            if instruments := self._begin_instruments():
                instruments.add(model, optimizers)

    def instrument_any(self, on_update: Callable[[int], None]) -> None:
        """Times whatever is trained from now on. `on_update` gets the count of updates after each optimizer's step."""
        with self._guard:
            if instruments := self._begin_instruments():
                instruments.take_any(on_update)

    def note_optimizer(self, optimizer: Any) -> None:
        with self._guard:
            if self._instruments:
                self._instruments.note_optimizer(optimizer)

    def note_value(self, key: str, value: Any) -> None:
        """It is logged at the step that has just ended, once that step's number is known."""
        if self._works:
            self._works.steps.current.values[key] = value

    def expect_steps(self, first: int | None, *, from_logs: bool) -> None:
        if self._works:
            self._works.books.aligner.expect(first, from_logs=from_logs)

    @property
    def is_within_step(self) -> bool:
        """Whether a model has been called for which no optimizer has stepped yet."""
        return (
            self._works is not None
            and self._works.steps.current.hooked
            and not self._works.steps.current.stepped
        )

    def note_work(self, flops: float, tokens: float) -> None:
        """A framework says what the step that has just ended has done."""
        if self._works:
            self._works.steps.current.flops, self._works.steps.current.tokens = flops, tokens

    @contextlib.contextmanager
    def training_step(self, *, is_forward: bool) -> Iterator[None]:
        """Around a framework's own, which holds no evaluation. With `is_forward`, its gaps are forward."""
        works, instruments = self._works, self._instruments
        if works is None or instruments is None or self._guard.off:
            yield
            return
        with self._guard:
            instruments.passes.begin_training_step(is_forward=is_forward)
        try:
            yield
        finally:
            instruments.passes.in_training_step = False
            with self._guard:
                works.timeline.leave(FORWARD)

    def _begin_instruments(self) -> Instruments | None:
        if (works := self._works) is None:
            return None
        from trackmerge.timing.instrument import Instruments  # It imports torch.

        works.train_here()
        works.sample()
        self._recorder.listen(self._logged)
        if self._instruments is None:
            works.books.adder.is_instrumented = self._context.facts.timed = True
            self._instruments = Instruments(self._context, works)
        return self._instruments

    def _ask_framework(self) -> int | None:
        return self.framework_step() if self.framework_step else None

    def _logged(self, call: Call) -> None:
        if (works := self._works) and works.timeline.is_mine and not self._guard.off:
            try:
                works.steps.logged(call.step if isinstance(call.step, int) else None)
            except Exception:
                with self._guard:
                    raise

    @contextlib.contextmanager
    def _block(self, span: Span) -> Iterator[None]:
        works = self._works
        if works is None or self._guard.off:
            yield
        elif not (works.timeline.is_mine or self._takes_over(works, span)):
            yield from self._in_background(works, span)
        elif any(each.by_hand and each.name == span.name for each in works.timeline.open):
            yield
        else:
            try:
                if span.name == STEP and works.steps.is_split:
                    works.stacks.namer.note_loop()
                    works.sample()
                works.timeline.enter(span, None, span)
            except Exception:
                with self._guard:
                    raise
            try:
                yield
            finally:
                try:
                    works.timeline.leave(span)
                    if span.phase == "optimizer" and not self._instruments:
                        works.steps.count(span)
                except Exception:
                    with self._guard:
                        raise

    def _takes_over(self, works: Works, span: Span) -> bool:
        """Without `instrument`, the thread that trains is the tracker's own, or else the first that times work."""
        is_first = works.timeline.thread is None and span.kind != PAUSE
        if self._instruments or not (is_first or threading.get_ident() == self._maker):
            return False
        with self._guard:
            works.train_here()
        self._recorder.listen(self._logged)
        return True

    def _in_background(self, works: Works, span: Span) -> Iterator[None]:
        """A helper thread's block costs the step nothing, so it never has the key of a phase or a pause."""
        is_taken = span.phase or span.kind == PAUSE or span.name in (STEP, OTHER)
        now = self._context.clock.precise
        began = now()
        try:
            yield
        finally:
            works.books.in_background.append(
                ("background_" * bool(is_taken) + span.name, (now() - began) * 1000)
            )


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
