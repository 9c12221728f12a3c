"""A job on the devices that will run it."""

import dataclasses
from typing import Any, Protocol

from meshrun.cluster import hosts
from meshrun.data.batches import TrainingData
from meshrun.data.tokenizers import Vocabularies, from_spec
from meshrun.errors import UsageError
from meshrun.io import cache
from meshrun.job import Job, Program, ProgramRequest, job_files
from meshrun.layout import MeshLayout
from meshrun.libraries import versions
from meshrun.runtime.devices.runtime import Devices
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.settings import FIELDS
from meshrun.settings.gin_names import short_name
from meshrun.settings.saved_config import values_in


class Builder(Protocol):
    """Supplies what only TensorFlow can make. It imports TensorFlow on first use, if at all."""

    def program(self, job: Job, request: ProgramRequest) -> Program: ...

    def vocabularies(self, job: Job) -> Vocabularies:
        """Returns the vocabularies of a job that holds none."""

    def training_data(self, job: Job) -> TrainingData:
        """Opens the data of a job that trains on a task or a function."""

    def held_out(self, job: Job, model: Any) -> Any:
        """Returns the `HeldOut` examples for a `TextModel`, if the job has no --eval_file."""

    def release(self) -> None:
        """Frees what it can. It may still be used afterwards."""


@dataclasses.dataclass(frozen=True)
class PlacedJob:
    job: Job
    devices: Devices
    builder: Builder
    model_dir: str | None

    @property
    def vocabularies(self) -> Vocabularies:
        specs = self.job.vocabularies
        return (
            Vocabularies(*map(from_spec, specs)) if specs else self.builder.vocabularies(self.job)
        )

    def mesh(self, layout: MeshLayout) -> DeviceMesh:
        devices = self.devices.usable[: layout.size]
        if len({device.process_index for device in devices}) < hosts.share().count:
            raise UsageError(f"The mesh '{layout}' leaves a whole host idle. Unbind mesh_shape.")
        by_topology = len(devices) == len(self.devices.found) and not self.devices.are_named
        return DeviceMesh(layout, devices, by_topology)

    def program(self, request: ProgramRequest) -> Program:
        return find_program(self.job, request, self.builder)


def find_program(job: Job, request: ProgramRequest, builder: Builder) -> Program:
    """Returns a program from the job itself or the cache, or else builds it."""
    for program in job.programs:
        if program.request == request:
            return program
    if not job.is_cacheable:
        return builder.program(job, request)
    teacher = job.training and job.training.teacher
    models = [_without_inputs(job), job.model, teacher and (teacher.config_text, teacher.model)]
    key = repr([versions.code_digest(), *models, job.target.platform, request])
    content = cache.get_or_make(
        "programs", key, lambda: job_files.pack(builder.program(job, request))
    )
    return job_files.unpack(content, Program)


def _without_inputs(job: Job) -> list[tuple[str, str]]:
    """Returns the bindings of the job's config, but for the values that programs take as inputs."""
    built_in = job.training.built_in if job.training else ()
    inputs = [f for f in FIELDS.values() if f.job == "input" and f.name not in built_in]
    # A rate that is no number is gin's own schedule, which is part of the program.
    names = {short_name(f.gin_name) for f in inputs if job.settings[f.name] is not None}
    names |= set() if "steps" in built_in else {"run.train_steps"}
    return sorted(item for item in values_in(job.config_text).items() if item[0] not in names)
