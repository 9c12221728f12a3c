"""From a session to a training step: data, model, plan and the range of steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun import console, hosts
from meshrun.config.origin import CHOSEN
from meshrun.data.batches import TrainingData
from meshrun.data.file_data import FileData
from meshrun.data.vocabulary import Vocabularies
from meshrun.errors import UsageError
from meshrun.layout.plan import Demand, Plan, make_plan
from meshrun.layout.tensors import Footprint, TensorSpec
from meshrun.modes import warm_start
from meshrun.modes.job import Job
from meshrun.modes.resume import Resumed
from meshrun.modes.session import Session
from meshrun.modes.training_data import DATASET_FN, epochs
from meshrun.program import costs
from meshrun.program.training import Training, training_footprint

_POD_TOKENS = 2**19
_ONE_MACHINE = 8
_FILE_BATCH = ("sequences_per_replica", 8)


@dataclasses.dataclass(frozen=True)
class Setup:
    training: Training
    footprint: Footprint
    demand: Demand
    plan: Plan
    first_step: int  # Where the run began, which is what --steps counts from.
    last_step: int
    started_from: str | None

    @property
    def rows(self) -> int:
        return self.training.rows(self.plan.batch_size)


def set_up(
    job: Job, vocabularies: Vocabularies, data: TrainingData, resumed: Resumed | None
) -> Setup:
    session, config = job.session, job.session.config
    model = job.model(vocabularies)
    model.check_features(data.features)
    training = Training(
        model,
        data.features,
        data.lengths,
        optimizer=config.function("run.optimizer"),
        learning_rate=1.0,  # The schedule needs the number of steps, which needs the plan.
        variable_filter=config.pattern("run.variable_filter", allow_function=True),
        outer_batch=config.count("tpu_estimator_model_fn.outer_batch_size", 1),
        ensemble_inputs=config.count("run.ensemble_inputs", None),
    )
    footprint, probe = training_footprint(training)
    demand = job.demand(_batch(session, resumed), data.lengths, outer_batch=training.outer_batch)
    plan = make_plan(demand, footprint)
    if plan.microbatch_size // training.outer_batch % hosts.share().count:
        raise UsageError(
            f"A microbatch of {plan.microbatch_size} sequences does not divide over "
            f"{hosts.share().count} hosts. Use a larger batch, or larger microbatches."
        )
    started_from = resumed.record.get("started_from") if resumed else None
    if resumed and "first_step" in resumed.record:
        first = resumed.record["first_step"]
    elif resumed and not config.init_checkpoint:
        first = resumed.step
    else:
        first = warm_start.initial_sources(session, model, probe.variables).step
        started_from = session.initial_weights.name if session.initial_weights else None
    last = _last_step(session, data, training.rows(plan.batch_size), plan, first)
    if last <= first and not resumed and session.request.needs_weights:
        raise UsageError(
            f"There are no steps to train: the run starts at step {first:,}, and train_steps is "
            f"{last:,} ({session.bindings.origin('run.train_steps')}). train_steps is absolute: "
            "raise it, or use `meshrun train --steps N`."
        )
    _warn_of_inherited_traps(session, plan, data)
    training = dataclasses.replace(training, learning_rate=config.learning_rate(last))
    return Setup(training, footprint, demand, plan, first, last, started_from)


def compile_within_limit(job: Job, step: Any) -> int:
    """Compiles the step, and returns the bytes that it needs on each device."""
    needed = costs.bytes_per_device(step.compiled)
    limit = job.session.options.memory_bytes
    if limit and needed > limit:
        raise MemoryError(f"out of memory: it needs {console.size(needed)}")
    return needed


def after_running_out(setup: Setup, error: BaseException) -> Setup:
    """The next layout for the same global batch. If there is none, its plan does not fit."""
    if not costs.is_out_of_memory(error):
        raise error
    batch = ("sequences_per_batch", setup.plan.batch_size)
    demand = dataclasses.replace(setup.demand, batch=batch, too_large=setup.plan)
    plan = make_plan(demand, setup.footprint)
    if plan.estimated_bytes < setup.plan.estimated_bytes:
        plan = dataclasses.replace(plan, fits=True)  # Worth a try, whatever the estimate says.
        console.warn(
            f"Out of memory with {setup.plan.microbatch_size} sequences in a microbatch. Going on "
            f"with {plan.microbatch_size} on '{plan.mesh}'; the batch is still {plan.batch_size}."
        )
    return dataclasses.replace(setup, demand=demand, plan=plan)


def describe(setup: Setup, weights: Mapping[str, TensorSpec], trained_count: int) -> dict[str, str]:
    """Rows for the table of a plan."""
    plan, training = setup.plan, setup.training
    parameters = sum(variable.size for variable in weights.values())
    lengths = ", ".join(f"{name} {length}" for name, length in training.lengths.items())
    microbatches = console.counted(plan.microbatches, "microbatch", "microbatches")
    return {
        "model": f"{training.model.model_type}, {parameters:,} parameters; "
        f"{trained_count} of {len(weights)} variables are trained",
        "batch": f"{plan.batch_size} sequences ({lengths}) in {microbatches}",
    }


def _batch(session: Session, resumed: Resumed | None) -> tuple[str, int]:
    bindings = session.bindings
    if bindings.origin(DATASET_FN).where == "--train_file" and not bindings.is_bound(
        "run.batch_size"
    ):
        bindings.bind("run.batch_size", _FILE_BATCH, CHOSEN)
    method, amount = session.config.batch_size
    if resumed and method.endswith("replica") and resumed.record.get("batch") == [method, amount]:
        return "sequences_per_batch", resumed.record["batch_size"]  # Whatever the mesh is now.
    return method, amount


def _last_step(session: Session, data: TrainingData, rows: int, plan: Plan, first: int) -> int:
    settings, bindings = session.options, session.bindings
    steps_origin, bound_origin = (
        bindings.origin("meshrun/steps"),
        bindings.origin("run.train_steps"),
    )
    ends = []
    if settings.steps and steps_origin.source >= bound_origin.source:
        ends.append(first + settings.steps)
    if epochs(session) and isinstance(data, FileData):
        ends.append(first + data.steps_for_epochs(rows))
    if ends:
        return min(ends)
    if session.request.pretrained and bound_origin.is_inherited and session.request.needs_weights:
        raise UsageError("There are no steps to train yet. Say how long with --steps or --epochs.")
    return session.config.train_steps(plan.batch_size, data.lengths)


def _warn_of_inherited_traps(session: Session, plan: Plan, data: TrainingData) -> None:
    bindings = session.bindings
    tokens = plan.batch_size * max(data.lengths.values())
    if tokens >= _POD_TOKENS and plan.mesh.size <= _ONE_MACHINE:
        console.warn(
            f"A batch of {tokens:,} tokens ({bindings.origin('run.batch_size')}) was sized for a "
            "TPU pod, and each step will be slow here. Lower "
            "it with --batch_size or run.batch_size."
        )
    for name in ("decoder/Unitransformer.loss_denominator", "Unitransformer.loss_denominator"):
        denominator, natural = bindings.peek(name), plan.batch_size * data.lengths["targets"]
        if denominator not in (None, natural) and bindings.origin(name).is_inherited:
            console.warn(
                f"loss_denominator = {denominator} ({bindings.origin(name)}) "
                "belongs to another batch "
                f"size, and scales the loss by {natural / denominator:.3g}. "
                'To undo it: --gin_param="Unitransformer.loss_denominator = None".'
            )
