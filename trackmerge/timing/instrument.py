"""Hooks on models and optimizers, which tell `Phases` what the training loop is doing."""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trackmerge.model.by_id import ById
from trackmerge.timing import models
from trackmerge.timing.bracket import Bracket
from trackmerge.timing.gradients import Gradients
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook
from trackmerge.timing.loaders import LoaderWatch
from trackmerge.timing.phases import Phases
from trackmerge.timing.replicas import Replicas
from trackmerge.timing.stopwatch import Stopwatch

_MAX_OUTPUTS = 4
_RECURRING = 3  # Steps in a row. Evaluation often comes both before and after the first.


class Instruments:
    """The hooks of one tracker. `remove` takes all of them off again."""

    def __init__(
        self,
        phases: Phases,
        stopwatch: Stopwatch,
        loading: Callable[[bool], None],
        replicas: Replicas | None,
        guard: TimingGuard,
    ) -> None:
        self._replicas, self._guard = replicas, guard
        self._engines: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Timed around their wrappers.
        self._hooked: ById[bool] = ById()
        self._gated: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.likeness = 0  # Equal on ranks that run the same models.
        self._phases, self._stopwatch = phases, stopwatch
        self._models: ById[Gradients] = ById()
        self._ours: ById[bool] = ById()  # Of optimizers.
        self._roles: ById[int] = ById()
        self._stepped: list[set[int]] = []  # The parameters of each role, by id.
        self._without_gradients = range(0)  # The latest run of updates that were followed by such a forward.
        self._depth = self._stepping = 0
        self._training = self._trains_in_eval = self._in_closure = self._had_backward = False
        self._on_backward = Hook(self._backward, self._guard)
        # Hooks for all optimizers also find one that was not given, was wrapped, or is made later.
        self._handles: list[Any] = [
            register_optimizer_step_pre_hook(Hook(self._before_step, self._guard)),
            register_optimizer_step_post_hook(Hook(self._after_step, self._guard)),
            LoaderWatch(loading, guard),
        ]

    def add(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        for number in [number for number, ours in tuple(self._ours.items()) if not ours]:
            self._ours.pop(number, None)
        for optimizer in itertools.chain.from_iterable(map(models.unwrapped, optimizers)):
            self._ours.put(optimizer, optimizer not in self._engines)
        if id(model) in self._models:
            return
        self._models.put(model, Gradients(model, self._gradient, self._phases.last_gradient, self._guard))
        self.likeness = zlib.crc32(models.likeness(model).encode(), self.likeness)
        first = next(model.parameters(), None)
        if first is not None and first.is_cuda:
            self._stopwatch.device = first.device.index
        self._hook_waits(model)
        self._hook_forward(model, wrapper := models.replicator(model))
        if wrapper is not None:
            self._hook_forward(wrapper.module, None)  # One rank alone evaluates by calling that.
            if self._replicas:
                self._replicas.add(wrapper)
        if engine := models.engine_optimizer(model):
            self._engines.add(engine.optimizer)
            self._ours.put(engine.optimizer, False)
            self._handles.append(Bracket(engine, "step", partial(self._engine_step, id(engine))))

    def remove(self) -> None:
        for removable in (*self._handles, *self._models.values()):
            with self._guard:
                removable.remove()
        self._handles = []
        self._models.clear()
        self._hooked.clear()

    def _hook_forward(self, model: torch.nn.Module, wrapper: DistributedDataParallel | None) -> None:
        if id(model) in self._hooked:
            return
        self._hooked.put(model, True)
        before = partial(self._before_forward, wrapper and weakref.ref(wrapper))
        # A scripted module refuses hooks, since TorchScript would skip them. A call from Python runs them.
        self._handles += [
            torch.nn.Module.register_forward_pre_hook(model, Hook(before, self._guard), prepend=True),
            torch.nn.Module.register_forward_hook(
                model, Hook(self._after_forward, self._guard), always_call=True
            ),
        ]

    def _hook_waits(self, model: torch.nn.Module) -> None:
        begin, end = (
            Hook(partial(self._wait, True), self._guard),
            Hook(partial(self._wait, False), self._guard),
        )
        for outer, inner in models.gates(model):
            if outer not in self._gated:
                self._gated.add(outer)
                self._handles += [
                    torch.nn.Module.register_forward_pre_hook(outer, begin, prepend=True),
                    torch.nn.Module.register_forward_pre_hook(inner, end),
                ]

    def _wait(self, begins: bool, *_: Any) -> None:
        if self._depth and self._training:
            self._phases.waiting(begins)

    def _before_forward(self, wrapper: Callable[[], Any] | None, model: torch.nn.Module, *_: Any) -> None:
        if id(model) not in self._hooked:  # A replica of DataParallel, on a thread of its own.
            return
        self._depth += 1
        if self._depth > 1:
            return
        if not self._in_closure:
            self._stepping = 0  # A step that raised never ran its second hook.
        grad = torch.is_grad_enabled()
        self._training = (
            (model.training or self._trains_in_eval) if grad else model.training and self._recurs()
        )
        if not self._training:
            self._phases.evaluation(True, may_train=grad)
            return
        self._end_pass()
        averages = bool(wrapper and getattr(wrapper(), "require_backward_grad_sync", False))
        self._phases.forward(averages=averages, replicated=wrapper is not None)

    def _recurs(self) -> bool:
        """A forward without gradients in every step, as of a GAN's generator, is no evaluation."""
        updates, seen = self._phases.updates, self._without_gradients
        if updates not in seen:
            seen = range(seen.start if updates == seen.stop else updates, updates + 1)
        self._without_gradients = seen
        return len(seen) >= _RECURRING

    def _after_forward(self, model: torch.nn.Module, inputs: Any, output: Any) -> None:
        if id(model) not in self._hooked or not self._depth:
            return
        self._depth -= 1
        if self._depth:
            return
        if self._training:
            self._phases.waiting(False)
            self._phases.returned()
        else:
            self._phases.evaluation(False)
        if torch.is_grad_enabled():
            nodes = models.nodes(output)[:_MAX_OUTPUTS]
            for node in nodes:
                node.register_prehook(self._on_backward)
            if nodes and (gradients := self._models.get(id(model))):
                gradients.follow(nodes)

    def _backward(self, *_: Any) -> None:
        # A forward that takes gradients of its own, such as forces from an energy, is still forward.
        if self._handles and not self._depth:
            self._had_backward = True
            self._trains_in_eval |= self._phases.backward()

    def _gradient(self) -> None:
        if self._handles:
            self._had_backward, self._depth = True, 0
            self._phases.gradient()

    def _end_pass(self) -> None:
        if self._had_backward:
            self._had_backward = False
            for gradients in tuple(self._models.values()):
                gradients.pass_over()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_ours(optimizer):
            return None
        self._stepping += 1
        if self._stepping > 1:
            return None
        # Lightning and L-BFGS run forward and backward inside the step.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(self._run_closure, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1]), *args[2:]), kwargs
        self._phases.optimizer()
        return None

    def _run_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_closure = True
        try:
            result = closure(*args, **kwargs)
        finally:
            self._in_closure = False
        with self._guard:
            self._phases.optimizer()
        return result

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping and self._is_ours(optimizer):
            self._stepping -= 1
            if not self._stepping:
                self._stepped_role(self._roles.get(id(optimizer)) or self._assign_role(optimizer))

    @contextlib.contextmanager
    def _engine_step(self, role: int) -> Iterator[None]:
        if self._guard.off:
            yield
            return
        with self._guard:
            self._phases.optimizer()
        yield
        with self._guard:
            self._stepped_role(role)

    def _stepped_role(self, role: int) -> None:
        self._had_backward, self._depth = True, 0
        self._end_pass()
        self._phases.stepped(role)
        if self._replicas:
            try:
                self._replicas.stepped(self._phases.updates)
            except Exception:
                with self._guard.minor:
                    raise

    def _assign_role(self, optimizer: Optimizer) -> int:
        """Numbers the optimizers that step side by side, from 1.

        A new optimizer over the same parameters, or over more or fewer of them, replaces the old one and keeps its
        number, so that a change of optimizer does not split the step.
        """
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        late = self._phases.updates > 1  # Those of the first update work side by side, as in InfoGAN.
        roles = (
            role
            for role, earlier in enumerate(self._stepped, 1)
            if held == earlier or (late and (held < earlier or held > earlier))
        )
        if not (role := next(roles, 0)):
            self._stepped.append(held)
        return self._roles.put(optimizer, role or len(self._stepped))

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if (ours := self._ours.get(id(optimizer))) is None:
            known = {id(parameter) for model in self._models.objects() for parameter in model.parameters()}
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            shared = any(id(parameter) in known for parameter in held)
            ours = self._ours.put(optimizer, shared and optimizer not in self._engines)
        return ours
