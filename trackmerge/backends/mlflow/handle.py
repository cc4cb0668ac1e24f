"""The user's MLflow run in rank 0."""

from __future__ import annotations

from typing import Any

from trackmerge.backends.handle import Ending, RunHandle
from trackmerge.backends.mlflow import credentials, private
from trackmerge.backends.mlflow.limits import limits_of
from trackmerge.backends.mlflow.names import legal_name
from trackmerge.backends.mlflow.private import active_runs
from trackmerge.backends.mlflow.writer import STATUS, MlflowWriter
from trackmerge.backends.writer import Writer
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address, Volume


class MlflowHandle(RunHandle):
    """Text and images become artifacts of the run."""

    def __init__(self, wrapped: Any, address: Address, config: Config) -> None:
        super().__init__(wrapped, address)
        private.check()
        self._direct = MlflowWriter(address, config.sample_interval or 1.0)

        uri = address.options["uri"]
        address.volume = Volume.of(config, limits_of(uri).our_points)
        is_local = uri.startswith(("/", "file:", "sqlite:"))
        self._credentials = None if is_local else credentials.Source(uri)

    def credentials(self, *, fresh: bool = False) -> dict[str, str]:
        return self._credentials.current(fresh=fresh) if self._credentials else {}

    def takes(self, value: object) -> bool:
        return isinstance(value, str) or type(value).__module__.startswith(
            ("PIL.", "mlflow.tracking.multimedia")
        )

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        name = legal_name(key)
        if isinstance(value, str):
            self._direct.client.log_text(self.address.run, value, f"text/{name}/step_{step or 0}.txt")
        else:
            self._direct.client.log_image(self.address.run, value, key=name, step=step or 0, synchronous=True)

    def local_writer(self) -> Writer:
        return self._direct

    def release(self, ending: Ending) -> None:
        import mlflow

        active = mlflow.active_run()
        is_active = active is not None and active.info.run_id == self.address.run
        if not self.address.owned:
            return
        if ending.reachable and is_active:
            mlflow.end_run(STATUS[ending.outcome])
        elif ending.reachable:
            self._direct.end(ending.outcome)
        elif is_active and active_runs():
            active_runs().pop()  # Otherwise MLflow's exit hook would spend minutes trying to end the run.
