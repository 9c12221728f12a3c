"""The table of commands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshrun import __version__
from meshrun.cli import flags
from meshrun.cli.parser import SWITCH, Parser


class Command(NamedTuple):
    summary: str
    module: str  # Under meshrun.commands. It has `run(flags)`.
    add_flags: Sequence[Callable[[Parser], None]]
    example: str  # These two open its --help.
    usual_flags: str = ""


USING_A_MODEL = [flags.add_job, flags.add_checkpoint, flags.add_search, flags.add_common]
_TRAINING = "pretrained train_file eval_file epochs steps batch_size learning_rate lora_rank"
_MODEL = "--pretrained google/flan-t5-small"
COMMANDS = {
    "demo": Command(
        "train a tiny model on bundled data", "demo", [flags.add_common],
        "demo --cpu_devices 4", "model_dir device cpu_devices",
    ),
    "data": Command(
        "show how files are read, before training on them", "data", [flags.add_data],
        f"data pairs.csv --eval_file valid.csv {_MODEL}",
        "pretrained eval_file input_column target_column input_template header examples",
    ),
    "vocabulary": Command(
        "learn a SentencePiece vocabulary from text", "vocabulary", [flags.add_vocabulary],
        "vocabulary corpus.txt --size 32000 --output_file spiece.model", "size output_file",
    ),
    "train": Command(
        "train or fine-tune a model", "train",
        [flags.add_job, flags.add_training, flags.add_further_metrics, flags.add_common],
        f"train {_MODEL} --train_file pairs.csv --epochs 1 --model_dir out",
        f"model_dir {_TRAINING} hold_out input_template",
    ),
    "prepare": Command(
        "write a training job that runs on jax alone, here or elsewhere", "prepare",
        [flags.add_prepare, flags.add_training, flags.add_search, flags.add_common],
        f"prepare job --target 8xH100 {_MODEL} --train_file pairs.csv --epochs 1",
        f"target {_TRAINING}",
    ),
    "plan": Command(
        "see what a training command needs, before renting devices", "plan.command",
        [flags.add_plan, flags.add_training, flags.add_common],
        f"plan --target L4 {_MODEL} --batch_size 32",
        "target pretrained gin_file batch_size input_sequence_length target_sequence_length json",
    ),
    "predict": Command(
        "predict from a table or lines of text", "predict",
        [flags.add_predict, *USING_A_MODEL],
        "predict --model_dir out --input_file in.txt --output_file out.txt",
        "model_dir pretrained input_file output_file beam_size max_decode_length",
    ),
    "score": Command(
        "score targets given inputs", "score",
        [flags.add_score, flags.add_job, flags.add_checkpoint, flags.add_common],
        "score --model_dir out --input_file pairs.csv --output_file scores.csv",
        "model_dir pretrained input_file output_file",
    ),
    "embed": Command(
        "turn texts into vectors, with the encoder of any T5", "embed",
        [flags.add_embed, flags.add_checkpoint, flags.add_common],
        "embed --pretrained sentence-transformers/sentence-t5-base --input_file in.txt "
        "--output_file out.npy",
        "model_dir pretrained input_file output_file pooling normalize",
    ),
    "rank": Command(
        "rank each query's passages, as monoT5 does", "rank",
        [flags.add_rank, flags.add_job, flags.add_checkpoint, flags.add_common],
        "rank --model_dir out --input_file candidates.csv --output_file ranked.csv",
        "model_dir pretrained input_file output_file answers",
    ),
    "eval": Command(
        "measure a model on a file or a task, or a file of predictions", "evaluate",
        [flags.add_eval, *USING_A_MODEL], "eval --model_dir out --eval_file valid.csv",
        "model_dir pretrained eval_file metrics predictions_file output_file",
    ),
    "export": Command(
        "write a SavedModel, a Hugging Face or CTranslate2 model, or a bundle", "export.command",
        [flags.add_export, *USING_A_MODEL],
        "export --model_dir out --export_dir served --format huggingface",
        "model_dir export_dir format checkpoint_step",
    ),
    "report": Command(
        "draw one run, or several, as an HTML page", "report", [flags.add_report], "report out"
    ),
    "doctor": Command(
        "check this machine's accelerators and libraries", "doctor.doctor", [flags.add_doctor],
        "doctor --run",
    ),
    "tpu": Command(
        "run a command on every worker of a TPU, from here", "", [flags.add_tpu],
        "tpu my-tpu --zone us-east5-b -- meshrun doctor --run", "zone project follow stop",
    ),
}  # fmt: skip
ORIGINAL = Command(
    "Runs T5 from gin on CPUs, GPUs and TPUs.",
    "original.modes",
    [flags.add_common, flags.add_model_api, flags.add_search, flags.add_training],
    COMMANDS["train"].example,
    "model_dir gin_file gin_param module_import",
)


def parser_for(name: str | None) -> Parser:
    """Returns a command's parser. None gives that of the original's command line."""
    command = COMMANDS[name] if name else ORIGINAL
    if name:
        parser = Parser(f"meshrun {name}", command.summary)
    else:
        listing = "\n".join(f"  {name:12}{one.summary}" for name, one in COMMANDS.items())
        parser = Parser(
            "meshrun",
            f"{command.summary}\n\ncommands:\n{listing}\n\n"
            "See `meshrun COMMAND --help`. With no command, it takes t5_mesh_transformer's flags.",
        )
        parser.add_argument("--version", action="version", version=f"meshrun {__version__}")
    parser.usage = "%(prog)s [flags]" if name else "%(prog)s [command] [flags]"
    for add in command.add_flags:
        add(parser)
    parser.add_argument(
        "--verbose", **SWITCH, help="show every detail, library logs and tracebacks"
    )
    parser.open_help_with(command.example, command.usual_flags.split())
    return parser
