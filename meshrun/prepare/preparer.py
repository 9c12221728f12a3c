"""Makes jobs and their programs. It is the `Builder` that a running job turns to."""

import contextlib
import dataclasses
from typing import Any

from meshrun.config.resolve import Resolved, resolve
from meshrun.data.batches import TrainingData
from meshrun.data.tokenizers import Vocabularies, from_spec
from meshrun.errors import UsageError
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.training.graphs import TrainingGraphs
from meshrun.inference.text_model import TextModel
from meshrun.io import console, observations
from meshrun.job.spec import Job, PreparedJob, Program, ProgramRequest
from meshrun.prepare import (
    huggingface_config,
    inference_job,
    steps,
    task_examples,
    training_data,
    training_job,
)
from meshrun.prepare.configure import Config, configure
from meshrun.prepare.situation import Look
from meshrun.prepare.vocabulary_choice import choose_vocabularies, of_task
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.settings import Request
from meshrun.training.held_out import HeldOut


class Preparer:
    """Holds one config. A job that it did not prepare has its saved config opened again."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope
        self._config: Config | None = None
        self._task_data: TrainingData | None = None
        self._vocabularies: Vocabularies | None = None

    def configure(self, resolved: Resolved) -> Config:
        self._config = configure(resolved, self._scope)
        return self._config

    def prepare(self, resolved: Resolved, look: Look) -> PreparedJob:
        """Returns the job, with all that the cache needs to reuse it."""
        observed: set[observations.Observation] = set()
        notes: list[tuple[int, str]] = []
        with observations.recording(observed), console.copied_to(lambda *note: notes.append(note)):
            config, request = self.configure(resolved), resolved.request
            if request.trains:
                job = self._training_job(config, look)
            else:
                job = inference_job.prepare_for_files(self.draft(look))
            is_read_later = job.validates_on_tasks or request.mode == "export"
            if request.needs_weights and not is_read_later:
                config.bindings.report_unread()
        return PreparedJob(job, tuple(notes), tuple(observed))

    def draft(self, look: Look, task: Any = None) -> inference_job.Draft:
        """Begins a job that uses a trained model, from the config that is open."""
        assert self._config is not None
        drafted = inference_job.draft(self._config, look, task)
        self._vocabularies = drafted.vocabularies
        return drafted

    def _training_job(self, config: Config, look: Look) -> Job:
        job, data = training_job.prepare_training(config, look)
        self._vocabularies = data.vocabularies
        self._task_data = None if data.files else data.opened
        if job.validates_on_tasks and data.opened:
            task_examples.validation_function(config)  # There must be one.
        if not (config.request.runs_later and config.request.needs_weights):
            return job
        # A job's folder also serves the commands that use the trained model.
        job = dataclasses.replace(job, inference=inference_job.after_training(config, job))
        with contextlib.suppress(UsageError):  # A model that needs longer rows is no plain T5.
            export = huggingface_config.describe(config, job.model, data.vocabularies)
            job = dataclasses.replace(job, export=export)
        return job

    def program(self, job: Job, request: ProgramRequest) -> Program:
        from meshrun.graph.lowering import portable  # The estimator engine's jax is too old for it.

        config, platform = self.config_of(job), job.target.platform
        if request.kind.name != "train":
            predict_fn = config.values.function("run.predict_fn")
            model = Model.of(job.model, request.mesh)
            shapes = (request.rows, dict(request.lengths))
            computation = inference.of_kind(request.kind, model, *shapes, predict_fn, request.forms)
            return portable.inference_program(computation, request, platform)
        offset = job.training.decay_offset if job.training else 0
        with config.bindings.overridden({steps.DECAY_OFFSET: offset} if offset else {}):
            return portable.train_program(self._graphs(job), request, platform)

    def step_flops(self, job: Job) -> int:
        """Counts a step's FLOPs without lowering it, which for a large model takes minutes."""
        from meshrun.graph.training.train_step import StepFunction

        mesh = DeviceMesh.without_devices(job.plan.mesh, job.target.platform)
        return StepFunction(self._graphs(job), job.train_request(), mesh).flops

    def _graphs(self, job: Job) -> TrainingGraphs:
        training = job.training_spec
        length = training.last_step if "steps" in training.built_in else None
        shapes = (job.model, training.features, training.lengths, training.teacher)
        return training_job.training_graphs(self.config_of(job), *shapes, length)

    def vocabularies(self, job: Job) -> Vocabularies:
        if self._vocabularies is None:
            config = self.config_of(job)
            with console.muted():  # Preparing has said it all.
                task = training_data.training_task(config) if job.training else None
                if job.vocabularies:
                    own = Vocabularies(*map(from_spec, job.vocabularies))
                    self._vocabularies = of_task(config, task, own) if task else own
                else:
                    self._vocabularies = choose_vocabularies(config, task, None)
        return self._vocabularies

    def training_data(self, job: Job) -> TrainingData:
        return self._task_data or training_data.function_data(
            self.config_of(job), self.vocabularies(job), job.training_spec.lengths
        )

    def held_out(self, job: Job, model: TextModel) -> HeldOut:
        config = self.config_of(job)
        held_out = task_examples.held_out(config, model)
        if config.request.model_dir:  # Only now has the tasks' function read its bindings.
            config.bindings.report_unread()
        return held_out

    def config_of(self, job: Job) -> Config:
        """Returns the config that is open, or else opens the job's own."""
        if self._config is not None:
            return self._config
        request = Request(None, job.mode, gin_param=[job.config_text])
        if (modules := job.trusted_modules) is not None:
            request = Request(None, job.mode, stored_config=job.config_text, module_import=modules)
        with console.muted():
            return self.configure(dataclasses.replace(resolve(request), settings=job.settings))
