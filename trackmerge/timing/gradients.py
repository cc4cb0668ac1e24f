"""Tells when a backward pass has made its last gradient, with hooks on only a few parameters.

A hook on a parameter costs about a microsecond in every pass, even once it is removed. So the order of the
gradients is surveyed with hooks on one pass's graph, which vanish with it. Only where that graph is hidden
does a survey hook every parameter.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook

_KEPT = 2
_MAX_NOTED = 100_000  # A pass may never be declared over, if no hook sees forward or the optimizer.
# Surveys recur, ever more rarely, since the order changes when layers freeze or thaw.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 16, 512


class Gradients:
    """Calls `ready` for each gradient that it sees, and `last` for the one that it expects to be final."""

    def __init__(
        self, model: torch.nn.Module, ready: Callable[[], None], last: Callable[[], None], guard: TimingGuard
    ) -> None:
        self._guard = guard
        self._model, self._ready, self._last = weakref.ref(model), ready, last
        self._handles: list[Any] = []
        self._order: list[list[Any]] = []  # This pass's parameters so far, by what reported them.
        self._final: int | None = None
        self._due, self._surveying = True, False
        self._graph_seen = self._expected = False
        self._passes, self._interval = 0, _FIRST_INTERVAL
        self._misses, self._patience = 0, 1
        self._watch(itertools.islice(self._trainable(), _KEPT))

    def follow(self, outputs: list[Any]) -> None:
        """A forward has made these autograd nodes."""
        self._graph_seen = self._expected = True
        if self._due:
            self._due, self._surveying = False, True
            for node, leaves in _feeders(outputs):
                parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
                node.register_hook(Hook(partial(self._passed, parameters), self._guard))

    def pass_over(self) -> None:
        """Call it between backward passes."""
        order, self._order = self._order, []
        missed, self._expected = self._expected and not order, False
        self._misses = self._misses + 1 if missed else 0
        self._passes += 1
        if self._surveying and order and order[-1]:
            self._keep(order)
        elif (self._surveying and order) or (self._due and not self._graph_seen):
            # A compiled call or a reentrant checkpoint hides the graph, or the part of it that runs last.
            self._due, self._surveying = False, True
            self._watch(self._trainable())
        elif self._misses >= self._patience:
            self._due, self._misses, self._patience = True, 0, self._patience * 2
        elif self._passes >= self._interval:
            self._due, self._passes = True, 0
            self._interval = min(self._interval * 2, _LONGEST_INTERVAL)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _trainable(self) -> Iterator[torch.Tensor]:
        model = self._model()
        parameters = () if model is None else model.parameters()
        return (each for each in parameters if each.requires_grad and not is_lazy(each))

    def _keep(self, order: list[list[Any]]) -> None:
        latest = {id(parameter): parameter for group in reversed(order) for parameter in group}
        self._watch(itertools.islice(latest.values(), _KEPT))
        self._surveying, self._final = False, next(iter(latest))

    def _watch(self, parameters: Iterable[torch.Tensor]) -> None:
        self.remove()
        hook, self._final = Hook(self._arrived, self._guard), None
        self._handles = [
            parameter.register_post_accumulate_grad_hook(hook)
            for parameter in parameters
            if parameter.requires_grad and parameter.is_leaf
        ]

    def _passed(self, parameters: list[Any], *_: Any) -> None:
        if len(self._order) < _MAX_NOTED:
            self._order.append(parameters)
        self._ready()

    def _arrived(self, parameter: torch.Tensor) -> None:
        self._passed([parameter])
        if id(parameter) == self._final:
            self._last()


def _feeders(outputs: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each node of the graph that hands gradients to leaf tensors, with those tensors."""
    seen, waiting = set(outputs), list(outputs)
    while waiting:
        node = waiting.pop()
        children = [child for child, _ in node.next_functions if child is not None]
        if leaves := [child.variable for child in children if hasattr(child, "variable")]:
            yield node, leaves
        waiting += set(children) - seen
        seen.update(children)
