"""A training run's batch, and the steps at which it begins and ends."""

import dataclasses

from meshrun.checkpoints import Weights
from meshrun.errors import UsageError
from meshrun.graph.model import Model
from meshrun.graph.summary import GraphSummary
from meshrun.graph.training.update import Update
from meshrun.io import console
from meshrun.job.spec import Load
from meshrun.layout import Plan
from meshrun.prepare import warm_start
from meshrun.prepare.configure import Config
from meshrun.prepare.training_data import DATASET_FN, Data
from meshrun.settings import Source, saved_config
from meshrun.training import run_length
from meshrun.training.resume import ResumePoint

DECAY_OFFSET = "adafactor_decay_rate_pow.offset"
_POD_TOKENS = 2**19
_ONE_MACHINE = 8
_FILE_BATCH = ("sequences_per_replica", 8)


@dataclasses.dataclass(frozen=True)
class Beginning:
    step: int
    decay_offset: int
    teacher_loads: tuple[Load, ...] = ()
    warm_start: Load | None = None


def asked_batch(config: Config) -> tuple[str, int]:
    bindings = config.bindings
    is_from_flag = bindings.origin(DATASET_FN).where == "--train_file"
    return (
        _FILE_BATCH
        if is_from_flag and not bindings.is_bound("run.batch_size")
        else config.values.batch_size
    )


def kept_batch(asked: tuple[str, int], resumed: ResumePoint | None) -> tuple[str, int]:
    """Returns the batch. A resumed run keeps the size that a batch per replica first came to."""
    if resumed and asked[0].endswith("replica") and resumed.record.get("batch") == list(asked):
        return "sequences_per_batch", resumed.record["batch_size"]
    return asked


def beginning(
    config: Config,
    model: Model,
    graphs: tuple[GraphSummary, Update],
    initial: Weights | None,
    resumed: ResumePoint | None,
    saved_text: str | None,
) -> Beginning:
    """Returns the step and the weights that the run begins with.

    `graphs` are the gradients and the update. `saved_text` is a resumed run's config.
    """
    offset = saved_config.literals_in(saved_text or "").get(DECAY_OFFSET)
    offset = offset if isinstance(offset, int) else 0
    if resumed and ("first_step" in resumed.record or not initial):
        return Beginning(resumed.record.get("first_step", resumed.step), offset)
    weights, everything = graphs[0].variables, graphs[1].variables | graphs[0].variables
    keeps_slots = warm_start.keeps_optimizer_state(config)
    with warm_start.as_if_in_a_graph(everything):
        loads = warm_start.teacher_loads(model)
        if not initial and config.settings.run.keep_decoder_layers and config.request.needs_weights:
            raise UsageError("--keep_decoder_layers needs a model. Give --teacher or --pretrained.")
        if not initial:
            return Beginning(0, 0, loads)
        load, step = warm_start.warm_start(config, initial, everything if keeps_slots else weights)
    # Late in its schedule, Adafactor would hardly move statistics that start at zero.
    return Beginning(step, offset if resumed or keeps_slots else step, loads, load)


def last_step(
    config: Config, data: Data, plan: Plan, rows: int, first: int, resumed: ResumePoint | None
) -> int:
    bound_origin = config.bindings.origin("run.train_steps")
    needs_steps = config.request.needs_weights
    last = run_length.last_step(config.settings.run, data.opened, rows, first, resumed)
    if last is None:
        if config.starts_from_pretrained_config and bound_origin.is_inherited and needs_steps:
            raise UsageError(
                "There are no steps to train yet. Say how long with --steps or --epochs."
            )
        last = config.values.train_steps(plan.batch_size, data.lengths)
    elif bound_origin.source < Source.COMMAND:  # A flag overrides a file, as for any setting.
        config.bindings.mark_read("run.train_steps")
    if last <= first and not resumed and needs_steps:
        raise UsageError(
            f"There are no steps to train: the run starts at step {first:,}, and train_steps is "
            f"{last:,} ({bound_origin}). train_steps is absolute: "
            "raise it, or use `meshrun train --steps N`."
        )
    return last


def warn_of_inherited_traps(config: Config, plan: Plan, lengths: dict[str, int]) -> None:
    bindings = config.bindings
    tokens = plan.batch_size * max(lengths.values())
    is_inherited = bindings.origin("run.batch_size").source < Source.COMMAND
    if is_inherited and tokens >= _POD_TOKENS and plan.mesh.size <= _ONE_MACHINE:
        console.warn(
            f"A batch of {tokens:,} tokens ({bindings.origin('run.batch_size')}) was sized for a "
            "TPU pod, and each step will be slow here. Lower --batch_size or run.batch_size."
        )
    for name in ("decoder/Unitransformer.loss_denominator", "Unitransformer.loss_denominator"):
        denominator, natural = bindings.peek(name), plan.batch_size * lengths["targets"]
        if denominator not in (None, natural) and bindings.origin(name).is_inherited:
            console.warn(
                f"loss_denominator = {denominator} ({bindings.origin(name)}) belongs to another "
                f"batch size, and scales the loss by {natural / denominator:.3g}. "
                'To undo it: --gin_param="Unitransformer.loss_denominator = None".'
            )
