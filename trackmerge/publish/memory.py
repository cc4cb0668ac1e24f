"""What a writer has learnt about its run, kept for the writers that come after it."""

from __future__ import annotations

import contextlib
import hashlib

from trackmerge.backends.writer import Writer
from trackmerge.journal import files
from trackmerge.journal.attempt import Attempt


class WriterMemory:
    """One file for each part of a sink, shared by all attempts. Making this object hands the files to the writer."""

    def __init__(self, attempt: Attempt, writer: Writer) -> None:
        name = hashlib.sha256(f"{writer.address.kind} {writer.address.run}".encode()).hexdigest()[:16]
        self._paths = {
            part: attempt.folder.parent / f"memory-{name}{'-beside' * number}.json"
            for number, part in enumerate(writer.parts)
        }
        self._saved: dict[Writer, bytes] = {}
        for part, path in self._paths.items():
            with contextlib.suppress(OSError, ValueError):  # Without it, the writer only has to learn again.
                part.recall(path.read_bytes())

    def save(self) -> None:
        """Call it between writes."""
        for part, path in self._paths.items():
            if (memory := part.memory()) != self._saved.get(part, b""):
                with contextlib.suppress(OSError):
                    files.replace(path, memory)
                    self._saved[part] = memory
