"""Prepares in a child process that sees no accelerator, and takes its memory with it.

Both ends are here. They exchange pickles over a private socket pair; nothing pickled is stored.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError
from meshrun.io import console
from meshrun.libraries import jax_support, quiet
from meshrun.models import hub

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Child:
    def __init__(self) -> None:
        jax_support.require_for_preparing()
        self._connection, theirs = Pipe()
        environment = {
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        arguments = [str(theirs.fileno()), "verbose" if quiet.is_verbose() else "quiet"]
        with theirs, _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # Standard output may be carrying predictions.
                env=environment,
                pass_fds=[theirs.fileno()],
            )

    def call(self, name: str, *arguments: Any, **services: Callable[..., Any]) -> Any:
        """Calls a method of the child's `Preparer`, and serves its calls back meanwhile."""
        services |= {"log": console.log, "gather": hosts.gather, "share": hosts.share}
        message: Any = (name, arguments)
        while True:
            try:
                self._connection.send(message)
                kind, content = self._connection.recv()
            except (EOFError, ConnectionError):
                raise MeshrunError(
                    f"The process that prepares the job ended with code {self._process.wait()}. "
                    "If that is -9, the host is short of memory; --verbose shows any other cause."
                ) from None
            if kind == "result":
                return content
            if kind == "error":
                error, trace = content
                raise error from RuntimeError(f"While preparing:\n{trace}")
            message = services[kind](*content)

    def close(self) -> None:
        self._process.kill()  # It holds nothing, and an orderly exit of TensorFlow takes seconds.
        self._process.wait()
        self._connection.close()


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Has a child that starts meanwhile never receive them, not even before its first line.

    Ctrl-C, `timeout` and Slurm signal the parent too, which may need the child in order to save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(connection: Connection) -> None:
    def ask(service: str, *arguments: Any) -> Any:
        connection.send((service, arguments))
        return connection.recv()

    def look(*arguments: Any) -> Any:
        situation = ask("look", *arguments)
        hosts.act_for(ask("share"), functools.partial(ask, "gather"))
        return situation

    with quiet.importing():
        from meshrun.prepare.preparer import Preparer

    with contextlib.ExitStack() as scope, console.diverted(functools.partial(ask, "log")):
        scope.enter_context(hub.asking_once())
        preparer = Preparer(scope)
        methods: Mapping[str, Callable[..., Any]] = {
            "prepare": lambda resolved: preparer.prepare(resolved, look),
            "program": preparer.program,
        }
        while True:
            name, arguments = connection.recv()
            try:
                connection.send(("result", methods[name](*arguments)))
            except MeshrunError as error:
                connection.send(("error", (error, traceback.format_exc())))


if __name__ == "__main__":
    quiet.silence(verbose=sys.argv[2] == "verbose")
    with contextlib.suppress(EOFError, ConnectionError):  # The parent was killed.
        _serve(Connection(int(sys.argv[1])))
