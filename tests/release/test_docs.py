"""Every Python block of the docs runs, and every link leads somewhere.

The blocks run among the names that their text takes for granted.
"""

import re

import pytest

import trackmerge
from tests.support import inside
from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ("lightning.md", "transformers.md", "accelerate.md")


def blocks(frameworks):
    texts = [page.read_text() for page in PAGES if (page.name in FRAMEWORKS) == frameworks]
    return [block for text in texts for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


def test_plain_blocks_run_on_two_ranks(job):
    def program(rank, blocks):
        import torch

        inside.group()
        model, labels = torch.nn.Linear(2, 2), torch.tensor([0, 1])
        tracker = trackmerge.wrap(inside.FileSink())
        given = {
            **dict.fromkeys(("step", "tensor_parallel_rank"), 0),
            "rank": rank,
            **dict.fromkeys(("parameters", "tokens_on_this_rank"), 100),
            **dict.fromkeys(("correct", "seen", "classes", "tokens", "loss", "is_last_stage"), 2),
            **dict.fromkeys(("labels", "guesses", "indices", "batch"), labels),
            "trackmerge": trackmerge,
            "torch": torch,
            "tracker": tracker,
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
            "cross_entropy": torch.nn.functional.cross_entropy,
            "open_run": inside.FileSink,
            "augment": torch.neg,
            "texts": ["a", "b"],
        }
        for block in blocks:
            loader = [(torch.ones(2, 2), labels)] if "inputs, labels" in block else [labels]
            exec(block, {**given, "loader": loader})

    job.with_mlflow().run(program, 2, blocks=blocks(frameworks=False))
    assert job.warnings() == []
    assert {"ranks/val/accuracy/rank_1", "ranks/tokens/rank_1", "time/augment_ms"} <= job.sink().keys
    assert job.mlflow().values("samples") == [16] * 3
    assert "ranks/train/loss/rank_1" in job.wandb().keys


def test_framework_blocks_run(job):
    def program(rank, blocks):
        import types

        import accelerate
        import lightning
        import torch
        import transformers

        arguments = transformers.TrainingArguments("output", report_to=[], use_cpu=True)
        given = {
            **dict.fromkeys(("entropy", "loss", "step"), 1),
            "trackmerge": trackmerge,
            "Trainer": lightning.Trainer,
            "WandbLogger": lightning.pytorch.loggers.WandbLogger,
            "trainer": transformers.Trainer(torch.nn.Linear(1, 1), arguments),
            "accelerator": accelerate.Accelerator(cpu=True),
            "batch": [0],
            "tracker": trackmerge.wrap(None),
        }
        for block in blocks:
            exec(block, names := dict(given))
            module = types.SimpleNamespace(log=lambda key, value: inside.tell("hook", key))
            for hook in [value for name, value in names.items() if name.startswith("on_")]:
                hook(module)

    job.run(program, blocks=blocks(frameworks=True))
    assert job.hear("hook") == "val/merged_accuracy"
    assert job.warnings() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        headings = (
            re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        )
        anchors = ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]
        broken += [] if target.exists() and anchor in anchors else [f"{path}#{anchor}"]
    assert broken == []
