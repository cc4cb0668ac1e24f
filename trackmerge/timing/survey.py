"""Places the recorded collectives in the parts of each step, and says which parts may hide waiting."""

from __future__ import annotations

import bisect
from collections import Counter
from typing import NamedTuple

import numpy as np

from trackmerge.model.frames import ARRIVAL, Channel, Survey
from trackmerge.probes import collectives
from trackmerge.probes.collectives import Entry, Group
from trackmerge.rank.link import HubClock
from trackmerge.timing.parts import OTHER, WAIT, WORK, Part
from trackmerge.timing.step_aligner import Iteration
from trackmerge.timing.timeline import Timeline

_MAX_PARTS = 32
_ARRIVALS_IN_JOB = 2**21


class Snapshot(NamedTuple):
    """What the training thread hands over. Add `to_wall` to a time of the steps to get Unix seconds."""

    steps: list[list[Iteration]]
    dumps: list[bytes]
    groups: dict[str, Group]
    to_wall: float
    stage: int | None
    world_size: int
    on_nccl: bool = False


class _Step:
    """The iterations of one step, with the entries that were made in each part."""

    def __init__(self, iterations: list[Iteration], entries: list[Entry], moments: list[float]) -> None:
        self.first = iterations[0]
        self.collecting = sum(each.collecting for each in iterations)
        self.times: Counter[Part] = Counter()
        self.issued: Counter[Part] = Counter()
        self.entries: list[tuple[Entry, Part]] = []
        marks = [mark for each in iterations for mark in each.marks]
        self.began = marks[0][0]
        for each in iterations:
            self.times.update(each.parts)
        for start, end, part, issued in marks:
            self.issued[part] += issued
            inside = entries[bisect.bisect_left(moments, start) : bisect.bisect_left(moments, end)]
            self.entries += [(entry, part) for entry in inside]
        talking = {part.phase for part in (+self.issued).keys() | {part for _, part in self.entries}}
        self._silent = not talking
        # A model that talks in forward does so in backward too. Otherwise all that is heard there is DDP.
        self._overlaps = any(each.averaged for each in iterations) and "forward" not in talking
        self._hooked = any(each.hooked for each in iterations)

    def waits_at(self, entry: Entry, part: Part) -> bool:
        """Whether the others' lateness there is this rank's waiting."""
        if entry.is_p2p or part.kind == WAIT or (self._overlaps and part.phase == "backward"):
            return False
        # On a device, DDP and FSDP run their collectives beside the work, so their length says too much.
        beside = part.phase in ("backward", "sync") and self._hooked
        return not entry.on_device or (entry.duration_ms is not None and not beside)

    def unknown(self, sends_unseen: bool) -> set[Part]:
        if self._silent:  # Any waiting is by means that torch does not see.
            declared = any(part.kind == WAIT for part in self.times)
            found = {part for part in self.times if not declared or part.name in (OTHER, "step", "sync")}
        else:
            seen = Counter(part for _, part in self.entries)
            found = set(self.issued - seen)
            found |= {part for entry, part in self.entries if not self.waits_at(entry, part)}
            if any(part.phase == "backward" and part.kind != WAIT for part in found) and not (
                self._overlaps and seen and not any(entry.on_device for entry, _ in self.entries)
            ):
                found |= {part for part in self.times if part.phase == "sync"}  # It ends what backward began.
            found = {part for part in found if not (self._overlaps and part.phase == "backward")}
        if (
            sends_unseen
        ):  # Any part may hold one, unless it is a loader's, the optimizer's or that of a whole replica.
            own = ("data", "optimizer", *(("forward", "backward") if self._overlaps else ()))
            found |= {part for part in self.times if part.gap or part.phase not in own}
        return {part for part in found if part.kind not in (WORK, WAIT)}


def compose(snapshot: Snapshot, timeline: Timeline, clock: HubClock) -> Survey | None:
    recording = collectives.read(snapshot.dumps, snapshot.groups)
    entries = [entry for entry in recording.entries if recording.groups[entry.process_group[0]].size > 1]
    timeline.exchanges_unseen |= any(entry.is_p2p for entry in entries)
    most = _ARRIVALS_IN_JOB // snapshot.world_size
    moments = [entry.time_created_ns / 1e9 - snapshot.to_wall for entry in entries]
    timed = [step for step in snapshot.steps if any(each.marks for each in step)]
    steps = [_Step(step, entries, moments) for step in timed]
    if not steps:
        return None
    since = min(moments[-most], steps[-1].began) if len(entries) > most else -np.inf
    since = max(since, recording.complete_since - snapshot.to_wall)
    if not (covered := [step for step in steps if step.began >= since]):
        entries, covered = [], [_Step(step, [], []) for step in timed]  # The record holds less than a step.
    # NCCL's count of a group's operations leaves out sends and receives, so only the record shows them.
    sends_unseen = snapshot.on_nccl and not any(entry.on_device for entry in entries)
    survey = _tabulate(covered, recording.groups, entries, snapshot.to_wall, clock, sends_unseen)
    survey.stage, survey.recorded = snapshot.stage, bool(entries)
    return survey


def _tabulate(
    steps: list[_Step],
    groups: dict[str, Group],
    entries: list[Entry],
    to_wall: float,
    clock: HubClock,
    sends_unseen: bool,
) -> Survey:
    kinds = {part.name: part.kind for step in steps for part in step.times}
    names = list(dict.fromkeys([OTHER, *kinds]))[:_MAX_PARTS]
    times, unknown = np.zeros((len(steps), len(names)), np.float32), np.zeros((len(steps), len(names)), bool)
    columns = {name: column for column, name in enumerate(names)}
    places: dict[int, tuple[int, int]] = {}
    for row, step in enumerate(steps):
        doubtful = step.unknown(sends_unseen)
        loaded = any(part.name == "data" and not part.gap for part in step.times)
        for part, milliseconds in step.times.items():
            column = columns.get(OTHER if loaded and part.gap else part.name, 0)
            times[row, column] += milliseconds
            unknown[row, column] |= part in doubtful
        for entry, part in step.entries:
            if step.waits_at(entry, part) and part.kind != WORK:
                places[id(entry)] = row, columns.get(part.name, 0)
    channels: dict[Channel, int] = {}
    arrivals = []
    for entry in entries:
        if entry.is_p2p or entry.time_created_ns / 1e9 - to_wall < steps[0].began:
            continue
        if entry.on_device and entry.duration_ms is None:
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
        waits=[column for name, column in columns.items() if kinds.get(name) == WAIT],
        slots=[-1 if slot is None else slot for slot in slots],
        counted=first.counted,
        channels=list(channels),
        arrivals=np.array(arrivals, ARRIVAL).tobytes(),
        offset=clock.offset,
        doubt=clock.doubt,
    )
