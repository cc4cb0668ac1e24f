"""The frames that a rank keeps because no hub has stored them yet."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from trackmerge.model.frames import Frame
from trackmerge.model.records import CELL
from trackmerge.model.run_calls import CALL_BYTES
from trackmerge.wire.messages import Ack

_MEMORY_BYTES = 16 * 2**20
_FRAME_OVERHEAD = 600


class UnstoredFrames:
    """Usually that is the one frame in flight.

    While the hub's disk fails it is more, and a hub that takes over then asks for them. Past a limit the oldest are
    forgotten, and such a hub counts their values.
    """

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque()
        self._unanswered = 0  # So many of the newest are to be sent.
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._frames)

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._frames)

    def has_room(self, values: int) -> bool:
        """Whether another frame may join, within memory and within about so many values."""
        return self._size < min(_MEMORY_BYTES / 2, values * CELL.itemsize)

    def add(self, frame: Frame) -> None:
        while self._size > _MEMORY_BYTES:
            self._forget()
        self._frames.append(frame)
        self._size += _cost(frame)
        self._unanswered += 1

    def due(self) -> Frame | None:
        """The frame to send until it is answered."""
        if not self._unanswered:
            return None
        frame = self._frames[-self._unanswered]
        frame.kept = len(self._frames) - self._unanswered
        frame.backlog |= self._unanswered > 1
        return frame

    def answer(self, ack: Ack) -> None:
        """Takes the answer to the frame that is due."""
        self._unanswered = min(self._unanswered + (ack.lacking or -1), len(self._frames))
        while not ack.lacking and self._frames and self._frames[0].sequence <= ack.sequence - ack.unstored:
            self._forget()

    def ask_again(self) -> None:
        """Makes the newest frame due, to learn whether it is stored by now."""
        self._unanswered = self._unanswered or min(len(self._frames), 1)

    def _forget(self) -> None:
        self._size -= _cost(self._frames.popleft())


def _cost(frame: Frame) -> int:
    survey = len(frame.survey.times) + len(frame.survey.arrivals) if frame.survey else 0
    cells = len(frame.keys) + (len(frame.finished) + len(frame.open)) * CELL.itemsize
    calls = sum(CALL_BYTES + len(call.payload) for call in frame.calls)
    return cells + calls + survey + len(frame.heartbeat.stack) + _FRAME_OVERHEAD
