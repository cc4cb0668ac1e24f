"""Where the time goes on NCCL, with default settings: slow cards, waiting, and the host's share."""

import statistics
import time

import pytest

from tests.cuda import slow_cards
from tests.support.commands import summary
from tests.support.findings import findings_in
from tests.timing import forked, recorded

pytestmark = pytest.mark.simulated

FORMS = [form for form in slow_cards.FORMS if form not in ("DDP(compile(m))", "DDP, accumulation")]


@pytest.fixture(scope="module")
def slowed(shared_job):
    return slow_cards.run(shared_job, [(f"form{n}", form, n % 4) for n, form in enumerate(FORMS)], factor=1.4)


@pytest.mark.parametrize("number", range(len(FORMS)), ids=FORMS)
def test_a_slow_card_is_named_with_its_cost(slowed, number):
    findings, cost = slowed[f"form{number}"]
    assert {rank for finding in findings for rank in finding.ranks} == {number % 4}
    assert slow_cards.is_right(findings, number % 4, cost), (findings, cost)


def program(rank):
    import torch

    from tests.cuda import cards, layouts, slow_cards
    from tests.timing import recorded

    dist = layouts.join()
    layouts.PLAN.seconds = {"forward": 0.01, "backward": 0.02}

    def get_batch():
        time.sleep(0.1)

    def run(case, form, transfer=0.0, factor=1.0, steps=34, between=lambda: None):
        cards.set_transfer_time(transfer)
        cards.slow(factor if rank == 1 else 1)
        model, step = slow_cards.build(form) if isinstance(form, str) else form
        with recorded.recording(case) as tracker:
            tracker.instrument(model)
            for number in range(steps):
                between()
                tracker.log({"loss": step()}, number)
            torch.cuda.synchronize()

    def chatter():
        for _ in range(800):
            dist.all_reduce(one)

    one = torch.ones(1, device="cuda")
    run("transfer", "DDP(m)", transfer=0.015)
    run("waiting", "fully_shard(m)", transfer=0.001, factor=1.5)
    run("host", "DDP(m)", between=lambda: (torch.cuda.synchronize(), get_batch()))
    run("device", "DDP(m)", between=lambda: cards.occupy(0.05))
    run("hidden", "DDP(m)", between=lambda: time.sleep(0.03))
    run("chatter", "DDP(m)", factor=4, between=chatter)
    run("tensor", layouts.build("tensor")[::2], factor=1.5)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def cases(shared_job):
    forked.run(shared_job, program, 2)
    return shared_job


def waiting(run, rank):
    return statistics.median(run.values(f"ranks/time/wait_ms/rank_{rank}"))


def test_transfer_is_no_waiting(cases):
    run = recorded.merged(cases, "transfer")
    assert statistics.median(run.values("time/sync_ms")) > 25
    assert max(waiting(run, 0), waiting(run, 1)) < 5


def test_under_fsdp2_the_healthy_ranks_wait_for_what_the_slow_one_loses(cases):
    run = recorded.merged(cases, "waiting")
    assert [waiting(run, 0), waiting(run, 1)] == pytest.approx([30, 0], abs=6)


def test_a_function_that_leaves_the_card_idle_is_named(cases):
    run = recorded.merged(cases, "host")
    assert statistics.median(run.values("time/other/host_ms")) == pytest.approx(100, rel=0.15)
    (finding,) = findings_in(cases.folder / "host")
    assert finding.kind == "host_bound" and "<lambda>" not in finding.text and "get_batch" in finding.text
    assert summary(cases.folder / "host" / "run")["code"][0]["function"] == "get_batch"


@pytest.mark.parametrize("case", ["device", "hidden"])
def test_a_gap_in_which_the_card_is_at_work_is_compute(cases, case):
    run = recorded.merged(cases, case)
    assert statistics.median(run.values("time/other/host_ms")) < 5
    assert findings_in(cases.folder / case) == []


def test_more_collectives_than_the_record_holds_still_give_a_verdict(cases):
    recorded.merged(cases, "chatter")
    assert {rank for finding in findings_in(cases.folder / "chatter") for rank in finding.ranks} == {1}


def test_a_layout_that_leaves_too_little_to_compare_says_so_once(cases, caplog):
    run = recorded.merged(cases, "tensor")
    assert caplog.text.count("TORCH_NCCL_ENABLE_TIMING=1") == 1
    assert findings_in(cases.folder / "tensor") == []
    assert "time/wait_ms" not in run.keys
