"""Reports a run to MLflow, as its own variables such as MLFLOW_TRACKING_URI direct."""

import os
import re
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

from meshrun.telemetry.tracking.reporter import SAMPLE_COLUMNS, Row

_TAG = "meshrun.run"
_BATCH_METRICS, _BATCH_PARAMS, _PARAM_CHARACTERS = 1000, 100, 500  # The limits of any server.
# The client would retry for minutes, and training's side starts it anew anyway.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Tracker:
    def __init__(self, run: Mapping[str, Any]) -> None:
        for variable, value in _PATIENCE.items():
            os.environ.setdefault(variable, value)
        client = self._client = mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        earlier = client.search_runs([experiment], f"tags.`{_TAG}` = '{run['id']}'")
        own = (
            earlier[0]
            if earlier
            else client.create_run(experiment, None, {_TAG: run["id"]}, run["name"])
        )
        self._id, self.latest = own.info.run_id, dict(own.data.metrics)
        self.place = (
            f"run {self._id}, in experiment {experiment}"  # The address may hold a password.
        )
        client.update_run(self._id, "RUNNING")
        self._log_settings(run["settings"], own.data.params)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "meshrun"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _log_settings(self, settings: Mapping[str, Any], before: Mapping[str, str]) -> None:
        """A parameter cannot change, so a resumed run's new value becomes a tag."""
        texts = {name: str(value)[:_PARAM_CHARACTERS] for name, value in settings.items()}
        params = [Param(name, text) for name, text in texts.items() if name not in before]
        changed = [
            RunTag(f"changed/{n}", text) for n, text in texts.items() if before.get(n, text) != text
        ]
        for start in range(0, len(texts), _BATCH_PARAMS):
            self._client.log_batch(self._id, params=params[start : start + _BATCH_PARAMS])
            self._client.log_batch(self._id, tags=changed[start : start + _BATCH_PARAMS])

    def send(self, rows: list[Row]) -> str | None:
        note, batch = None, list[Metric]()
        for row in rows:
            if row.samples and not note:
                note = self._log_samples(row)
            if len(batch) + len(row.values) > _BATCH_METRICS:  # A row arrives whole, or not at all.
                self._client.log_batch(self._id, batch)
                batch = []
            when = int(row.time * 1000)
            batch += [
                Metric(re.sub(r"[^\w/ -]", "_", n), v, when, row.step)
                for n, v in row.values.items()
            ]
        if batch:
            self._client.log_batch(self._id, batch)
        return note

    def _log_samples(self, row: Row) -> str | None:
        table = {"columns": SAMPLE_COLUMNS, "data": row.samples}
        try:
            self._client.log_dict(self._id, table, f"samples/step_{row.step:09d}.json")
        except Exception as error:  # Artifacts have a store of their own, which metrics do without.
            return f"mlflow takes no samples ({type(error).__name__}). Check its artifact store."
        return None

    def close(self, outcome: str) -> None:
        self._client.set_terminated(self._id, outcome.upper())
