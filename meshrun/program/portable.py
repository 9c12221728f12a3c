"""The training step as a file that jax alone can run: a zip of the module and a description."""

import io
import json
import zipfile

import jax

from meshrun import storage
from meshrun.program.train_step import TrainStep


def export(step: TrainStep) -> jax.export.Exported:
    return jax.export.export(step.function, platforms=["cpu", "cuda", "tpu"])(*step.arguments)


def save(step: TrainStep, path: str) -> None:
    description = {
        "mesh": step.plan.mesh.axes,
        "flops": step.flops,
        "weights": list(step.weights),
        "vocabulary_size": min(
            size for v in step.weights.values() for n, size in v.dims if n == "vocab"
        ),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("step.json", json.dumps(description))
        archive.writestr("step.jax_export", bytes(export(step).serialize()))
    storage.write(path, content.getvalue())
