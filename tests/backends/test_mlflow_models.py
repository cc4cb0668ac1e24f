"""MLflow 3's logged models, and a release of MLflow that we do not know."""

import pytest

import trackmerge
from tests.support import inside


def program(rank):
    import mlflow
    from sklearn.dummy import DummyRegressor

    def log_model(name, **options):
        if rank == 0:
            model = DummyRegressor().fit([[0]], [0])
            mlflow.sklearn.log_model(
                model, name=name, pip_requirements=[], serialization_format="pickle", **options
            )

    def await_step(key, step):
        tracker.flush()
        client, run = mlflow.MlflowClient(), tracker.target and tracker.target.info.run_id
        inside.until(lambda: rank or step in {each.step for each in client.get_metric_history(run, key)})

    with trackmerge.wrap(inside.open_mlflow, flush_interval=0.1, close_timeout=120) as tracker:
        tracker.log(dict.fromkeys(map(str, range(200)), 1), step=0)
        log_model("before", step=10)
        for step in (10, 20):
            tracker.log({"val_acc": step + rank}, step=step)
        log_model("just after", step=20)  # Its point is still open.
        tracker.log({"val_acc": 30 + rank}, step=30)
        await_step("ranks/val_acc/max", 30)
        log_model("long after", step=30)
        log_model("default")
    if rank == 0:
        models = mlflow.search_logged_models(output_format="list")
        inside.tell(
            "models", {model.name: {each.key: each.value for each in model.metrics} for model in models}
        )


def test_a_model_has_the_merged_values_of_its_step_and_room_to_spare(job):
    pytest.importorskip("mlflow", "3")
    job.with_mlflow().run(program, 2)
    models = job.hear("models")
    assert [models[name]["val_acc"] for name in ("before", "just after", "long after")] == [10.5, 20.5, 30.5]
    assert job.mlflow().history("val_acc") == [(10, 10.5), (20, 20.5), (30, 30.5)]
    assert {"0", "199"} <= models["default"].keys() and len(models["default"]) <= 500
    assert not any(name.startswith(("system/", "trackmerge/")) for name in models["default"])


def test_without_a_private_name_there_is_one_warning_and_all_arrives(job):
    def program(rank):
        import mlflow
        from mlflow.tracking.request_auth import registry

        del registry.fetch_auth
        with trackmerge.wrap(inside.open_mlflow) as tracker:
            tracker.log({"loss": 1}, step=0)
            mlflow.log_metric("own", 2)

    job.with_mlflow().run(program)
    (warning,) = job.warnings()
    assert "request_auth.registry.fetch_auth" in warning
    assert (job.mlflow().values("loss"), job.mlflow().values("own")) == ([1], [2])
