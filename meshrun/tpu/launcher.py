"""Installs meshrun on every worker of a TPU, and starts, follows or stops a command there."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from meshrun.errors import UsageError
from meshrun.tpu import archives, scripts, workers


def launch(flags: argparse.Namespace, program: str = "meshrun tpu") -> None:
    """Does what the flags ask. `program` is how the user would call this again."""
    token = os.environ.get("HF_TOKEN", "").strip()
    _check(flags, token)
    again = f"{program} {shlex.join(workers.naming_flags(flags))}"
    advice = f"To follow it: {again} --follow\nTo save and stop it: {again} --stop"
    try:
        tpu = workers.find(flags)
        with tpu.connected():
            if flags.command:
                _start(tpu, flags, token)
            if flags.command and not flags.dry_run:
                print(f"The run has started, and goes on without this terminal.\n{advice}")
            if not flags.detach:
                tpu.run(scripts.STOP if flags.stop else scripts.FOLLOW)
    except OSError as error:
        raise UsageError(f"Cannot launch: {error}.") from error
    except KeyboardInterrupt:
        print(f"\nA run that has started goes on.\n{advice}", file=sys.stderr)
        raise


def _check(flags: argparse.Namespace, token: str) -> None:
    if flags.follow or flags.stop:
        if flags.command or flags.copy:
            raise UsageError("--follow and --stop take no command and no --copy. Drop those.")
    elif not flags.command:
        raise UsageError("Give the command to run after --, or give --follow or --stop.")
    for path in flags.copy:
        if not (os.path.exists(path) and archives.is_inside(path)):
            raise UsageError(f"--copy takes a relative path that exists here, not {path!r}.")
    if any("HF_TOKEN=" in word or (token and token in word) for word in flags.command):
        raise UsageError(
            "The command holds a Hugging Face token, which logs and process lists would show. "
            "Take it out, and export HF_TOKEN here: the run then gets it."
        )
    if not (flags.dry_run or shutil.which("gcloud")):
        raise UsageError("gcloud is not on the PATH. Install the Google Cloud CLI.")


def _start(tpu: workers.Workers, flags: argparse.Namespace, token: str) -> None:
    files = archives.users_files(flags.command, flags.copy)
    with tempfile.TemporaryDirectory() as folder:
        if not flags.skip_setup:
            print("Installing meshrun on the workers. The first time takes a few minutes.")
            source = Path(folder, scripts.SOURCE_ARCHIVE)
            project = archives.pack_meshrun(source)
            tpu.copy([source])
            tpu.run(scripts.set_up(project))
        sent = []
        if files:
            print(f"Copying to each worker's home: {shlex.join(files)}")
            sent.append(Path(folder, scripts.FILES_ARCHIVE))
            archives.pack(sent[-1], Path(), files)
        if token:
            print("Passing HF_TOKEN to the run.")
            sent.append(Path(folder, scripts.TOKEN_FILE))
            sent[-1].touch(0o600)  # scp gives its copy the same mode.
            sent[-1].write_text(token)
        if sent:
            tpu.copy(sent)
    tpu.run(scripts.start(flags.command, bool(files), bool(token)))
