"""Tells when a backward pass has made its last gradient, with a hook on only a few parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from trackmerge.rank.hooks import untraced

_KEPT = 3
# Surveys follow each other at first, since the order can change when layers thaw or the graph is dynamic.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 16, 512


class Gradients:
    """Now and then it surveys one pass with a hook on every parameter, and keeps those that came last."""

    def __init__(self, model: torch.nn.Module, ready: Callable[[], None], last: Callable[[], None]) -> None:
        self._model, self._ready, self._last = weakref.ref(model), ready, last
        self._handles: dict[int, Any] = {}
        self._order: dict[int, None] = {}
        self._final: int | None = None
        self._surveying = False
        self._passes, self._interval = 0, _FIRST_INTERVAL
        self._survey()

    def pass_over(self) -> None:
        """Call it between backward passes."""
        order, self._order = list(self._order), {}
        self._passes += 1
        if self._surveying and order:
            self._remove(self._handles.keys() - order[-_KEPT:])
            self._surveying, self._passes, self._final = False, 0, order[-1]
        elif self._passes >= self._interval or not (order or self._surveying or self._passes < 2):
            self._interval = min(self._interval * 2, _LONGEST_INTERVAL)
            self._survey()

    def remove(self) -> None:
        self._remove(self._handles)

    def _survey(self) -> None:
        self.remove()
        self._surveying, self._passes, self._final = True, 0, None
        model = self._model()
        for number, parameter in enumerate(model.parameters() if model is not None else ()):
            if parameter.requires_grad and parameter.is_leaf and not torch.nn.parameter.is_lazy(parameter):
                hook = untraced(partial(self._arrived, number))
                self._handles[number] = parameter.register_post_accumulate_grad_hook(hook)

    def _arrived(self, number: int, parameter: torch.Tensor) -> None:
        self._order.pop(number, None)
        self._order[number] = None
        self._ready()
        if number == self._final:
            self._last()

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            self._handles.pop(number).remove()
