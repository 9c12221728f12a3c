"""Plans a training job again with plain attention, for where the fused kernels cannot be used."""

import dataclasses

from meshrun.job import Job
from meshrun.runtime.xla import kernel_check
from meshrun.training import memory


def after_failure(job: Job, error: kernel_check.KernelError) -> Job:
    """Returns the job with plain attention, unless the user insists on the kernels."""
    kernel_check.announce_failure(error, job.settings.launch.attention)
    return with_plain_attention(job)


def with_plain_attention(job: Job) -> Job:
    """Returns the job planned again for the same batch, since plain attention needs more memory."""
    request = job.training_spec.plan_request
    request = dataclasses.replace(request, forms=request.forms.unfused, too_large=None)
    return memory.replan(job.with_unfused_inference(), request)
