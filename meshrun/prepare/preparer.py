"""Makes jobs and their programs. It is the `Builder` that a running job turns to."""

import contextlib

from meshrun.config.request import Request
from meshrun.data.batches.source import TrainingData
from meshrun.data.tokenizers.vocabulary import Vocabularies, from_spec
from meshrun.graph import inference
from meshrun.graph.lowering import portable
from meshrun.graph.model import Model
from meshrun.graph.training.graphs import TrainingGraphs
from meshrun.graph.training.train_step import StepFunction
from meshrun.inference.text_model import TextModel
from meshrun.io import console, observations
from meshrun.job.spec import InferenceSpec, Job, PreparedJob, Program, ProgramRequest
from meshrun.prepare import inference_job, steps, task_validation, training_data, training_job
from meshrun.prepare.configure import Config, configure
from meshrun.prepare.situation import Look
from meshrun.prepare.vocabulary_choice import choose_vocabularies, of_task
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.training.held_out import HeldOut


class Preparer:
    """Holds one config. A job that it did not prepare has its saved config opened again."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope
        self._config: Config | None = None
        self._task_data: TrainingData | None = None
        self._vocabularies: Vocabularies | None = None

    def configure(self, request: Request) -> Config:
        self._config = configure(request, self._scope)
        return self._config

    def prepare(self, request: Request, look: Look, decodes_later: bool = False) -> Job:
        """For training, and for the commands that read files."""
        config = self.configure(request)
        job = (
            self.training_job(look)
            if request.trains
            else inference_job.prepare_for_files(config, look)
        )
        if decodes_later:
            with console.muted():
                self.later_use(job)  # It reads the settings for decoding, so they have an effect.
        if request.needs_weights and not self._validates_on_tasks(job):
            config.bindings.report_unread()
        return job

    def prepare_recorded(self, request: Request, look: Look) -> PreparedJob:
        """With all that the cache needs to reuse the job in its place."""
        observed: set[observations.Observation] = set()
        with observations.recording(observed), console.overheard() as notes:
            job = self.prepare(request, look)
        return PreparedJob(job, tuple(notes), tuple(observed))

    def training_job(self, look: Look) -> Job:
        assert self._config is not None
        job, data = training_job.prepare_training(self._config, look)
        self._vocabularies = data.vocabularies
        self._task_data = None if data.files else data.opened
        if self._validates_on_tasks(job) and data.opened:
            task_validation.validation_function(self._config)  # There must be one.
        return job

    def _validates_on_tasks(self, job: Job) -> bool:
        has_own_examples = job.settings.eval_file or job.settings.hold_out
        return job.training is not None and job.settings.validates and not has_own_examples

    def later_use(self, job: Job) -> InferenceSpec:
        """How predict and score will use the model that a training job makes."""
        return inference_job.after_training(self._config_of(job), job)

    def program(self, job: Job, request: ProgramRequest) -> Program:
        config, platform = self._config_of(job), job.target.platform
        if request.kind.name != "train":
            predict_fn = config.values.function("run.predict_fn")
            model = Model.of(job.model, request.mesh)
            lengths = dict(request.lengths)
            computation = inference.of_kind(request.kind, model, request.rows, lengths, predict_fn)
            return portable.inference_program(computation, request, platform)
        offset = job.training.decay_offset if job.training else 0
        with config.bindings.overridden({steps.DECAY_OFFSET: offset} if offset else {}):
            return portable.train_program(self._graphs(job), request, platform)

    def step_flops(self, job: Job) -> int:
        """Without lowering the step, which for a large model takes minutes."""
        mesh = DeviceMesh.without_devices(job.plan.mesh, job.target.platform)
        return StepFunction(self._graphs(job), job.train_request(), mesh).flops

    def _graphs(self, job: Job) -> TrainingGraphs:
        training = job.training
        assert training is not None
        shapes = (job.model, training.features, training.lengths)
        return training_job.training_graphs(
            self._config_of(job), *shapes, training.last_step, training.first_step
        )

    def vocabularies(self, job: Job) -> Vocabularies:
        if self._vocabularies is None:
            config = self._config_of(job)
            with console.muted():  # Preparing has said it all.
                task = training_data.training_task(config) if job.training else None
                if job.vocabularies:
                    own = Vocabularies(*map(from_spec, job.vocabularies))
                    self._vocabularies = of_task(config, task, own) if task else own
                else:
                    self._vocabularies = choose_vocabularies(config, task, None)
        return self._vocabularies

    def keep_vocabularies(self, vocabularies: Vocabularies) -> None:
        self._vocabularies = vocabularies

    def training_data(self, job: Job) -> TrainingData:
        assert job.training is not None
        return self._task_data or training_data.function_data(
            self._config_of(job), self.vocabularies(job), job.training.lengths
        )

    def held_out(self, job: Job, model: TextModel) -> HeldOut:
        config = self._config_of(job)
        held_out = task_validation.held_out(config, model)
        if config.request.model_dir:  # Only now has the tasks' function read its bindings.
            config.bindings.report_unread()
        return held_out

    def release(self) -> None:
        """A process cannot give back a library that it has imported."""

    def _config_of(self, job: Job) -> Config:
        if self._config is None:
            request = Request(None, job.mode, gin_params=[job.config_text])
            if (modules := job.trusted_modules) is not None:
                request = Request(
                    None, job.mode, stored_config=job.config_text, module_import=modules
                )
            with console.muted():
                return self.configure(request)
        return self._config
