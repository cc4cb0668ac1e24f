"""A rule that fails costs one warning. The other rules, and the logged values, go on."""

import math

import pytest

from tests.support.simulation import Simulation
from trackmerge.diagnosis.findings import RULES
from trackmerge.model.findings import Finding


def fail(*_):
    raise ZeroDivisionError("injected")


@pytest.mark.parametrize(
    ("name", "method", "fault"),
    [
        *((name, "examine", fail) for name in RULES),
        ("lost", "__init__", fail),
        ("lost", "examine", lambda *_: [Finding("lost", 0, 0.0, None, "Lost", "\udc80")]),
    ],
)
def test_a_rule_that_fails_stops_no_other_and_costs_no_value(
    tmp_path, monkeypatch, caplog, name, method, fault
):
    make = RULES[name]

    def make_faulty(roster, config):
        setattr(rule := make(roster, config), method, fault)
        return rule

    monkeypatch.setitem(RULES, name, fault if method == "__init__" else make_faulty)
    job = Simulation(tmp_path, 2)
    for step in range(5):
        for rank in job.ranks:
            rank.log({"loss": step + rank.number, "norm": math.inf}, step)
        job.advance(1)
    assert job.close().history("loss") == [(step, step + 0.5) for step in range(5)]
    (warning,) = [message for message in caplog.messages if "has failed" in message]
    assert repr(name) in warning
    assert ("'norm' was inf at step 0" in caplog.text) == (name != "nonfinite")
