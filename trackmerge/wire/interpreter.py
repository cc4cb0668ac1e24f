"""Starts a Python process of ours that imports what this one would, and none of the user's own files."""

from __future__ import annotations

import contextlib
import glob
import os
import sys

STARTED_IN = "_TRACKMERGE_STARTED_IN"  # The variable with the working folder of `trackmerge run`.
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The path has another order than here, so it may lead to another copy of trackmerge. This one is loaded by place.
_PROGRAM = (
    "import sys; sys.path[:] = {path!a}; import importlib.machinery as m, importlib.util as u; "
    "spec = m.PathFinder.find_spec('trackmerge', [{parent!a}]); "
    "sys.modules['trackmerge'] = package = u.module_from_spec(spec); spec.loader.exec_module(package); "
    "from {module} import main; main()"
)


def python_command(module: str) -> list[str]:
    """Runs a module's `main`, whatever the script's folder and the working folder hold."""
    return [sys.executable, "-c", _PROGRAM.format(path=_import_path(), parent=_PACKAGE_PARENT, module=module)]


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _import_path() -> list[str]:
    """The standard library comes first and the user's folders last, so that a `resource.py` there hides nothing."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    users = {os.path.dirname(path) for path in _resolved([script]) if script} | {*_resolved([""])}
    library = os.path.dirname(os.path.realpath(os.__file__))

    def place(folder: str) -> int:
        if folder == library or os.path.basename(folder) == "lib-dynload":
            return 0
        # A folder into which packages were installed keeps its place, even with the script in it.
        return 2 if folder in users and not glob.glob(os.path.join(glob.escape(folder), "*.dist-info")) else 1

    return sorted(_resolved([entry for entry in sys.path if isinstance(entry, str)]), key=place)


def _resolved(paths: list[str]) -> list[str]:
    """Leaves out those that are relative to a deleted working folder."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            found.append(os.path.realpath(path))
    return found
