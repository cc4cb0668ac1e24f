"""Reads the probes on a thread, whether or not steps advance."""

from __future__ import annotations

import errno
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from trackmerge.model.frames import pack_cards
from trackmerge.model.notices import Once
from trackmerge.probes import Readings, cuda
from trackmerge.rank.context import RankContext
from trackmerge.rank.link import HubClock

if TYPE_CHECKING:
    from trackmerge.probes.gpu import GpuProbe
    from trackmerge.probes.host import HostProbe
    from trackmerge.probes.process import ProcessProbe
    from trackmerge.probes.workers import WorkersProbe


_Result = TypeVar("_Result")


class Sample(NamedTuple):
    """The readings of each part of the rank, at a time on this node's clock."""

    time: float
    parts: dict[int, Readings]


class Sampler:
    """Samples fall on multiples of the interval on the hub's clock, so those of all ranks line up."""

    def __init__(self, context: RankContext, rank: int, hub_clock: HubClock) -> None:
        self.samples: deque[Sample] = deque()
        self.samples_host = rank == 0
        self.gpu, self.cards = "", b""  # These three are as in `Origin`.
        self.card_numbers: tuple[tuple[int, int], ...] = ()
        self.card_gib = 0.0
        self._devices, self._config, self._wall = context.devices, context.config, context.clock.wall
        self._rank, self._hub_clock = rank, hub_clock
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-sampler", daemon=True)
        self._once = Once()

    def start(self) -> None:
        if self._config.sample_interval:
            self._devices.begin()
            self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        interval = self._config.sample_interval or 0.0
        gpu = self._attempt("GPU", self._open_gpu)
        process, host = self._attempt("process", self._open_process), self._attempt("host", self._open_host)
        workers = self._attempt("loader", self._open_workers)
        while True:
            now = self._wall()
            if cuda.started():
                self._devices.due = True
            parts = (gpu and self._attempt("GPU", lambda: self._read_gpu(gpu))) or {}
            own = parts.setdefault(0, {})
            own.update((process and self._attempt("process", process.read)) or {})
            own.update((workers and self._attempt("loader", workers.read)) or {})
            if host and self.samples_host:
                own.update(self._attempt("host", host.read) or {})
            self.samples.append(Sample(now, parts))
            if self._stop.wait(interval - (self._wall() + self._hub_clock.offset) % interval):
                break
        if gpu:
            gpu.close()

    # The probes are imported here to keep that off the training thread. An import can fail like a reading.

    def _open_gpu(self) -> GpuProbe:
        from trackmerge.probes.gpu import GpuProbe

        return GpuProbe(self._devices, self._rank, self._config.extra_stats)

    def _open_process(self) -> ProcessProbe:
        from trackmerge.probes.process import ProcessProbe

        return ProcessProbe()

    def _open_workers(self) -> WorkersProbe:
        from trackmerge.probes.workers import WorkersProbe

        return WorkersProbe()

    def _open_host(self) -> HostProbe:
        from trackmerge.probes.host import HostProbe

        return HostProbe()

    def _read_gpu(self, gpu: GpuProbe) -> dict[int, Readings]:
        parts = gpu.read()
        self.gpu = "; ".join(card.label for card in gpu.cards())[:1000]
        self.cards = pack_cards({part: card.uuid for part, card in gpu.parts.items()})
        self.card_gib = next((card.memory_gib for card in gpu.parts.values()), 0.0)
        self.card_numbers = tuple(
            (part, card.number) for part, card in gpu.parts.items() if card.number is not None
        )
        return parts

    def _attempt(self, name: str, action: Callable[[], _Result]) -> _Result | None:
        try:
            return action()
        except Exception as error:
            # A lack of descriptors stops every probe, and is one piece of news.
            topic = errno.EMFILE if getattr(error, "errno", None) == errno.EMFILE else name
            self._once.warn("%s stats cannot be read (%r). The others go on.", name, error, topic=topic)
            return None
