"""Puts gcloud's key in an ssh-agent.

`gcloud compute tpus tpu-vm scp --worker=all` refuses to run if an agent lacks the key, and without
an agent every connection asks for the key's passphrase, all at once.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from meshrun.errors import UsageError

# The agent ends soon after this script, and the script when its input closes: even if meshrun is
# killed, no agent is left holding the key.
_REPORT_AND_WAIT = 'echo "$SSH_AGENT_PID $SSH_AUTH_SOCK"; exec cat'


def key_file() -> Path:
    """Returns where gcloud keeps its key, which it makes at the first connection."""
    return Path.home() / ".ssh" / "google_compute_engine"


@contextlib.contextmanager
def holding_key() -> Iterator[dict[str, str]]:
    """Yields the variables that lead gcloud to an agent with the key.

    The user's own agent is used if it has the key, and is never changed.
    """
    if not (shutil.which("ssh-agent") and key_file().exists()) or _is_in_users_agent():
        yield {}
        return
    start = ["ssh-agent", "sh", "-c", _REPORT_AND_WAIT]
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        assert shell.stdout is not None
        process_id, _, socket = shell.stdout.readline().strip().partition(" ")
        if not socket:
            raise UsageError(f"ssh-agent did not start. Start one, and run `ssh-add {key_file()}`.")
        variables = {"SSH_AUTH_SOCK": socket}
        try:
            if subprocess.call(["ssh-add", "-q", key_file()], env={**os.environ, **variables}):
                raise UsageError(
                    f"ssh-add cannot load gcloud's key {key_file()}. If it has a passphrase, run "
                    "this in a terminal, or add the key to your ssh-agent first."
                )
            yield variables
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process_id), signal.SIGTERM)


def _is_in_users_agent() -> bool:
    check = ["ssh-add", "-T", f"{key_file()}.pub"]
    return subprocess.run(check, capture_output=True).returncode == 0
