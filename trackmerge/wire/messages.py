"""The messages between ranks and hub, and the checks on those that arrive."""

from __future__ import annotations

import msgspec
import numpy as np

from trackmerge.model.code import MAX_FUNCTIONS, Code
from trackmerge.model.frames import ARRIVAL, Cells, Crash, Death, Frame, Heartbeat, Origin, Survey
from trackmerge.model.manifest import Address
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.model.records import CELL, MAX_KEY_LENGTH, MAX_KEYS_PER_RANK, Key, Outcome

MAX_MESSAGE_BYTES = 32 * 2**20
_MAX_NAMES = 32
_MAX_TEXT = 20_000
_ROOM_FOR_AFFIXES = 32  # As in rate/<key>_per_second.


class Refused(Exception):
    """A message is malformed, or past a limit."""


class Ack(msgspec.Struct, tag=True, omit_defaults=True):
    """The hub's answer to a frame. With `ended`, no frame after the one numbered `sequence` will be taken."""

    sequence: int = -1
    time: float = 0.0
    samples_host: bool = False
    ended: bool = False
    unstored: int = 0  # So many of the rank's frames, up to this one, wait for the disk. The rank keeps them.
    lacking: int = 0  # The frame was not taken, because this many before it must be sent again first.
    # The attempt's folder in the journal. It comes with each hub's first answer to a rank.
    folder: bytes = b""
    exit: bool = False  # The job has stalled, and the rank is to end its process.


class Drain(msgspec.Struct, tag=True):
    """Asks the hub to publish and deliver all that it has. Repeating the request polls its progress.

    It waits for the other ranks until `wait_until`. Times are `time.monotonic()` on rank 0's host.
    With an `outcome` the hub then exits. Otherwise it carries on, without the sink numbered `release`.
    """

    wait_until: float
    deadline: float
    outcome: Outcome | None = None
    release: int | None = None
    all_expected: bool = True  # Otherwise it is no surprise if some ranks never connected.


class Progress(msgspec.Struct, tag=True):
    """The hub's answer to a `Drain` or a `Configure`."""

    done: bool = False
    ended: list[int] = []  # The sinks whose runs the hub has ended.
    continuing: bool = False  # The hub goes on sending after rank 0 has left, and must not be stopped.
    written: list[int] = []  # For each sink, the last of rank 0's calls that it has.
    refusing: list[int] = []  # The sinks that will take nothing until a person acts.


class Fetch(msgspec.Struct, tag=True):
    """A forwarder in rank 0 says how far it has got, and asks for the next page."""

    sink: int
    status: DeliveryStatus


class Fetched(msgspec.Struct, tag=True):
    """The hub's answer to a `Fetch`."""

    page: Page


class Configure(msgspec.Struct, tag=True):
    """Passes on what has changed in rank 0 since the hub started. The credentials are never stored."""

    sinks: list[Address]
    credentials: list[dict[str, str]] = []


class Testimony(msgspec.Struct, tag=True):
    """From a rank's witness: how the rank has died, or the error that it could not deliver itself."""

    origin: Origin
    step: int | None
    death: Death | None
    crash: Crash | None
    # Its last log that had values which were not finite.
    odd_time: float = 0.0
    odd_step: int = 0
    odd_values: list[tuple[Key, float]] = []

    def frame(
        self, origin: Origin | None, sequence: int, beat: Heartbeat, dropped: int, every_n_steps: int
    ) -> Frame:
        """From the rank's state at the hub. Values that it had sent already are left out."""
        is_unsent = beat.step is None or self.odd_step >= beat.step
        values = self.odd_values if is_unsent else []
        slot = self.odd_step // every_n_steps
        cells = [
            (n, 0, 0, slot, self.odd_step, value, 1.0, self.odd_time) for n, (_, value) in enumerate(values)
        ]
        beat = msgspec.structs.replace(beat, step=beat.step if self.step is None else self.step)
        frame = Frame(origin or self.origin, sequence, encode([key for key, _ in values]), heartbeat=beat)
        frame.finished = Cells.pack(np.array(cells, CELL)) if cells else Cells()
        frame.dropped, frame.death, frame.crash, frame.closed = (
            dropped,
            self.death,
            self.crash,
            self.death is None,
        )
        return frame


Request = Drain | Fetch | Configure | Testimony
Reply = Ack | Progress | Fetched

encode = msgspec.msgpack.encode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
_decode = msgspec.msgpack.Decoder(Frame | Request).decode
_decode_keys = msgspec.msgpack.Decoder(list[Key]).decode


def decode(data: bytes) -> Frame | Request:
    try:
        message: Frame | Request = _decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refused(f"it cannot be decoded ({str(error)[:200]})") from None
    if isinstance(message, Frame):
        origin, heartbeat = message.origin, message.heartbeat
        if len(origin.host) + len(origin.gpu) + len(heartbeat.phase) + len(heartbeat.stack) > _MAX_TEXT:
            raise Refused("its text is too long")
        if message.finished_records or message.open_records:
            message.finished, message.open = _pack(message.finished_records), _pack(message.open_records)
        if not (message.finished.is_sound() and message.open.is_sound()):
            raise Refused("a cell is cut short")
        counts = message.dropped, message.before, message.kept
        if not (min(counts) >= 0 and max(counts) < 2**48 and 0 <= (origin.node or 0) < 2**20):
            raise Refused("a number in it is out of range")
        if message.survey and not _is_sound(message.survey):
            raise Refused("its survey is malformed")
        names = [*message.lineage.claims, *message.lineage.follows] if message.lineage else []
        if len(names) > _MAX_NAMES or any(len(name) > MAX_KEY_LENGTH for name in names):
            raise Refused("its lineage is too long")
        for code in (message.code or [], message.survey.code if message.survey else []):
            if len(code) > MAX_FUNCTIONS or not all(map(_is_sound_code, code)):
                raise Refused("its list of functions is malformed")
    return message


def _pack(records: bytes) -> Cells:
    if len(records) % CELL.itemsize:
        raise Refused("a cell is cut short")
    return Cells.pack(np.frombuffer(records, CELL))


def _is_sound_code(code: Code) -> bool:
    return 0 <= code.seconds < 2**48 and len(code.function + code.file + code.part) <= 2 * MAX_KEY_LENGTH


def _is_sound(survey: Survey) -> bool:
    steps, parts = len(survey.numbers), len(survey.parts)
    if len(survey.arrivals) % ARRIVAL.itemsize or not 0 < steps * parts == len(survey.unknown):
        return False
    arrivals = np.frombuffer(survey.arrivals, ARRIVAL)
    bounds = {"channel": len(survey.channels), "step": steps, "part": parts}
    return (
        len(survey.times) == 4 * steps * parts
        and len(survey.host) in (0, len(survey.times))
        and len(survey.collecting) == len(survey.slots) == steps
        and all(0 <= part < parts for part in survey.waits)
        and all((arrivals[column] < bound).all() for column, bound in bounds.items())
    )


def decode_keys(data: bytes) -> list[Key]:
    # The count stands in the list's first bytes, so a huge list is refused without being built.
    if data[:1] == b"\xdd" or (data[:1] == b"\xdc" and int.from_bytes(data[1:3], "big") > MAX_KEYS_PER_RANK):
        raise Refused(f"it has more than {MAX_KEYS_PER_RANK:,} keys")
    try:
        keys: list[Key] = _decode_keys(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refused(f"its keys cannot be decoded ({str(error)[:200]})") from None
    if any(max(len(key.name), len(key.subject)) > MAX_KEY_LENGTH + _ROOM_FOR_AFFIXES for key in keys):
        raise Refused(f"a key has more than {MAX_KEY_LENGTH:,} characters")
    return keys
