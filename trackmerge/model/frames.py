"""What a rank sends to the hub. Frames are stored by field name, so a new field needs a default."""

from __future__ import annotations

import hashlib
import signal
import struct

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.code import Code
from trackmerge.model.manifest import Address
from trackmerge.model.records import CELL, Table
from trackmerge.model.run_calls import RunCall

_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
SMALL_JOB, _LARGE_JOB = 64, 4_096
_FRAMES_PER_SECOND = 2_560  # What the hub should get from all ranks together.


def frame_interval(world_size: int) -> float:
    """The seconds between a rank's frames, which is all that a kill may lose. Only a huge job has over one."""
    if world_size <= SMALL_JOB:
        return 0.5
    interval = max(world_size / _FRAMES_PER_SECOND, 0.8)
    return min(interval, 0.9) if world_size <= _LARGE_JOB else interval


_COMMON = ("part", "visit", "slot", "step", "weight", "time")
# The fields that the next `count` cells have in common.
CALL = np.dtype([*((name, CELL[name]) for name in _COMMON), ("count", "<u4")])
# Reads only `count`. For the few calls of a frame, that is several times as fast as numpy.
_CALL_COUNT = struct.Struct(f"<{CALL.itemsize - 4}xI")


class Cells(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Cells as they travel, with the fields that one call's cells share given once. Its length is their number."""

    calls: bytes = b""  # CALL records.
    keys: bytes = b""  # uint16
    values: bytes = b""  # float64

    def __len__(self) -> int:
        return len(self.keys) // 2

    @classmethod
    def pack(cls, cells: Table) -> Cells:
        """From CELL records, whose `key` may be of a wider type."""
        starts = columns.firsts(*(cells[name] for name in _COMMON))
        calls, leaders = np.empty(len(starts), CALL), cells.take(starts)
        for name in _COMMON:
            calls[name] = leaders[name]
        calls["count"] = np.diff(starts, append=len(cells))
        return cls(calls.tobytes(), cells["key"].astype("<u2").tobytes(), cells["value"].tobytes())

    def is_sound(self) -> bool:
        if len(self.calls) % CALL.itemsize or len(self.values) != 4 * len(self.keys):
            return False
        count = 0
        for (cells,) in _CALL_COUNT.iter_unpack(self.calls):
            count += cells
        return bool(2 * count == len(self.keys))


# Which card a part of a rank reads. `id` is a hash of the driver's name for the card.
CARD = np.dtype([("part", "u1"), ("id", "<u8")])
# These come from torch's allocator, and are each process's own. Every other GPU stat describes the whole card.
ALLOCATOR_STATS = ("gpu/memory_allocated_gib", "gpu/memory_reserved_gib", "gpu/memory_peak_gib")


def pack_cards(uuids: dict[int, str]) -> bytes:
    """CARD records, from the UUID of each part's card. Every frame has them, so they are kept short."""
    return b"".join(
        bytes([part]) + hashlib.sha256(uuid.encode()).digest()[:8] for part, uuid in uuids.items()
    )


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The process behind a frame. `node` is None when the launcher does not number nodes."""

    rank: int
    pid: int
    host: str
    node: int | None = None
    gpu: str = ""
    cards: bytes = b""  # A CARD record for each card that the rank reads.
    card_numbers: tuple[tuple[int, int], ...] = ()  # Each part, and the driver's number for its card.
    card_gib: float = 0.0  # The memory of its first card.


class Pending(msgspec.Struct, array_like=True, frozen=True):
    """A collective that a rank has begun, and not finished."""

    group: str
    channel: str  # The group and the backend, each of which numbers its own collectives.
    number: int
    operation: (
        str  # Empty if only NCCL's counters tell of it. Its place among the rank's others is then unknown.
    )
    tensors: str = ""


class Queues(msgspec.Struct, omit_defaults=True):
    """Where a rank stands in each of its process groups."""

    groups: dict[str, tuple[str, int]] = {}  # The description and size of each, by a key that members share.
    begun: dict[str, int] = {}  # The number of the last collective, by channel and by group.
    pending: list[Pending] = []  # Each channel's oldest, with the oldest of all first.
    exchanging: bool = False  # A send or a receive is unfinished, or an operation of unknown kind.
    recorded: bool = False  # Otherwise torch keeps no record, and `pending` is unknown.
    timed: bool = False  # NCCL's timing is on, so `started` may be known.
    started: bool | None = None  # Whether the card has reached any of the unfinished operations.


class Crash(msgspec.Struct, omit_defaults=True):
    """The error with which a rank ended."""

    time: float
    summary: str
    traceback: str = ""
    in_communication: bool = False  # A connection or a collective failed.
    out_of_memory: bool = False
    line: str = ""  # The innermost of the user's own in the traceback.


class Death(msgspec.Struct, omit_defaults=True):
    """How a rank's process has ended without closing, as far as its node could tell."""

    signal: int = 0
    exit_code: int | None = None
    for_memory: bool = False  # The kernel has just killed a process there for lack of memory.
    stack: str = ""

    @property
    def is_fault(self) -> bool:
        """Otherwise it was killed from outside, or that is not known."""
        return self.for_memory or bool(self.exit_code) or self.signal in _FAULTS


class FirstNonfinite(msgspec.Struct, array_like=True):
    """Where a rank first called `backward` on a loss that was not finite: the user's step, and the count of updates."""

    step: int | None
    update: int | None


class Heartbeat(msgspec.Struct, omit_defaults=True):
    """What a rank's training thread is doing."""

    step: int | None = None
    idle: float | None = None  # Seconds since its last log or timed phase; None before the first.
    phase: str = ""
    stack: str = ""  # Only once it has been idle for a while.
    in_collective: bool = False
    model: int = 0  # Equal on ranks that run the same instrumented models.
    queues: Queues | None = None  # It comes with the stack, once the groups have stood still for a while.
    since_io: float | None = None  # Seconds since an idle rank's own code last read, wrote or moved on.
    busy: bool = False  # It is idle, but its training thread runs.
    watched: bool = False  # It has a witness.
    paused: bool = False
    wrapped: float = 0.0  # When `wrap` was called, in Unix seconds on the hub's clock.
    startup: float | None = None  # Seconds from then until the first step began, without any pauses.
    loader: bool = False  # It has been seen to load data, from a DataLoader or in a block.
    peak_flops: float = 0.0  # Of which its MFU is a share.
    counts_from_zero: bool = False  # Its steps say nothing about where an earlier attempt was resumed.
    # The rest is only for a rank with NCCL groups.
    nccl_timeout: float = 0.0  # In seconds: the shortest of the groups that it waits in, or else the longest.
    waiting: float = 0.0  # Seconds for which its card has had unfinished operations, and no group has moved.
    compiled: bool = (
        False  # torch.compile has made code, whose launches can hold Python's lock while they wait.
    )
    can_show_starts: bool = False  # With NCCL's timing on, `Queues.started` may be known.


# A rank's arrival at a collective.
#   channel  index into the survey's channels
#   time     on the hub's clock, in seconds; on a device, minus the seconds that the collective ran there
#   step     index into the survey's steps, or -1 if the rank does not wait there in any step
#   part     index into the survey's parts
ARRIVAL = np.dtype([("channel", "<u2"), ("number", "<i8"), ("time", "<f8"), ("step", "<i2"), ("part", "<u2")])


class Channel(msgspec.Struct, array_like=True, frozen=True):
    """The collectives of one group on one backend."""

    name: str
    members: int
    on_device: bool = False


class Survey(msgspec.Struct, omit_defaults=True):
    """A rank's latest steps, each cut into parts that do not overlap, and its arrivals at their collectives."""

    numbers: list[int]  # Of the steps, rising. All ranks count alike.
    parts: list[str]
    times: bytes  # float32 milliseconds, by step and part.
    unknown: bytes  # bool, likewise: the part may hold waiting that no arrival shows.
    collecting: list[float]  # The garbage collector's milliseconds in each step.
    host: bytes = b""  # float32, like `times`: how much of each the host held the step up for.
    code: list[Code] = []  # The functions behind that. Their seconds are those of a mean step.
    waits: list[int] = []  # The parts that are nothing but waiting.
    slots: list[int] = []  # Where each step's times are merged, if that is known.
    counted: bool = False  # The numbers are an optimizer's, and not those of iterations.
    stage: int | None = None
    recorded: bool = False  # Torch keeps a record of the collectives.
    sends: bool = False  # The rank sends and receives, as in a pipeline.
    channels: list[Channel] = []
    arrivals: bytes = b""
    offset: float = 0.0  # What was added to this host's clock, and by how much that may be wrong.
    doubt: float = 0.0


class Checksum(msgspec.Struct, array_like=True):
    """A few weights of a replicated model, after one update. Equal replicas give equal `sums`."""

    replicas: str  # Names the model, its group and the moment.
    members: int
    update: int
    sums: list[float]
    scales: list[float]


class Remarks(msgspec.Struct, omit_defaults=True):
    """What a rank knows that may call for a warning, once the hub has compared it with the other ranks."""

    media: list[str] = []  # Keys that were given text or media.
    monitored: dict[str, str] = {}  # Keys on which a rank bases decisions, and what it is that decides.
    by_lightning: bool = False  # Its values come from a Trainer's `self.log`.


class Lineage(msgspec.Struct, array_like=True):
    """The names by which later starts may know an unedited job, and those by which it may know an earlier one."""

    claims: list[str]
    follows: list[str]


class Frame(msgspec.Struct, tag=True, omit_defaults=True):
    """One message from a rank. It can be understood without any earlier frame."""

    origin: Origin
    sequence: int
    keys: bytes  # A MessagePack list of Key; left encoded so that the hub can recognise a repeat.
    # Three fields have other names in stored frames.
    finished: Cells = msgspec.field(default=Cells(), name="done")
    # They may still grow, and replace those of the rank's previous frame.
    open: Cells = msgspec.field(default=Cells(), name="growing")
    heartbeat: Heartbeat = msgspec.field(default_factory=Heartbeat, name="pulse")
    dropped: int = 0  # Values that this rank has had to drop since it started.
    backlog: bool = False
    closed: bool = False
    calls: list[RunCall] = []
    remarks: Remarks | None = None
    before: int = 0  # How many finished cells this rank's earlier frames had, so that a gap can be counted.
    kept: int = 0  # How many of the frames just before this one the rank can send again.
    survey: Survey | None = None
    checksums: list[Checksum] = []
    crash: Crash | None = None
    code: list[Code] | None = None  # The functions that have taken the most time so far.
    beside: list[Address] = []  # The script's own runs, beside which the hub is to put ours.
    death: Death | None = None  # Only in the frame that the hub makes from a witness's word.
    nonfinite: FirstNonfinite | None = None
    lineage: Lineage | None = None
    # Older journals have CELL records in place of `finished` and `open`. Decoding packs them.
    finished_records: bytes = msgspec.field(default=b"", name="finished")
    open_records: bytes = msgspec.field(default=b"", name="open")


class Receipt(msgspec.Struct, array_like=True):
    """What the hub has had from one rank: its last frame, all its finished cells, and its own count of drops."""

    sequence: int
    cells: int
    dropped: int
    closed: bool
