"""Prepares `meshrun predict` for devices that need not be here, and compiles its programs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun.cli.commands import parser_for
from meshrun.commands import requests
from meshrun.config.resolve import resolve
from meshrun.inference.decoding.search import Method
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.decoding.slots import Slots
from meshrun.io import console
from meshrun.job import Job, ProgramRequest, Search
from meshrun.layout import specs
from meshrun.libraries import quiet
from meshrun.prepare.situation import Situation
from meshrun.runtime.devices import gpu_compiler, runtime, tpu_compiler
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import InferenceProgram


@dataclasses.dataclass
class Prepared:
    job: Job
    preparer: Any
    mesh: DeviceMesh
    options: Any  # For the compiler.

    def slots(self, search: Search, inputs: int, outputs: int) -> Slots:
        shape = Shape(inputs, outputs, self.job.plan.microbatch_size, search.beam_size)
        step = self.preparer.program(self.job, shape.step(self.job))
        return Slots(step, self.mesh, Method.of(search), self.options)

    def program(self, request: ProgramRequest) -> InferenceProgram:
        return InferenceProgram(self.preparer.program(self.job, request), self.mesh, self.options)


@contextlib.contextmanager
def prepared(name: str, flags: Sequence[str]) -> Iterator[Prepared]:
    """For a GPU, the process needs the compiler of gpu_compiler_path.py on its PYTHONPATH."""
    quiet.silence(verbose=False)
    target = specs.parse_target(name)
    devices = runtime.select("cpu", None, None, strict=False).usable
    if target.platform != "cpu":
        devices = {"gpu": gpu_compiler, "tpu": tpu_compiler}[target.platform].devices_of(target)
    with quiet.importing():
        from meshrun.prepare.preparer import Preparer
    request = requests.inference(parser_for("predict").parse(flags), "predict")
    with contextlib.ExitStack() as scope, console.stdout_reserved():
        preparer = Preparer(scope)
        job = preparer.prepare(resolve(request), lambda *_: Situation(target)).job
        mesh = DeviceMesh(job.plan.mesh, devices[: job.plan.mesh.size], by_topology=True)
        yield Prepared(
            job, preparer, mesh, gpu_compiler.OPTIONS if target.platform == "gpu" else None
        )
