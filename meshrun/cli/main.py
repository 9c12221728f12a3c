"""The `meshrun` command."""

import argparse
import dataclasses
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from meshrun import __version__
from meshrun.cli import flags, help_text, huge_pages
from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, StoppedError, UsageError, suggest, summarize
from meshrun.io import console, streams
from meshrun.libraries import quiet


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    add_flags: Sequence[Callable[[flags.Parser], None]]
    action: str  # A function of meshrun.cli.actions, or "tpu".


_DECODING = [flags.add_checkpoint, flags.add_search, flags.add_common]
COMMANDS = {
    "demo": Command("train a tiny model on bundled data", [flags.add_common], "demo"),
    "data": Command("show how files are read, before training on them", [flags.add_data], "data"),
    "train": Command(
        "train or fine-tune a model", [flags.add_job, flags.add_training, flags.add_common], "train"
    ),
    "prepare": Command(
        "write a training job that runs on jax alone, here or elsewhere",
        [flags.add_prepare, flags.add_training, flags.add_search, flags.add_common],
        "prepare",
    ),
    "plan": Command(
        "see what a training command needs, before renting devices",
        [flags.add_plan, flags.add_training, flags.add_common],
        "plan",
    ),
    "predict": Command(
        "predict from a table or lines of text",
        [flags.add_predict, flags.add_job, *_DECODING],
        "predict",
    ),
    "score": Command(
        "score targets given inputs",
        [flags.add_score, flags.add_job, flags.add_checkpoint, flags.add_common],
        "score",
    ),
    "eval": Command(
        "measure a model on a file or a task, or a file of predictions",
        [flags.add_eval, flags.add_job, *_DECODING],
        "evaluate",
    ),
    "export": Command(
        "write a SavedModel, a Hugging Face folder or a bundle",
        [flags.add_export, *_DECODING],
        "export",
    ),
    "report": Command("draw one run, or several, as an HTML page", [flags.add_report], "report"),
    "doctor": Command(
        "check this machine's accelerators and libraries", [flags.add_doctor], "doctor"
    ),
    "tpu": Command("run a command on every worker of a TPU, from here", [flags.add_tpu], "tpu"),
}
_ORIGINAL = Command(
    "", [flags.add_common, flags.add_model_api, flags.add_search, flags.add_training], "original"
)


def launch() -> int:
    """The program's entry. Unlike `main`, it takes the process for its own."""
    huge_pages.restart_with_them()
    from meshrun.launch import builder  # Only now, or the restart would import it twice.

    builder.allow_child_process()
    streams.escape_unencodable()
    streams.outlive_readers()
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    verbose = False
    try:
        command, parsed = _parse(arguments or ["--help"])
        verbose = bool(parsed.verbose)
        if command.action == "tpu":  # It needs none of the libraries that the others do.
            from meshrun.tpu import launcher

            launcher.launch(parsed)
            return 0
        quiet.silence(verbose)
        from meshrun.cli import actions  # --help and a wrong flag need not wait for it.

        with console.details_shown(verbose):
            actions.act(command.action, parsed, ["meshrun", *arguments])
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except streams.ReaderGoneError:
        return _exit(128 + signal.SIGPIPE)  # As `cat` and `grep` end there.
    except MeshrunError as error:
        if verbose:
            traceback.print_exc()
        return _fail(f"error: {error}", error.exit_code, is_shared=isinstance(error, StoppedError))
    except Exception as error:
        if hosts.share().count == 1:
            raise
        return _fail_among_hosts(error, verbose)
    return 0


def _fail_among_hosts(error: Exception, verbose: bool) -> int:
    here, cause = f"host {hosts.share().index}", summarize(error).rstrip(".")
    is_elsewhere = hosts.is_lost_contact(error)
    if verbose or not is_elsewhere:
        traceback.print_exception(error)
    if is_elsewhere:
        return _fail(
            f"error: {here} lost contact with another host: {cause}. The other hosts' output may "
            "say why. Run again to resume.",
            1,
        )
    return _fail(f"error: {here} failed with {type(error).__name__}: {cause}.", 1)


def _fail(message: str, code: int, is_shared: bool = False) -> int:
    print(f"meshrun: {message}", file=sys.stderr, flush=True)
    return _exit(code, is_shared)


def _exit(code: int, is_shared: bool = False) -> int:
    if hosts.share().count > 1 and not is_shared:
        sys.stdout.flush()
        os._exit(code)  # An orderly exit would wait for hosts that are waiting for this one.
    return code


def parser_for(name: str | None) -> flags.Parser:
    if name:
        parser = flags.Parser(f"meshrun {name}", COMMANDS[name].summary)
    else:
        listing = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
        parser = flags.Parser(
            "meshrun",
            f"Runs T5 from gin on CPUs, GPUs and TPUs.\n\ncommands:\n{listing}\n\n"
            "See `meshrun COMMAND --help`. With no command, meshrun takes the flags below, which\n"
            "are t5_mesh_transformer's.",
        )
        parser.add_argument("--version", action="version", version=f"meshrun {__version__}")
    parser.usage = "%(prog)s [flags]" if name else "%(prog)s [command] [flags]"
    for add in COMMANDS.get(name or "", _ORIGINAL).add_flags:
        add(parser)
    help_text.put_first(parser, help_text.STARTS[name or ""])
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
