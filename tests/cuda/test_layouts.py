"""One round of the trials in blame.py: each layout, eager and compiled, with each fault on a random rank."""

import pytest

from tests.cuda import blame, cards

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("layout", blame.LAYOUTS)
def test_the_rank_at_fault_is_named_and_no_other(job, layout, compiled):
    trials = blame.draw(["host", "card", "error"], f"{layout} {compiled}")
    (host, stalled), (_, stopped), (error, failed) = blame.run(job, layout, compiled, trials).items()
    assert [(finding.kind, finding.ranks) for finding in stalled] == [
        ("stall", (host.rank,)),
        ("resumed", ()),
    ]
    assert "in stuck_in_my_own_code" in stalled[0].text
    assert ("on autograd's thread" in stalled[0].text) == (host.phase == "backward")
    assert ("Nothing comes from" in stalled[0].text) == compiled
    assert blame.named(stopped) == set()
    assert ("TORCH_NCCL_ENABLE_TIMING=1" in stopped[0].text) != cards.serves_nccl2()
    assert [(finding.kind, finding.ranks) for finding in failed if finding.ranks] == [
        ("crash", (error.rank,))
    ]
    assert "an illegal memory access was encountered" in failed[0].text.partition("\n")[0]


@pytest.mark.parametrize("layout", ["ddp", "tensor"])
def test_with_timing_a_stuck_card_is_named(job, layout):
    ((trial, findings),) = blame.run(job, layout, False, blame.draw(["card"], layout), blame.TIMING).items()
    if cards.serves_nccl2():  # Its record never shows that an unfinished operation has started.
        assert findings[0].ranks == ()
    else:
        assert findings[0].ranks == (trial.rank,)
        assert "stuck in an earlier kernel" in findings[0].text
