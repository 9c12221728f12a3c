"""The `meshrun` command."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from meshrun.cli import huge_pages
from meshrun.cli.commands import COMMANDS, ORIGINAL, Command, parser_for
from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, StoppedError, UsageError, suggest, summarize
from meshrun.io import console, streams
from meshrun.libraries import quiet


def launch() -> int:
    """Runs the program. Unlike `main`, it treats the process as its own."""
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
        if command is COMMANDS["tpu"]:  # It needs none of the libraries that the others do.
            from meshrun.tpu import launcher

            launcher.launch(parsed)
            return 0
        quiet.silence(verbose)
        from meshrun.commands import dispatch  # --help and a wrong flag need not wait for it.

        with console.details_shown(verbose):
            dispatch.run(command.module, parsed)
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


def _parse(arguments: list[str]) -> tuple[Command, argparse.Namespace]:
    name = arguments[0]
    if name.startswith("-"):
        return ORIGINAL, parser_for(None).parse(arguments)
    if name not in COMMANDS:
        raise UsageError(
            f"There is no command {name!r}.{suggest(name, COMMANDS)} See `meshrun --help`."
        )
    return COMMANDS[name], parser_for(name).parse(arguments[1:])
