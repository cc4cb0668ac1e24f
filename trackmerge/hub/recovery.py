"""Reads what an earlier hub has left, for a hub that takes over and for the commands. It writes nothing."""

from __future__ import annotations

import contextlib
import itertools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trackmerge.hub.publisher import Emit, Publisher
from trackmerge.journal import blocks, entries, files, framelog, spool, version1
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import Block, Damage
from trackmerge.journal.entries import Head
from trackmerge.journal.framelog import Checkpoint
from trackmerge.journal.remainder import Remainder, Source
from trackmerge.journal.writer import Inheritance
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest, Ration
from trackmerge.model.records import Points
from trackmerge.wire import messages
from trackmerge.wire.messages import Refused

RECENT_BYTES = 8 * 2**20  # Of the rows before a checkpoint, at least so many are restored for late values.


class Recovered(NamedTuple):
    """A publisher in the state of the last one, with the frames that it had taken waiting to be merged again."""

    publisher: Publisher
    checkpoint: Checkpoint
    left: Inheritance


def recover(attempt: Attempt, manifest: Manifest, emit: Emit, now: float) -> Recovered:
    """An `OSError` says nothing about the journal, so the caller tries again."""
    status, segments = attempt.status(), framelog.segments(attempt.folder)
    checkpoint, frames = framelog.replay(segments)
    publisher = Publisher(manifest, _ration_so_far(attempt), emit, now)
    if checkpoint.version == 1:
        publisher.keys.upgrade = lambda listed: list(map(version1.upgrade_key, listed))
    publisher.merger.load_visits(
        [(publisher.keys.upgrade([key])[0], visits) for key, visits in checkpoint.visits]
    )
    publisher.findings += checkpoint.findings
    size = files.size(attempt.rows_path)
    sound = _restore(attempt, publisher, checkpoint, size, now)
    publisher.resume()
    publisher.roster.name_first_node(status.host or socket.gethostname())
    publisher.roster.recall(status.ranks, checkpoint.receipts)
    for data in frames:
        take_stored(publisher, data, now)
    return Recovered(publisher, checkpoint, Inheritance(segments, size, sound))


def take_stored(publisher: Publisher, data: bytes, now: float) -> bool:
    """Says whether it was a frame, and a new one."""
    with contextlib.suppress(Refused):
        return isinstance(frame := messages.decode(data), Frame) and publisher.take(frame, now)
    return False


def merge_remainder(attempt: Attempt) -> None:
    """Lets `attempt` be read with the values that its hub had received, but not published."""
    if not (segments := framelog.segments(attempt.folder)):
        return
    spools = list(spool.spools(attempt.folder).values())
    sizes = {path.name: files.size(path) for path in (attempt.rows_path, *segments, *spools)}
    attempt.remainder = Remainder.load(attempt.remainder_path, sizes) or _replay(attempt, sizes, spools)


def _replay(attempt: Attempt, sizes: dict[str, int], spools: list[Path]) -> Remainder:
    def emit(head: Head, points: Points, repeated: int) -> None:
        remainder.append(entries.encode_head(head), entries.encode_points(points, detail=True))

    publisher, checkpoint, left = recover(attempt, attempt.manifest(), emit, 0.0)
    for data in itertools.chain.from_iterable(map(spool.read, spools)):
        take_stored(publisher, data, 0.0)
    if left.sound < left.size:
        attempt.report_damage(left.sound)
    steps = [rank.status.step for rank in publisher.roster.ranks]
    missing = checkpoint.missing + publisher.roster.missing
    remainder = Remainder(Source(sizes, max(left.sound, len(blocks.PREAMBLE)), missing, steps))
    publisher.merge(0.0, everything=True)
    publisher.review(0.0, checkpoint.dropped, closing=True)
    return remainder


def _restore(attempt: Attempt, publisher: Publisher, checkpoint: Checkpoint, size: int, now: float) -> int:
    """Takes back what was published. Returns how much of the rows file is sound."""
    mark, start = checkpoint.position, checkpoint.position - checkpoint.history
    if size < mark:  # The file has lost its end.
        start = start if start < size else 0
        stretches = [(start, size)]
    else:  # Damage before the checkpoint must not cost the rows after it.
        stretches = [(start, mark), (mark, size)]
    for sound, stop in stretches:
        for block, head, points in _decoded(attempt, sound, stop, mark - RECENT_BYTES):
            if head:
                publisher.recall(head, visited=block.end <= mark)
            publisher.merger.restore(points, now, visited=block.end <= mark)
            sound = block.end
    return sound


def _decoded(
    attempt: Attempt, start: int, stop: int, heads_from: int
) -> Iterator[tuple[Block, Head | None, Points]]:
    with contextlib.suppress(Damage, *entries.UNREADABLE):
        for block in blocks.scan(attempt.rows_path, start, stop):
            head = entries.decode_head(block.head) if block.head and block.end > heads_from else None
            yield block, head, entries.decode_points(block.tail)


def _ration_so_far(attempt: Attempt) -> Ration:
    """As the last hub of this run left it."""
    known = (each.status().ration for each in reversed(attempts(attempt.folder.parent)))
    return next(filter(None, known), Ration())
