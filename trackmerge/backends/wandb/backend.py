"""Recognises W&B's runs and the frameworks' loggers for it, and reopens a run from its id."""

from __future__ import annotations

import os
import sys
from typing import Any

import msgspec

from trackmerge.backends.base import UnsafeTail, is_a
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import DoctorCheck, Framework, GlobalRun, SideRuns, StockLoggers
from trackmerge.backends.view import View
from trackmerge.backends.wandb import channel, private
from trackmerge.backends.wandb.axis_writer import AxisWriter
from trackmerge.backends.wandb.companion import Companion
from trackmerge.backends.wandb.definitions import Definition, Definitions
from trackmerge.backends.wandb.handle import WandbHandle, address_of
from trackmerge.backends.wandb.ordered_writer import OrderedWriter
from trackmerge.backends.wandb.writer import WandbWriter
from trackmerge.model import keys
from trackmerge.model.config import Config, Layout
from trackmerge.model.manifest import Address, Manifest, Volume
from trackmerge.model.run_calls import Order

_CHECK_TIMEOUT = 10


class WandbBackend(SideRuns, GlobalRun, StockLoggers, DoctorCheck):
    """The hub attaches to rank 0's W&B service, so the run stays one run, offline too."""

    kind = library = "wandb"
    label = "W&B"
    makes_runs = intercepts_calls = True
    loggers = ("WandbLogger", "WandBTracker", "WandbCallback")

    def recognises(self, thing: object) -> bool:
        return is_a(thing, "wandb", "Run", "RunDisabled", "NoopRun")

    def open(self, thing: Any, config: Config) -> RunHandle | None:
        return None if thing.disabled else WandbHandle(thing, config)

    def reopen(self, address: Address, config: Config) -> RunHandle:
        return WandbHandle(private.attach(address.run, address.options["folder"]), config)

    def writer(self, address: Address, manifest: Manifest, *, live: bool) -> WandbWriter:
        if address.order:
            companion = Companion(address, manifest.started, resume=not live)
            return OrderedWriter(address, manifest.started, companion, resume=not live)
        if "kept" in address.options and (axis := address.options["axis"]) != keys.STEP_AXIS:
            # A journal of version 1, whose framework had bound every key to its axis.
            bound = Definitions(globs={"*": Definition(axis, sync=True)})
            address.options["definitions"] = msgspec.json.encode(bound).decode()
        return AxisWriter(address, manifest.started, resume=not live)

    def layout(self, address: Address, config: Config) -> Layout:
        return config.layout

    def address_of(self, thing: Any, config: Config) -> Address | None:
        if thing.disabled:
            return None
        address = address_of(thing, config)
        if thing.resumed and thing.settings.mode != "shared":  # A shared run has no counter.
            address.options["starting_step"] = str(channel.counter_of(thing))
        return address

    def beside(self, own: Any, manifest: Manifest, *, live: bool) -> Companion:
        # Alone it has a service of its own, since the user's run may be on another node.
        return Companion(own.address, manifest.started, resume=not live or own.address.layout == "beside")

    def view(self, writer: Any, *, live: bool) -> View:
        from trackmerge.backends.wandb.view import WandbView

        return WandbView(writer, live=live)

    def unsafe_tail(self, address: Address) -> UnsafeTail | None:
        if address.layout == "beside":
            return None
        # Online, the service uploads every 15 s. Offline it writes blocks of 32 KiB, which hold fewer values.
        return UnsafeTail(values=3_000) if address.options.get("offline") else UnsafeTail(seconds=30.0)

    def resume_variables(self, address: Address) -> dict[str, str]:
        return {"WANDB_RUN_ID": address.run, "WANDB_RESUME": "allow"}

    def place_for_copy(self, project: str | None, config: Config) -> Address:
        options = {"axis": keys.STEP_AXIS, "project": project or os.environ.get("WANDB_PROJECT", "")}
        options["offline"] = "1" if os.environ.get("WANDB_MODE") == "offline" else ""
        volume = Volume.of(config, has_system_metrics=True)
        return Address(self.kind, self.label, options=options, volume=volume, order=Order(has_calls=False))

    def make_run(self, address: Address, started: float) -> str:
        return os.urandom(4).hex()  # W&B creates the run when it is first opened.

    def is_configured(self) -> bool:
        return any(os.environ.get(f"WANDB_{name}") for name in ("API_KEY", "BASE_URL", "PROJECT", "MODE"))

    def check(self) -> str:
        if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
            return f"W&B is {mode}, so no server is asked"
        import wandb

        return f"W&B answers, for {wandb.Api(timeout=_CHECK_TIMEOUT).default_entity}"

    def run_under(self, logger: Any, framework: Framework) -> RunHandle | None:
        if is_a(logger, "accelerate.", "WandBTracker"):
            return self.open(logger.tracker, framework.config)
        if is_a(logger, "transformers.", "WandbCallback"):
            if not getattr(logger, "_initialized", False):
                framework.set_up()
            return _on_axis(self.current_run(), framework.config, "train/global_step")
        handle = _on_axis(logger.experiment, framework.config, private.lightning_axis(logger))
        if handle and logger.save_dir and not os.path.isdir(handle.wrapped.dir):
            # A spawned rank attaches to its launcher's run, and is not told where the files are.
            handle.address.options["folder"] = os.path.abspath(logger.save_dir)
        return handle

    def logged_name(self, logger: Any, key: str) -> str:
        return f"train/{key}" if is_a(logger, "transformers.", "WandbCallback") else key

    def current_run(self) -> Any:
        return getattr(sys.modules.get("wandb"), "run", None)


def _on_axis(run: Any, config: Config, axis: str) -> RunHandle | None:
    if run is None or run.disabled:
        return None
    return WandbHandle(run, config, axis=axis)
