"""Hooks that leave no trace in a compiled graph, a copy or a pickle of the model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from trackmerge.timing.compiling import is_compiling
from trackmerge.timing.guard import TimingGuard

_hidden_call: Callable[..., Any] | None = None

try:
    # It gives None outside a compiled call. torch has no public way to ask.
    frame_catcher: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback
except AttributeError:
    frame_catcher = object  # Never None, so every call takes the slower way.

_is_compiling = getattr(torch.compiler, "is_compiling", is_compiling)
_is_tracing = torch._C._is_tracing  # What `torch.jit.is_tracing` calls.


def _call(action: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return action(*arguments)


class Hook:
    """Calls its action, unless torch is tracing the caller. An error in the action goes to the guard."""

    def __init__(self, action: Callable[..., Any], guard: TimingGuard | None = None) -> None:
        self._action, self._guard = action, guard or TimingGuard()
        self.__name__ = "trackmerge_timer"

    def __call__(self, *arguments: Any) -> Any:
        global _hidden_call
        # Timing inside a graph would break it in two, which `fullgraph=True` forbids.
        if _is_compiling() or _is_tracing() or self._guard.off:
            return None
        try:
            if frame_catcher() is None:
                return self._action(*arguments)
            if _hidden_call is None and "torch._dynamo" in sys.modules:
                # Between the graphs of a compiled call, each function that runs would be compiled in its turn.
                _hidden_call = torch.compiler.disable(_call)
            return (_hidden_call or _call)(self._action, arguments)
        except Exception:
            with self._guard:
                raise
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a method of the standard library that does nothing, so it loads without trackmerge."""
        return getattr, (contextlib.nullcontext(), "__exit__")
