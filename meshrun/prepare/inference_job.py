"""Prepares a job that uses a trained model, in two stages, between which tasks can be read."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from meshrun.checkpoints import ModelDirectory, Weights, selection, stores
from meshrun.config import resolve
from meshrun.data.batches import packing
from meshrun.data.objectives import objectives
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import UsageError, blame_input
from meshrun.graph import decoding, inference
from meshrun.graph.model import Model
from meshrun.graph.summary import BUILD_FAILED, summarize_graph
from meshrun.inference import program_kinds
from meshrun.inference.decoding import search_rules
from meshrun.io import console
from meshrun.job.spec import (
    CheckpointChoice,
    InferenceSpec,
    Job,
    Limits,
    ModelSpec,
    ProgramKind,
    Search,
)
from meshrun.layout import batching
from meshrun.layout.plan import make_plan
from meshrun.models import export_formats, locate
from meshrun.prepare import huggingface_config, text_limits, training_data
from meshrun.prepare.configure import Config
from meshrun.prepare.machine_settings import Machine, forms_for, plan_request, settle_machine
from meshrun.prepare.situation import Look
from meshrun.prepare.vocabulary_choice import (
    choose_vocabularies,
    kept_token_ids,
    model_spec,
    table_bindings,
)
from meshrun.settings.sections import DECODER, FIELDS, SAMPLER, Settings

_DEFAULT_BATCH = ("sequences_per_replica", 32)
# Settings of Mesh-TF's loop that meshrun's has only these values of.
_USUAL_IN_MESH_TF = {
    f"{SAMPLER}.stop_at_token": 1,
    f"{SAMPLER}.max_steps": None,
    f"{SAMPLER}.never_end": False,
    f"{SAMPLER}.bos_id": 0,
    "beam_search.eos_id": 1,
    "beam_search.num_prefilter": 2,
}


@dataclasses.dataclass(frozen=True)
class Draft:
    """An inference job before it is known what it will compute."""

    config: Config
    machine: Machine
    checkpoints: CheckpointChoice
    vocabularies: Vocabularies
    model: ModelSpec
    limits: Limits
    takes_any_length: bool

    @property
    def lengths(self) -> dict[str, int]:
        return self.limits.lengths

    def holding(self, lengths: dict[str, int]) -> "Draft":
        """Returns the draft for examples of these lengths. The original decodes no further."""
        longest = max(lengths.values())
        if not self.config.request.has_originals_limits:
            longest = max(self.limits.decode_length, lengths["targets"])
        return dataclasses.replace(self, limits=Limits(lengths, longest, self.limits.cuts))

    def spec(self, decodes: bool) -> InferenceSpec:
        return _inference_spec(self.config, self.model, self.limits, decodes)

    def for_decoding(self, all_beams: bool = False) -> Job:
        spec = self.spec(decodes=True)
        return self._job(spec, program_kinds.decoding(self.model, spec, all_beams))

    def for_scoring(self) -> Job:
        spec = self.spec(decodes=False)
        return self._job(spec, program_kinds.scoring(self.model, spec.has_predict_fn))

    def for_embedding(self) -> Job:
        program_kinds.check_states(self.model)
        spec = self.spec(decodes=False)
        return self._job(spec, program_kinds.states(spec.own_loop))

    def for_export(self) -> Job:
        config = self.config
        wanted = export_formats.named(str(config.request.export_format))
        kind = ProgramKind("logits", program_kinds.scoring(self.model).features)
        job = self._job(self.spec(wanted.decodes), kind)
        if wanted.needs_tensorflow:
            return job
        return dataclasses.replace(
            job, export=huggingface_config.describe(config, job.model, self.vocabularies)
        )

    def for_perplexity(self, features: Iterable[str]) -> Job:
        Model.of(self.model).check_features(features)
        return self._job(self.spec(decodes=False), program_kinds.perplexity(features))

    def _job(self, spec: InferenceSpec, kind: ProgramKind) -> Job:
        """Returns the job, planned for the kind of program that it will run first."""
        config, predict_fn = self.config, self.config.values.function("run.predict_fn")
        lengths = spec.lengths
        if self.takes_any_length and kind.name != "perplexity":  # Longer rows get smaller batches.
            lengths = {name: min(length, batching.USUAL_LENGTH) for name, length in lengths.items()}
        probe = summarize_graph(
            inference.of_kind(kind, Model.of(self.model), 1, lengths, predict_fn)
        )
        footprint = probe.footprint(tuple(probe.variables.values()))
        batch = config.values.batch_size
        is_inherited = config.bindings.origin("run.batch_size").is_inherited
        if not config.bindings.is_bound("run.batch_size") or (
            is_inherited
            and (kind.rows_are_independent or (kind.name == "decode" and spec.own_loop))
        ):
            batch = _DEFAULT_BATCH  # An inherited batch was sized for training.
        limits = {name: length for name, length in lengths.items() if name in kind.features}
        request = plan_request(config, self.machine, batch, limits)
        # Rows do not affect each other's results, so a batch may grow to fit the mesh.
        replicas = request.meshes()[0].replicas
        rows = batching.global_batch(batch, request.longest, replicas, exact=False)
        batch = ("sequences_per_batch", batching.round_up(rows, replicas))
        return Job(
            config.request.mode,
            config.settings,
            self.machine.mesh_devices,
            self.machine.situation.target,
            self.model,
            self.vocabularies.specs,
            make_plan(dataclasses.replace(request, batch=batch), footprint),
            footprint.has_experts,
            config.as_text(table_bindings(config, self.vocabularies)),
            config.is_cacheable,
            inference=spec,
            checkpoints=self.checkpoints,
            is_original=config.request.is_original,
            inference_forms=forms_for(config, self.machine.situation.target),
        )


def draft(config: Config, look: Look, task: Any = None) -> Draft:
    if not (config.request.pretrained or config.request.model_dir):
        raise UsageError("There is no model to use. Give --model_dir or --pretrained.")
    machine = settle_machine(config, look)
    choice = _checkpoint_choice(config)
    weights = _weights(config, choice)
    vocabularies = choose_vocabularies(config, task, weights)
    model = dataclasses.replace(
        model_spec(config, vocabularies, machine.precision),
        kept_token_ids=kept_token_ids(config, vocabularies, weights),
    )
    longest = None if config.request.has_originals_limits else _longest_readable(config, model)
    limits = text_limits.for_use(config, model, longest)
    return Draft(config, machine, choice, vocabularies, model, limits, longest is not None)


def prepare_for_files(drafted: Draft) -> Job:
    """Returns the job of `meshrun predict`, `score`, `embed`, `eval --eval_file` or `export`."""
    config = drafted.config
    mode, settings = config.request.mode, config.settings
    if mode == "export":
        config.values.use_settings("files", "trimming")
        return drafted.for_export()
    config.values.use_settings("files", *(["predictions"] if mode == "predict" else []))
    config.bindings.mark_read("meshrun/eval_file", "meshrun/eval_target_file")
    if mode == "score":
        return drafted.for_scoring()
    if mode == "embed":
        return drafted.for_embedding()
    if mode == "eval":
        config.values.use_settings("objective")
    objective = objectives.chosen(settings)
    if mode == "predict" or not objective.reads_text:
        return drafted.for_decoding(all_beams=settings.launch.n_best > 1)
    lengths = training_data.lengths_for_objective(config)
    drafted = drafted.holding({"inputs": lengths["targets"], **lengths})
    return drafted.for_perplexity(packing.feature_names(objective.row_lengths(lengths)))


def after_training(config: Config, job: Job) -> InferenceSpec:
    """Returns how predict and score will use the model that a training job makes."""
    longest = _longest_readable(config, job.model)
    limits = text_limits.after_training(job.model, job.training_spec.lengths, job.settings, longest)
    return _inference_spec(config, job.model, limits, decodes=True)


def for_validation(
    config: Config, model: ModelSpec, data: training_data.Data, settings: Settings
) -> InferenceSpec | None:
    if not settings.run.validates:
        return None
    config.values.use_settings("validation", "files")
    reads_files = bool(settings.run.eval_file or settings.run.hold_out)
    reads_pairs = reads_files and (
        not (data.files and objectives.named(data.files.objective).reads_text)
    )
    longest = _longest_readable(config, model)
    limits = text_limits.for_validation(model, data.lengths, settings, longest, reads_pairs)
    return _inference_spec(config, model, limits, decodes=True)


def _inference_spec(
    config: Config, model: ModelSpec, limits: Limits, decodes: bool
) -> InferenceSpec:
    """Returns how the model is used. With `decodes=False`, the decoding settings stay unread."""
    has_predict_fn = config.values.function("run.predict_fn") is not None
    reason, is_export = _unsupported_reason(config, model), config.request.mode == "export"
    if is_export and not has_predict_fn:
        is_served = export_formats.named(str(config.request.export_format)).needs_tensorflow
        reason = "a SavedModel" if is_served else None
    spec = InferenceSpec(
        **vars(limits),
        search=_search_from_gin(config) if decodes else None,
        has_predict_fn=has_predict_fn,
        unsupported_reason=reason,
    )
    with console.muted():  # The launch resolves it again with its own inputs, and remarks on them.
        spec = search_rules.resolve(spec, config.settings, config.request.has_originals_limits)
    if decodes:
        search_rules.check(spec, model)
    if decodes and reason and not is_export and model.model_type != "aligned":
        console.notice(
            f"Decoding with Mesh-TF's loop, since meshrun's does not cover {reason}. It is "
            "slower, and its beams and samples depend on the batch."
        )
    return spec


def _search_from_gin(config: Config) -> Search:
    """Returns a search with just those parts of Mesh-TF's beams that have no flags."""

    def number(name: str, default: float) -> float:
        name = f"{DECODER}.{name}"
        return float(
            config.values.value(name, default, lambda v: type(v) in (int, float), "a number")
        )

    for field in (field for field in FIELDS.values() if field.group == "decoding"):
        config.bindings.mark_read(*resolve.gin_names_of(field))
    by_input = (f"{DECODER}.decode_length_{part}" for part in ("multiplier", "constant"))
    return Search(
        *(1, 0.0, -1, 1),
        alpha=number("alpha", Search.alpha),
        length_multiplier=number("decode_length_multiplier", Search.length_multiplier),
        length_constant=number("decode_length_constant", Search.length_constant),
        ends_at_expected_length=config.request.has_originals_limits
        or any(config.bindings.origin(name).is_users for name in by_input),
    )


def _unsupported_reason(config: Config, model: ModelSpec) -> str | None:
    if config.values.function("run.predict_fn") is not None:
        return "run.predict_fn"
    if model.model_type == "aligned":
        return "model_type 'aligned'"
    for name, usual in _USUAL_IN_MESH_TF.items():
        if config.bindings.is_bound(name) and config.bindings.peek(name) != usual:
            return name
    with blame_input(BUILD_FAILED):
        return decoding.unsupported_reason(Model.of(model))


def _longest_readable(config: Config, model: ModelSpec) -> int | None:
    """Returns the default limit on a text, or None if the model may be tied to its lengths."""
    if _unsupported_reason(config, model) or decoding.has_absolute_positions(Model.of(model)):
        return None
    # A SavedModel and the estimator engine may pad each text to the limit, so theirs is lower.
    pads = config.request.mode == "export" or config.settings.launch.engine == "estimator"
    return batching.USUAL_LENGTH if pads else batching.DEFAULT_INPUT_LIMIT


def _checkpoint_choice(config: Config) -> CheckpointChoice:
    if config.request.pretrained:
        return CheckpointChoice()
    values = config.values
    if paths := config.bindings.get("infer_model.checkpoint_paths"):
        return CheckpointChoice(paths=tuple(paths))
    name = config.request.step_binding
    expected = "a step, a list of steps, -1, 'best' or 'all'"
    return CheckpointChoice(
        values.value(name, None, selection.is_selection, expected),
        name,
        values.count("get_checkpoint_iterator.skip_until", 0, least=-1),
        values.count("get_checkpoint_iterator.stop_after", None),
    )


def _weights(config: Config, choice: CheckpointChoice) -> Weights | None:
    """Returns one of the checkpoints, for the vocabulary that lies beside it."""
    if config.request.pretrained:
        return locate.owner_of_config(config.pretrained)
    if choice.paths:
        return stores.open_checkpoint(choice.paths[0])
    directory = ModelDirectory(str(config.request.model_dir))
    if choice.steps is None and config.request.mode != "export" and not directory.steps():
        return None  # A follower waits for the first.
    named = choice.steps if type(choice.steps) is int else selection.LATEST
    return directory.checkpoint(next(selection.select(directory, named)))
