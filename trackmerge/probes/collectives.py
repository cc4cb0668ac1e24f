"""What torch knows about this rank's collectives. All of it is private, so each call copes with its absence."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackmerge.model.by_id import ById
from trackmerge.model.frames import Pending, Queues

# From torch 2.15 on, this backend serves NCCL. Its record holds no events of the device, so any thread may read it.
NCCL2 = "nccl2"
# The function and last arguments that give each record, and whether it may ask the device.
_DUMPS = (
    ("_dump_fr_trace_json", (), False),
    ("_dump_fr_trace_json", (NCCL2,), False),
    ("_dump_nccl_trace_json", (), True),
)
_uncounted: ById[int] = ById()
# Every release knows the first name. Those that know the second prefer it, so the user can still overrule ours.
_RECORD_SIZES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
_RECORD_SIZE = 2_000  # As in the releases that keep a record by default.
_OFF_BY_DEFAULT = ((2, 5), (2, 10))  # The first and the last such release whose record can be read.


class Group(NamedTuple):
    """`key` is the same on all members, and on no other rank."""

    key: str
    description: str
    size: int


class Entry(msgspec.Struct, gc=False):
    """One operation in torch's flight recorder."""

    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: int
    time_created_ns: int
    record_id: int = 0
    is_p2p: bool = False
    retired: bool = True
    state: str = ""
    duration_ms: float | None = None
    input_sizes: msgspec.Raw = msgspec.Raw(b"[]")

    @property
    def backend(self) -> str:
        return self.profiling_name.partition(":")[0]

    @property
    def on_device(self) -> bool:
        """Then the host only queues it, and runs ahead."""
        return self.backend != "gloo"


class _GroupConfig(msgspec.Struct):
    """Only NCCL's record has these. `ranks` is a list in JSON, within a string."""

    desc: str = ""
    ranks: str = "[]"


class _Dump(msgspec.Struct):
    """What is needed of the record."""

    entries: list[Entry] = []
    pg_config: dict[str, _GroupConfig] = {}


class Recording(NamedTuple):
    """The entries, oldest first. Those before `complete_since`, in Unix seconds, may have been overwritten."""

    entries: list[Entry]
    groups: dict[str, Group]
    complete_since: float


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def process_groups() -> tuple[Any, ...]:
    return tuple(world.pg_map) if (world := _world()) else ()


def record_is_left_off() -> bool:
    """Whether the installed torch keeps no record by default, and the user has not chosen. It does not import torch."""
    if any(name in os.environ for name in _RECORD_SIZES):
        return False
    with contextlib.suppress(OSError, ValueError):
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            text = Path(spec.origin).with_name("version.py").read_text()
            if version := re.search(r"__version__ = ['\"](\d+)\.(\d+)", text):
                return _OFF_BY_DEFAULT[0] <= (int(version[1]), int(version[2])) <= _OFF_BY_DEFAULT[1]
    return False


def turn_record_on() -> None:
    """torch reads the variable once, when it makes its first process group."""
    os.environ[_RECORD_SIZES[0]] = str(_RECORD_SIZE)


def issued() -> int:
    """How many operations this rank has begun in all its groups. It takes about a microsecond for each group."""
    total = 0
    for group in tuple(world.pg_map) if (world := _world()) else ():
        total += _issued_in(group)
    return total


def _issued_in(group: Any) -> int:
    if id(group) in _uncounted:
        return 0
    try:
        number: int = group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):  # Its backend does not count.
        return _uncounted.put(group, 0)
    return number


def describe(group: Any) -> Group:
    ranks = _world().pg_group_ranks[group]
    return Group(f"{_world().pg_names[group]}@{min(ranks)}", getattr(group, "group_desc", ""), len(ranks))


def groups() -> dict[str, Group]:
    """By the name that entries give."""
    world, found = _world(), {}
    for group, name in list(world.pg_names.items()) if world else ():
        with contextlib.suppress(KeyError, ValueError):  # Another thread is making or destroying it.
            found[name] = describe(group)
    return found


def dump(*, entries: bool = True, ask_device: bool = True, only_unfinished: bool = False) -> list[bytes]:
    """With `entries` it holds Python's lock for up to 80 ms. Only the training thread may `ask_device`."""
    bindings, dumps = sys.modules.get("torch._C._distributed_c10d"), []
    for name, which, on_device in _DUMPS:
        if ask_device or not on_device:
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                dumps.append(getattr(bindings, name)(entries, only_unfinished, *which))
    return dumps


def read(dumps: list[bytes], known: dict[str, Group]) -> Recording:
    entries: list[Entry] = []
    known, since = dict(known), 0.0
    for data in dumps:
        with contextlib.suppress(msgspec.DecodeError):
            recorded = msgspec.json.decode(data, type=_Dump, strict=False)
            entries += recorded.entries
            if recorded.entries and recorded.entries[0].record_id:
                since = max(since, recorded.entries[0].time_created_ns / 1e9)
            for name, config in recorded.pg_config.items():
                if name and (ranks := msgspec.json.decode(config.ranks, type=list[int])):
                    known[name] = Group(f"{name}@{min(ranks)}", config.desc, len(ranks))
    entries = [entry for entry in entries if entry.process_group[0] in known]
    return Recording(sorted(entries, key=lambda entry: entry.time_created_ns), known, since)


def channel_of(backend: str, group: Group) -> str:
    return f"{group.key} {backend}"


def queues(recording: Recording) -> Queues:
    """Where this rank stands in the groups whose operations are in the recording."""
    found = Queues({group.key: group[1:] for group in recording.groups.values() if group.size > 1})
    oldest: dict[str, Pending] = {}
    for entry in recording.entries:
        group = recording.groups[entry.process_group[0]]
        unfinished = not entry.retired and entry.state != "completed"
        if entry.is_p2p:
            found.exchanging |= unfinished and not oldest
            continue
        channel = channel_of(entry.backend, group)
        found.begun[channel] = entry.collective_seq_id
        if unfinished and channel not in oldest:
            operation = entry.profiling_name.partition(":")[2].lstrip("_")
            tensors = "".join(bytes(entry.input_sizes).decode().split())[1:-1][:100]
            oldest[channel] = Pending(group.key, channel, entry.collective_seq_id, operation, tensors)
    found.pending = list(oldest.values())
    found.recorded = bool(recording.entries) or not issued()
    for group in process_groups():
        with contextlib.suppress(KeyError, ValueError):
            found.begun[describe(group).key] = _issued_in(group)
    return found
