"""The forwarder against sinks that fail without saying why."""

import random

import pytest

from tests.support import inside
from tests.support.simulation import row
from trackmerge.backends.custom import CustomBackend
from trackmerge.model.config import Config
from trackmerge.model.pages import Page
from trackmerge.model.records import Key, Scope, Series, SeriesRow
from trackmerge.publish.forwarder import Forwarder

ROWS = [row(step, float(step), {"a": step, "b": -step}) for step in range(30)]
VALUES = [(step, key) for step in range(30) for key in "ab"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("trackmerge.publish.forwarder._HURRIED_PAUSE", 0.005)
    monkeypatch.setattr("trackmerge.publish.forwarder._STRIKE_INTERVAL", 0.005)


def deliver(fails):
    """`fails(call, rows)` decides each write. Returns what was stored, and how many values were dropped."""

    class Sink:
        calls = 0

        def write(self, rows):
            self.calls += 1
            if fails(self.calls, rows):
                raise RuntimeError("no reason given")
            stored.extend((row.step, key) for row in rows for key in row.values)

    def feed(status):
        return Page(ROWS[status.position :][:10], [], min(status.position + 10, len(ROWS)))

    stored = []
    forwarder = Forwarder(CustomBackend().open(Sink(), Config()).writer, feed, 0.01, "journal")
    forwarder.hurry()
    forwarder.start()
    try:
        inside.until(lambda: forwarder.status.position == len(ROWS) and not forwarder.status.doubtful)
    finally:
        forwarder.stop(10)
    return stored, forwarder.status.dropped


@pytest.mark.parametrize("calls", [5, 10, 60])
def test_an_outage_loses_nothing_even_if_it_ends_during_a_search(calls):
    stored, dropped = deliver(lambda call, rows: call <= calls)
    assert (stored if calls == 5 else sorted(stored), dropped) == (VALUES, 0)


def test_a_flaky_sink_gets_everything():
    dice = random.Random(1)
    stored, dropped = deliver(lambda call, rows: dice.random() < 0.4)
    assert (sorted(stored), dropped) == (VALUES, 0)


@pytest.mark.parametrize("bad", [{(12, "a")}, {(29, "b")}, {(step, "b") for step in range(30)}])
def test_values_that_always_fail_are_dropped_alone(bad):
    stored, dropped = deliver(
        lambda call, rows: any((row.step, key) in bad for row in rows for key in row.values)
    )
    assert (stored, dropped) == ([value for value in VALUES if value not in bad], len(bad))


def test_a_page_that_a_busy_hub_did_not_give_is_asked_for_before_the_next_flush():
    class Sink:
        def write(self, rows):
            stored.extend(rows)

    def feed(status):
        return answers.pop() if answers else Page([], [], len(ROWS))

    stored, answers = [], [Page(ROWS, [], len(ROWS)), None]
    forwarder = Forwarder(CustomBackend().open(Sink(), Config()).writer, feed, 3600, "journal")
    forwarder.start()
    try:
        inside.until(lambda: forwarder.status.position, 20)
    finally:
        forwarder.stop(10)
    assert len(stored) == len(ROWS)


def test_our_rows_wait_for_the_users_keys_until_closing_has_merged_everything():
    class Sink:
        def write(self, rows):
            stored.extend(key for row in rows for key in row.values)

    def feed(status):
        asked.append(status.position)
        return Page(rows[status.position :], [], len(rows))

    stored, asked = [], []
    rows = [SeriesRow(0, 0.0, {Series(Key("rate/steps_per_second", Scope.DERIVED)): 1.0})]
    writer = CustomBackend().open(Sink(), Config()).writer
    writer.awaits_users_keys = lambda: True
    forwarder = Forwarder(writer, feed, 0.01, "journal")
    forwarder.hurry(complete=False)
    forwarder.start()
    try:
        inside.until(lambda: asked.count(1) > 2)
        rows.append(row(0, 0.0, {"loss": 1.0}))
        forwarder.hurry()
        inside.until(lambda: len(stored) == 2)
    finally:
        forwarder.stop(10)
    assert stored == ["loss", "rate/steps_per_second"]
