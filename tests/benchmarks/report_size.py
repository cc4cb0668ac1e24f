"""The report of 1,024 ranks and 10,000 steps: its size, and the time to build it and to open it."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from tests.support import journals
from tests.support.browser import chromium, new_page
from trackmerge.report import html as report
from trackmerge.report.contents import RunContents

MAX_BYTES, MAX_SECONDS = 15e6, 5.0
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def cpu_of(browser):
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return sum(process["cpuTime"] for process in processes)


def seconds_to_open(browser, path):
    """Until every chart in sight has been drawn: on the clock, and in CPU time of all the browser's processes."""
    page = new_page(browser)
    page.evaluate(_PAINTED)  # The browser's own start is not the report's.
    used, began = cpu_of(browser), time.monotonic()
    page.goto(path.as_uri())
    page.wait_for_selector(".card canvas")
    page.evaluate(_PAINTED)
    seconds = time.monotonic() - began, cpu_of(browser) - used
    assert not page.errors, page.errors
    page.close()
    return seconds


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--metrics", type=int, default=12, help="from 8 up; each has a value a rank a step")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        journal = journals.training(
            Path(folder, "run"), options.ranks, options.steps, stats=options.metrics - 4
        )
        path, contents = journal.close() / report.FILE_NAME, RunContents(windows=True)
        began = time.process_time()
        list(contents.read([journal.attempt]))
        journal_size = journal.records.appended_bytes
        read = time.process_time()
        report.write(contents, path)
        written = time.process_time()
        with chromium() as browser:
            size, (opening, cpu) = path.stat().st_size, seconds_to_open(browser, path)
    print(f"{options.ranks:,} ranks, {options.steps:,} steps, {options.metrics} metrics")
    print(f"reading {journal_size / 1e6:,.0f} MB of journal: {read - began:.1f} s of CPU")
    print(f"writing the report: {written - read:.2f} s of CPU")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB")
    print(f"size: {size / 1e6:.1f} MB (limit {MAX_BYTES / 1e6:.0f})")
    print(f"opening in Chromium: {opening:.1f} s (limit {MAX_SECONDS:.0f}), {cpu:.1f} s of CPU")
    if size > MAX_BYTES or opening > MAX_SECONDS:
        raise SystemExit("The report is over a limit.")


if __name__ == "__main__":
    main(None)
