"""Hooks that leave no trace in a compiled graph, a copy or a pickle of the model."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    # Until torch._dynamo is loaded nothing is compiled, and loading it takes seconds.
    if "torch._dynamo" not in sys.modules:
        return False
    import torch

    if "is_compiling" not in torch.compiler.__all__:  # torch 2.2, which cannot trace `hasattr` either.
        return bool(torch._dynamo.is_compiling())
    return torch.compiler.is_compiling()


@functools.cache
def frame_callback() -> Callable[[], object]:
    """A function that returns None outside any compiled call. Where torch lacks this private one, none does."""
    try:
        ask: Callable[[], object] = sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback
    except AttributeError:
        return object
    return ask


@functools.cache
def _hidden_call() -> Any:
    return sys.modules["torch"].compiler.disable(lambda action, arguments: action(*arguments))


class Hook:
    def __init__(self, action: Callable[..., Any]) -> None:
        self._action = action
        self.__name__ = "trackmerge_timer"

    def __call__(self, *arguments: Any) -> Any:
        # Timing inside a graph would break it in two, which `fullgraph=True` forbids.
        if is_compiling() or sys.modules["torch"].jit.is_tracing():
            return None
        if "torch._dynamo" not in sys.modules or frame_callback()() is None:
            return self._action(*arguments)
        # Between the graphs of a compiled call, each function that runs would be compiled in its turn.
        return _hidden_call()(self._action, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a method of the standard library that does nothing, so it loads without trackmerge."""
        return getattr, (contextlib.nullcontext(), "__exit__")
