"""Hooks and wrappers that leave no trace in a compiled graph, a copy or a pickle.

A model's call is timed through its class. torch's hooks would stay on copies, break TorchScript, and do nothing
inside a compiled call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from trackmerge.timing.compiling import is_compiling
from trackmerge.timing.guard import TimingGuard

# Between the graphs of a compiled call, this holds what would compile each function that runs. torch has no public
# way to lift it that is quick enough.
_set_frame_catcher: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
_is_compiling = getattr(torch.compiler, "is_compiling", is_compiling)
_is_tracing = torch._C._is_tracing  # What `torch.jit.is_tracing` calls.
_ABSENT = object()


class Hook:
    """Calls its action, unless torch is tracing the caller. An error in the action goes to the guard."""

    def __init__(self, action: Callable[..., Any], guard: TimingGuard | None = None) -> None:
        self._action, self._guard = action, guard or TimingGuard()
        self.__name__ = "trackmerge_timer"

    def __call__(self, *arguments: Any) -> Any:
        # Timing inside a graph would break it in two, which `fullgraph=True` forbids.
        if _is_compiling() or _is_tracing() or self._guard.off:
            return None
        catcher = _set_frame_catcher(None)
        try:
            return self._action(*arguments)
        except Exception:
            with self._guard:
                raise
        finally:
            if catcher is not None:
                _set_frame_catcher(catcher)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a method of the standard library that does nothing, so it loads without trackmerge."""
        return getattr, (contextlib.nullcontext(), "__exit__")


class Patch:
    """Replaces a function of a module, a class or an object until `remove`.

    `begin` gets each call's positional arguments. Unless it returns None, `end` gets its result after the call.
    `otherwise` is called in place of a function that the owner does not have itself.

    If someone has wrapped the function again by the time of `remove`, ours stays beneath theirs, and does nothing.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        begin: Callable[[tuple[Any, ...]], Any],
        end: Callable[[Any], None],
        guard: TimingGuard,
        otherwise: Callable[..., Any] | None = None,
    ) -> None:
        self._owner, self._name, self._earlier = owner, name, vars(owner).get(name, _ABSENT)
        self._begin: Hook | None = Hook(begin, guard)
        call, finish = (
            (vars(owner).get(name) or otherwise) if otherwise else getattr(owner, name),
            Hook(end, guard),
        )

        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._begin is None or (token := self._begin(args)) is None:
                return call(*args, **kwargs)
            try:
                return call(*args, **kwargs)
            finally:
                finish(token)

        for function in filter(None, (timed, Hook.__call__, otherwise)):
            never_compile(function.__code__)
        self._timed = functools.update_wrapper(timed, call, updated=())
        vars(timed)["trackmerge_patch"] = self
        setattr(owner, name, timed)

    @property
    def is_on_top(self) -> bool:
        return vars(self._owner).get(self._name) is self._timed

    def remove(self) -> None:
        self._begin = None
        if not self.is_on_top:
            return
        if self._earlier is _ABSENT:
            delattr(self._owner, self._name)
            return
        setattr(self._owner, self._name, self._earlier)
        beneath = getattr(self._earlier, "trackmerge_patch", None)
        if beneath and beneath._begin is None:
            beneath.remove()


@functools.cache
def never_compile(code: Any) -> None:
    """Unlike `torch.compiler.disable`, this leaves what the code calls to be compiled as it would be without us."""
    from torch._dynamo import eval_frame  # Making any optimizer has loaded it.

    eval_frame.skip_code(code)
