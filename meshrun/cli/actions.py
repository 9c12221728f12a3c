"""What each command does with its flags.

Each imports only what it needs, and as late as it can: the libraries take seconds to load, and
where only jobs are run, gin and TensorFlow are not installed.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import shlex
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from meshrun.checkpoints.directory import JOB_FOLDER
from meshrun.cli import eval_flags
from meshrun.cli.flags import settings_of
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.data.writers import line_output, overwriting
from meshrun.data.writers.line_output import STANDARD_OUTPUT
from meshrun.errors import UsageError
from meshrun.inference import choices
from meshrun.io import console, storage
from meshrun.job import job_files
from meshrun.launch import from_job
from meshrun.launch.reopening_builder import ReopeningBuilder
from meshrun.layout import specs
from meshrun.libraries import jax_support, quiet, versions
from meshrun.settings.sections import SEARCH_FIELDS

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel

Flags = argparse.Namespace
Command = Sequence[str]
_WITHOUT_A_MODEL = ("data", "report", "doctor")
_WITHOUT_TENSORFLOW = (*_WITHOUT_A_MODEL, "predict", "score", "evaluate")
_DECODING_FLAGS = (*SEARCH_FIELDS, "n_best", "num_samples")
_OUTPUT_FLAGS = ("output_file", "save_predictions", "save_program")
_FLAGS_OF_MODELS = ("model_dir", "pretrained", "lora_base", "vocabulary", "job")


def act(action: str, flags: Flags, command: Command) -> None:
    is_job = getattr(flags, "job", None)
    if not (is_job or action in _WITHOUT_TENSORFLOW or versions.can_prepare()):
        raise UsageError(
            "This needs TensorFlow, Mesh-TF, t5 and gin. Install all of meshrun (in its folder: "
            f"{jax_support.full_install_command()}), or run `meshrun prepare` elsewhere and "
            "`meshrun train --job` here."
        )
    if action not in ("original", "report"):  # These two choose their files' endings.
        _check_outputs(_given(flags))
    wants_estimator = versions.has_estimator() or getattr(flags, "engine", None) == "estimator"
    if wants_estimator and action not in _WITHOUT_A_MODEL:
        _with_estimator(action, flags, command)  # That environment's jax cannot run the rest.
    else:
        globals()[action](flags, command)


def _check_outputs(given: dict[str, Any]) -> None:
    """No output may replace a file of a model, or one that describes it or trains it."""

    def paths(*names: str) -> list[str]:
        values = (given.get(name, []) for name in names)
        return [path for one in values for path in ([one] if isinstance(one, str) else one)]

    described = filter(storage.is_file, paths("gin_file", "vocabulary"))
    read = [*described, *paths("train_file", "eval_file")]
    for output in set(paths(*_OUTPUT_FLAGS)) - {STANDARD_OUTPUT, ""}:
        overwriting.protect_models(output, filter(storage.is_local, paths(*_FLAGS_OF_MODELS)))
        line_output.check_destination(output, read)


def original(flags: Flags, command: Command) -> None:
    from meshrun.cli import shorthand
    from meshrun.commands.original import dispatch, model_api

    model_api.report_unread(flags)
    if flags.use_model_api:
        _with_tensorflow("meshrun.mtf_model")
        model_api.run(flags, shorthand.training_request(flags, command))
        return
    request = shorthand.original_request(flags, command)
    dispatch.run_mode(dispatch.configured_mode(request), request)


def train(flags: Flags, command: Command) -> None:
    if flags.job:
        from_job.train(flags.job, _given(flags), command)
        return
    from meshrun.cli import shorthand
    from meshrun.launch import ordinary

    ordinary.train(shorthand.training_request(flags, command))


def prepare(flags: Flags, command: Command) -> None:
    from meshrun.cli import shorthand
    from meshrun.commands import prepare

    prepare.prepare(shorthand.training_request(flags, command), flags.job_dir, flags.target)


def plan(flags: Flags, command: Command) -> None:
    from meshrun.cli import shorthand
    from meshrun.launch import early_checks

    request = dataclasses.replace(shorthand.training_request(flags, command), needs_weights=False)
    target = specs.parse_target(flags.target) if flags.target else None
    early_checks.check(request)
    with quiet.importing():
        from meshrun.commands.plan import plan_report, planning

    with console.stdout_reserved(bool(flags.json)):
        planned = planning.plan(request, target, bool(flags.estimate), bool(flags.save_program))
        facts = planning.facts(planned)
        plan_report.show(planned.job, facts)
        if flags.save_program:
            planning.save_program(planned, flags.save_program)
    if flags.json:
        print(json.dumps(facts, indent=2))
    if not facts["fits"]:
        raise UsageError(f"The job does not fit on {facts['target']}. {facts['advice']}")


def predict(flags: Flags, command: Command) -> None:
    files = flags.input_file or [STANDARD_INPUT]
    if STANDARD_INPUT in files and sys.stdin.isatty():
        raise UsageError("There is nothing to predict from. Give --input_file, or pipe lines in.")
    if flags.choices is not None:
        decoding = [name for name in _given(flags) if name in _DECODING_FLAGS]
        flags.choices = choices.checked(flags.choices, decoding)
    with _trained_model("predict", flags, command, files, False) as trained:
        from meshrun.inference.predict import predict_file

        predict_file(trained, files, flags.output_file, flags.choices)


def score(flags: Flags, command: Command) -> None:
    files = [*flags.input_file, *(flags.target_file or ())]
    with _trained_model("score", flags, command, files, not flags.target_file) as trained:
        from meshrun.inference.score import score_file

        score_file(trained, flags.input_file, flags.target_file or (), flags.output_file)


def evaluate(flags: Flags, command: Command) -> None:
    eval_flags.check(_given(flags))
    if flags.predictions_file:
        from meshrun.inference.metrics.given_predictions import evaluate_predictions

        reading = settings_of(flags)
        selection = eval_flags.selection_without_model(flags)
        with console.stdout_reserved(flags.output_file == STANDARD_OUTPUT):
            files = (flags.predictions_file, flags.eval_file[0])
            records = [evaluate_predictions(*files, reading, selection)]
    elif flags.eval_file:
        asked = eval_flags.selection(flags)
        with _trained_model("eval", flags, command, flags.eval_file, True) as trained:
            from meshrun.inference.evaluate import evaluate_files

            records = evaluate_files(trained, flags.eval_file, asked, flags.save_predictions)
    elif flags.job or not versions.can_prepare():
        raise UsageError(
            "A task needs all of meshrun, and no --job. Use --eval_file, or install it."
        )
    else:
        from meshrun.cli import shorthand
        from meshrun.commands.original import dispatch

        with console.stdout_reserved(flags.output_file == STANDARD_OUTPUT):
            request = shorthand.inference_request(flags, command, "eval")
            records = dispatch.run_mode("eval", request)
    if flags.output_file:
        line_output.write_lines(flags.output_file, map(line_output.json_line, records))


def export(flags: Flags, command: Command) -> None:
    from meshrun.cli import shorthand
    from meshrun.launch import early_checks

    request = shorthand.inference_request(flags, command, "export")
    early_checks.check(request)
    _with_tensorflow("meshrun.commands.export").export(request, flags.export_dir, flags.format)


def data(flags: Flags, command: Command) -> None:
    from meshrun.commands import data

    data.show(flags)


def report(flags: Flags, command: Command) -> None:
    from meshrun.report import page

    page.write([*flags.model_dirs, *flags.model_dir], flags.output_file)


def doctor(flags: Flags, command: Command) -> None:
    from meshrun.commands.doctor.doctor import examine

    examine(
        settings_of(flags), bool(flags.run), lambda: _with_tensorflow("meshrun.libraries.compat")
    )


def demo(flags: Flags, command: Command) -> None:
    from meshrun import demo as demo_data
    from meshrun.cli import shorthand
    from meshrun.config.gin_files import MESHRUN_GIN
    from meshrun.launch import ordinary

    request = shorthand.request_from(flags, command)
    folder = flags.model_dir or "demo_model"
    files = [str(MESHRUN_GIN / "demo.gin"), *request.gin_files]
    request = dataclasses.replace(request, model_dir=folder, gin_files=files)
    ordinary.train(request)
    console.say("\nNow predicting, on dates that it has not seen.")
    request = dataclasses.replace(
        request, mode="predict", gin_files=[], gin_params=[], use_saved_config=True
    )
    with ordinary.trained_model(request) as trained:
        inputs, targets = zip(*demo_data.held_out_pairs()[:8], strict=True)
        for _ in trained.each_checkpoint():
            predictions = [texts[0] for texts in trained.model.predict(inputs)]
            console.say("")
            console.table(
                zip(inputs, predictions, targets, strict=True), ["input", "prediction", "answer"]
            )
    console.say(f"\nTo see the run as a web page: meshrun report {shlex.quote(folder)}")


@contextlib.contextmanager
def _trained_model(
    mode: str, flags: Flags, command: Command, files: Sequence[str], reads_pairs: bool
) -> Any:
    if flags.output_file:
        line_output.check_destination(flags.output_file, files)
    with (
        console.stdout_reserved(flags.output_file == STANDARD_OUTPUT),
        open_model(mode, flags, command, files, reads_pairs) as trained,
    ):
        yield trained


def open_model(
    mode: str,
    flags: Flags,
    command: Command,
    files: Sequence[str] = (),
    reads_pairs: bool = False,
    outlives_launch: bool = False,
) -> contextlib.AbstractContextManager["TrainedModel"]:
    builder = ReopeningBuilder() if outlives_launch else None
    if flags.job or not versions.can_prepare():
        folder = flags.job or _job_in(flags.model_dir)
        given = _given(flags)
        return from_job.trained_model(folder, mode, given, command, files, reads_pairs, builder)
    from meshrun.cli import shorthand
    from meshrun.launch import ordinary

    request = shorthand.inference_request(flags, command, mode, files)
    return ordinary.trained_model(request, reads_pairs, builder)


def _job_in(model_dir: str | None) -> str:
    folder = os.path.join(model_dir or "", JOB_FOLDER)
    if not (model_dir and storage.is_file(os.path.join(folder, job_files.MANIFEST))):
        raise UsageError(
            "Without TensorFlow, this needs a job: give the --model_dir of a run that used one, or "
            "--job. `meshrun prepare` makes one where all of meshrun is installed."
        )
    return folder


def _with_estimator(action: str, flags: Flags, command: Command) -> None:
    from meshrun.cli import shorthand
    from meshrun.commands.original import dispatch, model_api

    is_plain = not (getattr(flags, "use_model_api", False) or getattr(flags, "job", None))
    if action not in ("train", "original") or not is_plain:
        raise UsageError("The estimator engine runs `meshrun train` and run.mode only. Use those.")
    request, mode = shorthand.training_request(flags, command), "train"
    if action == "original":
        model_api.report_unread(flags)
        request = shorthand.original_request(flags, command)
        mode = dispatch.configured_mode(request)
    _with_tensorflow("meshrun.commands.estimator.engine").run(request, mode)


def _with_tensorflow(module: str) -> ModuleType:
    with quiet.importing():
        return importlib.import_module(module)


def _given(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None and value != []}
