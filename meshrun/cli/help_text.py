"""What opens each command's --help: an example, and the few flags that most people need."""

import argparse
import textwrap
from typing import NamedTuple


class Start(NamedTuple):
    example: str
    flags: str  # With spaces between.


_TRAINING = "pretrained train_file eval_file epochs steps batch_size learning_rate lora_rank"
_MODEL = "--pretrained google/flan-t5-small"
_TRAIN = f"train {_MODEL} --train_file pairs.csv --epochs 1 --model_dir out"
STARTS = {
    "": Start(_TRAIN, "model_dir gin_file gin_param module_import"),
    "demo": Start("demo --cpu_devices 4", "model_dir device cpu_devices"),
    "data": Start(
        f"data pairs.csv --eval_file valid.csv {_MODEL}",
        "pretrained eval_file input_column target_column input_template header examples",
    ),
    "train": Start(_TRAIN, f"model_dir {_TRAINING} hold_out input_template"),
    "prepare": Start(
        f"prepare job --target 8xH100 {_MODEL} --train_file pairs.csv --epochs 1",
        f"target {_TRAINING}",
    ),
    "plan": Start(
        f"plan --target L4 {_MODEL} --batch_size 32",
        "target pretrained gin_file batch_size input_sequence_length target_sequence_length json",
    ),
    "predict": Start(
        "predict --model_dir out --input_file in.txt --output_file out.txt",
        "model_dir pretrained input_file output_file beam_size max_decode_length",
    ),
    "score": Start(
        "score --model_dir out --input_file pairs.csv --output_file scores.csv",
        "model_dir pretrained input_file output_file",
    ),
    "eval": Start(
        "eval --model_dir out --eval_file valid.csv",
        "model_dir pretrained eval_file metrics predictions_file output_file",
    ),
    "export": Start(
        "export --model_dir out --export_dir served --format huggingface",
        "model_dir export_dir format checkpoint_step",
    ),
    "report": Start("report out", ""),
    "doctor": Start("doctor --run", ""),
    "tpu": Start(
        "tpu my-tpu --zone us-east5-b -- meshrun doctor --run", "zone project follow stop"
    ),
}


def put_first(parser: argparse.ArgumentParser, start: Start) -> None:
    """argparse has no public way to move a flag to another group."""
    example = textwrap.indent(f"meshrun {start.example}", "  ")
    parser.description = f"{parser.description}\n\nexample:\n{example}"
    usual = parser.add_argument_group("most people need")
    parser._action_groups.insert(0, parser._action_groups.pop())
    for name in start.flags.split():
        action = parser._option_string_actions[f"--{name}"]
        for group in parser._action_groups:
            if action in group._group_actions:
                group._group_actions.remove(action)
        usual._group_actions.append(action)
