"""The trials of `trackmerge doctor --gpu`, on real cards or simulated ones."""

import os
import re
import sys

import pytest

from tests.cuda import cards
from trackmerge.cli._gpu.plan import ALONE, TOGETHER

NO_TRACKER = {"MLFLOW_TRACKING_URI": None, "WANDB_MODE": None}
# It has the stand-in's readings, but gives card 1 a wrong power.
SMI = """\
#!/bin/sh
case "$1" in
    --id=GPU-aa*) echo "580.1, 5, 3072, 251.20, 61, [N/A]" ;;
    --id=GPU-ab*) echo "580.1, 15, 3072, 90.00, 61, 1980" ;;
esac
"""


def states(output):
    return {
        trial: state for state, trial in re.findall(r"^  (ok|FAIL|skip) +([\w ,]+): ", output, re.MULTILINE)
    }


@pytest.fixture(scope="module")
def on_cards(shared_job):
    env = dict(NO_TRACKER)
    if cards.are_simulated():
        (smi := shared_job.folder / "nvidia-smi").write_text(SMI)
        smi.chmod(0o755)
        env |= {"PATH": f"{smi.parent}{os.pathsep}{os.environ['PATH']}", "NVML_CARDS": 2}
    doctor = shared_job.spawn([sys.executable, "-m", "trackmerge", "doctor", "--gpu"], env)
    shared_job.wait([doctor], check=False, timeout=290)
    return shared_job.output()


@pytest.mark.gpu
@pytest.mark.parametrize("trial", [*ALONE, *TOGETHER])
def test_each_trial_passes(on_cards, trial):
    if cards.are_simulated() and trial in ("readings", "weights"):
        pytest.skip("the next test expects it to fail on simulated cards")
    found = {state for name, state in states(on_cards).items() if name.partition(",")[0] == trial}
    if found == {"skip"} and (reason := re.search(rf"skip {trial}.*", on_cards)[0]).count("not reached") == 0:
        pytest.skip(reason)
    assert found == {"ok"}, on_cards


@pytest.mark.simulated
def test_a_wrong_reading_and_a_card_that_does_no_arithmetic_fail_their_trials(on_cards):
    failed = {name for name, state in states(on_cards).items() if state != "ok"}
    assert failed == {"readings, rank 1", "weights, rank 0", "weights, rank 1"}, on_cards
    assert "(driver 580.1): gpu/power_watts 250.5 against 90\n" in on_cards


def doctor(rank):
    from trackmerge import cli
    from trackmerge.cli._gpu import launch

    launch.WORKER = "tests.cuda.failing_worker"
    cli.main(["doctor", "--gpu"])


@pytest.mark.simulated
def test_under_a_launcher_a_crash_is_shown_and_ranks_on_one_card_leave_nccl_out(job):
    assert job.run(doctor, 2, check=False, env={**NO_TRACKER, "NVML_CARDS": 1})[0] == 1
    output = job.output()
    assert "FAIL readings, rank 1: the process ended with exit code 1" in output
    assert "CUDA error: an illegal memory access was encountered" in output
    assert "skip hang: ranks share a card" in output


def test_with_no_gpu_it_says_so(job):
    code, output = job.command("doctor", "--gpu", env={**NO_TRACKER, "CUDA_VISIBLE_DEVICES": ""})
    assert re.search(r"GPU trials \(trackmerge \S+ torch .*\)\n  No GPU: .*nothing was tried.\n$", output)
    assert code == 0


def test_torch_still_has_the_kernel_that_the_trials_occupy_a_card_with():
    import torch

    assert callable(torch.cuda._sleep)
