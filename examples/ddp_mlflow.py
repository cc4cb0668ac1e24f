"""Trains a small classifier with DDP on two ranks, and logs both to MLflow in ./mlflow.db.

Run it with `python examples/ddp_mlflow.py`. It needs no account and no network, and uses GPUs if there are two.
Rank 1 gets noisier data than rank 0, which a merged curve would hide.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trackmerge

RANKS, STEPS = 2, 200
STORE = f"sqlite:///{Path('mlflow.db').absolute()}"
EXPERIMENT = "trackmerge-demo"


def open_run():
    import mlflow

    mlflow.set_tracking_uri(STORE)
    mlflow.set_experiment(EXPERIMENT)
    return mlflow.start_run()


def spirals(count, noise, device):
    """Points on three noisy arms, and the arm of each."""
    radius, arm = torch.rand(count, device=device), torch.randint(3, (count,), device=device)
    angle = 5 * radius + arm * 2 * torch.pi / 3 + noise * torch.randn_like(radius)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def train(rank, meeting_place):
    on_gpu = torch.cuda.device_count() >= RANKS
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpu else "gloo", meeting_place, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    with trackmerge.wrap(open_run) as tracker:  # On every rank. Only rank 0 calls open_run.
        tracker.instrument(model, optimizer)
        for step in range(STEPS):
            points, arms = spirals(2048, 0.3 + 0.3 * rank, device)
            scores = model(points)
            loss = nn.functional.cross_entropy(scores, arms)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tracker.log({"train/loss": loss, "train/accuracy": scores.argmax(1) == arms}, step=step)
            tracker.log({"samples": len(arms)}, step=step, reduce="sum")
    dist.destroy_process_group()


def show_results():
    from mlflow import MlflowClient

    client = MlflowClient(STORE)
    experiment = client.get_experiment_by_name(EXPERIMENT).experiment_id
    run = client.search_runs([experiment], order_by=["start_time DESC"], max_results=1)[0]
    print(f"\nRead back from MLflow, at step {STEPS - 1}:")
    print(f"{'':<22}{'merged':>10}" + "".join(f"{f'rank {rank}':>10}" for rank in range(RANKS)))
    rows = {key: (key, f"ranks/{key}") for key in ("train/loss", "train/accuracy", "samples")}
    rows |= {
        key: (f"system/{key}/mean", f"system/{key}") for key in ("process/memory_gib", "gpu/memory_used_gib")
    }
    for key, (merged, of_ranks) in rows.items():
        names = [merged, *(f"{of_ranks}/rank_{rank}" for rank in range(RANKS))]
        if set(names) <= run.data.metrics.keys():  # There may be no GPU, or another layout.
            print(f"{key:<22}" + "".join(f"{run.data.metrics[name]:>10.4g}" for name in names))
    journals = Path(trackmerge.Settings().dir).absolute()
    print(f"\nReport: {journals / run.info.run_id / 'report.html'}")
    print(f"Charts: {sys.executable} -m mlflow ui --backend-store-uri {STORE}")
    links = re.findall(r"\]\((#/.*?)\)", run.data.tags.get("mlflow.note.content", ""))  # The description.
    print(f"        then http://127.0.0.1:5000/{links[0] if links else ''}")


if __name__ == "__main__":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, args=(f"file://{folder}/group",), nprocs=RANKS)
    show_results()
