"""Validation during training: when it is due, which result is best, and when to stop."""

import hashlib
import math
import shlex
from typing import Any

from meshrun.checkpoints import selection
from meshrun.cluster import hosts
from meshrun.data.batches import FileData
from meshrun.data.objectives import objectives
from meshrun.errors import OwnCodeError, UsageError, suggest
from meshrun.inference.metrics import own_metrics
from meshrun.inference.runner import Runner
from meshrun.inference.text_model import TextModel
from meshrun.io import console
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import Tensors
from meshrun.telemetry import metrics
from meshrun.training import held_out
from meshrun.training.train_run import TrainRun

_TIMES_IN_A_RUN, _LONGEST_GAP = 5, 1000  # Unless --eval_every says.
_SAMPLES_KEPT = 8


class Validation:
    """Runs programs of its own on the live weights, so the training step is untouched."""

    def __init__(self, run: TrainRun, placed: PlacedJob) -> None:
        self._settings = run.job.settings.run
        self._training = training = run.training
        self._directory = run.directory
        self._builder = placed.builder
        assert training.validation is not None
        runner = Runner(placed, is_proved=True)
        self._model = TextModel(runner, placed.vocabularies, training.validation)
        self._held_out = self._examples(run)
        self._metric = own_metrics.plain_name(self._settings.eval_metric)
        self._check_metrics(run)
        gap = max(1, math.ceil((training.last_step - training.first_step) / _TIMES_IN_A_RUN))
        self._every = self._settings.eval_every or min(gap, _LONGEST_GAP)
        digest = hashlib.sha256(repr(self._held_out.content).encode())
        self._data_id = hosts.from_first(digest.hexdigest()[:16])  # The others have it as JSON.
        self._scores = self._earlier_scores(run.start)
        self._has_run = False

    @property
    def description(self) -> str:
        return f"every {console.counted(self._every, 'step')}, on {self._held_out.description}"

    @property
    def best_step(self) -> int | None:
        """Returns the earliest step with the best score. NaN is never the best."""
        is_loss = self._metric.rpartition("/")[2] == "loss"
        sign = 1 if is_loss or self._settings.lower_is_better else -1
        ranked = [step for step, score in self._scores.items() if not math.isnan(score)]
        return min(ranked, key=lambda step: (sign * self._scores[step], step), default=None)

    @property
    def reason_to_stop(self) -> str | None:
        best, patience = self.best_step, self._settings.early_stopping
        if not patience or best is None or sum(step > best for step in self._scores) < patience:
            return None
        times = console.counted(patience, "validation")
        return f"{self._metric} has not improved in {times} since step {best:,}"

    @property
    def summary(self) -> str:
        best = self.best_step
        if not self._scores:  # A callback stopped the run before any.
            return ""
        if best is None:
            return f"No checkpoint is the best, since {self._metric} was NaN at every validation."
        is_default = best == selection.default_step(self._directory)
        kept = " Predicting and exporting use that checkpoint." if is_default else ""
        return f"The best {self._metric} was {self._scores[best]:.4g}, at step {best:,}.{kept}"

    def is_due(self, step: int) -> bool:
        done = step - self._training.first_step
        is_on_schedule = done % self._every == 0 or step == self._training.last_step
        return done > 0 and is_on_schedule and step not in self._scores

    def measure(self, step: int, state: Tensors) -> dict[str, Any]:
        """Validates the weights in `state`, and returns the record for validation.jsonl."""
        if not self._has_run:
            console.detail("Validating. The first time, this compiles...")
        self._model.runner.use(state)
        values, triples = self._held_out.measure()
        self._model.runner.use({})  # On a CPU it holds transposed copies.
        self._builder.release()
        if self._metric not in values:  # Only now is it known what the user's functions return.
            raise OwnCodeError(self._no_such_metric(list(values)))
        self._scores[step] = hosts.from_first(values[self._metric])
        is_best = self.best_step == step
        line = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        if unfinished := self._model.counts.pop("unfinished", 0):  # Usual early in training.
            line += f"  ({unfinished:,} did not end in {self._model.search.max_length} tokens)"
        console.status(f"validation at step {step}  {line}{'  (best)' if is_best else ''}")
        samples = triples[:: max(1, len(triples) // _SAMPLES_KEPT)][:_SAMPLES_KEPT]
        keys = ("input", "target", "prediction")
        if samples:
            tell = console.say if step == self._training.last_step else console.detail
            text, target, prediction = (console.quoted(one, 50) for one in samples[0])
            tell(f"  {text} -> {prediction}; the target is {target}")
        if not self._has_run:
            self._model.report_counts()
        self._has_run = True
        return {
            "step": step,
            "metrics": values,
            "best": is_best,
            "kept": is_best and bool(self._settings.keep_best or self._settings.early_stopping),
            "data": self._data_id,
            "samples": [dict(zip(keys, triple, strict=True)) for triple in samples],
        }

    def _check_metrics(self, run: TrainRun) -> None:
        asked, further = self._settings.eval_metric, run.own_code.further
        own = [metric.name for metric in further.own]
        if own_metrics.is_named_so(asked) and self._metric.rpartition("/")[2] not in own:
            raise UsageError(
                f"This run's saved settings name the metric {asked}, which would run code. If you "
                f"trust that, add {shlex.quote(f'--eval_metric={asked}')}."
            )
        is_text = objectives.named(run.training.objective).reads_text
        if (own or further.names) and (is_text or run.job.model.model_type == "lm"):
            raise UsageError(
                "This run validates on plain text, with no predictions. Drop the metrics."
            )
        if further.names and run.job.validates_on_tasks:
            raise UsageError(f"A task has its own metrics. {further.names[0]} needs --eval_file.")
        if self._metric != "loss" and not own:
            known = self._held_out.metric_names()
            if self._metric not in known:
                raise UsageError(f"{self._no_such_metric(known)} If it is your own, give it again.")

    def _no_such_metric(self, known: list[str]) -> str:
        return (
            f"This validation has no metric {self._metric!r}.{suggest(self._metric, known)} "
            f"--eval_metric can be {console.listed(known, 12)}."
        )

    def _examples(self, run: TrainRun) -> held_out.HeldOut:
        further = run.own_code.further
        if self._settings.hold_out:
            assert isinstance(run.data, FileData)
            return held_out.from_training_files(run.job, self._model, run.data, further)
        if self._settings.eval_file:
            return held_out.from_files(run.job, self._model, further)
        of_tasks = self._builder.held_out(run.job, self._model)
        return held_out.with_own_metrics(of_tasks, further, run.job.settings)

    def _earlier_scores(self, start: int) -> dict[int, float]:
        records = hosts.from_first(metrics.read(self._directory.path, metrics.VALIDATION))
        records = [record for record in records if record["step"] <= start]
        scores = {
            record["step"]: record["metrics"][self._metric]
            for record in records
            if record.get("data") == self._data_id and self._metric in record.get("metrics", {})
        }
        if records and records[-1]["step"] not in scores:
            console.notice(
                "The validation data, or how its metric reads it, has changed, so earlier results "
                "do not count."
            )
        return scores
