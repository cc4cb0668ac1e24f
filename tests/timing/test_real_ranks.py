"""Two real ranks run every case in turn, each timed and merged alone."""

import functools
import statistics

import pytest

import trackmerge
from tests.support import inside
from tests.timing import forked, recorded

STEPS = 14
PAUSES = {"data": 30, "forward": 40, "backward": 50, "optimizer": 25}


def program(rank, steps, pauses):
    import contextlib

    import torch
    from torch.distributed import fsdp
    from torch.nn.parallel import DistributedDataParallel

    from tests.timing import models, recorded

    dist = inside.group()

    def run(case, pause, wrap=DistributedDataParallel, micro_batches=1, no_sync=False, norm=False):
        model = wrap(models.Model(pause, norm=norm))
        optimizer = models.Optimizer(model.parameters(), pause)
        taken = []
        # One case goes all the way through a hub.
        with trackmerge.wrap(inside.FileSink) if case == "uneven" else recorded.recording(case) as tracker:
            tracker.instrument(model, optimizer)
            for step in range(1000, 1000 + steps):
                for left in reversed(range(micro_batches)):
                    with model.no_sync() if no_sync and left else contextlib.nullcontext():
                        loss = models.backward(model, pause)
                optimizer.step()
                if rank == 0:
                    tracker.log({"loss": loss}, step=step)
                taken.append(pause.take())
        inside.tell(f"{case}-{rank}", taken)

    def with_hook(model):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model = DistributedDataParallel(model)
        model.register_comm_hook(None, allreduce_hook)
        return model

    def shard(model):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fsdp.fully_shard(model.body, mesh=mesh)
        return fsdp.fully_shard(model, mesh=mesh)

    torch.manual_seed(rank)
    run("uneven", models.Pauses(**pauses) if rank else models.Pauses(), with_hook)
    run("no_sync", models.Pauses(data=15, forward=30 * rank), micro_batches=2, no_sync=True)
    run("always_sync", models.Pauses(data=15, forward=40 * rank), micro_batches=2)
    run("buffers", models.Pauses(data=60 * (1 - rank)), norm=True)
    if hasattr(fsdp, "fully_shard"):
        run("fsdp", models.Pauses(data=60 * rank, optimizer=25), shard)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    forked.run(shared_job, program, 2, steps=STEPS, pauses=PAUSES)
    shared_job.merged = functools.cache(
        lambda case: shared_job.sink() if case == "uneven" else recorded.merged(shared_job, case)
    )
    return shared_job


def need(job, case):
    if case == "fsdp" and not inside.told("fsdp-0", job.folder):
        pytest.skip("this torch has no FSDP2")


def measured(job, case, phase, rank):
    history = job.merged(case).history(f"ranks/time/{phase}_ms/rank_{rank}")
    return [value for _, value in sorted(dict(history).items())]


def slept(job, case, phase, rank):
    return [taken.get(phase, 0) for taken in job.hear(f"{case}-{rank}")]


def quickest(times):
    """Another process can only lengthen a phase, so the quickest quarter of the steps shows what the timers did."""
    return statistics.quantiles(times)[0]


def assert_phase(job, case, phase, rank, slack=2):
    need(job, case)
    real = slept(job, case, phase, rank)
    errors = [got - pause for got, pause in zip(measured(job, case, phase, rank), real, strict=True)]
    assert min(errors) >= 0
    assert quickest(errors) < max(slack, 0.1 * statistics.median(real))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("phase", PAUSES)
def test_sleeps_are_measured_in_their_phase_and_on_their_rank(ranks, phase, rank):
    assert_phase(ranks, "uneven", phase, rank)


def test_the_rank_that_is_early_waits_in_sync(ranks):
    waits = [statistics.median(measured(ranks, "uneven", "sync", rank)) for rank in range(2)]
    # What rank 1 works longer, including any time for which a busy machine held either rank up.
    work = [
        zip(*(measured(ranks, "uneven", phase, rank) for phase in PAUSES), strict=True) for rank in range(2)
    ]
    delay = statistics.median(map(sum, work[1])) - statistics.median(map(sum, work[0]))
    assert waits[0] - waits[1] == pytest.approx(delay, rel=0.1)


def test_phases_add_up_to_the_step(ranks):
    phases = [measured(ranks, "uneven", phase, 1) for phase in (*PAUSES, "sync", "other")]
    assert list(map(sum, zip(*phases, strict=True))) == pytest.approx(measured(ranks, "uneven", "step", 1))


def test_times_are_on_the_steps_that_only_rank_0_logs(ranks):
    counts = dict(ranks.sink().history("ranks/time/step_ms/count"))
    assert counts == dict.fromkeys(range(1000, 1000 + STEPS), 2)
    assert ranks.warnings() == []


@pytest.mark.parametrize("case", ["no_sync", "always_sync"])
def test_micro_batches_add_up_and_waiting_is_not_data(ranks, case):
    assert_phase(ranks, case, "forward", 1)
    data, real = measured(ranks, case, "data", 0), slept(ranks, case, "data", 0)
    assert quickest(data) == pytest.approx(quickest(real), abs=15)
    assert statistics.median(measured(ranks, case, "sync", 0)) > 45


@pytest.mark.parametrize(("case", "late"), [("buffers", 0), ("fsdp", 1)])
def test_waiting_at_the_start_of_forward_is_sync(ranks, case, late):
    assert_phase(ranks, case, "data", late)
    assert statistics.median(measured(ranks, case, "sync", 1 - late)) > 45
    assert (
        quickest(measured(ranks, case, "forward", 1 - late)) < quickest(slept(ranks, case, "data", late)) / 2
    )


def test_fsdp2_has_every_phase(ranks):
    assert_phase(ranks, "fsdp", "optimizer", 0, slack=8)
    for phase in (*PAUSES, "sync", "step"):
        assert len(measured(ranks, "fsdp", phase, 1)) == STEPS
