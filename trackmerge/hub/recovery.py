"""Reads what an earlier hub has left, for a hub that takes over and for the commands. It writes nothing."""

from __future__ import annotations

import contextlib
import itertools
import socket
import zlib
from collections.abc import Callable
from pathlib import Path

from trackmerge.hub.ingest import Ingest
from trackmerge.journal import codec, files, framelog, legacy, recordlog, spool
from trackmerge.journal.attempt import Attempt, Remainder
from trackmerge.journal.framelog import Checkpoint
from trackmerge.journal.writer import Inheritance
from trackmerge.model.clock import Clock
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import Record
from trackmerge.wire import messages
from trackmerge.wire.messages import Refused

_REMAINDER_START = 2**62  # Beyond the position of any stored record.


def recover(
    attempt: Attempt, manifest: Manifest, emit: Callable[[Record], None], clock: Clock, now: float
) -> tuple[Ingest, Inheritance]:
    """Gives an `Ingest` in the state of the last one, with the frames that it had taken waiting to be merged again.

    An `OSError` says nothing about the journal, so the caller tries again.
    """
    status, paths = attempt.status(), framelog.segments(attempt.folder)
    checkpoint, frames = framelog.replay(paths)
    ingest = Ingest(manifest, emit, clock, now)
    if checkpoint.version == 1:
        ingest.keys.upgrade = lambda listed: list(map(legacy.upgrade_key, listed))
    ingest.merger.load_visits([(ingest.keys.upgrade([key])[0], visits) for key, visits in checkpoint.visits])
    ingest.findings += checkpoint.findings
    # A hub that has closed leaves no checkpoint, and nothing but its last records matters then.
    start = checkpoint.position - checkpoint.history if paths else status.recent
    left = _restore(attempt, ingest, paths, checkpoint, start, now)
    ingest.resume()
    ingest.roster.name_first_node(status.host or socket.gethostname())
    ingest.roster.recall(status.ranks, checkpoint.receipts)
    for data in frames:
        take_stored(ingest, data, now)
    return ingest, left


def take_stored(ingest: Ingest, data: bytes, now: float) -> bool:
    """Says whether it was a frame, and a new one."""
    with contextlib.suppress(Refused):
        return isinstance(frame := messages.decode(data), Frame) and ingest.take(frame, now)
    return False


def merge_remainder(attempt: Attempt) -> None:
    """Lets `attempt` be read with the values that its hub had received, but not published.

    The same files always give the same remainder, so `trackmerge sync` can be repeated.
    """
    if not (paths := framelog.segments(attempt.folder)):
        return
    spools = list(spool.spools(attempt.folder).values())
    sizes = {path.name: files.size(path) for path in (attempt.old_rows.path, *paths, *spools)}
    if synced := attempt.old_rows.synced_remainder(sizes):
        source, records, checksum = synced
        attempt.remainder = Remainder(
            records, source.start, source.start, checksum, source.missing, source.steps
        )
    else:
        attempt.remainder = _replay(attempt, spools)


def _replay(attempt: Attempt, spools: list[Path]) -> Remainder:
    manifest, clock = attempt.manifest(), Clock()
    ended = attempt.status().time or manifest.started
    clock.wall = lambda: ended
    records: list[Record] = []
    ingest, left = recover(attempt, manifest, records.append, clock, 0.0)
    for data in itertools.chain.from_iterable(map(spool.read, spools)):
        take_stored(ingest, data, 0.0)
    steps = [rank.status.step for rank in ingest.roster.ranks]
    missing = left.checkpoint.missing + ingest.roster.missing
    ingest.merge(0.0, everything=True)
    ingest.review(0.0, left.checkpoint.dropped, closing=True)
    points, checksum = left.points, zlib.crc32(str(left.end).encode())
    for end, record in enumerate(records, _REMAINDER_START + 1):
        record.end, record.points_before = end, points
        points += record.points.curve_points
        checksum = zlib.crc32(codec.encode(record)[1], checksum)
    return Remainder(records, left.end, _REMAINDER_START, checksum, missing, steps)


def _restore(
    attempt: Attempt, ingest: Ingest, paths: list[Path], checkpoint: Checkpoint, start: int, now: float
) -> Inheritance:
    """Takes back what was published from `start` on."""
    end, points, size = start, checkpoint.points, 0
    incomplete_from = None
    for record in attempt.stored_records(start):
        if incomplete_from is None and ingest.merger.lacks_a_rank(record.points):
            incomplete_from = end
        ingest.restore(record, now, visited=record.end <= checkpoint.position)
        end, size = record.end, size + record.size
        if record.sent is None:
            points = max(points, record.points_before + record.points.curve_points)
    return Inheritance(
        paths, checkpoint, end, points, size, incomplete_from, recordlog.torn_end(attempt.folder)
    )
