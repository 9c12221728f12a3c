"""The flags of each command. Those of settings come from their fields."""

import argparse
import csv
import re
from typing import Any

from meshrun.cli.parser import SWITCH, Parser
from meshrun.inference import pooling, rank_prompt
from meshrun.models.export_formats import EXPORT_FORMATS, QUANTIZATIONS
from meshrun.settings.sections import MOST_STEPS
from meshrun.tpu import flags as tpu_flags

_FOR_DATA = ("vocabulary", "input_sequence_length", "target_sequence_length", "objective")
_FOR_DOCTOR = ("cpu_devices", "coordinator_address", "num_processes", "process_id")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= MOST_STEPS):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 1 to {MOST_STEPS:,}, not {text!r}"
        )
    return int(text)


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _csv_row(text: str) -> list[str]:
    try:
        return next(csv.reader([text], strict=True, skipinitialspace=True), [])
    except csv.Error as error:
        raise argparse.ArgumentTypeError(
            f'must be a row of CSV, such as a,b,"c, or d", not {text!r}'
        ) from error


def _step(text: str) -> int | str:
    if not re.fullmatch(r"best|-?\d{1,18}", text):
        raise argparse.ArgumentTypeError(f"must be a step or 'best', not {text!r}")
    return text if text == "best" else int(text)


def add_common(parser: Parser) -> None:
    add = parser.add_argument_group("the original's flags").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    lists: dict[str, Any] = many | {"type": comma_list, "action": "extend", "metavar": "A,B"}
    add("--model_dir", metavar="DIR", help="where checkpoints, config and metrics go")
    add("--gin_file", **many, help="a gin file; t5's and meshrun's are found by name")
    add("--gin_param", **many, help="a gin binding, applied after every file")
    add("--gin_location_prefix", **lists, help="more folders to search for gin files")
    add("--module_import", **many, help="a module that registers tasks or layers")
    add("--t5_tfds_data_dir", help="where TensorFlow Datasets keeps its data")
    add("--additional_task_cache_dirs", **lists, help="more folders of cached tasks")
    add("--additional_deprecated_gin_references", **lists, help="gin names to drop")
    add("--skip_all_gin_unknowns", **SWITCH, help="skip gin names that do not exist")
    parser.add_settings("batch", "run", "devices")


def add_pretrained(parser: Parser) -> None:
    parser.add_argument(
        "--pretrained",
        metavar="MODEL",
        help="a hub name, a Hugging Face folder, or a Mesh-TF checkpoint or folder",
    )


def add_training(parser: Parser) -> None:
    add_pretrained(parser)
    parser.add_settings("training", "optimizer", "adapters", "distillation", "objective")
    parser.add_settings("validation")
    parser.add_settings("profiling", "files", "mixing", "trimming")


def add_further_metrics(parser: Parser) -> None:
    text = "further ones for validation, such as chrf, or your own as module:function"
    parser.add_argument("--metrics", type=comma_list, metavar="A,B", help=text)


def add_search(parser: Parser) -> None:
    parser.add_settings("decoding")


def add_checkpoint(parser: Parser) -> None:
    add_pretrained(parser)
    parser.add_argument(
        "--checkpoint_step", type=_step, help="-1 is the last (default: the best, if it was kept)"
    )


def _add_input(parser: Parser) -> None:
    text = "a table, or one input a line; may be repeated (default: standard input)"
    parser.add_argument("--input_file", action="append", help=text)


def add_predict(parser: Parser) -> None:
    _add_input(parser)
    _add_output(parser)
    parser.add_argument(
        "--choices",
        type=_csv_row,
        metavar="A,B",
        help="answer with the likeliest of these; quote one that has a comma, as in CSV",
    )
    parser.add_settings("predictions", "files")


def _add_output(parser: Parser) -> None:
    text = ".jsonl, .csv, or else one result a line (default: standard output)"
    parser.add_argument("--output_file", default="-", help=text)


def add_score(parser: Parser) -> None:
    text = "pairs, or inputs for --target_file; may be repeated"
    parser.add_argument("--input_file", action="append", required=True, help=text)
    _add_targets(parser, "target_files", "one target a line; may be repeated")
    _add_output(parser)
    parser.add_settings("files")


def _add_targets(parser: Parser, dest: str, text: str) -> None:
    parser.add_argument("--target_file", dest=dest, action="append", metavar="FILE", help=text)


def add_embed(parser: Parser) -> None:
    _add_input(parser)
    add = parser.add_argument
    add("--output_file", default="-", help=".npy, .parquet or .jsonl (default: standard output)")
    text = "of the states; 'none' keeps each token's (default: the model's own, or mean)"
    add("--pooling", choices=pooling.CHOICES, help=text)
    add("--normalize", **SWITCH, help="scale each vector to length 1 (default: as the model does)")
    add("--prompt", metavar="TEXT", help="put before each text (default: the model's own, if any)")
    parser.add_settings("files")


def add_rank(parser: Parser) -> None:
    add = parser.add_argument
    text = "a table with a query and a passage in each row; may be repeated"
    add("--input_file", action="append", required=True, help=text)
    add("--output_file", default="-", help=".csv, or else JSON Lines (default: standard output)")
    text = "the model's words for relevant and for not (default: true,false)"
    add("--answers", type=_csv_row, default=list(rank_prompt.ANSWERS), metavar="A,B", help=text)
    parser.add_settings("files")


def add_eval(parser: Parser) -> None:
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--eval_file", action="append", help="a file of pairs; may be repeated")
    data.add_argument("--mixture_or_task", help="a seqio task or mixture")
    text = "one target a line, for each --eval_file; several for one are its references"
    _add_targets(parser, "eval_target_file", text)
    parser.add_argument("--eval_split", help="of the task (default: validation)")
    parser.add_argument("--output_file", help="where to write the metrics as JSON")
    add = parser.add_argument_group("metrics of a file").add_argument
    add(
        "--metrics",
        type=comma_list,
        metavar="A,B",
        help="such as accuracy,per_class,module:function",
    )
    tokenizers = ("13a", "intl", "zh", "char", "none")
    add("--bleu_tokenizer", choices=tokenizers, help="one of sacrebleu's (default: by the script)")
    add("--positive_class", metavar="TEXT", help="the target that f1 is about")
    add("--save_predictions", metavar="FILE", help="write them too, as predict would")
    add("--predictions_file", metavar="FILE", help="measure these predictions, with no model")
    parser.add_settings("objective", "files")


def add_export(parser: Parser) -> None:
    parser.add_argument("--export_dir", required=True, help="a new folder")
    names = [one.name for one in EXPORT_FORMATS]
    text = f"{'; '.join(one.summary for one in EXPORT_FORMATS)} (default: {names[0]})"
    parser.add_argument("--format", choices=names, default=names[0], help=text)
    text = "of a CTranslate2 model's weights (default: float32)"
    parser.add_argument("--quantization", choices=QUANTIZATIONS, help=text)
    parser.add_settings("trimming", "files")


def add_model_api(parser: Parser) -> None:
    add = parser.add_argument_group("the original's model API").add_argument
    modes = ("train", "finetune", "eval", "predict", "score", "export_predict", "export_score")
    add("--use_model_api", **SWITCH, help="run --mode through MtfModel")
    add("--mode", choices=modes)
    add("--checkpoint_mode", choices=("latest", "all", "specific"))
    add("--checkpoint_steps", type=lambda text: list(map(int, comma_list(text))), metavar="A,B")
    for name in ("train_steps", "model_parallelism"):
        add(f"--{name}", type=_count, metavar="N")
    for name in (
        *("mixture_or_task", "pretrained_model_dir", "eval_summary_dir", "eval_split"),
        *("input_file", "output_file", "export_dir", "tpu_topology", "tpu_job_name"),
    ):
        add(f"--{name}", metavar="TEXT")
    parser.add_settings("predictions")


def add_job(parser: Parser) -> None:
    parser.add_argument("--job", metavar="JOB_DIR", help="run what `meshrun prepare` wrote")


def add_prepare(parser: Parser) -> None:
    parser.usage = "%(prog)s JOB_DIR [flags]"
    parser.add_argument("job_dir", metavar="JOB_DIR", help="where to write the job")
    _add_target(parser)


def _add_target(parser: Parser) -> None:
    parser.add_argument(
        "--target", help="such as v4-32, v5litepod-16, 8xH100 or cpu (default: this machine)"
    )


def add_plan(parser: Parser) -> None:
    _add_target(parser)
    parser.add_argument("--save_program", metavar="FILE", help="write the step for tools/replay.py")
    parser.add_argument(
        "--estimate", **SWITCH, help="do not run the TPU or GPU compiler, which takes minutes"
    )
    parser.add_argument("--json", **SWITCH, help="print the plan as JSON")


def add_report(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL_DIR [MODEL_DIR ...] [flags]"
    parser.add_argument("model_dirs", nargs="*", metavar="MODEL_DIR", help="several are compared")
    parser.add_argument("--model_dir", action="append", default=[], help="the same, as a flag")
    parser.add_argument(
        "--output_file", help="default: report.html, in the model directory if there is only one"
    )


def add_data(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] [flags]"
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="or a pattern, or a data set's folder")
    add("--eval_file", action="append", metavar="FILE", help="a validation file, to compare")
    parser.add_settings("training", "validation", only=["target_file", "eval_target_file"])
    model = parser.add_mutually_exclusive_group().add_argument
    model("--pretrained", metavar="MODEL", help="also measure all of the data in its tokens")
    model("--model_dir", metavar="DIR", help="the same, against the lengths that it trained with")
    parser.add_settings("run", "batch", "objective", only=_FOR_DATA)
    add("--examples", type=_count, default=3, metavar="N", help="how many to show (default: 3)")
    add("--inputs_only", **SWITCH, help="read the files as predict does")
    add("--json", **SWITCH, help="print the findings as JSON")
    parser.add_settings("files")


def add_vocabulary(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] [flags]"
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="plain text, or a table; or a pattern")
    text = "pieces, before the sentinels (default: 32000)"
    add("--size", type=_count, default=32_000, metavar="N", help=text)
    add("--output_file", default="spiece.model", help="default: spiece.model")
    text = "learn from this many stretches of up to 200 characters (default: 500000)"
    add("--sample", type=_count, default=500_000, metavar="N", help=text)
    add("--byte_fallback", **SWITCH, help="spell rare characters by their bytes")
    parser.add_settings("run", only=["seed"])
    parser.add_settings("files")


def add_tpu(parser: Parser) -> None:
    parser.takes_command = True
    tpu_flags.add_flags(parser)


def add_doctor(parser: Parser) -> None:
    text = "also take a tiny training step on every device, of all hosts"
    parser.add_argument("--run", **SWITCH, help=text)
    parser.add_settings("devices", only=_FOR_DOCTOR)
