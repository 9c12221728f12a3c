"""A training job in its model directory: where it starts, and from which weights."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun import __version__
from meshrun.checkpoints import Weights, adapters, restore, saved_values, selection, trimmed
from meshrun.checkpoints.directory import JOB_INPUTS, WRITTEN_IN, ModelDirectory
from meshrun.checkpoints.formats import orbax_store
from meshrun.checkpoints.lock import DirectoryLock
from meshrun.cluster import hosts
from meshrun.data.batches import Batch, FileData, TrainingData
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.job.spec import Job, TrainingSpec, Variable, run_record_of
from meshrun.layout import TensorSpec
from meshrun.libraries import versions
from meshrun.models import locate
from meshrun.runtime.devices import host_memory
from meshrun.settings import saved_config
from meshrun.telemetry import plan_table
from meshrun.training import adapter_sources, finished, resume, teacher_weights
from meshrun.training.own_code import OwnCode

INIT_FILTER = "tpu_estimator_model_fn.init_variable_filter"
_HOST_SHARE = 0.75  # Of a host's memory, which is the most that a bundle may take.


@dataclasses.dataclass(frozen=True)
class TrainRun:
    job: Job
    directory: ModelDirectory
    lock: DirectoryLock
    resumed: resume.ResumePoint | None
    data: TrainingData
    command: Sequence[str]
    own_code: OwnCode = dataclasses.field(default_factory=OwnCode)

    @property
    def training(self) -> TrainingSpec:
        return self.job.training_spec

    @property
    def start(self) -> int:
        return self.resumed.step if self.resumed else self.training.first_step

    @property
    def rows(self) -> int:
        return self.job.plan.batch_size * self.training.rows_per_sequence

    def batches(self) -> Iterator[Batch]:
        if not self.resumed:
            return self.data.batches(self.rows, None)
        batches = self.data.batches(self.rows, self.resumed.data_position)
        return itertools.islice(batches, self.resumed.steps_to_replay, None)

    def report_if_finished(self) -> bool:
        """Says so if no step is left. Raises if the finished run is not the one now asked for."""
        is_finished = self.start >= self.training.last_step
        if is_finished:
            self._check_last_checkpoint()
        if is_finished or self._would_repeat_last_epoch:
            self._refuse_changes("--epochs" if self.job.settings.run.epochs else "--steps")
        if is_finished:
            path = self.directory.path
            console.status(f"Nothing to do: {path} has already finished, at step {self.start:,}.")
        return is_finished

    def report_end(self, last: int, validation: Any) -> None:
        if last < self.training.last_step:
            reason = validation and validation.reason_to_stop
            console.status(f"Stopping early: {reason or 'a callback has asked for it'}.")
        if validation and validation.summary:
            console.say(validation.summary)
        console.say(f"Finished at step {last:,}. The model is in {self.directory.path}.")

    def report_stopped_early(self, reason: str) -> None:
        self._refuse_changes("--early_stopping")
        console.status(f"Nothing to do: {reason}. To go on, raise --early_stopping.")

    @property
    def _would_repeat_last_epoch(self) -> bool:
        """Whether steps are left only because changed data starts a finished run's epoch over."""
        position = self.resumed and self.resumed.data_position
        if not (position and self.job.settings.run.epochs and isinstance(self.data, FileData)):
            return False
        saved = saved_config.values_in(self.directory.config_text(self.start) or "")
        length = (saved.get("meshrun/epochs"), saved.get("run.train_steps"))
        has_ended = length == (str(self.job.settings.run.epochs), str(self.start))
        return has_ended and not self.data.has_order_of(position)

    def _refuse_changes(self, flag_to_go_on: str) -> None:
        """Raises if the finished run differs from the one that is asked for now."""
        if self.job.is_original or not self.resumed:
            return
        directory, record = self.directory, self.resumed.record
        config = directory.config_text(self.start)
        changes = finished.changed_files(self.job, record, config)
        changes += finished.changed_settings(self.job, config, bool(record)) if config else []
        if not resume.has_same_start(directory, self.resumed):
            changes.append(f"the weights in {record['started_from']}")
        if changes:
            raise UsageError(
                f"{directory.path} holds a run that finished at step {self.start:,}, and this "
                f"differs from it: {console.listed(changes, 12)}. To train afresh, use a new "
                f"--model_dir. To go on from there with these changes, raise {flag_to_go_on}."
            )
        if self.job.settings.run.lora_rank:
            self.lora_base  # noqa: B018  It is checked against its digest as it is opened.

    def _check_last_checkpoint(self) -> None:
        """Reads the last checkpoint, since a damaged one would leave work to do."""
        if self.resumed and not self.directory.is_orbax(self.start):
            checkpoint = self.directory.checkpoint(self.start)
            for name in sorted(checkpoint.shapes):
                checkpoint.read(name)

    def report_changes(self) -> None:
        before = self.directory.config_text() if self.resumed else None
        only_shared = not self.directory.is_meshruns
        if before and (
            changes := saved_config.differences(before, self.job.config_text, only_shared)
        ):
            console.notice(f"Changed since the last run: {console.listed(changes.values(), 30)}.")

    def show_plan(self, more_rows: dict[str, str]) -> dict[str, str]:
        steps = (
            f"{self.start:,} to {self.training.last_step:,}{', resuming' if self.resumed else ''}"
        )
        rows = plan_table.training_rows(self.job) | more_rows | {"steps": steps}
        return plan_table.show(self.job, rows, is_brief=True)

    @functools.cached_property
    def _initial_weights(self) -> Weights | None:
        load = self.training.warm_start
        if load is None:
            return None
        whole = locate.open_weights(load.source, base=self.job.settings.launch.lora_base)
        return trimmed.with_tokens(whole, self.job.model.kept_token_ids)

    @functools.cached_property
    def _starting_weights(self) -> Weights:
        """For a run that has a checkpoint or a pretrained model."""
        if not self.resumed:
            assert self._initial_weights is not None
            return self._initial_weights
        checkpoint = self.directory.checkpoint(self.resumed.step)
        checkpoint = locate.with_base(checkpoint, self.job.settings.launch.lora_base)
        adapter_sources.check_kind(checkpoint, self.job.settings)
        return checkpoint

    @property
    def lora_base(self) -> Weights:
        return adapter_sources.base_of(self._starting_weights)

    @property
    def saved_variables(self) -> dict[str, Variable]:
        variables, is_lora = self.training.variables.items(), self.job.settings.run.lora_rank
        return {name: v for name, v in variables if not is_lora or adapters.is_of_adapter(name)}

    def variable_sources(self) -> restore.VariableSources:
        variables, weights = self.training.variables, self.training.weight_names
        if not self.resumed and self._initial_weights:
            selection.say_if_best(self._initial_weights)
        if self.job.settings.run.lora_rank:
            return adapter_sources.sources(self._starting_weights, self.job, bool(self.resumed))
        if self.resumed:
            checkpoint = self._starting_weights
            sources = restore.from_one(checkpoint, variables)
            fix = "To change the model, train in a new --model_dir."
            sources.check(variables, weights, fix)
            if unused := sources.unused(checkpoint):
                lacked = console.listed(unused, 3)
                raise UsageError(
                    f"{checkpoint.name} has weights that this model lacks: {lacked}. {fix}"
                )
            return sources
        sources, initial = restore.VariableSources(), self._initial_weights
        for load in self.training.teacher_loads:
            sources.take(locate.open_weights(selection.last_checkpoint(load.source)), load.names)
        if initial and self.training.warm_start:
            sources.take(initial, self.training.warm_start.names)
        if self.job.settings.launch.add_tokens or self.job.model.new_token_ids:
            sources.grow_tables(variables, weights, self.job.model.new_token_ids)
        fix = f"Use the model's own gin file, or leave these out with {INIT_FILTER}."
        sources.check(variables, weights, fix)
        # A checkpoint with more layers than the model would otherwise load without a word.
        is_whole = not self.job.settings.run.keep_decoder_layers
        if initial and is_whole and (unused := sources.unused(initial)):
            listed = console.listed(unused, 3)
            console.notice(f"{len(unused)} weights of {initial.name} are not loaded: {listed}.")
        return sources

    @functools.cached_property
    def checkpoint_record(self) -> dict[str, Any]:
        settings = self.job.settings
        record = self._record_of_run | {
            WRITTEN_IN: storage.absolute(self.directory.path),
            JOB_INPUTS: self.training.given_inputs,
            finished.CONTENTS: finished.contents(self.job),
            **saved_values.for_record(settings, self.job.config_text),
        }
        if settings.run.lora_rank:
            of_adapters = adapter_sources.record_of(self._starting_weights, self.job)
            record[adapters.RECORD_KEY] = of_adapters
        if self.training.teacher:
            record[teacher_weights.RECORD_KEY] = self.training.teacher.identity
        return record

    @property
    def _record_of_run(self) -> dict[str, Any]:
        if self.resumed and "first_step" in self.resumed.record:
            origin = ("started_from", "start_identity", "begun_by")
            return run_record_of(self.job) | {key: self.resumed.record.get(key) for key in origin}
        load = self.training.warm_start
        initial = None if self.resumed else self._initial_weights
        return run_record_of(self.job) | {
            "started_from": load and load.source,
            "start_identity": initial and initial.identity,
            "begun_by": __version__,
        }

    @functools.cached_property
    def uses_orbax(self) -> bool:
        uses_orbax = self._chooses_orbax()
        if uses_orbax and hosts.share().count > 1 and orbax_store.is_staged(self.directory.path):
            raise UsageError(
                f"Orbax cannot write to {self.directory.path} from several hosts. Use gs:// or a "
                "shared disk, or --checkpoint_format=bundle, which needs TensorFlow."
            )
        return uses_orbax

    def _chooses_orbax(self) -> bool:
        asked = self.job.settings.launch.checkpoint_format
        if asked == "bundle" and not versions.has_tensorflow():
            raise UsageError(
                "Only TensorFlow writes bundles, and it is not installed. Use "
                "--checkpoint_format=orbax, and later `meshrun export --format=bundle` elsewhere."
            )
        if asked != "auto":
            return asked == "orbax"
        if self.resumed and self.directory.is_orbax(self.resumed.step):
            return True
        if reason := hosts.from_first(self._why_no_bundle()):
            console.say(
                f"Saving with Orbax, since {reason}. `meshrun export --format=bundle` gives the "
                "original's format."
            )
        return bool(reason)

    def _why_no_bundle(self) -> str | None:
        if not versions.has_tensorflow():
            return "TensorFlow is not installed"
        stored = [TensorSpec(v.dims, v.stored_dtype) for v in self.saved_variables.values()]
        size = sum(tensor.size * tensor.item_bytes for tensor in stored)
        if size > _HOST_SHARE * host_memory.total_bytes():
            return f"the state, {console.size(size)}, does not fit one host's memory"
        return None
