"""Prepares a job that uses a trained model, in two stages, between which tasks can be read."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from meshrun import console
from meshrun.checkpoints import locate, selection, stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.weights import Weights
from meshrun.config.run_config import is_count
from meshrun.data import packing, statistics
from meshrun.data.vocabulary import Vocabularies
from meshrun.errors import UsageError, blame_input
from meshrun.graph import decoding, inference
from meshrun.graph.model import Model
from meshrun.graph.summary import BUILD_FAILED, summarize_graph
from meshrun.infer import program_kinds, search_rules
from meshrun.job import CheckpointChoice, InferenceSpec, Job, ModelSpec, ProgramKind, Search
from meshrun.layout import batching
from meshrun.layout.plan import make_plan
from meshrun.prepare import training_data
from meshrun.prepare.configure import DECODER, SAMPLER, Config
from meshrun.prepare.machine_settings import Machine, plan_request, settle_machine
from meshrun.prepare.row_lengths import LENGTHS
from meshrun.prepare.situation import Look
from meshrun.prepare.training_data import DEFAULT_LENGTH
from meshrun.prepare.vocabulary_choice import choose_vocabularies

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
    lengths: dict[str, int]  # The most tokens of inputs and of targets.
    decode_length: int  # Unless max_decode_length is bound.

    def spec(self, decodes: bool) -> InferenceSpec:
        length = self.decode_length if decodes else None
        return inference_spec(self.config, self.model, self.lengths, length)

    def for_decoding(self, all_beams: bool = False) -> Job:
        spec = self.spec(decodes=True)
        return self._job(spec, program_kinds.decoding(self.model, spec, all_beams))

    def for_scoring(self) -> Job:
        spec = self.spec(decodes=False)
        return self._job(spec, program_kinds.scoring(self.model, spec.has_predict_fn))

    def for_perplexity(self, features: Iterable[str]) -> Job:
        Model.of(self.model).check_features(features)
        return self._job(self.spec(decodes=False), program_kinds.perplexity(features))

    def _job(self, spec: InferenceSpec, kind: ProgramKind) -> Job:
        """With a plan for the kind of program that it will run first."""
        config, predict_fn = self.config, self.config.values.function("run.predict_fn")
        probe = summarize_graph(
            inference.of_kind(kind, Model.of(self.model), 1, spec.lengths, predict_fn)
        )
        footprint = probe.footprint(tuple(probe.variables.values()))
        batch = config.values.batch_size
        is_inherited = config.bindings.origin("run.batch_size").is_inherited
        if not config.bindings.is_bound("run.batch_size") or (
            is_inherited
            and (kind.rows_are_independent or (kind.name == "decode" and spec.own_loop))
        ):
            batch = _DEFAULT_BATCH  # An inherited batch was sized for training.
        limits = {name: length for name, length in spec.lengths.items() if name in kind.features}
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
            config.as_text({}),
            config.is_cacheable,
            inference=spec,
            checkpoints=self.checkpoints,
        )


def draft(config: Config, look: Look, task: Any = None) -> Draft:
    if not (config.request.pretrained or config.request.model_dir):
        raise UsageError("There is no model to use. Give --model_dir or --pretrained.")
    machine = settle_machine(config, look)
    choice = _checkpoint_choice(config)
    vocabularies = choose_vocabularies(config, task, _weights(config, choice))
    sizes = (vocabularies.inputs.size, vocabularies.targets.size)
    model = ModelSpec(config.values.model_type, *sizes, machine.precision)
    return Draft(config, machine, choice, vocabularies, model, *_lengths(config, model))


def prepare_for_files(config: Config, look: Look) -> Job:
    """For `meshrun predict`, `score` and `eval --eval_file`."""
    mode, settings = config.request.mode, config.settings
    config.values.use_settings("files", *(["predictions"] if mode == "predict" else []))
    config.bindings.mark_read("meshrun/eval_file")
    drafted = draft(config, look)
    if mode == "score":
        return drafted.for_scoring()
    if mode == "eval":
        config.values.use_settings("objective")
    if mode == "predict" or not settings.asks_for_plain_text:
        return drafted.for_decoding(all_beams=settings.n_best > 1)
    lengths = training_data.training_lengths(config)
    if settings.objective == "span_corruption":
        lengths = training_data.with_noises_targets(config, lengths)
    features = ["targets"] if settings.objective == "lm" else ["inputs", "targets"]
    drafted = dataclasses.replace(drafted, lengths={"inputs": lengths["targets"], **lengths})
    return drafted.for_perplexity(packing.feature_names(dict.fromkeys(features, 0)))


def inference_spec(
    config: Config, model: ModelSpec, lengths: dict[str, int], decode_length: int | None
) -> InferenceSpec:
    """Without a `decode_length`, the settings for decoding are not read."""
    search = _search(config, model, decode_length) if decode_length else None
    has_predict_fn = config.values.function("run.predict_fn") is not None
    obstacle = "run.predict_fn" if has_predict_fn else _obstacle(config, model)
    spec = InferenceSpec(lengths, search, has_predict_fn, obstacle)
    if search:
        search_rules.check(spec, model)
    if search and obstacle and config.request.mode != "export" and model.model_type != "aligned":
        console.notice(
            f"Decoding with Mesh-TF's loop, since meshrun's does not cover {obstacle}. It is "
            "slower, and its beams and samples depend on the batch."
        )
    return spec


def _obstacle(config: Config, model: ModelSpec) -> str | None:
    if config.request.mode == "export":
        return "a SavedModel"
    if model.model_type == "aligned":
        return "model_type 'aligned'"
    for name, usual in _USUAL_IN_MESH_TF.items():
        if config.bindings.is_bound(name) and config.bindings.peek(name) != usual:
            return name
    with blame_input(BUILD_FAILED):
        return decoding.obstacle(Model.of(model))


def limits_after_training(
    model: ModelSpec, lengths: dict[str, int], were_fitted: bool
) -> tuple[dict[str, int], int]:
    """The limits on inputs and targets, and on decoding, for a model trained at these lengths."""
    lengths = {"inputs": lengths["targets"], **lengths}
    if not model.has_encoder:
        return lengths, lengths["targets"]
    longest = max(lengths.values())
    if were_fitted:  # They fitted one file, and are no limit of the model's.
        longest = statistics.round_length(longest)
        return dict.fromkeys(lengths, max(longest, DEFAULT_LENGTH)), longest
    return {"inputs": lengths["inputs"], "targets": longest}, longest


def _lengths(config: Config, model: ModelSpec) -> tuple[dict[str, int], int]:
    lengths = training_data.sequence_lengths(config) or {"targets": DEFAULT_LENGTH}
    lengths = {"inputs": lengths["targets"], **lengths}
    input_flag, target_flag = config.request.lengths
    if not model.has_encoder:
        return lengths, lengths["targets"]
    if not (config.request.use_saved_config and config.bindings.origin(LENGTHS).is_inherited):
        # The original decodes as many tokens as the inputs have room for.
        return lengths, target_flag or lengths["inputs"]
    limits, longest = limits_after_training(model, lengths, config.settings.fitted_lengths)
    limits = {"inputs": input_flag or limits["inputs"], "targets": target_flag or limits["targets"]}
    return limits, target_flag or longest


def _checkpoint_choice(config: Config) -> CheckpointChoice:
    if config.request.pretrained:
        return CheckpointChoice()
    values = config.values
    if paths := config.bindings.get("infer_model.checkpoint_paths"):
        return CheckpointChoice(paths=tuple(paths))
    is_export = config.request.mode == "export"
    name = "run.export_checkpoint_step" if is_export else "run.eval_checkpoint_step"
    expected = "a step, a list of steps, -1, 'best' or 'all'"
    return CheckpointChoice(
        values.value(name, None, selection.is_selection, expected),
        name,
        values.count("get_checkpoint_iterator.skip_until", 0, least=-1),
        values.count("get_checkpoint_iterator.stop_after", None),
    )


def _weights(config: Config, choice: CheckpointChoice) -> Weights | None:
    """One of the checkpoints, for the vocabulary that lies beside it."""
    if config.request.pretrained:
        return locate.owner_of_config(config.pretrained)
    if choice.paths:
        return stores.open_checkpoint(choice.paths[0])
    directory = ModelDirectory(str(config.request.model_dir))
    if choice.steps is None and config.request.mode != "export" and not directory.steps():
        return None  # A follower waits for the first.
    named = choice.steps if type(choice.steps) is int else selection.LATEST
    return directory.checkpoint(next(selection.select(directory, named)))


def _search(config: Config, model: ModelSpec, default_length: int) -> Search:
    values = config.values
    for setting in ("temperature", "sampling_keep_top_k"):
        config.bindings.mark_read(f"{DECODER}.{setting}", f"{SAMPLER}.{setting}")
    owner = SAMPLER if model.is_language_model else DECODER

    def is_temperature(value: Any) -> bool:
        return _is_number(value) and value >= 0

    def is_top_k(value: Any) -> bool:
        return value == -1 or is_count(value)

    def number(name: str, default: float) -> float:
        return float(values.value(f"{DECODER}.{name}", default, _is_number, "a number"))

    values.use_settings("controls")
    settings = config.settings
    return Search(
        values.count(f"{DECODER}.beam_size", 1),
        float(values.value(f"{owner}.temperature", 0.0, is_temperature, "0 or more")),
        values.value(f"{owner}.sampling_keep_top_k", -1, is_top_k, "-1 or a count"),
        values.count(f"{DECODER}.max_decode_length", default_length),
        settings.top_p,
        settings.repetition_penalty,
        settings.no_repeat_ngram_size,
        settings.min_decode_length,
        settings.length_penalty,
        number("alpha", Search.alpha),
        number("decode_length_multiplier", Search.length_multiplier),
        number("decode_length_constant", Search.length_constant),
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
