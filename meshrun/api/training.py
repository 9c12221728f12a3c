"""`meshrun train` as a function."""

import argparse
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from meshrun.api import arguments
from meshrun.api.model import DataFrame, Model, for_python, load
from meshrun.checkpoints.directory import DATA_FOLDER
from meshrun.cli.commands import parser_for
from meshrun.cli.flags import comma_list
from meshrun.commands import dispatch, requests
from meshrun.data.objectives import objectives
from meshrun.data.readers import ReadOptions
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.inference.metrics import own_metrics
from meshrun.io import console, storage
from meshrun.job import job_files
from meshrun.libraries import versions
from meshrun.telemetry import metrics as logs
from meshrun.training import stop_requests

# A saved config does not have these, and the trained model needs them too.
_KEPT_FOR_LOADING = {
    *("job", "module_import", "verbose", "device", "cpu_devices", "placement", "memory_limit"),
    *("tpu", "tpu_zone", "gcp_project", "coordinator_address", "num_processes", "process_id"),
    "lora_base",
}


Data = str | os.PathLike[str] | DataFrame | Iterable[Any]
Metric = str | Callable[..., Any]


class TrainResult(NamedTuple):
    metrics: dict[str, float]  # `step`, `loss`, `loss_per_token`, and each `validation/NAME`.
    model: Model  # The checkpoint of that step: the best if the run keeps it, or else the last.


def train(
    data: Data | None = None,
    *,
    model_dir: str | os.PathLike[str],
    validation_data: Data | None = None,
    metrics: Metric | Iterable[Metric] | Mapping[str, Metric] = (),
    eval_metric: Metric | None = None,
    callbacks: Iterable[Any] = (),
    **flags: Any,
) -> TrainResult:
    """Trains, or resumes the run in `model_dir`.

    `data` and `validation_data` are each a list of (input, target) pairs, a list of dicts, a
    DataFrame or a file's path. `flags` are those of `meshrun train`, such as
    `pretrained="google/flan-t5-small"`, `epochs=3` or `learning_rate=1e-3`.

    `metrics` are further ones for validation: names, or functions of `targets` and `predictions`.
    `eval_metric`, which chooses the best checkpoint, may be such a function too. Each of the
    `callbacks` is a function of an `Event`, or has any of `on_log`, `on_validation` and `on_save`.

    Ctrl-C saves, and then raises KeyboardInterrupt.
    """
    if not (isinstance(model_dir, str | os.PathLike) and os.fspath(model_dir)):
        raise UsageError(f"meshrun.train needs a path as model_dir, not {model_dir!r}.")
    folder = storage.absolute(os.fspath(model_dir))
    parser, further = parser_for("train"), _further_metrics(metrics)
    if callable(eval_metric):
        named = [one for one in own_metrics.all_of(further) if one.function == eval_metric]
        further += named or [own_metrics.of(eval_metric)]
        eval_metric = further[-1].name
    flags["eval_metric"] = eval_metric
    if isinstance(flags.get("report_to"), list | tuple):
        flags["report_to"] = ",".join(map(str, flags["report_to"]))
    parsed = parser.parse(parser.arguments_for(flags, "meshrun.train"))
    settings = requests.settings_of(parsed)  # A bad value fails before anything is written.
    copies: dict[str, str] = {}
    for name, flag, given in (
        ("data", "train_file", data),
        ("validation_data", "eval_file", validation_data),
    ):
        if given is None:
            continue
        if flags.get(flag) is not None:
            raise UsageError(f"{name} takes the place of {flag}. Give one of the two.")
        if isinstance(given, str | os.PathLike):
            flags[flag] = given
            continue
        if objectives.chosen(settings).reads_text:
            raise UsageError(f"The objective {parsed.objective} needs a text file as {name}.")
        with for_python(bool(parsed.verbose)):
            is_taught = parsed.teacher and name == "data"
            convert = arguments.rows_for_teacher if is_taught else arguments.rows_to_save
            rows = convert(name, given, _reading_options(parsed, folder))
        text = "".join(line_output.json_line(row) + "\n" for row in rows)
        # Named by its content, so that the same call resumes and other data replaces nothing.
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        path = os.path.join(folder, DATA_FOLDER, f"{flag.removesuffix('_file')}-{digest}.jsonl")
        copies[path] = text
        flags[flag] = path
        if not parsed.job:  # Another objective would take the copy's JSON for plain text.
            flags["objective"] = "pairs"
    for path, text in copies.items():
        storage.write(path, text)
    words = parser.arguments_for({"model_dir": folder, **flags}, "meshrun.train")
    with stop_requests.raise_for_caller(), for_python(bool(parsed.verbose)):
        parsed = parser.parse(words)
        parsed.metrics, parsed.callbacks = further, _as_list(callbacks)
        dispatch.run("train", parsed)
    kept = {name: value for name, value in flags.items() if name in _KEPT_FOR_LOADING}
    model = load(folder, **kept)
    return TrainResult(_metrics_at(folder, model.step), model)


def _further_metrics(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return [own_metrics.of(one)._replace(name=str(name)) for name, one in given.items()]
    return comma_list(given) if isinstance(given, str) else _as_list(given)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [given] * (given is not None)


def _reading_options(parsed: argparse.Namespace, folder: str) -> ReadOptions:
    """Returns the reader's options, with any templates that the run inherits."""
    if parsed.job:
        return ReadOptions.of(job_files.load(parsed.job).settings)
    if not versions.can_prepare():
        return ReadOptions.of(requests.settings_of(parsed))
    from meshrun.config.resolve import resolve

    with console.muted():
        resolved = resolve(dataclasses.replace(requests.training(parsed), model_dir=folder))
    return ReadOptions.of(resolved.settings)


def _metrics_at(folder: str, step: int) -> dict[str, float]:
    found: dict[str, float] = {"step": step}
    logged = [record for record in logs.read(folder) if record["step"] <= step]
    if logged:
        found |= {name: logged[-1][name] for name in ("loss", "loss_per_token")}
    for record in logs.read(folder, logs.VALIDATION):
        if record["step"] == step:
            found |= {f"validation/{name}": value for name, value in record["metrics"].items()}
    return found
