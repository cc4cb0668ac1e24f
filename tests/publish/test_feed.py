"""What a sink gets depends on the journal's records alone."""

import functools
import math
import random
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support.simulation import Simulation
from trackmerge.model import keys
from trackmerge.model.manifest import Address, Volume
from trackmerge.model.run_calls import CallQueue, Order, Queued, RunCall
from trackmerge.probes import stat
from trackmerge.publish import feed, thinner
from trackmerge.publish.feed import HUB, SYNC, Feed

SINK = Address("mlflow", "MLflow", "run", volume=Volume(quota=6_000))
ORDERED = Address("wandb", "W&B", "run", volume=Volume(has_system_metrics=True), order=Order())


@pytest.fixture(scope="module")
def journals(tmp_path_factory):
    """Jobs with late ranks, repeated steps, spikes, bursts and killed hubs, which every allowance has to thin."""

    @functools.cache
    def make(number):
        dice = random.Random(number)
        sinks = [ORDERED] * (number == 3)
        job = Simulation(
            tmp_path_factory.mktemp("feed"), 3, sinks=sinks, max_values_per_minute=1_500, stall_timeout=3
        )
        if sinks:
            queue_calls(job.ranks[0])
        steps = [0] * 3
        for turn in range(80):
            awake = [rank for rank in job.ranks if rank.number < 2 or turn % 40 < 25]
            for rank in awake:
                rank.recorder.record_times({keys.phase_key("step"): dice.random()}, 4 * turn, None)
                for step in range(steps[rank.number], 4 * turn):
                    spike = dice.choice([math.nan, 1e3]) if dice.random() < 0.01 else 0
                    rank.log(
                        {"loss": dice.random() + spike, "ranks/loss/max" if turn > 50 else "lr": 1.0}, step
                    )
                    rank.log({"batch": dice.random()}, step % 3)
                    job.now += dice.random() / 2_000
                steps[rank.number] = 4 * turn
                rank.sample({stat("gpu/utilization_percent"): dice.random()})
            job.advance(ranks=[rank.number for rank in awake])
            job.crash_hub() if dice.random() < 0.03 else None
        job.close()
        return job

    with mock.patch.object(thinner, "_AT_START", 3_000):
        yield make


def queue_calls(rank):
    """Each log of rank 0 takes its turn, and a direct call follows it."""
    rank.context.call_queues.append(queue := CallQueue(0, lambda: None))

    def note(call):
        call.queued = (Queued(RunCall("tracker", call.time, call.step, at=call.step), 0, ready=False),)
        queue.put(call.queued[0])
        own = RunCall("log", call.time, call.step, at=call.step, payload=b"opaque", names=("own",))
        queue.put(Queued(own, 0, ready=True))

    rank.recorder.listen(note)


def new_feed(job, read, saver=HUB):
    return Feed(read, job.attempt, job.manifest, 0, next(iter(job.manifest.sinks), SINK), saver)


def values_of(page):
    values = []
    for row in page.rows:
        values += [(name, row.step, row.time, repr(value)) for name, value in keys.named(row).values.items()]
        values += [("turn", row.step, row.time, repr((row.turn, row.axes, row.call)))] * bool(row.turn)
    return values


def read_through(job, read):
    for path in job.attempt.folder.glob("*state-0"):
        path.unlink()
    reader, position, values = new_feed(job, read), 0, []
    while (page := reader.page(position)).end != position:
        position, values = page.end, values + values_of(page)
    return values


@pytest.mark.parametrize("number", range(3))
def test_the_jobs_are_thinned_and_corrected_and_memory_gives_what_the_files_do(journals, number):
    job = journals(number)
    values = read_through(job, job.attempt.records)
    assert values == read_through(job, job.pipeline.records.records)
    losses, maxima = (
        [step for name, step, _, _ in values if name == each] for each in ("loss", "ranks/lr/max")
    )
    assert len(losses) > len(set(losses)) == 316 and 0 < len(maxima) < 150
    assert len({(name, step, int(time * 1000)) for name, step, time, _ in values if step is not None}) == sum(
        step is not None for _, step, _, _ in values
    )


@seed(2026)
@settings(max_examples=16, deadline=None, database=None)
@given(st.integers(0, 3), st.integers(0, 10**6))
def test_a_sink_gets_the_same_however_the_reading_is_batched_interrupted_or_repeated(
    journals, number, chance
):
    job, dice = journals(number), random.Random(chance)
    expected = read_through(job, job.attempt.records)

    def read(position):
        for record in job.attempt.records(position):
            if dice.random() < 0.01:
                raise OSError(5, "injected")
            yield record

    reader, sent, safe = new_feed(job, read), [(0, [])], 0  # `sent` has each page's end and values.
    while sent[-1][0] < job.pipeline.records.end:
        limits = {"_PAGE_RECORDS": dice.choice([1, 3, 200]), "_RECORD_BYTES_PER_STATE_BYTE": 0}
        with mock.patch.multiple(feed, _RECORD_BYTES_PER_SAVE=dice.choice([0, 5_000]), **limits):
            page = reader.page(sent[-1][0])
        event = dice.choice(["taken"] * 12 + ["lost", "saved", "saved", "restart", "go back"])
        if event != "lost":
            sent.append((page.end, values_of(page)))
        if event == "saved":
            reader.settle(sent[safe := dice.randint(safe, len(sent) - 1)][0])
        if event in ("restart", "go back"):
            del sent[dice.randint(max(safe, len(sent) - 3), len(sent) - 1) + 1 :]
        if event == "restart":
            reader = new_feed(job, read, dice.choice([HUB, SYNC]))
    assert [value for _, values in sent for value in values] == expected
