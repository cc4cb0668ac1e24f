"""The rule for hangs, on heartbeats that are made up."""

import pytest

from tests.diagnosis.hub import Hub
from trackmerge.diagnosis.deadlock import analyse
from trackmerge.model.frames import Heartbeat, Pending, Queues


def stack(path, function):
    return f'  File "train.py", line 9, in main\n  File "{path}", line 1, in {function}'


LOADING, ITEM = stack("data.py", "read_shard"), stack("train.py", "read_loss")


def queues(*pending, groups=("0",), begun=None, **fields):
    """Each pending collective is its group, number and operation."""
    waiting = [Pending(f"{group}@0", group, number, operation) for group, number, operation in pending]
    numbers = {**dict.fromkeys(groups, 6), **{each.channel: each.number for each in waiting}, **(begun or {})}
    return Queues(
        {f"{group}@0": ("", 2) for group in groups}, numbers, waiting, **{"recorded": True, **fields}
    )


# As under NCCL, a rank that waits is blocked in the user's own code.
WAITING = {"step": 7, "phase": "data", "stack": ITEM, "queues": queues(("0", 7, "all_reduce"))}
AWAY = {"step": 7, "phase": "data", "stack": LOADING, "queues": queues()}


def running(ranks, timeout=10):
    hub = Hub(ranks, stall_timeout=timeout)
    go(hub, 5, 7)
    return hub


def go(hub, seconds, step):
    hub.wait(seconds, {rank: {"step": step} for rank in range(len(hub.roster.ranks))})


def named(hub):
    return [finding.ranks for finding in hub.findings if finding.kind == "stall"]


@pytest.mark.parametrize(("ranks", "missing"), [(2, (1,)), (4, (1,)), (4, (1, 3))])
def test_the_missing_ranks_are_named_once(ranks, missing):
    hub = running(ranks)
    hub.wait(60, {rank: AWAY if rank in missing else WAITING for rank in range(ranks)})
    assert named(hub) == [missing]
    (finding,) = hub.findings
    assert 15 <= finding.time <= 16
    for part in (
        "rank 1 on host-1",
        "in phase data after step 7",
        LOADING,
        "all_reduce, collective 7 of group 0",
    ):
        assert part in finding.text


def test_a_rank_that_waits_for_all_the_others_is_not_blamed():
    hub = running(4)
    hub.wait(20, {**dict.fromkeys(range(4), AWAY), 0: WAITING})
    assert named(hub) == [()]
    assert "In it: rank 0. Missing: ranks 1, 2, 3." in hub.findings[0].text


def test_where_no_one_waits_no_step_or_stack_gets_a_rank_blamed():
    hub = running(4)
    hub.wait(20, {**dict.fromkeys(range(4), AWAY), 0: {**AWAY, "step": 0, "stack": ITEM}})
    assert named(hub) == [()]


def test_a_shared_stack_is_said_once_and_blames_no_one():
    hub = running(4)
    for step in (7, 8):
        hub.wait(100 if step == 8 else 20, {rank: {**AWAY, "step": step} for rank in range(4)})
        go(hub, 2, step + 1)
    assert named(hub) == [()]
    assert hub.findings[0].text.count("read_shard") == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_a_rank_that_gets_stuck_late_in_a_long_evaluation_is_still_named(frozen):
    hub = running(3)
    began = hub.now
    for turn in range(80):
        places = [AWAY] * 3 if turn < 40 else [WAITING, WAITING] + [AWAY] * (not frozen)
        hub.wait(0.5, {rank: {**place, "idle": hub.now + 0.5 - began} for rank, place in enumerate(places)})
    assert named(hub) == [(), (2,)]


@pytest.mark.parametrize("timeout", [1, 10])
def test_a_frozen_rank_is_named_by_its_silence(timeout):
    hub = running(3, timeout)
    hub.wait(30, dict.fromkeys((0, 1), WAITING))
    assert named(hub) == [(2,)]
    assert "sent nothing" in hub.findings[0].text


def test_a_stall_must_last_three_times_the_longest_recent_gap():
    hub = running(2)
    hub.wait(8, {0: AWAY, 1: WAITING})
    go(hub, 5, 9)
    began = hub.now
    hub.wait(60, {0: AWAY, 1: WAITING})
    assert [finding.time - began for finding in hub.findings] == [pytest.approx(25, abs=1.5)]


def test_the_end_of_a_stall_is_said_and_a_later_one_is_news():
    hub = running(2)
    for step in (7, 900):
        began = hub.now
        hub.wait(12, {0: {**AWAY, "step": step}, 1: WAITING})
        assert hub.findings[-1].time - began == pytest.approx(10, abs=1)
        go(hub, 700, step + 1)
        assert "over: the job made progress again after 12 s" in hub.findings[-1].text
    assert [finding.kind for finding in hub.findings] == ["stall", "resumed"] * 2


@pytest.mark.parametrize("sign", [{"idle": 0.0}, {"since_io": 0.2}])
def test_progress_on_any_rank_is_no_stall(sign):
    hub = running(2)
    hub.wait(60, {0: {**AWAY, **sign}, 1: WAITING})
    assert hub.findings == []


def test_a_pause_gets_two_timeouts():
    hub = running(2)
    hub.wait(60, {0: {**AWAY, "paused": True}, 1: WAITING})
    assert [(finding.rank, finding.time - 5) for finding in hub.findings] == [(0, pytest.approx(20, abs=1))]


@pytest.mark.parametrize(("other", "expected"), [(WAITING, [(0,)]), (AWAY, [])])
def test_before_the_first_step_only_a_rank_that_is_awaited_is_reported(other, expected):
    hub, early = Hub(2, stall_timeout=1), {"idle": None, "step": None}
    hub.wait(50, {0: AWAY | early, 1: other | early})
    assert named(hub) == expected


def test_one_process_alone_never_stalls():
    hub = running(1)
    hub.wait(60, {0: AWAY})
    assert named(hub) == []


@pytest.mark.parametrize("gone", ["lost", "closed"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_that_has_gone_is_not_stalled(gone, ranks):
    hub = running(ranks)
    hub.hear(0, Heartbeat(7, 0.0), closed=True) if gone == "closed" else hub.lose(0)
    hub.wait(60, dict.fromkeys(range(1, ranks), WAITING))
    assert named(hub) == ([()] if gone == "closed" else [])
    assert all("Closed already: rank 0." in finding.text for finding in hub.findings)


GRID = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")]  # Each rank's tensor group and data group.


def grid(*pending, **special):
    return {
        rank: queues(*pending[rank], groups=groups, **special.get(f"rank{rank}", {}))
        for rank, groups in enumerate(GRID)
    }


def test_a_rank_that_waits_in_one_group_is_not_blamed_for_missing_another():
    stuck = grid([("x", 7, "all_gather")], [("y", 7, "all_gather")], [("b", 7, "all_reduce")], [])
    assert analyse(stuck, ()).culprits == [3]


def test_a_rank_whose_device_has_stopped_is_found_although_its_host_ran_ahead():
    later = ("y", 7, "all_gather")
    stuck = grid([("x", 7, "all_gather")], [later], [("b", 9, "all_reduce")], [("b", 7, "all_reduce"), later])
    assert analyse(stuck, ()).culprits == [3]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_stage_that_waits_to_receive_is_not_blamed(recorded):
    stuck = grid([], [], [("x", 7, "all_reduce")], [("y", 7, "all_reduce")], rank1={"exchanging": recorded})
    assert analyse(stuck, [] if recorded else [1]).culprits == [0]


@pytest.mark.parametrize(("ranks", "culprits"), [(2, []), (4, [1])])
def test_of_mismatched_collectives_the_minority_is_blamed(ranks, culprits):
    found = analyse({r: queues(("0", 7, "broadcast" if r == 1 else "barrier")) for r in range(ranks)}, ())
    assert found.culprits == culprits
    assert "rank 1 called broadcast" in found.lines[0]
    assert "called barrier" in found.lines[0]


def test_a_rank_that_is_alone_in_another_group_is_blamed():
    stuck = {r: queues(("ab"[r == 1], 7, "barrier"), groups="ab") for r in range(4)}
    assert analyse(stuck, ()).culprits == [1]


def test_a_collective_that_has_all_its_members_blames_no_one():
    found = analyse({rank: queues(("0", 7, "all_reduce")) for rank in range(2)}, ())
    assert found[:2] == ([], ["Stuck: all_reduce, collective 7 of group 0. In it: ranks 0, 1."])


def test_without_a_record_the_counts_decide():
    counts = [{"x@0": 7, "a@0": 6}, {"y@0": 7, "a@0": 6}, {"x@0": 6, "b@0": 7}, {"y@0": 6, "b@0": 6}]
    stuck = {rank: queues(groups=GRID[rank], begun=counts[rank], recorded=False) for rank in range(4)}
    assert analyse(stuck, ()).culprits == [3]


def test_where_all_the_missing_wait_to_receive_the_rank_that_waits_for_no_one_is_named():
    assert analyse(grid([], [], [], [("y", 7, "all_reduce")]), [1, 2]).culprits == [0]
    assert analyse(grid([], [], [], []), [1, 2, 3]).culprits == [0]
    assert analyse(grid([], [], [], []), [1]).culprits == []
