"""Where a LoRA run's frozen weights and its adapters come from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints import Weights, adapters, digests
from meshrun.checkpoints.adapters import Adapted, AdapterRecord
from meshrun.checkpoints.restore import VariableSources
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job import Job
from meshrun.models import locate
from meshrun.settings import Settings


def base_of(start: Weights) -> Weights:
    return start.base if isinstance(start, Adapted) else start


def record_of(start: Weights, job: Job) -> dict[str, Any]:
    """Returns the adapters' part of a checkpoint's record. `start` is what this launch loaded."""
    base, run = base_of(start), job.settings.run
    name, ids = locate.absolute_name(base.name), list(job.model.new_token_ids)
    alpha, size = run.lora_scale * run.lora_rank, adapters.table_size(job.training_spec.weights)
    record = AdapterRecord(
        name, digests.of(base), run.lora_rank, alpha, run.lora_dropout, ids, size
    )
    return dataclasses.asdict(record)


def check_kind(checkpoint: Weights, settings: Settings) -> None:
    """Refuses to mix whole models and adapters in one directory."""
    if isinstance(checkpoint, Adapted) and not settings.run.lora_rank:
        raise UsageError(
            f"{checkpoint.name} holds adapters. To go on, add "
            f"--lora_rank={checkpoint.record.rank}. To train all the weights, name it as "
            "--pretrained, with --lora_rank=0 and a new --model_dir."
        )
    if settings.run.lora_rank and not isinstance(checkpoint, Adapted):
        raise UsageError(
            f"{checkpoint.name} holds a whole model. To adapt it with LoRA, name it as "
            "--pretrained, with a new --model_dir."
        )


def sources(start: Weights, job: Job, is_resumed: bool) -> VariableSources:
    """Returns where each variable of a LoRA run gets its first value."""
    training, settings = job.training_spec, job.settings
    found = VariableSources()
    frozen = [name for name in training.weight_names if not adapters.is_of_adapter(name)]
    base = base_of(start)
    found.take(base, {name: name for name in frozen})
    if job.model.new_token_ids:
        found.grow_tables(training.variables, frozen)
    found.check(training.variables, frozen, "Use the model's own gin file.")
    if unused := found.unused(base):
        raise UsageError(
            f"{base.name} has weights that this model lacks: {console.listed(unused, 3)}. "
            "Adapters need the whole model. Use its own gin file."
        )
    if isinstance(start, Adapted):
        _check_same_adapters(start, training.variables, settings)
        with_slots = is_resumed or settings.run.keep_optimizer_state
        names = training.variables if with_slots else training.weight_names
        found.take(start.adapters, {n: n for n in names if adapters.is_of_adapter(n)})
    if job.model.new_token_ids and not is_resumed:
        rows = adapters.FirstRows(start, training.weights, job.model.new_token_ids)
        found.take(rows, {name: name for name in rows.shapes})
    found.check(training.variables, training.weight_names, "Use its own LoRA settings.")
    return found


def _check_same_adapters(start: Adapted, variables: Mapping[str, Any], settings: Settings) -> None:
    record, rank = start.record, settings.run.lora_rank
    fix = "For other adapters, export it with --format=bundle, which merges these, and adapt that."
    alpha = settings.run.lora_scale * rank
    if record.rank != rank or abs(record.alpha - alpha) > 1e-9 * record.alpha:
        raise UsageError(
            f"The adapters of {start.name} have --lora_rank={record.rank} and "
            f"--lora_alpha={record.alpha:g}. Go on with those. {fix}"
        )
    stored, wanted = (set(adapters.adapted_matrices(v)) for v in (start.adapters.shapes, variables))
    if stored != wanted:
        raise UsageError(
            f"{start.name} has adapters for other matrices than --lora_targets and --freeze "
            f"leave: {console.listed(sorted(stored ^ wanted), 3)}. Go on with its own. {fix}"
        )
