"""Runs a command, and notes when each line of its output came and how much memory it took."""

import dataclasses
import os
import subprocess
import time
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Measured:
    lines: list[tuple[float, str]]  # Seconds since the launch, and the line.
    peak_bytes: int

    def times_of(self, text: str) -> list[float]:
        return [seconds for seconds, line in self.lines if text in line]


def measure(
    command: Sequence[object], environment: Mapping[str, str] | None = None, exit_code: int = 0
) -> Measured:
    began = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        env={**(environment or os.environ), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    lines = [(time.perf_counter() - began, line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != exit_code:
        raise SystemExit(f"{command[:4]} failed:\n" + "".join(line for _, line in lines[-30:]))
    return Measured(lines, usage.ru_maxrss * 1024)
