"""Three real ranks train replicas that part by mistake, and others that differ on purpose."""

import pytest

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked, recorded


def program(rank):
    import contextlib

    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
    from torch.nn.parallel import DistributedDataParallel

    from tests.timing import recorded

    dist = inside.group()
    torch.manual_seed(rank)

    def run(case, prepare=None, around=None, call=None, after=None, steps=12, ignored=()):
        module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
        model = DistributedDataParallel(module, broadcast_buffers=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        if prepare:
            prepare(model)
        # One case goes all the way through a hub.
        with (
            trackmerge.wrap(inside.FileSink, dir=case)
            if case == "rate"
            else recorded.recording(case) as tracker
        ):
            tracker.instrument(model, optimizer)
            with around(model) if around else contextlib.nullcontext():
                for step in range(steps):
                    optimizer.zero_grad()
                    (call(model) if call else model)(torch.randn(8, 4)).square().mean().backward()
                    if after:
                        after(optimizer)
                    optimizer.step()
                    tracker.log({"step": step}, step)
        dist.barrier()

    def other_rate(optimizer):
        optimizer.param_groups[0]["lr"] = 0.011 if rank == 1 else 0.01

    def local_sgd(model):
        state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)

    def averaging(model):
        if hasattr(model, "_comm_hooks"):  # Torch 2.2 does not keep its hooks, so none can be known there.
            model.register_comm_hook(None, default_hooks.allreduce_hook)

    run("module", call=lambda model: model.module)
    run("rate", averaging, after=other_rate)
    run("ignored", ignored=["0.weight"])
    run("join", around=lambda model: model.join(), steps=8 + 3 * rank)
    run("post_local", local_sgd)
    run("no_sync", around=lambda model: model.no_sync())
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    forked.run(shared_job, program, 3)
    return shared_job


@pytest.mark.parametrize(("case", "odd"), [("module", []), ("rate", [1])])
def test_replicas_that_differ_are_reported_and_a_minority_is_named(ranks, case, odd):
    run = ranks.sink() if case == "rate" else recorded.merged(ranks, case)
    (finding,) = findings_in(ranks.folder / case)
    assert (finding.kind, list(finding.ranks)) == ("divergence", odd)
    assert run.values("health/diverged_rank") == odd


@pytest.mark.parametrize("case", ["ignored", "join", "post_local", "no_sync"])
def test_what_differs_on_purpose_raises_nothing(ranks, case):
    assert recorded.merged(ranks, case).values("time/step_ms")
    assert findings_in(ranks.folder / case) == []
