"""Handles a training step that may not fit in device memory, or that did not."""

import dataclasses

import jax

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError, UsageError, summarize
from meshrun.io import console
from meshrun.job.spec import MICROBATCH_TOKENS, Job, plan_bindings
from meshrun.layout import remedies
from meshrun.layout.plan import PlanRequest, make_plan
from meshrun.runtime.xla import costs, out_of_memory
from meshrun.runtime.xla.programs import TrainStep
from meshrun.settings import saved_config

_SURELY_TOO_LARGE = 1.5  # Times the devices' memory, which is beyond the estimate's error.


def what_would_fit(job: Job) -> str:
    """Returns advice on the changes that would make the job fit."""
    training, settings, precision = job.training_spec, job.settings, job.model.precision
    footprint, weights = training.footprint, list(training.weights.values())
    weights += training.teacher_variables.values()
    recipes = []
    if not (training.resumes_config or settings.run.lora_rank):  # Those keep their recipe.
        if settings.optimizer.optimizer == "adamw":
            recipes.append(remedies.with_adafactor(footprint, weights))
        is_pretrained = training.initializers.keys().isdisjoint(training.weight_names)
        if is_pretrained and job.model.model_type != "bi_student_teacher" and not training.teacher:
            frozen = "bfloat16" if precision.activations == "bfloat16" else precision.weights
            recipes.append(remedies.with_lora(footprint, weights, frozen))
    return remedies.advice(training.plan_request, footprint, job.plan, recipes)


def check_estimate(job: Job) -> None:
    """Warns if the job is estimated not to fit, and refuses it if it clearly cannot."""
    needed = job.plan.estimated_bytes
    if job.plan.fits or not job.memory:
        return
    message = (
        f"The job needs an estimated {console.size(needed)} on each device, which has "
        f"{console.size(job.memory)}. {what_would_fit(job)}"
    )
    # Running out would shrink microbatches that the user has bound.
    is_bound = job.training_spec.plan_request.tokens_per_microbatch is not None
    if needed > _SURELY_TOO_LARGE * job.memory and not is_bound:
        raise UsageError(message)
    console.warn(message)


class _OnEveryHostError(MemoryError):
    """An out-of-memory error that all hosts raise, so they can change the plan together."""


def compile_within(limit: int | None, step: TrainStep) -> int:
    """Compiles the step, and returns the bytes that it needs on each device."""
    needed, problem = 0, ""
    try:
        needed = costs.bytes_per_device(step.compiled)
    except jax.errors.JaxRuntimeError as error:
        if not out_of_memory.is_in_pool(error):
            raise
        problem = str(error)
    if limit and needed > limit:
        problem = f"out of memory: it needs {console.size(needed)}"
    if problem := max(hosts.gather(problem[:1000])):
        raise _OnEveryHostError(f"out of memory: {problem}")
    return needed


def shrink_plan(job: Job, error: BaseException) -> Job:
    """Returns the job with a smaller layout. If none is left, its plan does not fit."""
    if out_of_memory.is_outside_pool(error):
        raise out_of_memory.smaller_pool_error(error, is_training=True) from error
    if not out_of_memory.is_in_pool(error):
        raise error
    if hosts.share().count > 1 and not isinstance(error, _OnEveryHostError):
        # The others may be waiting in the step, and only this host's exit can end that.
        rows = max(1, job.plan.microbatch_size // job.plan.mesh.replicas // 2)
        tokens = rows * max(job.training_spec.lengths.values())
        raise MeshrunError(
            f"Host {hosts.share().index} ran out of memory, so all hosts stop: "
            f"{summarize(error)[:200].rstrip('.')}. Run again with a lower --memory_limit, or "
            f'with --gin_param="{MICROBATCH_TOKENS} = {tokens}".'
        ) from error
    failed = job.plan
    job = replan(job, dataclasses.replace(job.training_spec.plan_request, too_large=failed))
    plan = job.plan
    if plan.estimated_bytes < failed.estimated_bytes:
        plan = dataclasses.replace(plan, fits=True)  # Worth a try, whatever the estimate says.
        console.warn(
            f"Out of memory with {failed.microbatch_size} sequences in a microbatch. Going on "
            f"with {plan.microbatch_size} on '{plan.mesh}'; the batch is still {plan.batch_size}."
        )
    return dataclasses.replace(job, plan=plan)


def replan(job: Job, request: PlanRequest) -> Job:
    """Returns the job with a plan for `request`, and the same global batch."""
    request = dataclasses.replace(request, batch=("sequences_per_batch", job.plan.batch_size))
    training = dataclasses.replace(job.training_spec, plan_request=request)
    plan = make_plan(request, training.footprint)
    text = saved_config.with_values(job.config_text, plan_bindings(plan, training.lengths))
    return dataclasses.replace(job, plan=plan, training=training, config_text=text)
