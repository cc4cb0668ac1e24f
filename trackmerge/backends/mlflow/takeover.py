"""Makes one run of the one that MLflow has started by itself and the one that the user's callable opens.

In a process that is no rank yet, the callable waits for the first log. A `mlflow.log_param` before that finds
no run, and starts one.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

from trackmerge.backends.mlflow.private import active_runs

logger = logging.getLogger(__name__)

_VARIABLE = "MLFLOW_RUN_ID"  # `start_run` resumes this run, and removes the variable.


def take_over(run: Any, maker: Callable[[], Any]) -> Any:
    """A callable that can live with the active run, as one that nests in it can, is left to do so."""
    import mlflow

    store = mlflow.get_tracking_uri()  # The callable may change it.
    try:
        return maker()
    except Exception as error:
        if f"{run.info.run_id} is already active" not in str(error) or active_runs() != [run]:
            raise
    client = mlflow.MlflowClient(store)
    active_runs().pop()
    os.environ[_VARIABLE] = run.info.run_id
    try:
        made = maker()
    except mlflow.MlflowException:
        if _VARIABLE in os.environ or mlflow.active_run():
            raise
        made = maker()  # It has chosen another experiment or store, where that run cannot go on.
    finally:
        os.environ.pop(_VARIABLE, None)
    if (opened := mlflow.active_run()) is not None and opened.info.run_id != run.info.run_id:
        _carry_over(client, run.info.run_id)
        logger.warning(
            "trackmerge: MLflow started run %s by itself before your callable opened another. Its parameters and "
            "tags are copied, but any metrics and files stay there. Read tracker.target before your own calls.",
            run.info.run_id,
        )
    return made


def _carry_over(client: Any, run_id: str) -> None:
    import mlflow

    data = client.get_run(run_id).data
    mlflow.log_params(data.params)
    mlflow.set_tags({name: value for name, value in data.tags.items() if not name.startswith("mlflow.")})
    client.set_terminated(run_id)
