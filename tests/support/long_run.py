"""A simulated job that trains for as long as it is asked to, and keeps a ledger of its own."""

import numpy as np

from tests.support.simulation import Simulation
from trackmerge.model import keys
from trackmerge.probes import stat
from trackmerge.rank.calls import Signal

POWER = stat("gpu/power_watts", adds_up=True)
UTILIZATION, MEMORY = stat("gpu/utilization_percent"), stat("gpu/memory_used_gib", adds_up=True)
SPIKE_STEP, SPIKE_RANK, SPIKE = 7, 1, 50.0


class LongRun(Simulation):
    """A step takes a second. `k0` spikes once near the start, and loading takes more of each step as the run goes on.

    `logged` has the values by step, rank and key, `data` each step's mean seconds of loading, and `watts` each
    second's power by rank.
    """

    def __init__(self, folder, ranks=8, key_count=20, first_step=0, steps_per_frame=2, **options):
        super().__init__(folder, ranks, **options)
        self.logged, self.data, self.watts, self.step = [], [], [], first_step
        self._names = [f"k{index}" for index in range(key_count)]
        self._steps_per_frame = steps_per_frame
        self._dice = np.random.default_rng(first_step)
        for rank in self.ranks:
            rank.context.activity.startup, rank.context.activity.loader = 0.0, True
            rank.recorder.signal(Signal.RATE_FROM_TIMERS)

    def train(self, steps, owed_from=()):
        """`owed_from` has the cursors of any sinks that have stopped taking values."""
        for _ in range(steps):
            self._step()
            self.now += 1
            if self.step % self._steps_per_frame == 0:
                self.now -= 1
                self.advance(1, interval=1)
                self.keep_up(owed_from)

    def _step(self):
        ranks, step = len(self.ranks), self.step
        values = self._dice.random((ranks, len(self._names)))
        values[SPIKE_RANK % ranks, 0] += SPIKE * (step == SPIKE_STEP)
        loading = self._dice.uniform(0.9, 1.1, ranks) * (100 + 400 * step / (step + 300))
        watts = self._dice.uniform(250, 350, ranks)
        for rank, own, data, power in zip(
            self.ranks, values.tolist(), loading.tolist(), watts.tolist(), strict=True
        ):
            rank.log(dict(zip(self._names, own, strict=True)), step)
            times = {"step": 1000.0, "data": data, "forward": 1000 - data}
            rank.recorder.record_times({keys.phase_key(name): ms for name, ms in times.items()}, step, None)
            rank.sample({POWER: power, UTILIZATION: 90.0, MEMORY: 70.0 if step == SPIKE_STEP else 40.0})
        self.logged.append(values)
        self.data.append(loading.mean() / 1000)
        self.watts.append(watts)
        self.step += 1

    def ledger(self, last=None):
        """The figures that `summary` should give, for the whole attempt or its `last` steps."""
        data, watts = self.data[-(last or 0) :], self.watts[-(last or 0) :]
        return {
            "steps": len(data),
            "data": sum(data),
            "compute": len(data) - sum(data),
            "kwh": np.sum(watts) / 3.6e6,
        }


def figures_of(account):
    """As in a ledger."""
    seconds, kwh = account["seconds"], sum(gpu["energy_kwh"] for gpu in account["gpus"])
    return {"steps": account["steps"], "data": seconds["data"], "compute": seconds["compute"], "kwh": kwh}
