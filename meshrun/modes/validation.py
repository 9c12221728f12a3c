"""Validation during training: when it is due, which result is best, and when to stop."""

import hashlib
from typing import Any

from meshrun import console, hosts
from meshrun.config import options
from meshrun.errors import UsageError, suggest
from meshrun.modes import validation_data
from meshrun.modes.preflight import Preflight
from meshrun.modes.runner import Runner
from meshrun.modes.text_model import TextModel
from meshrun.program.graph import Tensors
from meshrun.reports import metrics

_TIMES_IN_A_RUN, _LONGEST_GAP = 5, 1000  # Unless --eval_every says.
_SAMPLES_KEPT = 8


def is_wanted(settings: options.Options) -> bool:
    return any(
        [settings.eval_file, settings.eval_every, settings.keep_best, settings.early_stopping]
    )


class Validation:
    """Runs programs of its own on the live weights, so the training step is untouched."""

    def __init__(self, run: Preflight) -> None:
        session, setup = run.job.session, run.setup
        session.config.use_options("validation")
        self._options, self._setup, self._directory = (
            session.options,
            setup,
            session.model_directory,
        )
        model = setup.training.model
        lengths = {"inputs": run.data.lengths["targets"], **run.data.lengths}
        runner = Runner(run.job, model)
        runner.follow(setup.plan, setup.footprint.has_experts)
        self._model = TextModel(
            session.config, runner, model, run.vocabularies, lengths, lengths["targets"]
        )
        self._model.search  # noqa: B018  So that a bad setting fails before training.
        self._held_out = validation_data.open_held_out(run, self._model)
        self._metric = self._checked_metric()
        gap = max(1, (setup.last_step - setup.first_step) // _TIMES_IN_A_RUN)
        self._every = self._options.eval_every or min(gap, _LONGEST_GAP)
        self._data_id = hashlib.sha256(repr(self._held_out.content).encode()).hexdigest()[:16]
        self._scores = self._earlier_scores(run.start)
        self._has_run = False

    @property
    def description(self) -> str:
        return f"every {console.counted(self._every, 'step')}, on {self._held_out.description}"

    @property
    def best_step(self) -> int | None:
        """The earliest of those with the best score."""
        sign = 1 if self._metric == "loss" else -1
        return min(self._scores, key=lambda step: sign * self._scores[step], default=None)

    @property
    def reason_to_stop(self) -> str | None:
        best, patience = self.best_step, self._options.early_stopping
        if not patience or best is None or sum(step > best for step in self._scores) < patience:
            return None
        times = console.counted(patience, "validation")
        return f"{self._metric} has not improved in {times} since step {best:,}"

    @property
    def summary(self) -> str:
        best = self.best_step
        assert best is not None
        is_kept = best == metrics.best_step(self._directory.path, self._directory.steps())
        kept = " --checkpoint_step=best uses it." if is_kept else ""
        return f"The best {self._metric} was {self._scores[best]:.4g}, at step {best:,}.{kept}"

    def is_due(self, step: int) -> bool:
        done = step - self._setup.first_step
        is_on_schedule = done % self._every == 0 or step == self._setup.last_step
        return done > 0 and is_on_schedule and step not in self._scores

    def run(self, step: int, state: Tensors) -> dict[str, Any]:
        """A line of validation.jsonl."""
        if not self._has_run:
            console.say("Validating. The first time, this compiles...")
        self._model.runner.use(state)
        values, triples = self._held_out.measure()
        self._scores[step] = hosts.from_first(values[self._metric])
        is_best = self.best_step == step
        line = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        if unfinished := self._model.counts.pop("unfinished", 0):  # Usual early in training.
            line += f"  ({unfinished:,} did not end in {self._model.search.max_length} tokens)"
        console.say(f"validation at step {step}  {line}{'  (best)' if is_best else ''}")
        samples = triples[:: max(1, len(triples) // _SAMPLES_KEPT)][:_SAMPLES_KEPT]
        keys = ("input", "target", "prediction")
        for triple in samples[:1]:
            console.table(zip(keys, map(console.quoted, triple), strict=True))
        if not self._has_run:
            self._model.report_counts()
        self._has_run = True
        return {
            "step": step,
            "metrics": values,
            "best": is_best,
            "kept": is_best and self._options.keep_best,
            "data": self._data_id,
            "samples": [dict(zip(keys, triple, strict=True)) for triple in samples],
        }

    def _checked_metric(self) -> str:
        name = self._options.eval_metric
        if name != "loss" and name not in (known := self._held_out.metric_names()):
            raise UsageError(
                f"This validation has no metric {name!r}.{suggest(name, known)} "
                f"--eval_metric can be {console.listed(known, 12)}."
            )
        return name

    def _earlier_scores(self, start: int) -> dict[int, float]:
        records = hosts.from_first(metrics.read(self._directory.path, metrics.VALIDATION))
        records = [record for record in records if record["step"] <= start]
        scores = {
            record["step"]: record["metrics"][self._metric]
            for record in records
            if record.get("data") == self._data_id and self._metric in record.get("metrics", {})
        }
        if records and records[-1]["step"] not in scores:
            console.notice("The validation data has changed, so earlier results do not count.")
        return scores
