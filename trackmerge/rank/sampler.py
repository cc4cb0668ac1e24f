"""Reads the probes on a thread, whether or not steps advance."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from trackmerge.probes import Readings, cuda
from trackmerge.rank.recorder import Recorder
from trackmerge.records import Config

logger = logging.getLogger(__name__)

Sample = tuple[float, dict[int, Readings]]  # This node's time, and the readings of each part.


class Sampler:
    """Samples fall on multiples of the interval on the hub's clock, so those of all ranks line up."""

    def __init__(self, recorder: Recorder, rank: int, config: Config) -> None:
        self.samples: deque[Sample] = deque()
        self.offset = 0.0  # Add it to this node's clock to get the hub's.
        self.samples_host = rank == 0
        self.gpu = ""
        self._recorder, self._rank, self._config = recorder, rank, config
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-sampler", daemon=True)
        self._failed: set[str] = set()

    def start(self) -> None:
        if self._config.sample_interval:
            self._recorder.devices.note()
            self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        # Loaded here to keep them off the training thread.
        from trackmerge.probes.gpu import GpuProbe
        from trackmerge.probes.host import HostProbe
        from trackmerge.probes.process import ProcessProbe

        interval = self._config.sample_interval or 0.0
        gpu, process, host = GpuProbe(self._recorder.devices, self._rank), ProcessProbe(), HostProbe()
        while True:
            now = time.time()
            self._recorder.devices_due = cuda.started() is not None
            parts: dict[int, Readings] = self._read("GPU", gpu.read)
            own = parts.setdefault(0, {})
            own.update(self._read("process", process.read))
            if self.samples_host:
                own.update(self._read("host", host.read))
            self.gpu = "; ".join(card.label for card in gpu.cards())[:1000]
            self.samples.append((now, parts))
            if self._stop.wait(interval - (time.time() + self.offset) % interval):
                break
        gpu.close()

    def _read(self, name: str, probe: Callable[[], dict]) -> dict:  # type: ignore[type-arg]
        try:
            return probe()
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                logger.warning("trackmerge: %s stats cannot be read (%r). The others go on.", name, error)
            return {}
