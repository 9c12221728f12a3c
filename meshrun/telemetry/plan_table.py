"""The table that opens a run: its mesh, the reason for it, and its sizes."""

from collections.abc import Mapping

from meshrun.checkpoints import adapters
from meshrun.cluster import hosts
from meshrun.io import console
from meshrun.job import Job
from meshrun.settings import saved_config


def show(job: Job, rows: Mapping[str, str], is_brief: bool = False) -> dict[str, str]:
    """Prints the table and returns it. With `is_brief`, routine rows need --verbose."""
    plan, precision = job.plan, job.model.precision
    mesh = f"{plan.mesh} on {plan.mesh.size} x {job.target.kind}"
    if hosts.share().count > 1:
        mesh += f" on {hosts.share().count} hosts"
    if plan.mesh.shard_state:
        mesh += "; weights sharded over the batch axis (FSDP)"
    if plan.recompute:
        mesh += "; activations recomputed (gradient checkpointing)"
    weights = f"int8 and {precision.weights}" if precision.is_int8 else precision.weights
    table = {
        "mesh": mesh,
        "why": plan.reason,
        **rows,
        "precision": f"{precision.activations} activations, {weights} weights",
    }
    is_plain = plan.mesh.size == 1 and plan.microbatches == 1 and not plan.recompute
    usual = {"validation", "precision", *(["why"] if is_plain else [])} if is_brief else set()
    if is_brief:
        mesh += f", in {precision.name}"
    width = max(map(len, table))
    console.say("Plan:")
    for name, text in (table | {"mesh": mesh}).items():
        (console.detail if name in usual else console.say)(f"  {name:{width}}  {text}")
    return table


def training_rows(job: Job) -> dict[str, str]:
    training, run = job.training_spec, job.settings.run
    weights = training.weights
    parameters = sum(variable.size for variable in weights.values())
    microbatches = console.counted(job.plan.microbatches, "microbatch", "microbatches")
    rows = {
        "model": f"{job.model.model_type}, {parameters:,} parameters; "
        f"{training.trained_count} of {len(weights)} variables are trained",
        "batch": f"{job.plan.batch_size} sequences ({in_words(training.lengths)}) "
        f"in {microbatches}",
    }
    if job.examples_per_step and training.row_use:
        examples = console.counted(round(job.examples_per_step), "example")
        useful = training.row_use.useful_share
        rows["rows"] = f"about {examples} a step; {useful:.0%} of the FLOPs on real tokens"
    if rank := run.lora_rank:
        size = sum(v.size for name, v in weights.items() if adapters.is_of_adapter(name))
        matrices = console.counted(len(adapters.adapted_matrices(weights)), "matrix", "matrices")
        dropout = f", dropout {run.lora_dropout:g}" if run.lora_dropout else ""
        rows["adapters"] = (
            f"LoRA of rank {rank}, alpha {run.lora_scale * rank:g}{dropout}: "
            f"{size:,} parameters beside {matrices}"
        )
    if teacher := training.teacher:
        size = sum(variable.size for variable in teacher.variables.values())
        rows["teacher"] = (
            f"{run.teacher}, {size:,} frozen parameters in {teacher.model.precision.weights}; "
            f"temperature {run.teacher_temperature:g}, true targets {run.true_target_share:.0%}"
        )
    rows["optimizer"] = _recipe(job)
    if job.target.platform == "gpu" or job.settings.launch.attention == "fused":
        rows["attention"] = _attention(job)
    return rows


def _recipe(job: Job) -> str:
    settings, bound = job.settings.optimizer, saved_config.values_in(job.config_text)

    def plain(name: str) -> str:
        value = bound.get(name, "None")
        return bound.get(value[1:], value) if value.startswith("%") else value.lstrip("@")

    names = {"adamw": "AdamW", "adafactor": "Adafactor"}
    optimizer = names.get(settings.optimizer or "") or plain("run.optimizer")
    rate = plain("run.learning_rate_schedule")
    rate = "its own rate" if rate == "None" else rate
    parts = [f"{optimizer.removesuffix('Optimizer')} at {rate}"]
    if settings.warmup_steps:
        parts.append(f"{console.counted(settings.warmup_steps, 'step')} of warm-up")
    if settings.schedule not in (None, "constant"):
        parts.append(f"{settings.schedule} decay")
    numbers = {
        "weight decay": settings.weight_decay,
        "gradients clipped to": settings.max_grad_norm,
        "label smoothing": settings.label_smoothing,
    }
    parts += [f"{name} {value:g}" for name, value in numbers.items() if value]
    layers = sorted({plain(name) for name in bound if name.endswith(".dropout_rate")} - {"None"})
    return f"{', '.join(parts)}; dropout {' and '.join(layers) or 0}"


def _attention(job: Job) -> str:
    """Describes which attention the job uses, and why."""
    footprint, target, forms = job.training_spec.footprint, job.target, job.plan.forms
    uncovered = console.listed(dict.fromkeys(footprint.why_plain))
    if forms.fused_attention:
        text = "fused" if target.platform == "gpu" else "fused, in Pallas's slow interpreter"
        if uncovered:
            layers = console.counted(len(footprint.why_plain), "layer")
            text += f"; plain in {layers}, since the kernels do not cover {uncovered}"
        return text
    if job.settings.launch.attention == "plain" or not forms.rewrites:
        return "plain" if forms.rewrites else "plain, in Mesh-TF's own ops"
    if target.platform == "tpu" or (target.platform == "gpu" and not target.has_bfloat16):
        return "plain, since the fused kernels need an NVIDIA GPU from Ampere on"
    if not footprint.fusable:
        return f"plain, since the fused kernels do not cover {uncovered or 'these layers'}"
    return "plain, since the fused kernels failed their check"


def in_words(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {length}" for name, length in lengths.items())
