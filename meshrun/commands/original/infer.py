"""The mode `infer`: predictions from a file or from tasks."""

import os

from meshrun.commands.original.launch import Launch, launched
from meshrun.data.readers import input_files
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.inference import predict
from meshrun.io import console
from meshrun.libraries.compat import mtf_utils
from meshrun.prepare.task_examples import DatasetFunction
from meshrun.settings import Request

_DECODE_FN = "infer_model.decode_fn"


def infer(request: Request) -> None:
    with launched(request, "predict") as launch:
        bindings = launch.config.bindings
        bindings.mark_read(_DECODE_FN)
        if bindings.refers_to(_DECODE_FN, mtf_utils.decode_from_dataset):
            _predict_tasks(launch)
        elif not bindings.peek(_DECODE_FN) or bindings.refers_to(
            _DECODE_FN, mtf_utils.decode_from_file
        ):
            _predict_file(launch)
        else:
            raise UsageError(
                f"{_DECODE_FN} is your own function, which needs an Estimator. "
                "Use @decode_from_file or @decode_from_dataset, or bind run.predict_fn."
            )


def _predict_file(launch: Launch) -> None:
    config = launch.config
    files = [config.values.path(f"decode_from_file.{end}_filename") for end in ("input", "output")]
    config.values.use_settings("predictions")
    config.bindings.mark_read("meshrun/encoding")
    input_files.lines_of(files[0], None)  # A wrong path fails before anything slow.
    repeats = config.values.count("decode_from_file.repeats", 1)
    trained = launch.start(launch.draft().for_decoding(all_beams=config.settings.launch.n_best > 1))
    predict.predict_lines(trained, files[0], files[1], repeats)


def _predict_tasks(launch: Launch) -> None:
    values = launch.config.values
    folder = values.path("decode_from_dataset.decode_output_dir")
    function = DatasetFunction.bound_to(launch.config, "decode_from_dataset.infer_dataset_fn")
    drafted = launch.draft(function.task)
    split = values.text("decode_from_dataset.dataset_split") or "validation"
    tasks = function.load(drafted.vocabularies, split, drafted.lengths)
    trained = launch.start(drafted.for_decoding())
    console.say(f"Decoding: {trained.model.search}")
    for step in trained.each_checkpoint():
        for task in tasks:
            task.write_inputs_and_targets(folder)
            path = os.path.join(folder, f"{task.name}_{step}_predictions")
            line_output.write_lines(path, task.predictions(trained.model))
            line_output.report_written(len(task.examples), "prediction", path)
