"""Runs each part in a process of its own, within its time, and saves what it finds at once."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from prove_gpu import context
from prove_gpu.context import Figures
from prove_gpu.folder import COMMON, TOOLS, Folder, read_json, write_json
from prove_gpu.parts import Part
from prove_gpu.results import DONE, FAILED, INTERRUPTED, OUT_OF_TIME, Outcome, Results

# A part is stopped at this many times its budget, which leaves room for a slower GPU.
PATIENCE = 3
_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Runner:
    folder: Folder
    torch_python: str
    unpacked: Path  # Has the folder's jobs and packages.
    environment: Mapping[str, str]

    def run_all(self, parts: Sequence[Part], results: Results, minutes: float) -> None:
        """Runs the first part, and each other one whose budget fits in the time that is left."""
        deadline = time.monotonic() + 60 * minutes
        for index, part in enumerate(parts):
            left, allowed = deadline - time.monotonic(), 60 * part.minutes * PATIENCE
            if index and left < 60 * part.minutes:
                continue
            print(f"{part.name}: running, with a budget of {part.minutes:g} min", flush=True)
            outcome = self.run(
                part, min(left, allowed), lambda so_far, name=part.name: results.save(name, so_far)
            )
            # The next run can give it longer, unless it has had the whole of this one.
            if outcome.status == OUT_OF_TIME and index and left < allowed:
                outcome = dataclasses.replace(outcome, status=INTERRUPTED)
            results.save(part.name, outcome)
            print(f"{part.name}: {outcome.status} after {outcome.seconds:.0f} s", flush=True)
            if outcome.error:
                print(f"  {outcome.error}\n  Its log is {self.folder.log(part.name)}", flush=True)

    def run(
        self, part: Part, seconds: float, save: Callable[[Outcome], None] = lambda _: None
    ) -> Outcome:
        """Calls `save` whenever there are new figures, with the outcome if all ended there."""
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="prove-gpu-") as name:
            scratch, figures = Path(name), {}
            process = self._start(part, scratch)
            try:
                while process.poll() is None and time.monotonic() - began < seconds:
                    if (latest := _figures_in(scratch)) != figures:
                        figures = latest
                        save(Outcome(INTERRUPTED, time.monotonic() - began, figures))
                    time.sleep(_POLL_SECONDS)
                code = process.poll()
            finally:  # With all that it started, which would otherwise keep the GPU's memory.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            status = OUT_OF_TIME if code is None else FAILED if code else DONE
            error = self._error(part, scratch, code) if code else None
            return Outcome(status, time.monotonic() - began, _figures_in(scratch), error)

    def _start(self, part: Part, scratch: Path) -> "subprocess.Popen[bytes]":
        given = {
            "folder": str(self.folder.path),
            "torch_python": self.torch_python,
            "unpacked": str(self.unpacked),
            "uses_meshrun": not part.uses_torch_python,
        }
        write_json(scratch / context.CONTEXT, given)
        python = self.torch_python if part.uses_torch_python else sys.executable
        with self.folder.log(part.name).open("w") as log:
            return subprocess.Popen(
                [python, "-m", context.__name__, part.function, scratch],
                env=context.with_path(self.environment, TOOLS, COMMON) | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _error(self, part: Part, scratch: Path, code: int) -> str:
        if (scratch / context.ERROR).exists():
            return read_json(scratch / context.ERROR)
        last = self.folder.log(part.name).read_text(errors="replace").splitlines()[-8:]
        return "\n".join([*last, f"The part ended with code {code}."])


def _figures_in(scratch: Path) -> Figures:
    return read_json(scratch / context.FIGURES) if (scratch / context.FIGURES).exists() else {}
