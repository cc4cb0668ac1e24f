"""`trackmerge serve` on a running job of 1,024 ranks and 10,000 steps: opening, zooming and following it."""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from tests.support import journals
from tests.support.browser import chromium, new_page
from trackmerge.journal.attempt import Status

LIMITS = {"opening, s": 5, "zoom to a tenth, s": 2, "zoom to 100 steps, s": 2, "following, % of a core": 10}
LIMITS |= {"behind the job, s": 10, "peak memory, MB": 500}


def go_on(journal, step, written, stop):
    """A step a second, with a value of every key from every rank. Notes when each was written."""
    logged, random = list(journal.upkeep.follow().overview.members), np.random.default_rng(0)
    while True:
        for key in logged:
            journal.log(key, random.normal(1, 0.01, (1, len(journal.ranks))), [step])
        for rank in journal.ranks:
            rank.state, rank.step = "live", step
        journal.attempt.save_status(Status(time.time(), ranks=journal.ranks))
        written[step], step = time.monotonic(), step + 1
        if stop.wait(1):
            return


def seconds_to_zoom(page, first, last):
    began = time.monotonic()
    page.evaluate(f"[...cards.values()][0].zoom([{first}, {last}])")
    page.wait_for_function("[...cards.values()][0].wantedDetail() === null")
    return time.monotonic() - began


def measure(browser, folder, steps, written):
    command = [sys.executable, "-m", "trackmerge", "serve", folder]
    page, found = new_page(browser, bypass_csp=True), {}
    server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        link, began = re.search(r"http\S+", server.stdout.readline())[0], time.monotonic()
        page.goto(link)
        page.wait_for_selector(".card canvas")
        found["opening, s"] = time.monotonic() - began
        found["zoom to a tenth, s"] = seconds_to_zoom(page, 0.4 * steps, 0.5 * steps)
        found["zoom to 100 steps, s"] = seconds_to_zoom(page, 0.7 * steps, 0.7 * steps + 100)
        found["zoom to a half, s"] = seconds_to_zoom(page, 0.1 * steps, 0.6 * steps)
        used, began, behind = sum(server.cpu_times()[:2]), time.monotonic(), 0
        while time.monotonic() < began + 40:
            missing = written.get(page.evaluate("report.step") + 1, time.monotonic())
            behind = max(behind, time.monotonic() - max(missing, began))
            time.sleep(0.1)
        found["following, % of a core"] = (
            100 * (sum(server.cpu_times()[:2]) - used) / (time.monotonic() - began)
        )
        found["behind the job, s"] = behind
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        found["peak memory, MB"] = int(peak[1]) / 1e3
    finally:
        server.kill()
        server.wait()
    assert not page.errors, page.errors
    return found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--metrics", type=int, default=12, help="from 8 up; each has a value a rank a step")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        journal = journals.training(
            Path(folder, "run"), options.ranks, options.steps, stats=options.metrics - 4
        )
        journal.upkeep.run()
        written, stop = {}, threading.Event()
        (job := threading.Thread(target=go_on, args=(journal, options.steps, written, stop))).start()
        try:
            found = measure(browser, folder, options.steps, written)
        finally:
            stop.set()
            job.join()
    for name, value in found.items():
        print(f"{name}: {value:.1f}" + (f" (limit {LIMITS[name]})" if name in LIMITS else ""))
    if any(found[name] > limit for name, limit in LIMITS.items()):
        raise SystemExit("The server is over a limit.")


if __name__ == "__main__":
    main()
