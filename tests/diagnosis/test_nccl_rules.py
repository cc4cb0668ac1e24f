"""The rules for hangs and losses on NCCL, from counters and heartbeats that are made up. tests/cuda has real jobs."""

import pytest

from tests.diagnosis.hub import Hub
from tests.diagnosis.test_stall_rule import ITEM, named
from trackmerge.diagnosis.deadlock import analyse
from trackmerge.model.frames import Crash, Heartbeat, Queues
from trackmerge.probes import nccl
from trackmerge.probes.collectives import Group

ON_NCCL = {"step": 7, "nccl_timeout": 600.0}


def standing(size=4, **groups):
    """Each group has the collectives begun, and torch's last enqueued, started and completed operation."""
    counters = [
        nccl.Counters(Group(f"{name}@0", "", size), begun, nccl.Status(*status), 600)
        for name, (begun, *status) in groups.items()
    ]
    found = Queues({each.group.key: each.group[1:] for each in counters})
    nccl.add_to(found, counters)
    return found


def stuck(queues, **fields):
    return {**ON_NCCL, "stack": ITEM, "queues": queues, **fields}


def running(ranks, **fields):
    hub = Hub(ranks, stall_timeout=10)
    hub.wait(5, dict.fromkeys(range(ranks), ON_NCCL | fields))
    return hub


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_one_rank_that_waits_for_no_one_is_named_and_not_the_silent(ranks, compiled):
    hub = running(ranks, compiled=compiled)
    hub.wait(30, {1: stuck(standing(ranks, a=(6, 6, -1, 6)))})
    assert named(hub) == [(1,)]


@pytest.mark.parametrize("nccl_timeout", [0.0, 600.0], ids=["gloo", "NCCL"])
def test_a_silent_majority_is_never_blamed(nccl_timeout):
    hub = running(4, nccl_timeout=nccl_timeout)
    hub.wait(30, {0: stuck(standing(a=(7, 7, -1, 6)), nccl_timeout=nccl_timeout)})
    assert named(hub) == [()]
    assert "Nothing comes from ranks 1, 2, 3." in hub.findings[0].text


@pytest.mark.parametrize(
    ("ranks", "compiled", "started", "expected"),
    [(2, False, -1, (0,)), (2, True, -1, ()), (2, True, 7, (0,)), (4, True, -1, (0,))],
)
def test_compiled_and_silent_is_blamed_only_if_no_other_card_can_be_stuck(ranks, compiled, started, expected):
    hub = running(ranks, compiled=compiled)
    hub.wait(
        30, dict.fromkeys(range(1, ranks), stuck(standing(ranks, a=(7, 7, started, 6)), compiled=compiled))
    )
    assert named(hub) == [expected]


def test_a_card_that_is_behind_in_one_group_may_only_be_late_for_a_broadcast():
    level, behind = (9, 9, -1, 8), (9, 9, -1, 5)
    others = dict.fromkeys(range(3), standing(a=level, b=level))
    assert analyse({**others, 3: standing(a=behind, b=level)}, ()).culprits == []
    assert analyse({**others, 3: standing(a=behind, b=behind)}, ()).culprits == [3]


@pytest.mark.parametrize(("begun", "culprits"), [(9, [3]), (0, [])], ids=["collectives", "sends"])
def test_a_card_that_has_started_nothing_is_blamed_only_where_operations_end_in_order(begun, culprits):
    others = dict.fromkeys(range(3), standing(a=(begun, 9, 7, 6)))
    assert analyse({**others, 3: standing(a=(begun, 9, 6, 6))}, ()).culprits == culprits


@pytest.mark.parametrize("helps", [False, True])
def test_timing_is_advised_only_where_it_would_show_the_stuck_card(helps):
    hub = running(2, can_show_starts=helps)
    hub.wait(30, dict.fromkeys(range(2), stuck(standing(2, a=(7, 7, -1, 6)), can_show_starts=helps)))
    assert named(hub) == [()]
    assert ("TORCH_NCCL_ENABLE_TIMING=1" in hub.findings[0].text) == helps


def endings(hub, *ranks):
    for rank in ranks:
        hub.roster.lose(rank, hub.now)
    hub.wait(5)
    return [(finding.kind, *finding.ranks) for finding in hub.findings if finding.kind != "stall"]


@pytest.mark.parametrize(("waiting", "expected"), [(0, ("lost", 1)), (2, ("lost", 1)), (599, ("aftermath",))])
def test_a_rank_that_dies_is_lost_unless_it_has_long_been_waiting(waiting, expected):
    hub = running(2)
    hub.hear(1, Heartbeat(**ON_NCCL, waiting=waiting))
    assert endings(hub, 1) == [expected]


def test_a_rank_that_is_aborted_after_its_error_is_not_also_lost_and_nor_are_the_others():
    hub = running(3)
    hub.hear(1, Heartbeat(**ON_NCCL), crash=Crash(1.0, "CUDA error"))
    assert endings(hub, 0, 1, 2) == [("aftermath",), ("crash", 1)]
