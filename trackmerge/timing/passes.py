"""The spans of forward and backward, and of the waits for other ranks within them."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import msgspec
import torch
from torch._dynamo import OptimizedModule, compiled_autograd
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from trackmerge.model.by_id import ById
from trackmerge.rank.heartbeat import Activity
from trackmerge.timing import models
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook, Patch
from trackmerge.timing.naming import Namer
from trackmerge.timing.parts import BACKWARD, FORWARD, INFERENCE, OPTIMIZER, OTHER, PAUSE, SYNC, Span
from trackmerge.timing.step import Inference
from trackmerge.timing.steps import Steps
from trackmerge.timing.timeline import Timeline

# `Module.__call__` runs this attribute in place of its own work, if it is set. Set on a class, it leaves the model
# itself untouched, and also sees the model's copies.
_CALL = "_compiled_call_impl"
_MODULE_CALL = Module._wrapped_call_impl.__code__
_MAX_LOSSES = 1_024  # In one step.
_CALLER = 4  # How many frames lie between `_begin_call` and the line that calls the model.
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


class _Model(NamedTuple):
    """What is known of a module that is called from outside any other."""

    has_weights: bool  # Otherwise it is a loss or a transform.
    is_trained: bool
    is_replicated: bool
    is_new: bool  # It has weights to train, and is not instrumented.


class _Backward(msgspec.Struct, gc=False):
    """One run of autograd's engine. A reentrant checkpoint has runs within a run."""

    is_outermost: bool
    syncs: bool = False
    hook: Any = None


class Passes:
    """Only the outermost call of a model is a span. Models that were never instrumented are found in the samples."""

    def __init__(
        self, timeline: Timeline, steps: Steps, namer: Namer, activity: Activity, guard: TimingGuard
    ) -> None:
        self.keeps_losses = False
        self.in_training_step = False  # A framework says so.
        self.recover: Callable[[], None] = lambda: None  # Ends the span of an optimizer that has raised.
        self._timeline, self._steps, self._namer = timeline, steps, namer
        self._activity, self._guard = activity, guard
        self._classes: dict[type, Patch] = {}
        self._compiled: weakref.WeakSet[Patch] = (
            weakref.WeakSet()
        )  # Of the modules on which `compile` has been called.
        self._searching: Patch | None = None
        self.adopt: Callable[[Module], None] | None = (
            None  # If set, it gets each model that is seen to be trained.
        )
        self._found: list[type] = []  # By the sampler.
        self._instrumented: ById[bool] = ById()
        self._models: ById[_Model] = ById()
        self.awaits_backward = self._in_backward = False
        self._latest: Inference | None = None
        self._trains_in_eval: set[Hashable] = set()
        engine = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
        self._backward = Patch(torch.autograd, engine, self._begin_backward, self._end_backward, guard)
        for kind in (OptimizedModule, DistributedDataParallel):
            self._watch(kind)

    def add(self, model: Module) -> None:
        self._instrumented.put(model, True)
        self._models.clear()
        # Evaluation often calls only the innermost.
        for layer in (*models.layers(model), *models.cores(model)):
            self._watch(type(layer))
        self.refresh()

    def refresh(self) -> None:
        """Catches up with `Module.compile`, which hides the class's attribute behind one of the object's."""
        for model in self._instrumented.objects():
            for layer in models.layers(model):
                call = vars(layer).get(_CALL)
                if call and getattr(call, "trackmerge_patch", None) not in self._compiled:
                    self._compiled.add(self._patch_compiled(layer))

    def search(self, wanted: bool) -> None:
        """While it is wanted, the call of every module is seen. That costs a little for each layer."""
        if wanted and self._searching is None:
            self._searching = Patch(
                Module, _CALL, self._begin_call, self._timeline.leave, self._guard, models.call
            )
        elif self._searching and not wanted:
            self._searching.remove()
            self._searching = None

    def remove(self) -> None:
        self.search(False)
        for patch in (*self._compiled, *self._classes.values(), self._backward):
            patch.remove()

    def is_in_model(self, frame: FrameType | None) -> bool:
        """On the sampler's thread. The outermost model on the stack is timed from the next step on."""
        outermost = None
        while frame is not None:
            outermost, frame = frame if frame.f_code is _MODULE_CALL else outermost, frame.f_back
        module = outermost and outermost.f_locals.get("self")
        if not isinstance(module, Module) or next(module.parameters(), None) is None:
            return False
        if not _is_layer(module) and type(module) not in (*self._classes, *self._found):
            self._found.append(type(module))
        return True

    def begin_training_step(self, *, is_forward: bool) -> None:
        self.in_training_step = True
        if is_forward:
            known = (self._models.get(id(each)) or self._learn(each) for each in self._instrumented.objects())
            self._begin_forward(any(model.is_replicated for model in known))

    def begin_wait(self, _: object) -> Span | None:
        """At a call in which DDP or FSDP exchanges weights or gradients."""
        part = self._timeline.part
        is_ours = self._in_backward or self._timeline.is_mine
        if not (self._steps.is_split and part.computes and is_ours) or part.span is SYNC:
            return None
        self._timeline.enter(SYNC)
        return SYNC

    def _watch(self, kind: type) -> None:
        if kind not in self._classes:
            leave = self._timeline.leave
            self._classes[kind] = Patch(kind, _CALL, self._begin_call, leave, self._guard, models.call)

    def _patch_compiled(self, layer: Module) -> Patch:
        def begin(_: object) -> Span | None:
            return self._begin_call((layer,), _CALLER + 1)

        return Patch(layer, _CALL, begin, self._timeline.leave, self._guard)

    def _begin_call(self, arguments: tuple[Any, ...], depth: int = _CALLER) -> Span | None:
        timeline, module = self._timeline, arguments[0]
        if timeline.part.span is OPTIMIZER and timeline.is_mine and torch.is_grad_enabled():
            self.recover()
        part = timeline.part
        if part.phase != OTHER and (FORWARD in timeline.open or not part.is_stated or part.span is INFERENCE):
            return None  # Another model, a loader, a backward pass or an optimizer is calling it.
        if part.kind == PAUSE:
            self._activity.advance()
            return None
        model = self._models.get(id(module)) or self._learn(module)
        has_gradients = torch.is_grad_enabled()
        if self.adopt and has_gradients and model.is_new and (timeline.is_mine or not timeline.open):
            self.adopt(module)
            model = self._learn(module)
        if timeline.thread != threading.get_ident():
            if timeline.open or not (model.is_trained and has_gradients and module.training):
                return None
            timeline.thread = threading.get_ident()
        if not model.has_weights:
            return None
        if not (has_gradients and module.training):
            caller = sys._getframe(depth)
            site = id(module), id(caller.f_code), caller.f_lineno
            if not (has_gradients and site in self._trains_in_eval):
                call = Inference(site, id(module), model.is_trained, module.training, has_gradients)
                call.in_training_step, call.is_forward = self.in_training_step, self.awaits_backward
                self._latest = call
                timeline.enter(INFERENCE, call, site)
                return INFERENCE
        return self._begin_forward(model.is_replicated)

    def _begin_forward(self, is_replicated: bool) -> Span:
        self._timeline.enter(FORWARD, None, FORWARD)
        self.awaits_backward, self._latest = True, None
        self._steps.current.averaged |= is_replicated
        return FORWARD

    def _learn(self, module: Module) -> _Model:
        trained = {id(each) for model in self._instrumented.objects() for each in model.parameters()}
        weights = list(module.parameters())
        is_trained = any(each.requires_grad and id(each) in trained for each in weights)
        is_wrapper = any(id(layer) in self._instrumented for layer in list(models.layers(module))[1:])
        is_new = (
            id(module) not in self._instrumented
            and (is_wrapper or not is_trained)
            and any(each.requires_grad for each in weights)
        )
        if weights and self._searching and not _is_layer(module):
            self._found.append(type(module))
        has_weights = bool(weights) or id(module) in self._instrumented
        return self._models.put(
            module, _Model(has_weights, is_trained, models.replicator(module) is not None, is_new)
        )

    def _begin_backward(self, arguments: tuple[Any, ...]) -> _Backward | None:
        timeline, steps = self._timeline, self._steps
        run = _Backward(not self._in_backward)
        roots = arguments[0] if arguments and isinstance(arguments[0], (tuple, list)) else arguments[:1]
        if run.is_outermost:
            part = timeline.part
            if part.kind == PAUSE or part.span is INFERENCE or timeline.thread != threading.get_ident():
                return None
            if part.span is FORWARD and len(arguments) > 4 and arguments[4]:
                return None  # A forward that takes gradients by its inputs, such as forces, is still forward.
            if (call := self._latest) and call.has_gradients and not self.awaits_backward:
                call.is_forward = True
                self._trains_in_eval.add(call.site)
            while self._found:
                self._watch(self._found.pop())
            timeline.enter(BACKWARD, None, BACKWARD)
            self._in_backward, self.awaits_backward, self._latest = True, False, None
            if steps.is_split:
                self._namer.note_loop()
            if self.keeps_losses and len(roots) == 1:
                loss = roots[0]
                if type(loss) is torch.Tensor and not loss.ndim and len(steps.current.losses) < _MAX_LOSSES:
                    steps.current.losses.append(loss.detach())
        if steps.is_split and not compiled_autograd.compiled_autograd_enabled:
            self._watch_end(run, roots)
        return run

    def _watch_end(self, run: _Backward, roots: Sequence[Any]) -> None:
        """DDP and FSDP wait for their gradients in callbacks, after the last node. Ours is queued before theirs."""

        def ended() -> None:
            run.syncs = self.begin_wait(None) is not None

        def begun(_: object) -> None:
            _queue_callback(Hook(ended, self._guard))

        if roots and (node := getattr(roots[0], "grad_fn", None)):
            run.hook = node.register_prehook(Hook(begun, self._guard))

    def _end_backward(self, run: _Backward) -> None:
        if run.hook:
            run.hook.remove()
        self._in_backward = not run.is_outermost
        if run.syncs:
            self._timeline.leave(SYNC)
        if run.is_outermost:
            self._timeline.leave(BACKWARD)


def _is_layer(module: Module) -> bool:
    """A span for each single layer would cost more than it tells."""
    return not module._modules and type(module).__module__.startswith("torch.")
