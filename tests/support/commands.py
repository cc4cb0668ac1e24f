"""Runs the `trackmerge` command in this process."""

import csv
import json

from click.testing import CliRunner

from trackmerge.cli import main

_APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}  # Before click 8.2.


def command(*arguments, code=0):
    """Gives stdout and stderr together."""
    return _invoke(arguments, code).output


def stdout(*arguments):
    return _invoke(arguments, **_APART).stdout


def summary(run, *options):
    return json.loads(stdout("summary", run, "--json", *options))


def export(run, *options):
    """A dict for each line."""
    return list(csv.DictReader(stdout("export", run, *options).splitlines(True)))


def _invoke(arguments, code=0, **options):
    result = CliRunner(**options).invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result
