"""Groups of flags, and a parser that fails with one message."""

import argparse
import csv
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from meshrun.cli import transformers_names
from meshrun.errors import UsageError
from meshrun.layout.precision import DTYPES
from meshrun.settings import sections
from meshrun.tpu import flags as tpu_flags


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, None, description, allow_abbrev=False, formatter_class=formatter)
        self.takes_command = False  # Whether the words after `--` are another program's.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags = argparse.Namespace()
        if self.takes_command:
            arguments, flags.command = tpu_flags.split_command(arguments)
        flags, unknown = self.parse_known_args(map(self._from_absl, arguments), flags)
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = transformers_names.hint(name, self._option_string_actions)
            if self.takes_command and not name.startswith("-"):
                self.error("Put -- between the flags and the command to run")
            raise UsageError(f"{self.prog} has no flag {name}.{hint} See `{self.prog} --help`.")
        self._refuse_repeats(arguments)
        return flags

    def arguments_for(self, keywords: Mapping[str, Any], function: str) -> list[str]:
        """The flags that a Python function's keywords stand for. None leaves one out."""
        actions = {action.dest: action for action in self._actions if action.dest != "help"}
        arguments = []
        for name, value in keywords.items():
            if name not in actions:
                raise unknown_keyword(function, name, actions)
            is_list = isinstance(value, list | tuple)
            if is_list and not isinstance(actions[name], argparse._AppendAction):
                raise UsageError(f"{function} takes one value as {name}, not {value!r}.")
            values = value if is_list else [value]
            arguments += [f"--{name}={one}" for one in values if one is not None]
        return arguments

    def _refuse_repeats(self, arguments: Sequence[str]) -> None:
        """argparse would keep the last in silence, and the other file would never be used."""
        names = [self._from_absl(argument).partition("=")[0] for argument in arguments]
        for name, action in self._option_string_actions.items():
            takes_one_file = name.endswith(("_file", "save_predictions")) and not isinstance(
                action, argparse._AppendAction
            )
            if takes_one_file and names.count(name) > 1:
                raise UsageError(f"{name} is repeated, and takes only one file. Give it once.")

    def _from_absl(self, argument: str) -> str:
        """The original's flags may also be written -flag and, for switches, --noflag."""
        name = re.match(r"--?(no)?(\w+)", argument)
        known = self._option_string_actions
        if name and name[1] and f"--no{name[2]}" not in known and f"--{name[2]}" in known:
            return f"--{name[2]}=false"
        return f"-{argument}" if f"-{argument.partition('=')[0]}" in known else argument


def unknown_keyword(function: str, name: str, known: Collection[str]) -> UsageError:
    return UsageError(f"{function} has no keyword {name}.{transformers_names.hint(name, known)}")


def count(text: str, most: int = sections.MOST_STEPS) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    if int(text) > most:
        raise argparse.ArgumentTypeError(f"must be at most {most:,}, not {text}")
    return int(text)


def count_up_to(most: int) -> Callable[[str], int]:
    return lambda text: count(text, most)


_TOKENS: dict[str, Any] = {"type": count_up_to(sections.MOST_TOKENS), "metavar": "N"}


def amount(text: str) -> float:
    """A rate or a temperature."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")
    if value and not 1e-30 <= value <= 1e9:  # Its products would overflow float32.
        raise argparse.ArgumentTypeError(f"must be 0 or from 1e-30 to 1e9, not {text}")
    return value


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


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


def add_switch(add: Callable[..., Any], name: str, text: str) -> None:
    add(name, type=_truth, nargs="?", const=True, metavar="BOOL", help=text)


def add_settings(parser: Parser, *groups: str) -> None:
    """The flag of each of meshrun's own settings in these groups."""
    for group in groups:
        add = parser.add_argument_group(group).add_argument
        for name, field in sections.FIELDS.items():
            rules = field.metadata
            if rules["group"] != group:
                continue
            text = rules["help"] + (f" (default: {field.default})" if field.default else "")
            if rules["type"] is bool:
                add_switch(add, f"--{name}", text)
            elif rules["type"] is tuple:
                add(f"--{name}", action="append", metavar=_placeholder(name, rules), help=text)
            else:
                kind = {"type": rules["type"], "choices": rules.get("choices")}
                add(f"--{name}", **kind, metavar=_placeholder(name, rules), help=text)


def _placeholder(name: str, rules: Mapping[str, Any]) -> str | None:
    if "choices" in rules:
        return None
    return {int: "N", float: "X"}.get(rules["type"], name.rpartition("_")[2].upper())


def settings_of(flags: argparse.Namespace) -> sections.Settings:
    """From the flags alone, for use where no config has been read."""
    given = {name: getattr(flags, name, None) for name in sections.FIELDS}
    return sections.Settings(
        **{n: sections.checked(n, v, f"--{n}") for n, v in given.items() if v is not None}
    )


def add_common(parser: Parser) -> None:
    add = parser.add_argument_group("the original's flags").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    lists: dict[str, Any] = {
        "type": comma_list,
        "action": "extend",
        "default": [],
        "metavar": "A,B",
    }
    add("--model_dir", metavar="DIR", help="where checkpoints, config and metrics go")
    add("--gin_file", **many, help="a gin file; t5's and meshrun's are found by name")
    add("--gin_param", **many, help="a gin binding, applied after every file")
    add("--gin_location_prefix", **lists, help="more folders to search for gin files")
    add("--module_import", **many, help="a module that registers tasks or layers")
    add("--t5_tfds_data_dir", help="where TensorFlow Datasets keeps its data")
    add("--additional_task_cache_dirs", **lists, help="more folders of cached tasks")
    add("--additional_deprecated_gin_references", **lists, help="gin names to drop")
    add_switch(add, "--skip_all_gin_unknowns", "skip gin names that do not exist")
    rows = count_up_to(sections.MOST_ROWS)
    add("--batch_size", type=rows, metavar="N", help="sequences in a batch, over all devices")
    _add_lengths(add)
    add_settings(parser, "run", "devices")
    parser.add_argument("--precision", choices=DTYPES, help="of activations")
    add_verbose(parser)


def _add_lengths(add: Callable[..., Any]) -> None:
    add("--input_sequence_length", **_TOKENS, help="tokens in a row of inputs")
    add("--target_sequence_length", **_TOKENS, help="tokens in a row of targets")


def add_pretrained(parser: Parser) -> None:
    parser.add_argument(
        "--pretrained",
        metavar="MODEL",
        help="a hub name, a Hugging Face folder, or a Mesh-TF checkpoint or folder",
    )


def add_training(parser: Parser) -> None:
    add_pretrained(parser)
    parser.add_argument(
        "--train_file", action="append", metavar="FILE", help="a table of examples, or a pattern"
    )
    text = "the rate, or its peak with --schedule (default with --pretrained: 0.001)"
    parser.add_argument("--learning_rate", type=amount, metavar="X", help=text)
    add_settings(parser, "training", "optimizer", "adapters", "objective", "validation")
    add_settings(parser, "profiling", "files", "mixing")


def add_checkpoint(parser: Parser) -> None:
    add_pretrained(parser)
    parser.add_argument(
        "--checkpoint_step", type=_step, help="-1 is the last (default: the best, if it was kept)"
    )


def add_search(parser: Parser) -> None:
    add = parser.add_argument_group("decoding").add_argument
    beams = count_up_to(sections.MOST_BEAMS)
    add("--beam_size", type=beams, help="beams to search with (default: 1)")
    add("--temperature", type=amount, help="above 0, sample (default: 0)")
    add("--keep_top_k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--max_decode_length", **_TOKENS, help="the most tokens in a prediction")
    add_settings(parser, "controls")


def add_predict(parser: Parser) -> None:
    text = "a table, or one input a line; may be repeated (default: standard input)"
    parser.add_argument("--input_file", action="append", help=text)
    _add_output(parser)
    parser.add_argument(
        "--choices",
        type=_csv_row,
        metavar="A,B",
        help="answer with the likeliest of these; quote one that has a comma, as in CSV",
    )
    add_settings(parser, "predictions", "files")


def _add_output(parser: Parser) -> None:
    text = ".jsonl, .csv, or else one result a line (default: standard output)"
    parser.add_argument("--output_file", default="-", help=text)


def add_score(parser: Parser) -> None:
    text = "pairs, or inputs for --target_file; may be repeated"
    parser.add_argument("--input_file", action="append", required=True, help=text)
    parser.add_argument("--target_file", action="append", help="one target a line; may be repeated")
    _add_output(parser)
    add_settings(parser, "files")


def add_eval(parser: Parser) -> None:
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--eval_file", action="append", help="a file of pairs; may be repeated")
    data.add_argument("--mixture_or_task", help="a seqio task or mixture")
    parser.add_argument("--eval_split", help="of the task (default: validation)")
    parser.add_argument("--output_file", help="where to write the metrics as JSON")
    add = parser.add_argument_group("metrics of a file").add_argument
    add("--metrics", type=comma_list, metavar="A,B", help="such as accuracy,macro_f1,per_class")
    tokenizers = ("13a", "intl", "zh", "char", "none")
    add("--bleu_tokenizer", choices=tokenizers, help="one of sacrebleu's (default: by the script)")
    add("--save_predictions", metavar="FILE", help="write them too, as predict would")
    add("--predictions_file", metavar="FILE", help="measure these predictions, with no model")
    add_settings(parser, "objective", "files")


def add_export(parser: Parser) -> None:
    parser.add_argument("--export_dir", required=True, help="a new folder")
    formats = ("saved_model", "scoring", "huggingface", "peft", "bundle")
    text = (
        "a SavedModel that predicts (default) or scores, Hugging Face's, LoRA adapters alone, "
        "or the original's"
    )
    parser.add_argument("--format", choices=formats, default=formats[0], help=text)


def add_model_api(parser: Parser) -> None:
    add = parser.add_argument_group("the original's model API").add_argument
    modes = ("train", "finetune", "eval", "predict", "score", "export_predict", "export_score")
    add_switch(add, "--use_model_api", "run --mode through MtfModel")
    add("--mode", choices=modes)
    add("--checkpoint_mode", choices=("latest", "all", "specific"))
    add("--checkpoint_steps", type=lambda text: list(map(int, comma_list(text))), metavar="A,B")
    for name in ("train_steps", "model_parallelism"):
        add(f"--{name}", type=count, metavar="N")
    for name in (
        *("mixture_or_task", "pretrained_model_dir", "eval_summary_dir", "eval_split"),
        *("input_file", "target_file", "output_file", "export_dir", "tpu_topology", "tpu_job_name"),
    ):
        add(f"--{name}", metavar="TEXT")
    add_settings(parser, "predictions")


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
    add_switch(
        parser.add_argument, "--estimate", "do not run the TPU or GPU compiler, which takes minutes"
    )
    add_switch(parser.add_argument, "--json", "print the plan as JSON")


def add_verbose(parser: Parser) -> None:
    add_switch(parser.add_argument, "--verbose", "show every detail, library logs and tracebacks")


def add_report(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL_DIR [MODEL_DIR ...] [flags]"
    parser.add_argument("model_dirs", nargs="*", metavar="MODEL_DIR", help="several are compared")
    parser.add_argument("--model_dir", action="append", default=[], help="the same, as a flag")
    parser.add_argument(
        "--output_file", help="default: report.html, in the model directory if there is only one"
    )
    add_verbose(parser)


def add_data(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] [flags]"
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="or a pattern, or a data set's folder")
    add("--eval_file", action="append", metavar="FILE", help="a validation file, to compare")
    model = parser.add_mutually_exclusive_group().add_argument
    model("--pretrained", metavar="MODEL", help="also measure all of the data in its tokens")
    model("--model_dir", metavar="DIR", help="the same, against the lengths that it trained with")
    add("--vocabulary", help=sections.FIELDS["vocabulary"].metadata["help"])
    _add_lengths(add)
    add("--examples", type=count, default=3, metavar="N", help="how many to show (default: 3)")
    add_switch(add, "--inputs_only", "read the files as predict does")
    objective = sections.FIELDS["objective"].metadata
    add("--objective", choices=objective["choices"], help=objective["help"])
    add_switch(add, "--json", "print the findings as JSON")
    add_settings(parser, "files")
    add_verbose(parser)


def add_tpu(parser: Parser) -> None:
    parser.takes_command = True
    tpu_flags.add_flags(parser)
    add_verbose(parser)


def add_doctor(parser: Parser) -> None:
    parser.add_argument(
        "--cpu_devices", type=count, metavar="N", help="check N CPU devices instead"
    )
    text = "also take a tiny training step on every device, of all hosts"
    add_switch(parser.add_argument, "--run", text)
    add = parser.add_argument_group("several hosts").add_argument
    for name in ("coordinator_address", "num_processes", "process_id"):
        rules = sections.FIELDS[name].metadata
        add(f"--{name}", type=rules["type"], help=rules["help"])
    add_verbose(parser)
