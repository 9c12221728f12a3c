"""A job on the devices that will run it."""

import dataclasses
from typing import Any, Protocol

from meshrun.cluster import hosts
from meshrun.data.batches.source import TrainingData
from meshrun.data.tokenizers.vocabulary import Vocabularies, from_spec
from meshrun.errors import UsageError
from meshrun.io import cache
from meshrun.job import job_files
from meshrun.job.spec import Job, Program, ProgramRequest
from meshrun.layout.mesh import MeshLayout
from meshrun.libraries import versions
from meshrun.runtime.devices.runtime import Devices
from meshrun.runtime.xla.device_mesh import DeviceMesh


class Builder(Protocol):
    """Supplies what only TensorFlow can make. It imports TensorFlow on first use, if at all."""

    def program(self, job: Job, request: ProgramRequest) -> Program: ...

    def vocabularies(self, job: Job) -> Vocabularies:
        """For a job that holds none."""

    def training_data(self, job: Job) -> TrainingData:
        """For a job whose data is no file."""

    def held_out(self, job: Job, model: Any) -> Any:
        """The `HeldOut` examples for a `TextModel`, for a job that has no --eval_file."""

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
    """From the job itself, from the cache, or newly built."""
    for program in job.programs:
        if program.request == request:
            return program
    if not job.is_cacheable:
        return builder.program(job, request)
    key = repr([versions.code_digest(), job.config_text, job.model, job.target.platform, request])
    content = cache.remembered(
        "programs", key, lambda: job_files.pack(builder.program(job, request))
    )
    return job_files.unpack(content, Program)
