"""`trackmerge doctor --gpu` from start to end, on stand-ins for two cards. It is too long for plain `tox`."""

import os
import re

from tests.cuda.test_trials import NO_TRACKER, states
from trackmerge.cli._gpu.plan import TOGETHER

# It gives card 1 a wrong power.
SMI = """\
#!/bin/sh
case "$1" in
    --id=GPU-aa*) echo "580.1, 5, 3072, 251.20, 61, [N/A]" ;;
    --id=GPU-ab*) echo "580.1, 15, 3072, 90.00, 61, 1980" ;;
esac
"""


def doctor(rank, cards):
    import torch

    from trackmerge import cli
    from trackmerge.cli._gpu import launch

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: cards
    launch.WORKER = "tests.probes.rig"
    cli.main(["doctor", "--gpu"])


def test_each_trial_passes_or_fails_by_what_it_measures(job, stand_in):
    (smi := job.folder / "nvidia-smi").write_text(SMI)
    smi.chmod(0o755)
    env = {**stand_in, **NO_TRACKER, "PATH": f"{job.folder}{os.pathsep}{os.environ['PATH']}"}
    assert job.run(doctor, check=False, env=env, cards=2) == [1]
    output = job.output()
    assert states(output) == {
        **dict.fromkeys(["readings, rank 0", "tensors, rank 0", "memory, rank 0", *TOGETHER], "ok"),
        **{f"{trial}, rank {rank}": "FAIL" for trial in ("graph", "event times") for rank in (0, 1)},
        "readings, rank 1": "FAIL",
    }, output
    assert "(driver 580.1): gpu/power_watts 250.5 against 90\n" in output
    assert "logged during the capture was not skipped" in output
    assert re.search(r"forward takes 5\d.\d ms by events, a step 5\d.\d ms by a synchronised clock", output)
    assert "rank 1 was named during a hang" in output


def test_under_torchrun_a_crash_is_shown_and_ranks_on_one_card_leave_nccl_out(job, stand_in):
    env = {**stand_in, **NO_TRACKER, "STAND_IN_CRASH": 1}
    assert job.run(doctor, 2, torchrun=True, check=False, env=env, cards=1) == [1]
    output = job.output()
    assert "FAIL readings, rank 1: the process ended with exit code 1" in output
    assert "RuntimeError: an injected CUDA error" in output
    assert "skip hang: ranks share a card" in output
