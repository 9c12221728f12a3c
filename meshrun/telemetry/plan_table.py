"""The table that opens a run: its mesh, the reason for it, and its sizes."""

from collections.abc import Mapping

from meshrun.checkpoints import adapters
from meshrun.cluster import hosts
from meshrun.io import console
from meshrun.job.spec import Job, TrainingSpec
from meshrun.layout.row_cost import RowUse
from meshrun.layout.tensors import Footprint
from meshrun.settings import saved_config
from meshrun.settings.sections import Settings


def show(job: Job, rows: Mapping[str, str], is_brief: bool = False) -> dict[str, str]:
    """With `is_brief`, what is the same in nearly every run is left to --verbose."""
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
    is_plain = plan.mesh.size == 1 and plan.microbatches == 1 and not plan.recompute
    usual = {"validation", "precision", *(["why"] if is_plain else [])} if is_brief else set()
    if is_brief:
        mesh += f", in {precision.activations}"
    width = max(map(len, table))
    console.say("Plan:")
    for name, text in (table | {"mesh": mesh}).items():
        (console.detail if name in usual else console.say)(f"  {name:{width}}  {text}")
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
        **_examples_row(job.examples_per_step, training.row_use),
        **_adapters_row(job.settings, training),
        "optimizer": _recipe(job),
    } | _attention_row(job, training.footprint)


def _examples_row(count: float | None, use: RowUse | None) -> dict[str, str]:
    if not (count and use):
        return {}
    examples = console.counted(round(count), "example")
    return {"rows": f"about {examples} a step; {use.useful_share:.0%} of the FLOPs on real tokens"}


def _adapters_row(settings: Settings, training: TrainingSpec) -> dict[str, str]:
    if not (rank := settings.run.lora_rank):
        return {}
    size = sum(v.size for name, v in training.weights.items() if adapters.is_of_adapter(name))
    matrices = len(adapters.adapted_matrices(training.weights))
    dropout = f", dropout {settings.run.lora_dropout:g}" if settings.run.lora_dropout else ""
    return {
        "adapters": f"LoRA of rank {rank}, alpha {settings.run.lora_scale * rank:g}{dropout}: "
        f"{size:,} parameters beside {console.counted(matrices, 'matrix', 'matrices')}"
    }


def _recipe(job: Job) -> str:
    settings, bound = job.settings, saved_config.values_in(job.config_text)

    def plain(name: str) -> str:
        value = bound.get(name, "None")
        return bound.get(value[1:], value) if value.startswith("%") else value.lstrip("@")

    names = {"adamw": "AdamW", "adafactor": "Adafactor"}
    optimizer = names.get(settings.optimizer.optimizer or "") or plain("run.optimizer")
    rate = plain("run.learning_rate_schedule")
    parts = [
        f"{optimizer.removesuffix('Optimizer')} at {'its own rate' if rate == 'None' else rate}"
    ]
    if settings.optimizer.warmup_steps:
        parts.append(f"{console.counted(settings.optimizer.warmup_steps, 'step')} of warm-up")
    if settings.optimizer.schedule not in (None, "constant"):
        parts.append(f"{settings.optimizer.schedule} decay")
    numbers = {
        "weight decay": settings.optimizer.weight_decay,
        "gradients clipped to": settings.optimizer.max_grad_norm,
        "label smoothing": settings.optimizer.label_smoothing,
    }
    parts += [f"{name} {value:g}" for name, value in numbers.items() if value]
    layers = sorted({plain(name) for name in bound if name.endswith(".dropout_rate")} - {"None"})
    return f"{', '.join(parts)}; dropout {' and '.join(layers) or 0}"


def _attention_row(job: Job, footprint: Footprint) -> dict[str, str]:
    """Left out where there was never a choice."""
    asked, target = job.settings.launch.attention, job.target
    if target.platform != "gpu" and asked != "fused":
        return {}
    uncovered = console.listed(dict.fromkeys(footprint.why_plain))
    if job.plan.forms.fused_attention:
        text = "fused" if target.platform == "gpu" else "fused, in Pallas's slow interpreter"
        if uncovered:
            layers = console.counted(len(footprint.why_plain), "layer")
            text += f"; plain in {layers}, since the kernels do not cover {uncovered}"
    elif asked == "plain" or not job.plan.forms.rewrites:
        text = "plain" if job.plan.forms.rewrites else "plain, in Mesh-TF's own ops"
    elif target.platform == "tpu" or (target.platform == "gpu" and not target.has_bfloat16):
        text = "plain, since the fused kernels need an NVIDIA GPU from Ampere on"
    elif not footprint.fusable:
        text = f"plain, since the fused kernels do not cover {uncovered or 'these layers'}"
    else:
        text = "plain, since the fused kernels failed their check"
    return {"attention": text}


def in_words(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {length}" for name, length in lengths.items())
