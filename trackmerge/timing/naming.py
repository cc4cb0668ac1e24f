"""Names a stack by the one function that a person would look at."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from trackmerge.model.code import Place, is_users

# Modules whose frames show compiled code or a collective at work.
_COMPUTING = ("torch._functorch", "torch._inductor", "torch._dynamo.convert", "torch.fx", "torch.distributed")
_MAX_TEXT = 200
_MAX_LOOP = _MAX_STACKS = 1_024


# One level of a stack: its code, the instruction that it is at, and its module's name. It holds no variable.
Level = tuple[CodeType, int, object]


class _Frame(NamedTuple):
    """A level, with names for its fields."""

    code: CodeType
    instruction: int
    module: str

    @property
    def line(self) -> int:
        return next((n or 0 for start, end, n in self.code.co_lines() if start <= self.instruction < end), 0)


def levels_of(top: FrameType | None) -> list[Level]:
    """The innermost comes first. It runs while the training thread waits for Python's lock, so it does little."""
    levels: list[Level] = []
    while top is not None:
        levels.append((top.f_code, top.f_lasti, top.f_globals.get("__name__")))
        top = top.f_back
    return levels


class Namer:
    """The functions that call `backward` are the training loop itself, and so say nothing."""

    def __init__(self) -> None:
        self._loop: dict[int, CodeType] = {}
        self._names: dict[object, tuple[tuple[Place, bool], list[Level]]] = {}

    def note_loop(self) -> None:
        """The caller's stack is the loop's."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and len(self._loop) < _MAX_LOOP:
            if id(frame.f_code) not in self._loop:
                self._loop[id(frame.f_code)] = frame.f_code
                self._names.clear()
            frame = frame.f_back

    def name(self, levels: list[Level]) -> tuple[Place, bool]:
        """The place, and whether the stack shows compiled code or a collective."""
        key = tuple([(id(code), instruction) for code, instruction, _ in levels])
        if key not in self._names:
            if len(self._names) >= _MAX_STACKS:
                self._names.clear()
            frames = [
                _Frame(code, instruction, str(module)) for code, instruction, module in reversed(levels)
            ]
            self._names[key] = (
                self._name(frames),
                levels,
            )  # Those keep the ids in the key from being used again.
        return self._names[key][0]

    def _name(self, frames: list[_Frame]) -> tuple[Place, bool]:
        depth = next((n for n, frame in enumerate(frames) if not self._is_loop(frame)), len(frames))
        loop, beyond = frames[:depth], frames[depth:]
        computes = any(frame.module.startswith(_COMPUTING) for frame in beyond)
        for frame in beyond:
            if _is_users(frame) and not frame.code.co_name.startswith("<") and not self._is_loop(frame):
                return _place(frame, frame, frame.code.co_firstlineno), computes
        caller = loop[-1] if loop else frames[0]
        called = next(filter(_is_public, beyond), caller)
        if _is_users(caller) or called is caller:
            return _place(called, caller, caller.line), computes
        return _place(called, called, called.code.co_firstlineno), computes

    def _is_loop(self, frame: _Frame) -> bool:
        return id(frame.code) in self._loop


def _is_users(frame: _Frame) -> bool:
    return is_users(frame.code.co_filename, frame.module)


def _is_public(frame: _Frame) -> bool:
    """A nested function of a library is a decorator's wrapper, as a rule."""
    name = frame.code.co_name
    is_private = name.startswith(("<", "_")) and not name.endswith("__")
    return not (
        is_private or frame.code.co_flags & inspect.CO_NESTED or frame.module.startswith("trackmerge.timing")
    )


def _place(function: _Frame, at: _Frame, line: int) -> Place:
    return Place(_text(function.code.co_name), _short(at.code.co_filename), line)


@functools.lru_cache(4_096)
def _short(file: str) -> str:
    """From the nearest folder that Python imports from, such as the script's. That is equal on all nodes."""
    folders = [os.path.join(folder, "") for folder in sys.path if folder and isinstance(folder, str)]
    file = os.path.normpath(file)
    nearest = max((folder for folder in folders if file.startswith(folder)), key=len, default="")
    return _text(file.removeprefix(nearest))


def _text(text: str) -> str:
    return text[-_MAX_TEXT:].encode(errors="replace").decode()
