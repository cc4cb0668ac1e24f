"""A simulated job of any length that writes to a real offline W&B run, all in this process."""

import sys
import types
from unittest import mock

from tests.support import inside, runs
from tests.support.simulation import EPOCH, Simulation
from trackmerge.backends.wandb import interceptor
from trackmerge.backends.wandb.companion import Companion
from trackmerge.backends.wandb.handle import WandbHandle
from trackmerge.backends.wandb.ordered_writer import OrderedWriter
from trackmerge.model.config import Config
from trackmerge.model.run_calls import CallQueue
from trackmerge.publish.feed import HUB, Feed


class WandbJob(Simulation):
    """`wandb` is the user's run. `opening` has further arguments for `wandb.init`."""

    def __init__(self, folder, world_size, opening=None, **settings):
        self.folder, self.wandb = folder, inside.open_wandb(dir=folder, **(opening or {}))
        self.handle, self.queue = WandbHandle(self.wandb, Config(**settings)), CallQueue(0, lambda: None)
        self.handle.address.layout = settings.get("layout", "keys")
        self.handle.watch(lambda outcome: None)
        self.handle.begin_queueing(self.queue, lambda: None)
        super().__init__(folder, world_size, sinks=[self.handle.address], **settings)
        self._patch = mock.patch.object(interceptor, "time", types.SimpleNamespace(time=self.clock.wall))
        self._patch.start()
        self.ranks[0].context.call_queues.append(self.queue)
        self.ranks[0].recorder.listen(self._queue_log)
        guard, address = self.handle._calls.unobserved, self.handle.address
        companion = Companion(address, EPOCH, resume=False)
        self.writer = OrderedWriter(address, EPOCH, companion, run=self.wandb, guard=guard)
        self._feed = Feed(
            lambda at: self.pipeline.records.records(at), self.attempt, self.manifest, 0, address, HUB
        )
        self._written = 0

    def _queue_log(self, call):
        if queued := self.handle.queue_log(call.time, call.step, None, has_numbers=bool(call.values)):
            call.queued += (queued,)

    def log(self, values, step=None):
        """On every rank, each of which adds its number to the values."""
        for rank in self.ranks:
            rank.log({name: value + rank.number for name, value in values.items()}, step)

    def deliver(self):
        self.handle.tend()
        while (page := self._feed.page(self._written)).end != self._written:
            self.writer.write(page.rows)
            self._written = page.end
            self.queue.confirm(self._feed.before(page.end).calls)

    def finish(self):
        """Returns the user's run and the companion, as their files have them."""
        self.close()
        self.deliver()
        assert not self.queue.has_unwritten
        self._patch.stop()
        self.writer.end("finished")
        self.wandb.finish()
        sys.modules["wandb"].teardown()  # Older releases write the end of the file only now.
        return tuple(runs.read_wandb(self.folder, name) for name in (self.wandb.id, f"{self.wandb.id}-ranks"))
