"""These names are permanent. A change here that removes or alters one breaks users' programs."""

import inspect

import click

import trackmerge
from tests.support.simulation import Simulation
from trackmerge import cli
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.probes import stat


def shape(function):
    """The signature without its annotations."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty) for parameter in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))


def test_names():
    assert trackmerge.__all__ == ["Row", "Settings", "Sink", "Tracker", "gather", "reduce", "wrap"]
    members = {name for name in dir(trackmerge.Tracker) if not name.startswith("_")}
    assert members == {"close", "describe", "flush", "instrument", "log", "target", "timed"}
    attributes = vars(trackmerge.Tracker(None, Config()))
    assert {name for name in attributes if not name.startswith("_")} <= members
    assert trackmerge.Row.__struct_fields__ == ("step", "time", "values")


def test_signatures():
    tracker = trackmerge.Tracker
    assert shape(trackmerge.wrap) == "(target=None, **settings)"
    assert shape(trackmerge.gather) == "(data, *, ids=None, group=None, timeout=600)"
    assert shape(trackmerge.reduce) == "(value, op='mean', *, weight=1.0, group=None, timeout=600)"
    assert shape(tracker.log) == "(self, metrics, step=None, *, weight=1.0, reduce='mean')"
    assert shape(tracker.timed) == "(self, name, *, kind=None)"
    assert shape(tracker.describe) == "(self, *, stage=None, flops_per_step=None, peak_flops=None)"
    assert shape(tracker.instrument) == "(self, model, optimizer=None)"
    assert shape(tracker.flush) == shape(tracker.close) == "(self)"
    assert shape(trackmerge.Sink.write) == "(self, rows, /)"


def test_settings_and_their_defaults():
    assert trackmerge.Settings().model_dump(mode="json") == {
        "flush_interval": 5,
        "sample_interval": 1,
        "every_n_steps": 1,
        "per_rank": ["*"],
        "max_rank_series": 64,
        "max_values_per_minute": 30_000,
        "stall_timeout": 120,
        "close_timeout": 30,
        "dir": ".trackmerge",
        "disabled": False,
        "hub_host": None,
        "hub_port": None,
        "max_buffered_values": 4_000_000,
        "max_journal_size": 10 * 2**30,
        "instrument": True,
        "extra_stats": [],
        "layout": "keys",
        "disabled_checks": [],
        "notify": [],
        "on_finding": "",
        "exit_on_stall": None,
    }


def test_commands_and_flags():
    context = click.Context(cli.main)
    commands = {name: cli.main.get_command(context, name) for name in cli.main.list_commands(context)}
    assert {
        name: " ".join(flag for p in command.params for flag in p.opts) for name, command in commands.items()
    } == {
        "demo": "",
        "doctor": "--gpu --notify",
        "export": "folder -o --output -k --key -r --rank",
        "list": "folder",
        "report": "folder -o --output",
        "run": "--dir --sample-interval --flush-interval --every-n-steps --per-rank --stall-timeout --layout "
        "--disabled-checks command",
        "serve": "folder --port",
        "summary": "folder --against --last --json",
        "sync": "folder --to --project",
        "top": "folder --once -n --interval",
        "view": "folder --entity --project",
    }


def test_key_names(tmp_path):
    job = Simulation(tmp_path, 2)
    for step in range(2):
        job.now += 1
        for rank in job.ranks:
            rank.log({"tokens": 1}, step, reduce="sum")
            rank.sample({stat("gpu/x", adds_up=True): 1, stat("host/y"): 1})
    extremes = ["min", "max", "min_rank", "max_rank"]
    curves = ["tokens", "rate/tokens_per_second", "rate/steps_per_second"]
    assert job.close().keys == {
        *curves,
        *(f"ranks/{curve}/{end}" for curve in curves for end in [*extremes, "count", "rank_0", "rank_1"]),
        *(f"gpu/x/{end}" for end in [*extremes, "mean", "sum", "rank_0", "rank_1"]),
        *(f"host/y/{end}" for end in [*extremes, "mean", "node_0"]),
    }
    assert (keys.STEP_AXIS, keys.SECONDS_AXIS) == ("trackmerge/step", "trackmerge/seconds")
    assert keys.phase("forward") == "time/forward_ms"
    assert keys.MFU_KEY.name == "rate/mfu_percent"
    blamed = [f"health/{name}_rank" for name in ("straggler", "stalled", "lost", "failed", "diverged")]
    assert [*keys.HEALTH.values(), keys.DROPPED_VALUES] == [*blamed, "health/dropped_values"]
    assert keys.BACKWARD_LOSS == "backward_loss"
