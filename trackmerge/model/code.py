"""The functions in which a job's time goes."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

MAX_FUNCTIONS = 24  # In a frame or a record.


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
