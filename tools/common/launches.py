"""One meshrun command, on one process or on several that stand for hosts.

The processes are forked from one that has imported the libraries, since imports would be most of
the time of hundreds of tiny launches.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import jax

from meshrun.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["meshrun.prepare.preparer", "meshrun.training.trainer", "orbax.checkpoint", "tensorboardX"]
)
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", TF_CPP_MIN_LOG_LEVEL="3")
os.environ.pop("JAX_NUM_CPU_DEVICES", None)


def _run(arguments: list[str], log: str) -> None:
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    code = main(arguments)
    # A forked process skips jax's exit hook, in which the first host waits for the others.
    jax.distributed.shutdown()
    sys.exit(code)


class Launch:
    """As a context, it kills whatever still runs at the end."""

    def __init__(self, arguments: Sequence[str], hosts: int = 1) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
        self._arguments = list(arguments)
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self.processes = []
        for index in range(hosts):
            cluster = [address, f"--num_processes={hosts}", f"--process_id={index}"]
            own = [*arguments, *(cluster if hosts > 1 else [])]
            self.processes.append(_FORKS.Process(target=_run, args=(own, self._log.name)))
            self.processes[-1].start()

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    @property
    def is_running(self) -> bool:
        return all(process.is_alive() for process in self.processes)

    @property
    def output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def wait(self) -> list[int]:
        with self:
            for process in self.processes:
                process.join(1800)
        return [process.exitcode for process in self.processes]

    def finish(self) -> str:
        codes = self.wait()
        if any(codes):
            code = max(codes, key=abs)
            raise subprocess.CalledProcessError(code, self._arguments, None, self.output)
        return self.output
