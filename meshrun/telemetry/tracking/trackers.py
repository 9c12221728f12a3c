"""Training's side of --report_to.

Each tracker's client runs in a process of its own, so that it can neither stall training nor crash
it. That process is given the whole history, and sends what its tracker lacks. So a resumed run, a
tracker that was down, and one that is asked for late all end with each step once.
"""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, StoppedError, UsageError
from meshrun.io import cache, console, storage
from meshrun.job import Job
from meshrun.settings import FIELDS, Section, fields, saved_config
from meshrun.telemetry import metrics, run_record
from meshrun.telemetry.events import Event

RETRY_SECONDS = 60
PATIENCE_SECONDS = 60  # At the run's end, for a tracker that makes no progress.
_BATCH_EVENTS = 200


def require_installed(report_to: str | None) -> None:
    for name in fields.parse_trackers(report_to):
        if not importlib.util.find_spec(name):
            raise UsageError(f"--report_to={name} needs its client. Run: pip install {name}")


@contextlib.contextmanager
def reporting(
    job: Job, folder: str, start: int, is_resumed: bool
) -> Iterator[Callable[[Event], None]]:
    """Yields a function that takes each new event. The run goes on from the step `start`."""
    names = fields.parse_trackers(job.settings.launch.report_to) if hosts.is_first() else []
    feeds, outcome = [], "failed"
    try:
        if names:
            run, history = _describe(job, folder, is_resumed), _history(folder, start)
            feeds = [_Feed(name, run, history) for name in names]
    except MeshrunError as error:
        console.warn(f"Nothing is reported to {console.listed(names)}. {error}")

    def track(event: Event) -> None:
        for feed in feeds:
            feed.add(event)

    try:
        yield track
        outcome = "finished"
    except (StoppedError, KeyboardInterrupt):
        outcome = "killed"
        raise
    finally:
        for feed in feeds:
            feed.end(outcome)
        for feed in feeds:
            feed.wait()


def _describe(job: Job, folder: str, is_resumed: bool) -> dict[str, Any]:
    facts, config = run_record.read(folder), saved_config.digest(job.config_text)
    known = facts.get("tracking") or {}
    # Without a checkpoint, other settings make another run.
    is_same = is_resumed or known.get("config") == config
    if not (is_same and re.fullmatch("[0-9a-f]{32}", str(known.get("id")))):
        known = {"id": uuid.uuid4().hex, "config": config}
        run_record.update(folder, tracking=known)
    names = (name for name, f in FIELDS.items() if f.section is not Section.LAUNCH)
    settings = {n: job.settings[n] for n in names if FIELDS[n].group != "internal"}
    settings |= {
        "pretrained": saved_config.literals_in(job.config_text).get("run.init_checkpoint"),
        "batch_size": job.plan.batch_size,
        "last_step": job.training_spec.last_step,
        **{f"plan/{name}": text for name, text in facts.get("plan", {}).items()},
    }
    path = storage.absolute(folder).rstrip("/")
    return {
        "id": known["id"],
        "name": os.path.basename(path),
        "folder": path if storage.is_local(path) else None,
        "settings": {name: value for name, value in settings.items() if value not in (None, ())},
    }


def _history(folder: str, last_step: int) -> list[Event]:
    events = [*map(Event.of_log, metrics.read(folder))]
    events += map(Event.of_validation, metrics.read(folder, metrics.VALIDATION))
    return sorted((one for one in events if one.step <= last_step), key=lambda one: one.step)


class _Feed:
    """Feeds one tracker's process from a thread, and starts it anew after a failure."""

    def __init__(self, name: str, run: dict[str, Any], history: list[Event]) -> None:
        self._name, self._events = name, list(history)
        self._run = run | {"lock": str(cache.folder("trackers") / f"{name}-{run['id']}")}
        self._changed = threading.Condition()
        self._outcome = self._problem = ""
        self._process: subprocess.Popen[str] | None = None
        self._progressed_at, self._is_given_up = 0.0, False
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._serve, name=f"meshrun-{name}", daemon=True)
        self._thread.start()

    def add(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            self._changed.notify()

    def end(self, outcome: str) -> None:
        with self._changed:
            self._outcome, self._progressed_at = outcome, time.monotonic()
            self._changed.notify()

    def wait(self) -> None:
        while self._thread.is_alive() and time.monotonic() < self._progressed_at + PATIENCE_SECONDS:
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._is_given_up, self._problem = True, f"no answer for {PATIENCE_SECONDS} s"
            if self._process:
                self._process.kill()
        if self._problem:
            console.warn(
                f"{self._name} lacks some of this run ({self._problem}). The model directory has "
                "it all, and the same command sends the rest."
            )

    def _serve(self) -> None:
        while True:
            is_last_try = bool(self._outcome)
            problem = self._try_sending()
            if self._is_given_up:
                return
            self._problem = problem
            if is_last_try or not problem:
                return
            if not (self._outcome or "failure" in self._said):
                self._said.add("failure")
                console.warn(f"Cannot report to {self._name}: {problem}. Training goes on.")
            with self._changed:
                self._changed.wait_for(lambda: self._outcome, RETRY_SECONDS)

    def _try_sending(self) -> str:
        """Sends all events, up to the run's end. Returns what went wrong, if anything."""
        try:
            with subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.reporter", self._name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for training, which then ends the report.
            ) as self._process:
                for message in self._messages():
                    self._ask(message)
        except OSError as error:
            return str(error).rstrip(".")
        return ""

    def _messages(self) -> Iterator[dict[str, Any]]:
        yield {"open": self._run}
        sent = 0
        while True:
            with self._changed:
                while sent == len(self._events) and not self._outcome:
                    self._changed.wait()
                batch = self._events[sent : sent + _BATCH_EVENTS]
            if not batch:
                break
            yield {"send": list(map(vars, batch))}
            sent += len(batch)
        yield {"close": self._outcome}

    def _ask(self, message: dict[str, Any]) -> None:
        assert self._process and self._process.stdin and self._process.stdout
        print(json.dumps(message), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        answer = json.loads(line) if line.endswith("\n") else {"error": "its process has ended"}
        if "error" in answer:
            raise OSError(answer["error"])
        self._progressed_at = time.monotonic()
        if (note := answer.get("note")) and note not in self._said:
            self._said.add(note)
            console.status(note)
