"""The span of an optimizer's step, and the count of updates."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trackmerge.model.by_id import ById
from trackmerge.timing import models
from trackmerge.timing.bracket import Bracket
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook, Patch
from trackmerge.timing.parts import OPTIMIZER
from trackmerge.timing.steps import Steps
from trackmerge.timing.timeline import Timeline

_MAX_ROLES = 64


class Optimizers:
    """Times those that were given, and any other that steps an instrumented model's parameters."""

    def __init__(
        self, timeline: Timeline, steps: Steps, stepped: Callable[[], None], guard: TimingGuard
    ) -> None:
        self._timeline, self._steps, self._on_stepped, self._guard = timeline, steps, stepped, guard
        self._models: ById[bool] = ById()
        self._engines: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Timed around their wrappers.
        self._ours: ById[bool] = ById()
        self._roles: ById[int] = ById()
        self._parameters: dict[int, set[int]] = {}  # Of the latest roles, by id.
        self._numbers = itertools.count(1)
        self.on_newcomer: Callable[[], None] = lambda: None
        self.takes_all = False  # Any optimizer counts, whatever it steps.
        self._made: ById[int] = ById()  # In which update, where that is known.
        self._steps_seen = 0
        self._depth = 0  # One optimizer may step another.
        # Hooks for all optimizers also find one that was not given, was wrapped, or is made later.
        self._handles: list[Any] = [
            register_optimizer_step_pre_hook(Hook(self._before_step, guard)),
            register_optimizer_step_post_hook(Hook(self._after_step, guard)),
            Patch(
                getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler),
                "step",
                self._before_scaler,
                self._after_scaler,
                guard,
            ),
        ]

    def add(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        for number in [number for number, ours in tuple(self._ours.items()) if not ours]:
            self._ours.pop(number, None)
        for optimizer in itertools.chain.from_iterable(map(models.unwrapped, optimizers)):
            self._ours.put(optimizer, optimizer not in self._engines)
        if id(model) not in self._models and (engine := models.engine_optimizer(model)):
            self._engines.add(engine.optimizer)
            self._ours.put(engine.optimizer, False)
            self._handles.append(Bracket(engine, "step", partial(self._engine_step, id(engine))))
        self._models.put(model, True)

    def note_made(self, optimizer: Optimizer) -> None:
        self._made.put(optimizer, self._steps.updates)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def recover(self) -> None:
        """A step that has raised never ran its second hook. Call it where no optimizer can be at work."""
        if self._timeline.part.span is OPTIMIZER:
            self._timeline.leave(OPTIMIZER)
        self._depth = 0

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._ours.get(id(optimizer)) or self._is_ours(optimizer)):
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        # Lightning and L-BFGS run forward and backward inside the step.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(self._run_closure, optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, optimizer, args[1]), *args[2:]), kwargs
        self._timeline.enter(OPTIMIZER, None, id(optimizer))
        return None

    def _run_closure(
        self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        depth = self._depth
        Hook(self.recover, self._guard)()
        result = closure(*args, **kwargs)
        self._depth = depth
        Hook(self._begin, self._guard)(id(optimizer))
        return result

    def _begin(self, optimizer: int) -> None:
        self._timeline.enter(OPTIMIZER, None, optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._depth and self._ours.get(id(optimizer)):
            self._depth -= 1
            if not self._depth:
                self._end_of(optimizer)

    def _end_of(self, optimizer: Optimizer) -> None:
        if not (role := self._roles.get(id(optimizer))):
            role = self._assign_role(optimizer)
            self.on_newcomer()
        self._end(role, self._made.get(id(optimizer)) == self._steps.updates)

    def _before_scaler(self, arguments: tuple[Any, ...]) -> tuple[Optimizer, int] | None:
        ours = (each for given in arguments[1:2] for each in models.unwrapped(given) if self._is_ours(each))
        return next(((optimizer, self._steps_seen) for optimizer in ours), None)

    def _after_scaler(self, token: tuple[Optimizer, int]) -> None:
        """A step that the scaler has skipped is still one of the loop's."""
        if token[1] == self._steps_seen:
            self._end_of(token[0])

    @contextlib.contextmanager
    def _engine_step(self, role: int) -> Iterator[None]:
        Hook(self._begin, self._guard)(role)
        try:
            yield
        finally:
            Hook(self._end, self._guard)(role)

    def _end(self, role: int, is_fresh: bool = False) -> None:
        self._steps_seen += 1
        self._timeline.leave(OPTIMIZER)
        self._steps.count(role, is_fresh=is_fresh)
        self._on_stepped()

    def _assign_role(self, optimizer: Optimizer) -> int:
        """Numbers the optimizers that step side by side, from 1.

        A new optimizer over the same parameters, or over more or fewer of them, replaces the old one and keeps its
        number, so that a change of optimizer does not split the step.
        """
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        late = self._steps.updates > 1  # Those of the first update work side by side, as in InfoGAN.
        roles = (
            role
            for role, earlier in self._parameters.items()
            if held == earlier or (late and (held < earlier or held > earlier))
        )
        if not (role := next(roles, 0)):
            self._parameters[role := next(self._numbers)] = held
            while len(self._parameters) > _MAX_ROLES:
                del self._parameters[next(iter(self._parameters))]
        return self._roles.put(optimizer, role)

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if (ours := self._ours.get(id(optimizer))) is None:
            known = {id(parameter) for model in self._models.objects() for parameter in model.parameters()}
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            shared = self.takes_all or any(id(parameter) in known for parameter in held)
            ours = self._ours.put(optimizer, shared and optimizer not in self._engines)
        return ours
