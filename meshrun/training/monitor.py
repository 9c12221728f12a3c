"""Turns finished steps into metrics, TensorBoard events, progress and warnings."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from meshrun.data.batches import Batch
from meshrun.io import storage
from meshrun.layout import specs
from meshrun.runtime.devices.runtime import name_of
from meshrun.runtime.xla.programs import TrainStep
from meshrun.telemetry import metrics, run_record, tensorboard
from meshrun.telemetry.events import Event
from meshrun.telemetry.health import Health
from meshrun.telemetry.progress import Progress
from meshrun.telemetry.throughput import Tally, Throughput
from meshrun.telemetry.watchdog import Watchdog
from meshrun.training.train_run import TrainRun

_COMPILED = "/jax/core/compile/backend_compile_duration"  # Also sent for a hit in the cache.
_PAUSES = ("validation", "save", "profile", "callback")
Listener = Callable[[Event], None]


class Monitor:
    def __init__(
        self, run: TrainRun, step: TrainStep, watchdog: Watchdog, listeners: Sequence[Listener]
    ) -> None:
        self._listeners = listeners
        job, training = run.job, run.training
        self._folder = run.directory.path
        self._log_every = job.settings.run.log_every
        self._first, self._last = run.start + 1, training.last_step
        self._step = step
        self._watchdog = watchdog
        peak = specs.peak_flops(job.target.kind)
        seconds_at_peak = step.portable.flops / (peak * job.plan.mesh.size) if peak else None
        self._throughput = Throughput(seconds_at_peak)
        self._health = Health(run.rows * sum(training.lengths.values()), seconds_at_peak)
        self._loss_denominator = training.loss_denominator
        self._loss_is_per_token = job.settings.optimizer.loss_is_per_token
        facts = run_record.read(self._folder)
        self._seconds = metrics.seconds_spent(facts, metrics.read(self._folder))
        self._training = metrics.MetricsFile(self._folder, run.start)
        self._validation = metrics.MetricsFile(self._folder, run.start, metrics.VALIDATION)
        tensorboard.import_in_background()
        self._progress = Progress(run.start, self._last)
        self._compilations = self._compilations_in_step = self._warnings_saved = 0
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)

    def start(self, program_bytes: int) -> None:
        # In a bucket each upload is a file, and these must not slow the listing of checkpoints.
        apart = "" if storage.is_local(self._folder) else "events"
        self._events = tensorboard.EventFile(os.path.join(self._folder, apart))
        self._events.restart(self._first)
        lap = self._watchdog.lap()
        self._add_seconds({"compile": lap.pop("compile", 0.0), "start_up": sum(lap.values())})
        self._program_bytes = program_bytes

    def record_placement(self, report: Mapping[str, Any]) -> None:
        # A later predict or eval replaces placement.json.
        brief = {key: value for key, value in report.items() if key not in ("variables", "ops")}
        run_record.update(self._folder, placement=brief)
        if report["traced"] and report["platform"] != "cpu":  # Split CPUs take turns.
            self._health.compare_busy_time(
                {f"{report['platform']}:{d['id']}": d["busy_seconds"] for d in report["devices"]}
            )

    def log_step(
        self, number: int, results: Mapping[str, float], batch: Batch, input_seconds: float
    ) -> None:
        seconds, paused = self._lap()
        counts = (int(results["examples"]), int(results["tokens"]))
        tally = Tally(1, *counts, seconds, input_seconds, paused)
        self._throughput.add(tally)
        if number > self._first:
            self._health.add(tally, self._compilations_in_step, is_last=number == self._last)
        self._compilations_in_step = 0
        if self.logs(number):
            self._log(number, results, tally, batch)
        if len(self._health.warnings) > self._warnings_saved:
            self._warnings_saved = len(self._health.warnings)
            run_record.update(self._folder, warnings=list(self._health.warnings.values()))
        self._progress.pause(paused)
        self._progress.update(number, self._per_token(results))

    def logs(self, number: int) -> bool:
        return number % self._log_every == 0 or number in (self._first, self._last)

    def log_validation(self, record: Mapping[str, Any]) -> None:
        record = {**record, "time": time.time()}
        self._validation.append(record)
        for listener in self._listeners:
            listener(Event.of_validation(record))
        values = {f"validation/{name}": value for name, value in record["metrics"].items()}
        self._events.scalars(record["step"], values)

    def upload(self) -> None:
        """Uploads the logs, so that no checkpoint in a bucket is ahead of its metrics."""
        logs = [file.log for file in (self._training, self._validation, self._events)]
        for log in logs:
            log.start_upload()
        for log in logs:
            log.finish_upload()

    def close_files(self) -> None:
        self.upload()
        self._training.close()
        self._validation.close()

    def close(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._count_compilation)
        self._progress.close()

    def finish(self, number: int) -> None:
        self._lap()
        run_record.update(self._folder, seconds=self._seconds, ended_at=number)

    def _log(self, number: int, results: Mapping[str, float], tally: Tally, batch: Batch) -> None:
        values = {
            "loss": results["loss"],
            "loss_per_token": self._per_token(results),
            **{n: results[n] for n in ("learning_rate", "gradient_norm") if n in results},
            **({} if batch.epoch is None else {"epoch": batch.epoch}),
            "examples": tally.examples,
            "tokens": tally.tokens,
            **self._throughput.read(),
            "input_wait_seconds": tally.input_seconds,
            "compilations": self._compilations,
        }
        memory = self._memory()
        self._health.compare_memory(memory)
        seconds = {stage: round(spent, 3) for stage, spent in self._seconds.items()}
        others = {"memory_bytes": memory, "seconds": seconds, "time": time.time()}
        record = {"step": number, **values, **others}
        self._training.append(record)
        for listener in self._listeners:
            listener(Event.of_log(record))
        self._events.scalars(number, values | {f"memory_bytes/{d}": b for d, b in memory.items()})

    def _per_token(self, results: Mapping[str, float]) -> float:
        """Returns the loss per real token, as validation does. Mesh-TF counts padding too."""
        if self._loss_is_per_token:
            return results["loss"]
        return results["loss"] * self._loss_denominator / max(1, results["target_tokens"])

    def _memory(self) -> dict[str, int]:
        """Returns each device's peak bytes. A CPU reports none, and a TPU omits scratch space."""
        devices = self._step.mesh.mesh.local_devices
        peaks = {name_of(d): (d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in devices}
        return {name: max(self._program_bytes, peak) for name, peak in peaks.items()}

    def _lap(self) -> tuple[float, float]:
        """Returns the seconds of training, and of pauses, since the last lap."""
        lap = self._watchdog.lap()
        pauses = {name: lap.pop(name) for name in _PAUSES if name in lap}
        waited, rest = lap.pop("input", 0.0), sum(lap.values())
        self._add_seconds({"steps": rest, "input": waited, **pauses})
        return rest + waited, sum(pauses.values())

    def _add_seconds(self, more: Mapping[str, float]) -> None:
        for stage, seconds in more.items():
            self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILED:
            self._compilations += 1
            self._compilations_in_step += self._watchdog.stage not in _PAUSES
