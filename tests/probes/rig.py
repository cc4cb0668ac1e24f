"""A stand-in for a card, on which the trials of `doctor --gpu` run over gloo. A sleep stands for a kernel."""

import contextlib
import os
import time
import types

import torch

from trackmerge.cli._gpu import worker
from trackmerge.probes import cuda

UUIDS = ["aa000000-0000-0000-0000-000000000000", "ab111111-1111-1111-1111-111111111111"]


class StandInRig:
    """It runs everything at once, so the trials that expect a card to lag behind its host fail on it."""

    backend, device = "gloo", torch.device("cpu")
    forbidding_waits = contextlib.nullcontext

    def __init__(self, index):
        if os.environ.get("STAND_IN_CRASH"):
            raise RuntimeError("an injected CUDA error")
        self.uuid = UUIDS[index]
        counters = {"all": {"current": 2**28, "peak": 2**29}}
        api = types.SimpleNamespace(
            device_count=lambda: len(UUIDS),
            current_device=lambda: index,
            get_device_properties=lambda device: types.SimpleNamespace(uuid=UUIDS[device]),
            is_current_stream_capturing=bool,
            memory_reserved=lambda device: 0,
            memory_stats_as_nested_dict=lambda device: (
                dict.fromkeys(("allocated_bytes", "reserved_bytes"), counters) if device == index else {}
            ),
        )
        cuda.started = lambda: api

    def occupy(self, seconds):
        time.sleep(min(seconds, 0.1))

    def synchronize(self):
        pass

    def is_busy(self):
        return True

    def capturing(self):
        return contextlib.nullcontext(lambda: None)

    def allocated_and_peak(self):
        return 2**28, 2**29


def main():
    worker.main(StandInRig)
