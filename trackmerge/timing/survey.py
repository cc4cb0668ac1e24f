"""Places the recorded collectives in the parts of each step, and says which parts may hide waiting."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from trackmerge.model import keys
from trackmerge.model.code import Code, Place, largest
from trackmerge.model.frames import ARRIVAL, Channel, Survey
from trackmerge.model.records import Table
from trackmerge.probes import collectives
from trackmerge.probes.collectives import Entry, Group
from trackmerge.rank.link import HubClock
from trackmerge.timing.parts import OTHER, STEP, WAIT, WORK
from trackmerge.timing.step import Column, Sample, Step

_MAX_PARTS = 32
_ARRIVALS_IN_JOB = 2**21
_FEW_STEPS = 8
_LEAST_SAMPLES = 3  # For a function to be named.
_PASSES = ("forward", "backward")
_AFTER_PASSES = (keys.gap_before("backward"), keys.gap_before("optimizer"))


class Lessons:
    """What one survey tells the next."""

    record_adds_nothing = False  # It has no lengths of collectives, and no sends.


class Snapshot(NamedTuple):
    """What the training thread hands over. Add `to_wall` to a time of the steps to get Unix seconds."""

    steps: list[list[Step]]
    dumps: list[bytes]
    groups: dict[str, Group]
    to_wall: float
    stage: int | None
    world_size: int
    on_nccl: bool
    lessons: Lessons


class _Surveyed:
    """The turns of one step, with the entries that were made in each part."""

    def __init__(self, turns: list[Step], entries: list[Entry], moments: list[float]) -> None:
        self.first, self.collecting = turns[0], sum(turn.collecting for turn in turns)
        self.amounts = [pair for turn in turns for pair in turn.columns.items()]
        self.unknown: set[Column] = set()
        self.entries: list[tuple[Entry, Column]] = []
        for start, end, part in (mark for turn in turns for mark in turn.marks) if entries else ():
            inside = entries[bisect.bisect_left(moments, start) : bisect.bisect_left(moments, end)]
            self.entries += [(entry, part) for entry in inside]
        self._parts = {part for part, _ in self.amounts}
        self._issued: Counter[Column] = Counter()
        for part, amount in self.amounts:
            self._issued[part] += amount.issued
        talking = (+self._issued).keys() | {part for _, part in self.entries}
        self._silent = not talking
        # A model that talks in forward does so in backward too. Otherwise all that is heard there is DDP.
        in_forward = any(part.phase == "forward" and part.name != "sync" for part in talking)
        self._overlaps = any(turn.averaged for turn in turns) and not in_forward
        self._hooked = any(turn.hooked for turn in turns)

    def _is_beside_work(self, part: Column) -> bool:
        return self._overlaps and part.phase == "backward" and part.name != "sync"

    def waits_at(self, entry: Entry, part: Column) -> bool:
        """Whether the others' lateness there is this rank's waiting."""
        if entry.is_p2p or part.kind == WAIT or self._is_beside_work(part):
            return False
        # On a device, DDP and FSDP run their collectives beside the work, so their length says too much.
        beside = self._hooked and (part.phase == "backward" or part.name == "sync")
        return not entry.on_device or (entry.duration_ms is not None and not beside)

    def find_unknown(self, *, sends_unseen: bool) -> None:
        """The parts that may hold waiting which no arrival shows."""
        parts = self._parts
        if self._silent:  # Any waiting is by means that torch does not see.
            declared = any(part.kind == WAIT for part in parts)
            found = {part for part in parts if not declared or _is_gap(part) or part.name in (STEP, "sync")}
            found = {part for part in found if part.name != "data"}
        else:
            seen = Counter(part for _, part in self.entries)
            found = set(self._issued - seen)
            found |= {part for entry, part in self.entries if not self.waits_at(entry, part)}
            if any(part.phase == "backward" and part.kind != WAIT for part in found):
                found |= {part for part in parts if part.name == "sync"}  # It ends what backward began.
            found = {part for part in found if not self._is_beside_work(part)}
            if any(
                part.name in _PASSES for part in found
            ):  # A pass's last collective may be awaited after it.
                found |= {part for part in parts if part.name in _AFTER_PASSES}
        if sends_unseen:  # Any part may hold one, but a loader's, the optimizer's or that of a whole replica.
            own = ("data", "optimizer", *(_PASSES if self._overlaps else ()))
            found |= {part for part in parts if part.phase not in own}
        self.unknown = {part for part in found if part.kind not in (WORK, WAIT)}

    @property
    def known_passes(self) -> int:
        return len({part.name for part in self._parts - self.unknown} & set(_PASSES))


def _is_gap(part: Column) -> bool:
    return part.name.startswith(keys.GAP)


def compose(snapshot: Snapshot, clock: HubClock) -> Survey | None:
    recording = collectives.read(snapshot.dumps, snapshot.groups)
    entries = [entry for entry in recording.entries if recording.groups[entry.process_group[0]].size > 1]
    moments = [entry.time_created_ns / 1e9 - snapshot.to_wall for entry in entries]
    if not (timed := [turns for turns in snapshot.steps if any(turn.marks for turn in turns)]):
        return None
    starts = [min(mark[0] for turn in turns for mark in turn.marks) for turns in timed]
    most = _ARRIVALS_IN_JOB // snapshot.world_size
    since = min(moments[-most], starts[-1]) if len(entries) > most else -np.inf
    since = max(since, recording.complete_since - snapshot.to_wall)
    is_covered = [
        start >= since and all(turn.is_marked for turn in turns)
        for start, turns in zip(starts, timed, strict=True)
    ]
    sends = any(entry.is_p2p for entry in entries)
    # NCCL's count of a group's operations leaves out sends and receives, so only the record shows them.
    is_spared = snapshot.lessons.record_adds_nothing and not snapshot.dumps
    unrecorded = snapshot.on_nccl and not (is_spared or any(entry.on_device for entry in entries))
    measures = sends or any(not entry.on_device or entry.duration_ms is not None for entry in entries)
    snapshot.lessons.record_adds_nothing = is_spared or (bool(entries) and not measures)
    # A step that the record no longer has would hide parts that are known in the others.
    needed = 0 if not (measures and any(is_covered)) else 1 if sum(is_covered) < _FEW_STEPS else len(_PASSES)
    steps = []
    for turns, covered in zip(timed, is_covered, strict=True):
        step = _Surveyed(turns, entries if covered else [], moments)
        if snapshot.world_size > 1:
            step.find_unknown(sends_unseen=unrecorded or (sends and not covered))
        if covered or step.known_passes >= needed:
            steps.append(step)
    recent = entries[bisect.bisect_left(moments, max(since, starts[0])) :]
    survey = _tabulate(steps, recording.groups, recent, clock)
    survey.stage, survey.recorded, survey.sends = snapshot.stage, is_spared or bool(entries), sends
    return survey


def _functions(samples: dict[int, list[Sample]], host: Table, names: list[str]) -> list[Code]:
    seconds: dict[tuple[Place, str], float] = defaultdict(float)
    for column, own in samples.items():
        counts, whole = Counter(sample.place for sample in own), sum(sample.weight for sample in own)
        each = float(host[:, column].mean()) / 1000 / whole
        for sample in own:
            if counts[sample.place] >= _LEAST_SAMPLES:
                seconds[sample.place, names[column]] += each * sample.weight
    return largest(seconds)


def _tabulate(
    steps: list[_Surveyed], groups: dict[str, Group], entries: list[Entry], clock: HubClock
) -> Survey:
    kinds = {part.name: part.kind for step in steps for part, _ in step.amounts}
    names = list(dict.fromkeys([OTHER, *kinds]))[:_MAX_PARTS]
    times, host = np.zeros((2, len(steps), len(names)), np.float32)
    unknown = np.zeros(times.shape, bool)
    columns = {name: column for column, name in enumerate(names)}
    places: dict[int, tuple[int, int]] = {}
    samples: dict[int, list[Sample]] = defaultdict(list)
    for row, step in enumerate(steps):
        for part, amount in step.amounts:
            column = columns.get(part.name, 0)
            times[row, column] += amount.ms
            host[row, column] += amount.host
            unknown[row, column] |= part in step.unknown
            if amount.samples:
                samples[column] += amount.samples
        for entry, part in step.entries:
            if step.waits_at(entry, part) and part.kind != WORK:
                places[id(entry)] = row, columns.get(part.name, 0)
    channels: dict[Channel, int] = {}
    arrivals = []
    for entry in entries:
        if entry.is_p2p or (entry.on_device and entry.duration_ms is None):
            continue
        group = groups[entry.process_group[0]]
        channel = Channel(collectives.channel_of(entry.backend, group), group.size, entry.on_device)
        moment = entry.time_created_ns / 1e9 + clock.offset
        moment = -(entry.duration_ms or 0.0) / 1000 if entry.on_device else moment
        number = channels.setdefault(channel, len(channels))
        arrivals.append((number, entry.collective_seq_id, moment, *places.get(id(entry), (-1, 0))))
    first = steps[0].first
    slots = [step.first.number if first.counted else step.first.placed for step in steps]
    return Survey(
        [step.first.number for step in steps],
        names,
        times.tobytes(),
        unknown.tobytes(),
        [step.collecting for step in steps],
        host=host.tobytes(),
        code=_functions(samples, host, names),
        waits=[column for name, column in columns.items() if kinds.get(name) == WAIT],
        slots=[-1 if slot is None else slot for slot in slots],
        counted=first.counted,
        channels=list(channels),
        arrivals=np.array(arrivals, ARRIVAL).tobytes(),
        offset=clock.offset,
        doubt=clock.doubt,
    )
