"""The `meshrun` command."""

import argparse
import dataclasses
import importlib
import sys
import traceback
from collections.abc import Callable, Sequence

from meshrun import __version__
from meshrun.cli import flags, quiet
from meshrun.errors import MeshrunError, UsageError, suggest


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    add_flags: Sequence[Callable[[flags.Parser], None]]
    action: str  # A function of meshrun.cli.actions, which is slow to import.


_DECODING = [flags.add_checkpoint, flags.add_search, flags.add_common]
COMMANDS = {
    "demo": Command("train a tiny model on bundled data", [flags.add_common], "demo"),
    "train": Command("train or fine-tune a model", [flags.add_training, flags.add_common], "train"),
    "predict": Command("predict from lines of text", [flags.add_predict, *_DECODING], "predict"),
    "score": Command(
        "score targets given inputs",
        [flags.add_score, flags.add_checkpoint, flags.add_common],
        "score",
    ),
    "eval": Command(
        "measure a model on a file or a task", [flags.add_eval, *_DECODING], "evaluate"
    ),
    "export": Command(
        "write a SavedModel or a Hugging Face folder", [flags.add_export, *_DECODING], "export"
    ),
}
_ORIGINAL = Command(
    "", [flags.add_common, flags.add_model_api, flags.add_search, flags.add_training], "original"
)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    verbose = False
    try:
        command, parsed = _parse(arguments or ["--help"])
        verbose = bool(parsed.verbose)
        quiet.load_libraries(verbose)
        getattr(importlib.import_module("meshrun.cli.actions"), command.action)(parsed, arguments)
    except MeshrunError as error:
        if verbose:
            traceback.print_exc()
        print(f"meshrun: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("meshrun: interrupted", file=sys.stderr)
        return 130
    return 0


def parser_for(name: str | None) -> flags.Parser:
    if name:
        parser = flags.Parser(f"meshrun {name}", COMMANDS[name].summary)
    else:
        listing = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
        parser = flags.Parser(
            "meshrun",
            f"Runs T5 from gin on CPUs, GPUs and TPUs.\n\ncommands:\n{listing}\n\n"
            "With no command, meshrun takes the flags of t5_mesh_transformer.",
        )
        parser.add_argument("--version", action="version", version=f"meshrun {__version__}")
    parser.usage = "%(prog)s [flags]" if name else "%(prog)s [command] [flags]"
    for add in COMMANDS.get(name or "", _ORIGINAL).add_flags:
        add(parser)
    return parser


def _parse(arguments: list[str]) -> tuple[Command, argparse.Namespace]:
    name = arguments[0]
    if name.startswith("-"):
        return _ORIGINAL, parser_for(None).parse(arguments)
    if name not in COMMANDS:
        raise UsageError(
            f"There is no command {name!r}.{suggest(name, COMMANDS)} See `meshrun --help`."
        )
    return COMMANDS[name], parser_for(name).parse(arguments[1:])
