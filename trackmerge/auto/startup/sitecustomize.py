"""Run at the start of every Python below `trackmerge run`, which puts this folder on PYTHONPATH.

Most of those are no ranks. So it only watches for a few imports, and wraps a few of their functions. trackmerge
itself is loaded when one of them is called. This file must load in any Python 3, with or without trackmerge.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAID = "_TRACKMERGE_MISSING_IN"
_FILES_KEPT = 16
_STAGES = ("fit", "validate", "test", "predict")
# For each module: the name to wrap, when we act, and the function in attach.py. That gets the object or the result
# "before" or "after" the call, or else its "arguments" after it.
_WATCHED = {
    "torch": [],
    "torch.serialization": [("load", "arguments", "file_loaded")],
    "torch.distributed.distributed_c10d": [
        ("init_process_group", "before", "group_wanted"),
        ("init_process_group", "after", "group_made"),
    ],
    "torch.optim.optimizer": [("Optimizer.__init__", "after", "optimizer_made")],
    "lightning.pytorch.trainer.trainer": [("Trainer." + name, "before", "lightning") for name in _STAGES],
    "pytorch_lightning.trainer.trainer": [("Trainer." + name, "before", "lightning") for name in _STAGES],
    "lightning.fabric.fabric": [("Fabric.__init__", "after", "fabric")],
    "lightning_fabric.fabric": [("Fabric.__init__", "after", "fabric")],
    "transformers.trainer": [
        ("Trainer.__init__", "before", "trainer_made"),
        ("Trainer.train", "before", "trainer"),
    ],
    "accelerate.accelerator": [
        ("Accelerator." + name, "before", "accelerator") for name in ("prepare", "prepare_model", "log")
    ],
    "wandb.sdk.wandb_init": [("init", "after", "run_opened")],
    "wandb.sdk.wandb_run": [("Run.log", "arguments", "wandb_logged")],
    "mlflow.tracking.client": [
        ("MlflowClient.log_metric", "arguments", "mlflow_logged"),
        ("MlflowClient.log_batch", "arguments", "mlflow_batch_logged"),
    ],
    "ray.train.data_parallel_trainer": [("DataParallelTrainer.__init__", "after", "ray_trainer_made")],
    "ray.train.v2.api.data_parallel_trainer": [("DataParallelTrainer.__init__", "after", "ray_trainer_made")],
    "mlflow.tracking.fluent": [("start_run", "after", "run_opened")],
}


class TrackmergeWatcher:
    """Finds no module itself. It lets the other finders do that, and acts once the module has run."""

    def __init__(self) -> None:
        self._loaded = []  # type: list[Any]
        self._finding = set()  # type: set[str]
        self._attach = None  # type: Any
        self._off = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _WATCHED or name in self._finding or self._off:
            return None
        self._finding.add(name)
        try:
            finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)  # type: Any
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)
        return spec

    def loaded(self, module: "Any") -> None:
        try:
            if module.__name__ == "torch":
                self._check_installation()
            for path, when, event in _WATCHED[module.__name__]:
                owner, _, name = path.rpartition(".")
                holder = getattr(module, owner) if owner else module
                setattr(holder, name, self._wrapped(getattr(holder, name), name, when, event, bool(owner)))
        except Exception as error:
            self._give_up(error)

    def _wrapped(self, function: "Any", name: str, when: str, event: str, is_method: bool) -> "Any":
        import functools

        @functools.wraps(function)
        def watched(*args: "Any", **kwargs: "Any") -> "Any":
            if when == "before" and not is_method:
                self._tell(event, None)
            elif when == "before":
                had = name in vars(args[0])
                self._tell(event, args[0])
                if not had and name in vars(args[0]):  # An adapter has just replaced this very method.
                    return getattr(args[0], name)(*args[1:], **kwargs)
            result = function(*args, **kwargs)
            if when == "after":
                self._tell(event, args[0] if is_method else result)
            elif when == "arguments":
                self._tell(event, (args, kwargs))
            return result

        return watched

    def _tell(self, event: str, subject: "Any") -> None:
        if event == "file_loaded":  # A program that only loads a file is no rank.
            file = subject[0][0] if subject[0] else subject[1].get("f")
            path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
            if path is not None:
                self._loaded[:] = [*self._loaded[-_FILES_KEPT:], path]
        elif not (self._off or (self._attach is None and _is_ours())):
            try:
                if self._attach is None:
                    from trackmerge.auto.attach import Attacher

                    self._attach = Attacher(self._loaded, self._give_up)
                getattr(self._attach, event)(subject)
            except Exception as error:
                self._give_up(error)

    def _check_installation(self) -> None:
        import importlib.util

        if importlib.util.find_spec("trackmerge") is None:
            self._off = True
            if os.environ.get(_SAID) != sys.executable:  # A launcher says it for all its ranks.
                os.environ[_SAID] = sys.executable
                _say(
                    sys.executable
                    + " lacks trackmerge, so its ranks are not tracked. Install trackmerge there."
                )

    def _give_up(self, error: Exception) -> None:
        if not self._off:
            self._off = True
            reason = " ".join(str(error).replace("trackmerge: ", "").split())[:300]
            _say(
                "cannot follow this process ("
                + type(error).__name__
                + ": "
                + reason
                + "). It runs on as usual."
            )


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", watcher: TrackmergeWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        if module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.loaded(module)


def _is_ours() -> bool:
    """Our hub and our commands open runs and log too."""
    return "trackmerge.hub.process" in sys.modules or "trackmerge.cli" in sys.modules


def _say(text: str) -> None:
    try:  # noqa: SIM105  contextlib takes milliseconds to load.
        sys.stderr.write("trackmerge: " + text + "\n")
    except (AttributeError, OSError, ValueError):
        pass


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if not any(type(finder).__name__ == "TrackmergeWatcher" for finder in sys.meta_path):
    sys.meta_path.insert(0, TrackmergeWatcher())
_run_the_shadowed_one()
