"""Compiles the decoding step for devices that need not be here, and lists what writes its caches.

    python tools/checks/cache_writes.py TARGET [flags of meshrun predict]

Each line of JSON is a search: greedy, sampling with every control, and four beams. `writes` counts
the compiled ops whose result is as large as a KV cache, by the op that makes that result. For a
GPU, run it with the compiler of tools/common/gpu_compiler_path.py on PYTHONPATH.
"""

import collections
import dataclasses
import json
import math
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import absent_devices

from meshrun.inference.decoding.slots import Slots
from meshrun.runtime.xla import hlo

_MOVE_NO_DATA = ("parameter", "get-tuple-element", "tuple", "bitcast")
SEARCHES = [{}, {"temperature": 1.0, "top_p": 0.9, "no_repeat_ngram_size": 3}, {"beam_size": 4}]


def facts(slots: Slots) -> dict[str, object]:
    specs = list(slots.caches.values())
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
    with absent_devices.prepared(name, arguments) as prepared:
        spec = prepared.job.inference
        for settings in SEARCHES:
            search = dataclasses.replace(spec.search, **settings)
            slots = prepared.slots(search, spec.lengths["inputs"], search.max_length)
            print(json.dumps({"search": str(search), **facts(slots)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
