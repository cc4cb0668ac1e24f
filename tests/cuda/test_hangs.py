"""Hangs on NCCL that torch's counters make hard to read. Three ranks go through them all in one job."""

import pytest

import trackmerge
from tests.cuda import blame
from tests.cuda.cards import serves_nccl2
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked

pytestmark = pytest.mark.simulated
# Rank 1 is at fault in each.
CASES = (
    "before any collective",
    "in lockstep",
    "after a batch",
    "blocked drivers",
    "holds the lock",
    "event",
)


def program(rank, cases):
    import ctypes
    import os

    import torch

    from tests.cuda import cards, layouts

    dist, value = layouts.join(), torch.ones(1, device="cuda")

    def pass_around():
        operations = [
            dist.P2POp(dist.isend, value, (rank + 1) % 3),
            dist.P2POp(dist.irecv, value.clone(), (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    for case in cases:
        with trackmerge.wrap(None, dir=case, stall_timeout=4) as tracker:
            inside.hear(f"connected {case}", timeout=280)
            tracker.log({"loss": 1}, step=0)
            if case == "holds the lock" and rank == 1:
                ctypes.PyDLL(None).system(os.fsencode(f"until [ -e '{case}.told' ]; do sleep 0.1; done"))
            elif rank == 1:
                inside.hear(case, timeout=280)
            # The second case's batch has the number of the first one's collective, so the counters show no wait.
            pass_around() if case == "in lockstep" else dist.all_reduce(value)
            if case == "blocked drivers" and rank != 1:
                cards.block_driver(f"{case}.told")
            for _ in range(2_000 * (case == "event")):
                torch.Event().record()
            value.item()
    dist.destroy_process_group()


def run(job, cases, env):
    parent = forked.start(job, program, 3, optimizers=False, env=lambda rank: env, cases=cases)
    for case in cases:
        blame.await_ranks(job, case)
        blame.first_finding(job, case)
        job.tell(case)
    job.wait([parent])
    return {case: findings_in(job.folder / case)[0] for case in cases}


@pytest.fixture(scope="module")
def stalls(shared_job):
    return run(shared_job, CASES, {})


@pytest.mark.parametrize("case", CASES)
def test_the_stuck_rank_is_named(stalls, case):
    assert stalls[case].ranks == (1,), stalls[case].text


def test_a_blocked_driver_silences_no_healthy_rank(stalls):
    assert "In it: ranks 0, 2. Missing: rank 1." in stalls["blocked drivers"].text


def test_silence_names_a_rank_only_while_the_others_are_seen_to_wait(stalls):
    assert (
        "rank 1 on" in stalls["holds the lock"].text and "has sent nothing" in stalls["holds the lock"].text
    )
    assert "Nothing comes from ranks 0, 2." in stalls["event"].text


def test_with_the_record_off_the_stuck_rank_is_still_named(job):
    stalls = run(job, CASES[:3], {"TORCH_FR_BUFFER_SIZE": 0})
    in_a_send = () if serves_nccl2() else (1,)  # There only the record shows one.
    assert [stall.ranks for stall in stalls.values()] == [(1,), in_a_send, (1,)]
