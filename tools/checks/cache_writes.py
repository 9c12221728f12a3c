"""Compiles the decoding step for devices that need not be here, and lists what writes its caches.

    python tools/checks/cache_writes.py TARGET [flags of meshrun predict]

Each line of JSON is a search: greedy, sampling with every control, and four beams. `writes` counts
the compiled ops whose result is as large as a KV cache, by the op that makes that result. For a
GPU, run it with the compiler of tools/common/gpu_compiler_path.py on PYTHONPATH.
"""

import collections
import contextlib
import dataclasses
import json
import math
import re
import sys

from meshrun.cli.commands import parser_for
from meshrun.commands import requests
from meshrun.config.resolve import resolve
from meshrun.inference.decoding.search import Method
from meshrun.inference.decoding.shapes import Shape
from meshrun.inference.decoding.slots import Slots
from meshrun.io import console
from meshrun.layout import specs
from meshrun.libraries import quiet
from meshrun.prepare.situation import Situation
from meshrun.runtime.devices import gpu_compiler, runtime, tpu_compiler
from meshrun.runtime.xla import hlo
from meshrun.runtime.xla.device_mesh import DeviceMesh

_MOVE_NO_DATA = ("parameter", "get-tuple-element", "tuple", "bitcast")
SEARCHES = [{}, {"temperature": 1.0, "top_p": 0.9, "no_repeat_ngram_size": 3}, {"beam_size": 4}]


def facts(slots: Slots) -> dict[str, object]:
    specs = [spec for spec in slots.portable.inputs.values() if "entries" in spec.names]
    sizes = {slots.mesh.layout.shard_bytes(spec) // spec.item_bytes for spec in specs}
    text, memory = slots.compiled.as_text(), slots.compiled.memory_analysis()
    writes = collections.Counter(
        _root(text, instruction)
        for instruction in hlo.executed(text)
        if instruction.opcode not in _MOVE_NO_DATA
        and any(math.prod(result.shape) in sizes for result in instruction.results)
    )
    return {
        "writes": writes,
        "cache_bytes": sum(map(slots.mesh.layout.shard_bytes, specs)),
        "reused_bytes": memory.alias_size_in_bytes,
        "scratch_bytes": memory.temp_size_in_bytes,
    }


def _root(text: str, instruction: hlo.Instruction) -> str:
    if instruction.opcode != "fusion":
        return instruction.opcode
    callee = re.search(r"calls=(%[\w.-]+)", instruction.attributes)[1]
    body = text[text.index(f"\n{callee} ") :]
    return re.search(r"ROOT \S+ = .*? ([a-z][\w-]*)\(", body)[1]


def main(name: str, *arguments: str) -> None:
    quiet.silence(verbose=False)
    target = specs.parse_target(name)
    devices = runtime.select("cpu", None, None, strict=False).usable
    if target.platform != "cpu":
        devices = {"gpu": gpu_compiler, "tpu": tpu_compiler}[target.platform].devices_of(target)
    options = gpu_compiler.OPTIONS if target.platform == "gpu" else None
    with quiet.importing():
        from meshrun.prepare.preparer import Preparer
    request = requests.inference(parser_for("predict").parse(arguments), "predict")
    with contextlib.ExitStack() as scope, console.stdout_reserved():
        preparer = Preparer(scope)
        job = preparer.prepare(resolve(request), lambda *_: Situation(target)).job
        mesh = DeviceMesh(job.plan.mesh, devices[: job.plan.mesh.size], by_topology=True)
        for settings in SEARCHES:
            search = dataclasses.replace(job.inference.search, **settings)
            lengths = job.inference.lengths["inputs"], search.max_length
            shape = Shape(*lengths, job.plan.microbatch_size, search.beam_size)
            step = preparer.program(job, shape.step(job))
            slots = Slots(step, mesh, Method.of(search), options)
            print(json.dumps({"search": str(search), **facts(slots)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
