"""The table that opens a run: its mesh, the reason for it, and its sizes."""

from collections.abc import Mapping

from meshrun import console, hosts
from meshrun.job import Job


def show(job: Job, rows: Mapping[str, str]) -> dict[str, str]:
    plan, precision = job.plan, job.model.precision
    mesh = f"{plan.mesh} on {plan.mesh.size} x {job.target.kind}"
    if hosts.share().count > 1:
        mesh += f" on {hosts.share().count} hosts"
    if plan.mesh.shard_state:
        mesh += "; weights sharded over the batch axis (FSDP)"
    if plan.recompute:
        mesh += "; activations recomputed (gradient checkpointing)"
    table = {
        "mesh": mesh,
        "why": plan.reason,
        **rows,
        "precision": f"{precision.activations} activations, {precision.weights} weights",
    }
    console.say("Plan:")
    console.table(table.items())
    return table


def training_rows(job: Job) -> dict[str, str]:
    training = job.training
    assert training is not None
    parameters = sum(variable.size for variable in training.weights.values())
    microbatches = console.counted(job.plan.microbatches, "microbatch", "microbatches")
    return {
        "model": f"{job.model.model_type}, {parameters:,} parameters; "
        f"{training.trained_count} of {len(training.weights)} variables are trained",
        "batch": f"{job.plan.batch_size} sequences ({in_words(training.lengths)}) "
        f"in {microbatches}",
    }


def in_words(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {length}" for name, length in lengths.items())
