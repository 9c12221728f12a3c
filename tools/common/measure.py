"""Runs commands, and notes when each line of their output came and how much memory they took."""

import contextlib
import dataclasses
import itertools
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Measured:
    lines: list[tuple[float, str]]  # Seconds that the program had run for, and the line.
    peak_bytes: int  # Of its largest process.

    def times_of(self, text: str) -> list[float]:
        return [seconds for seconds, line in self.lines if text in line]


class Program:
    """Runs only during its turns, so that several can share a stretch of a drifting machine."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None) -> None:
        self._command = list(map(str, command))
        self._environment = {**(environment or os.environ), "PYTHONUNBUFFERED": "1"}
        self._process: subprocess.Popen[str] | None = None
        self._lines: list[tuple[float, str]] = []
        self._seconds = 0.0

    def run_until(self, text: str | None) -> None:
        """Until it prints a line with this text, or ends."""
        began = time.perf_counter() - self._seconds
        if self._process:
            os.kill(self._process.pid, signal.SIGCONT)
        else:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        for line in self._process.stdout:
            self._seconds = time.perf_counter() - began
            self._lines.append((self._seconds, line))
            if text and text in line:
                os.kill(self._process.pid, signal.SIGSTOP)
                return

    def finish(self, exit_code: int = 0) -> Measured:
        self.run_until(None)
        process, self._process = self._process, None
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != exit_code:
            last = "".join(line for _, line in self._lines[-30:])
            raise SystemExit(f"{self._command[:4]} failed:\n{last}")
        return Measured(self._lines, usage.ru_maxrss * 1024)

    def close(self) -> None:
        if self._process:
            self._process.kill()


def measure(
    command: Sequence[object], environment: Mapping[str, str] | None = None, exit_code: int = 0
) -> Measured:
    return Program(command, environment).finish(exit_code)


def seconds_until(command: Sequence[object], text: str, environment: Mapping[str, str]) -> float:
    """Returns how long the command takes to print a line with this text, and then kills it."""
    words, lines, began = list(map(str, command)), [], time.perf_counter()
    with subprocess.Popen(
        words,
        env={**environment, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            for line in process.stdout:
                if text in line:
                    return time.perf_counter() - began
                lines.append(line)
        finally:  # With its children, which would otherwise slow the next command.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    raise SystemExit(f"{words[:4]} ended before it printed {text!r}:\n{''.join(lines[-30:])}")


def in_turns(
    programs: Mapping[str, tuple[Program, str]], warm_up: int, rounds: int, steps: int = 1
) -> dict[str, Measured]:
    """Each program prints its text after every step, and takes `steps` of them in each round."""
    try:
        for program, text in programs.values():
            for _ in range(warm_up):
                program.run_until(text)
        for _ in range(rounds):
            for program, text in programs.values():
                for _ in range(steps):
                    program.run_until(text)
        return {name: program.finish() for name, (program, _) in programs.items()}
    finally:
        for program, _ in programs.values():
            program.close()


def passes_in_turns(
    commands: Mapping[str, Sequence[object]], environment: Mapping[str, str], passes: int
) -> dict[str, list[float]]:
    """Returns each pass's seconds, for programs that say "warm" once, and then "pass done"."""
    programs = {name: (Program(one, environment), "pass done") for name, one in commands.items()}
    for program, _ in programs.values():
        program.run_until("warm")
    ends = {
        name: [*run.times_of("warm"), *run.times_of("pass done")]
        for name, run in in_turns(programs, 0, passes).items()
    }
    return {name: [b - a for a, b in itertools.pairwise(one)] for name, one in ends.items()}
