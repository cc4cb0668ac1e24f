"""The cost of `log` and `instrument` with CUDA tensors, beside logging through `.item()`.

torch's sync debug mode is set to raise during our calls, so a hidden wait for the device fails the run.
"""

import json
import statistics
import tempfile
import time

import trackmerge


def measure(torch, tracker):
    models = {
        name: torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()
        for name in ("nothing", "item", "log", "log and instrument")
    }
    optimizers = {name: torch.optim.SGD(model.parameters(), lr=1e-4) for name, model in models.items()}
    tracker.instrument(models["log and instrument"], optimizers["log and instrument"])
    batch, millis, step = torch.rand(1024, 2048, device="cuda"), {name: [] for name in models}, 0
    for _ in range(10):
        for name, model in models.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            torch.cuda.set_sync_debug_mode("error" if name.startswith("log") else "default")
            for step in range(step + 1, step + 21):  # noqa: B020
                output = model(batch)
                output.mean().backward()
                optimizers[name].step()
                optimizers[name].zero_grad()
                metrics = {f"k{index}": output[0, index] for index in range(20)}
                if name != "nothing":
                    tracker.log(
                        {k: v.item() for k, v in metrics.items()} if name == "item" else metrics, step
                    )
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
            millis[name].append((time.perf_counter() - began) / 20 * 1000)
    return {f"{name}, ms a step": round(statistics.median(times), 3) for name, times in millis.items()}


def main():
    import torch

    if not torch.cuda.is_available():
        print(json.dumps({"skipped": "no CUDA device"}))
        return
    with tempfile.TemporaryDirectory() as folder, trackmerge.wrap(None, dir=folder) as tracker:
        print(json.dumps(measure(torch, tracker)))


if __name__ == "__main__":
    main()
