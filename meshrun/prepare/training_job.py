"""Puts the stages of preparing together, for a training job."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.checkpoints import ModelDirectory, adapters, moves
from meshrun.cluster import hosts
from meshrun.data.batches import FileData, packing
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import UsageError
from meshrun.graph import initializers
from meshrun.graph.model import Model
from meshrun.graph.summary import GraphSummary
from meshrun.graph.training.graphs import TrainingGraphs, gradient_specs
from meshrun.graph.training.update import Update, one_row_gradients, smallest_graphs
from meshrun.io import console, observations, storage
from meshrun.job.spec import (
    Initializer,
    Job,
    Load,
    ModelSpec,
    TeacherSpec,
    TrainingSpec,
    plan_bindings,
)
from meshrun.layout import Precision, RowCost, RowUse
from meshrun.layout.forms import pays_to_skip_padding
from meshrun.layout.plan import Plan, make_plan
from meshrun.models import locate
from meshrun.prepare import (
    inference_job,
    new_tokens,
    recipe,
    row_lengths,
    same_model,
    steps,
    teacher,
    text_limits,
    training_data,
    warm_start,
)
from meshrun.prepare.configure import Config
from meshrun.prepare.machine_settings import forms_for, plan_request, settle_machine
from meshrun.prepare.situation import Look
from meshrun.prepare.training_data import Data
from meshrun.prepare.vocabulary_choice import (
    choose_vocabularies,
    kept_token_ids,
    model_spec,
    table_bindings,
)
from meshrun.settings import CHOSEN, PREFIX, saved_config, sections
from meshrun.training import resume
from meshrun.training.resume import ResumePoint


def prepare_training(config: Config, look: Look) -> tuple[Job, Data]:
    """Lengths need the tokenized data, the batch needs the devices, and the last step both."""
    values = config.values
    values.use_settings("training", "optimizer", "adapters", "distillation", "objective")
    values.use_settings("profiling", "trimming")
    config.bindings.mark_read("run.mode")
    machine = settle_machine(config, look)
    resumed = machine.situation.resumed
    saved_text = _check_resume(config, resumed)
    has_begun = resumed is not None and "first_step" in resumed.record
    initial = None if has_begun else warm_start.initial_weights(config)
    with observations.recording(None):
        weights = _directory(config).checkpoint(resumed.step) if resumed else initial
    opened = teacher.open_teacher(config)
    if opened and not (weights or config.settings.launch.vocabulary):
        weights = opened.weights  # A student from scratch takes its vocabulary.
    weights = locate.owner_of_config(weights)
    cost_of = functools.partial(_cost_of_free_rows, config, machine.precision, opened)
    context = row_lengths.Context(machine.situation.target.platform, cost_of, saved_text)
    if config.request.needs_weights:
        vocabularies = choose_vocabularies(config, training_data.training_task(config), weights)
        if opened:  # Before the files are tokenized.
            opened.for_student(model_spec(config, vocabularies, machine.precision), vocabularies)
        data = training_data.settle_data(config, vocabularies, context)
    else:
        data = training_data.assumed_data(config, weights, context)

    model = model_spec(config, data.vocabularies, machine.precision)
    kept = kept_token_ids(config, data.vocabularies, initial)
    new_ids = new_tokens.ids(config, data.vocabularies, initial, resumed, len(kept))
    model = dataclasses.replace(model, new_token_ids=new_ids, kept_token_ids=kept)
    taught = opened.for_student(model, data.vocabularies) if opened else None
    graphs = training_graphs(config, model, data.features, data.lengths, taught)
    rewrites = forms_for(config, machine.situation.target).rewrites
    footprint, gradients, update = smallest_graphs(graphs, rewrites)
    taught, gradients = teacher.set_apart(taught, gradients)
    batch = steps.asked_batch(config)
    request = plan_request(
        config, machine, steps.kept_batch(batch, resumed), data.lengths, graphs.outer_batch
    )
    row_use = _row_use(data, model, gradients)
    if row_use and pays_to_skip_padding(footprint, row_use.target_fill):
        request = dataclasses.replace(
            request, forms=dataclasses.replace(request.forms, skips_padded_logits=True)
        )
    plan = make_plan(request, footprint)
    _check_divides_over_hosts(plan, graphs)

    cuts = text_limits.cuts_in_training(data)
    settings = (data.settings or config.settings).updated(**cuts)
    first = steps.beginning(config, graphs.model, (gradients, update), initial, resumed, saved_text)
    if config.settings.run.lora_rank:
        first = _for_adapters(config, first, gradients, resumed)
    rows = graphs.rows(plan.batch_size)
    last = steps.last_step(config, data, plan, rows, first.step, resumed)
    steps.warn_of_inherited_traps(config, plan, data.lengths)
    recipe.check(values, settings, first.step, resumed is not None)
    built_in = [] if recipe.schedule_takes_length(values, last) else ["steps", "epochs"]
    built_in += [] if graphs.takes_rate else ["learning_rate"]
    first_values = _initializers(config, gradients, update, first, resumed)
    # The held-out examples do not count for the lengths and the vocabulary.
    if settings.run.hold_out or any(one.values for one in first_values.values()):
        built_in.append("seed")

    decay_offset = 0 if config.bindings.origin(steps.DECAY_OFFSET).is_users else first.decay_offset
    found = _found_in_preparing(config, data, first, resumed, decay_offset)
    if opened:  # The very checkpoint, since a folder's newest may change.
        found[f"{PREFIX}teacher"] = locate.absolute_name(opened.weights.name)
        settings = settings.updated(teacher=found[f"{PREFIX}teacher"])
    resolved = found | plan_bindings(plan, data.lengths)
    resolved |= {"run.mode": "train", "run.train_steps": last}
    resolved["get_variable_dtype.master_dtype"] = model.precision.stored
    omitted = [row_lengths.SHAPED]
    resolved |= {f"meshrun/{name}": length for name, length in cuts.items() if length}
    omitted += [f"meshrun/{name}" for name in cuts]
    text = config.as_text(resolved, omitted)
    if resumed and config.request.needs_weights:
        with observations.recording(None):
            same_model.check_same_model(_directory(config), graphs.model, data.lengths, text)

    training = TrainingSpec(
        features=tuple(sorted(data.features)),
        lengths=data.lengths,
        files=data.files,
        batch=batch,
        rows_per_sequence=graphs.rows(1),
        first_step=first.step,
        last_step=last,
        resumes_config=saved_config.digest(saved_text) if resumed else None,
        decay_offset=decay_offset,
        variables=update.variables | gradients.variables,
        weight_names=tuple(gradients.variables),
        trained_count=len(gradient_specs(gradients)),
        initializers=first_values,
        teacher_loads=first.teacher_loads,
        warm_start=first.warm_start,
        warm_start_is_users=_start_is_users(config),
        plan_request=request,
        footprint=footprint,
        loss_denominator=graphs.loss_denominator(rows),
        save_every=values.count("run.save_checkpoints_steps", 5000),
        keep_checkpoints=values.count("run.keep_checkpoint_max", None, least=0),
        steps_ahead=_steps_ahead(config),
        model_info_file=values.text("tpu_estimator_model_fn.model_info_file"),
        validation=inference_job.for_validation(config, model, data, settings),
        origins=_origins(config, found),
        built_in=tuple(built_in),
        row_use=row_use,
        needs_full_vocabulary=new_tokens.are_wanted(config),
        teacher=taught,
    )
    for name in config.bindings.unwritable():
        console.notice(f"{name} is a Python object, which the saved config cannot hold.")
    paths = data.files.paths if data.files else ()
    job = Job(
        "train",
        settings.updated(
            train_file=paths, **_absolute_files(config), lora_base=_lora_base(config, resumed)
        ),
        machine.mesh_devices,
        machine.situation.target,
        model,
        data.vocabularies.specs,
        plan,
        footprint.has_experts,
        text,
        config.is_cacheable,
        training,
        is_original=config.request.is_original,
        inference_forms=forms_for(config, machine.situation.target),
    )
    return job, data


def training_graphs(
    config: Config,
    model: ModelSpec,
    features: Iterable[str],
    lengths: Mapping[str, int],
    taught_by: TeacherSpec | None,
    built_in_length: int | None = None,
) -> TrainingGraphs:
    """Returns the graphs of the config's training step.

    `built_in_length` is the run's last step, for a schedule that cannot take it as an input.
    """
    values, settings = config.values, config.settings
    built = dataclasses.replace(
        Model.of(model),
        label_smoothing=settings.optimizer.label_smoothing,
        z_loss=recipe.z_loss(values, settings),
    )
    rate = values.learning_rate()
    built.check_features(features)
    return TrainingGraphs(
        built,
        frozenset(features),
        lengths,
        optimizer=recipe.optimizer(values, settings),
        schedule=(lambda step, last: rate(step, built_in_length or last))
        if callable(rate)
        else None,
        takes_rate=rate is not None,
        variable_filter=values.pattern("run.variable_filter", allow_function=True),
        outer_batch=values.count("tpu_estimator_model_fn.outer_batch_size", 1),
        ensemble_inputs=values.count("run.ensemble_inputs", None),
        settings=config.settings,
        teacher=taught_by,
    )


def _cost_of_free_rows(
    config: Config,
    precision: Precision,
    opened: teacher.Teacher | None,
    vocabularies: Vocabularies,
    lengths: dict[str, int],
) -> RowCost | None:
    """Returns what a row costs, or None where the batch or the layers may need round lengths."""
    model = model_spec(config, vocabularies, precision)
    if steps.asked_batch(config)[0].startswith("tokens") or not model.has_encoder:
        return None
    taught = opened.for_student(model, vocabularies) if opened else None
    graphs = training_graphs(config, model, packing.feature_names(lengths), lengths, taught)
    gradients = one_row_gradients(graphs, rewrites=True)
    return RowCost.of(gradients.flops_by_power, lengths) if gradients.takes_any_length else None


def _row_use(data: Data, model: ModelSpec, gradients: GraphSummary) -> RowUse | None:
    if not (isinstance(data.opened, FileData) and model.has_encoder) or data.opened.is_text:
        return None
    cost = RowCost.of(gradients.flops_by_power, data.lengths)
    return RowUse(**hosts.from_first(vars(data.opened.row_use(cost))))


def _for_adapters(
    config: Config, first: steps.Beginning, gradients: GraphSummary, resumed: ResumePoint | None
) -> steps.Beginning:
    """Returns the start of a LoRA run, whose frozen weights must all be those of one base."""
    frozen = {name: name for name in gradients.variables if not adapters.is_of_adapter(name)}
    load = first.warm_start
    if gradients.assigned or config.values.model_type == "bi_student_teacher":
        raise UsageError("LoRA cannot adapt a model with a teacher or running statistics. Drop it.")
    if not (load or resumed) and config.request.needs_weights:
        raise UsageError("LoRA adapts a trained model. Name one with --pretrained.")
    if load and not frozen.items() <= load.names.items():
        raise UsageError("LoRA needs every weight as it is stored. Drop the checkpoint's filters.")
    return dataclasses.replace(first, warm_start=load and Load(load.source, frozen))


def _lora_base(config: Config, resumed: ResumePoint | None) -> str | None:
    """Returns the LoRA base. If a resumed run's is gone, --pretrained says where it went."""
    named, start = config.settings.launch.lora_base, config.pretrained
    if named or not (start and resumed and adapters.RECORD_KEY in resumed.record):
        return named
    with observations.recording(None):
        if not moves.is_gone(moves.adapter_record(_directory(config), resumed.record).base):
            return None
    name = start.record.base if isinstance(start, adapters.Adapted) else config.request.pretrained
    return name and locate.absolute_name(name)


def _directory(config: Config) -> ModelDirectory:
    return ModelDirectory(str(config.request.model_dir))


def _start_is_users(config: Config) -> bool:
    names = ("run.init_checkpoint", "tpu_estimator_model_fn.init_checkpoint")
    return any(config.bindings.origin(name).is_users for name in names)


def _check_resume(config: Config, resumed: ResumePoint | None) -> str | None:
    """Returns the resumed run's saved config."""
    if not resumed:
        return None
    asked = config.values.init_checkpoint
    with observations.recording(None):
        if asked and _start_is_users(config) and config.request.needs_weights:
            resume.check_same_start(_directory(config), resumed, asked)
        return _directory(config).config_text()


def _check_divides_over_hosts(plan: Plan, graphs: TrainingGraphs) -> None:
    if plan.microbatch_size // graphs.outer_batch % hosts.share().count:
        raise UsageError(
            f"A microbatch of {plan.microbatch_size} sequences does not divide over "
            f"{hosts.share().count} hosts. Use a larger batch, or larger microbatches."
        )


def _found_in_preparing(
    config: Config, data: Data, first: steps.Beginning, resumed: ResumePoint | None, offset: int
) -> dict[str, Any]:
    """Bindings that make the saved config hold in any working folder, and on any later day."""
    found = dict(data.resolved) | table_bindings(config, data.vocabularies)
    files = _absolute_files(config).items()
    found |= {PREFIX + name: sections.as_binding(paths) for name, paths in files if paths}
    if name := config.values.init_checkpoint:
        # The very checkpoint, since a folder's newest may change.
        began = resumed.record.get("started_from") if resumed else None
        began = first.warm_start.source if first.warm_start else began
        found["run.init_checkpoint"] = locate.absolute_name(began or name)
    if offset:
        found[steps.DECAY_OFFSET] = offset
    return found


def _absolute_files(config: Config) -> dict[str, tuple[str, ...]]:
    return {n: tuple(map(storage.absolute, config.settings[n])) for n in sections.FURTHER_FILES}


def _initializers(
    config: Config,
    gradients: GraphSummary,
    update: Update,
    first: steps.Beginning,
    resumed: ResumePoint | None,
) -> dict[str, Initializer]:
    """Returns those of the weights that nothing loads, and of all slots, as one may be absent."""
    loads = filter(None, [*first.teacher_loads, first.warm_start])
    loaded = {name for load in loads for name in load.names}
    fresh = (
        [] if resumed or not config.request.needs_weights else gradients.variables.keys() - loaded
    )
    variables = update.variables | gradients.variables
    known = update.initializers | gradients.initializers
    slots = update.variables.keys() - gradients.variables.keys()
    return {
        name: initializers.describe(name, variables[name], known[name], config.settings.run.seed)
        for name in sorted([*fresh, *slots])
    }


def _steps_ahead(config: Config) -> int | None:
    name = "run.iterations_per_loop"
    bound = config.values.count(name, None)
    return None if config.bindings.origin(name).is_inherited else bound


def _origins(config: Config, found: Mapping[str, Any]) -> tuple[dict[str, str], ...]:
    rows = {str(key): (binding.value, binding.origin) for key, binding in config.bindings.items()}
    for name, value in found.items():
        is_only_respelled = name in rows and name != row_lengths.LENGTHS
        rows[name] = (value, rows[name][1] if is_only_respelled else CHOSEN)
    return tuple(
        {"name": name, "value": repr(value), **origin.as_row()}
        for name, (value, origin) in rows.items()
    )
