"""The least that a backend can be: a run is a file, with one JSON line a row."""

import json
import os

from trackmerge.backends.base import Backend
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.writer import Writer
from trackmerge.model.manifest import Address


class ToyRun:
    def __init__(self, path):
        self.path = os.path.abspath(path)


class ToyBackend(Backend):
    kind, label = "toy", "Toy"

    def recognises(self, thing):
        return isinstance(thing, ToyRun)

    def open(self, thing, config):
        return RunHandle(thing, Address(self.kind, self.label, options={"path": thing.path}))

    def writer(self, address, manifest, *, live):
        return ToyWriter(address)


class ToyWriter(Writer):
    def write(self, rows):
        with open(self.address.options["path"], "a") as file:
            for row in rows:
                values = {self.name(series): value for series, value in row.values.items()}
                file.write(json.dumps([row.step, row.time, {**values, "writer": os.getpid()}]) + "\n")
