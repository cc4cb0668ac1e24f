"""The functions in which a job's time goes."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import msgspec

MAX_FUNCTIONS = 24  # In a frame or a record.
_LIBRARIES = (
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(Path(__file__).parents[1], ""),
    "<",
)
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class Place(NamedTuple):
    """A function of the user's and where it is defined, or any other and the line that calls it."""

    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Code(msgspec.Struct, frozen=True):
    """The time that one function has taken in one part."""

    function: str
    file: str
    line: int
    part: str
    seconds: float

    @property
    def place(self) -> Place:
        return Place(self.function, self.file, self.line)


def largest(seconds: dict[tuple[Place, str], float]) -> list[Code]:
    """From the seconds by place and part."""
    ordered = sorted(seconds.items(), key=lambda item: -item[1])[:MAX_FUNCTIONS]
    return [Code(*place, part, amount) for (place, part), amount in ordered if amount > 0]


@functools.lru_cache(4_096)
def is_users(file: str, module: str) -> bool:
    """Whether the code is the user's own, and no library's."""
    is_library = file.startswith(_LIBRARIES) or not set(_PACKAGE_FOLDERS).isdisjoint(Path(file).parts)
    return module == "__main__" or not is_library
