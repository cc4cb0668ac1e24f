"""The trials of `trackmerge doctor --gpu`: on a card if there is one. tests/cluster has them on a stand-in."""

import re
import sys

import pytest

from trackmerge.cli._gpu.plan import ALONE, TOGETHER

NO_TRACKER = {"MLFLOW_TRACKING_URI": None, "WANDB_MODE": None}


def states(output):
    return {
        trial: state for state, trial in re.findall(r"^  (ok|FAIL|skip) +([\w ,]+): ", output, re.MULTILINE)
    }


@pytest.fixture(scope="module")
def on_cards(shared_job):
    doctor = shared_job.spawn([sys.executable, "-m", "trackmerge", "doctor", "--gpu"], NO_TRACKER)
    shared_job.wait([doctor], check=False, timeout=290)
    return shared_job.output()


@pytest.mark.gpu
@pytest.mark.parametrize("trial", [*ALONE, *TOGETHER])
def test_on_real_cards(on_cards, trial):
    found = {state for name, state in states(on_cards).items() if name.partition(",")[0] == trial}
    if found == {"skip"} and (reason := re.search(rf"skip {trial}.*", on_cards)[0]).count("not reached") == 0:
        pytest.skip(reason)
    assert found == {"ok"}, on_cards


def test_with_no_gpu_it_says_so(job):
    code, output = job.command("doctor", "--gpu", env={**NO_TRACKER, "CUDA_VISIBLE_DEVICES": ""})
    assert re.search(r"GPU trials \(trackmerge \S+ torch .*\)\n  No GPU: .*nothing was tried.\n$", output)
    assert code == 0


def test_torch_still_has_the_kernel_that_the_trials_occupy_a_card_with():
    import torch

    assert callable(torch.cuda._sleep)
