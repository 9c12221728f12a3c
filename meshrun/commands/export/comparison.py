"""Compares an export, in its own runtime, with its source on a few inputs."""

import dataclasses
import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshrun.checkpoints import Weights
from meshrun.commands.export.command import Export
from meshrun.data.tokenizers import EOS
from meshrun.errors import MeshrunError
from meshrun.inference.runner import Runner
from meshrun.inference.text_model import TextModel
from meshrun.io import console, storage
from meshrun.job import Search
from meshrun.libraries import quiet
from meshrun.models.export_formats import ExportFormat
from meshrun.runtime.devices import runtime
from meshrun.runtime.xla.placed_job import PlacedJob

_TEXTS = (
    "translate English to German: The house is small.",
    "summarize: It rained all day, so we stayed in and read.",
    "Is ice cold?",
    "1 2 3",
)
_TOKENS = 16  # Of each prediction, where the runtime takes a limit.
# How much less likely than its own the source may find the export's tokens, as a mean of logs.
_TOLERANCE, _TOLERANCE_IF_ROUNDED = 0.02, 1.0


class NotComparedError(Exception):
    """The message is a clause that says why."""


def run(export: Export, form: ExportFormat) -> None:
    """Raises if the export differs from its source. Says so if it cannot tell."""
    try:
        if absent := [name for name in form.runtime if not importlib.util.find_spec(name)]:
            raise NotComparedError(f"that needs {' and '.join(absent)} to be installed")
        if not export.site.request.command:
            raise NotComparedError("that would settle which devices this Python process can use")
        if not storage.is_local(export.folder):
            raise NotComparedError("it is in a bucket")
        if export.job.is_from_folder and export.job.plan.mesh.size > 1:
            raise NotComparedError("the job's programs are for several devices")
        with console.muted():
            verdict = quiet.import_quietly(form.comparer)(export, Source(export))
        console.say(verdict)
    except NotComparedError as reason:
        console.notice(f"The export was not compared with its source, since {reason}.")


class Source:
    """The exported checkpoint as meshrun runs it, on the CPU. Each method gives a verdict."""

    def __init__(self, export: Export) -> None:
        self._export = export
        assert export.job.inference is not None
        self._spec = export.job.inference
        # No character is more than a token, so these are whole under any limit.
        self.texts = [text[: max(1, min(self._spec.lengths.values()) // 2 - 2)] for text in _TEXTS]
        self.limit = min(_TOKENS, self._spec.lengths["targets"])

    @functools.cached_property
    def model(self) -> TextModel:
        job, site = self._export.job, self._export.site
        runtime.select("cpu", None, None, strict=False)
        placed = PlacedJob(job.with_unfused_inference(), runtime.host_cpu(), site.builder, None)
        runner = Runner(placed, is_proved=True)
        runner.use(self._export.weights)
        return TextModel(runner, placed.vocabularies, self._spec)

    def against_greedy(self, runtime_name: str, theirs: Sequence[list[int]]) -> str:
        """Compares greedy predictions of up to `limit` tokens, given in the model's own ids."""
        assert self._spec.search is not None
        greedy = Search(1, 0.0, -1, min(self.limit, self._spec.search.max_length))
        model = self.model.searching(greedy)
        ours = [beams[0].ids for beams in model.decode(model.encode("inputs", self.texts))]
        spec = model.vocabularies.targets.spec
        assert spec is not None
        cut = [spec.special_ids.to_mesh_tf(ids[: greedy.max_length]) for ids in theirs]
        return self._judge(runtime_name, ours, cut, is_greedy=True)

    def against_texts(self, runtime_name: str, theirs: Sequence[str]) -> str:
        """Compares whole predictions, by the export's own search."""
        model = self.model.searching(dataclasses.replace(self.model.search, cuts_at_limit=True))
        encoded = map(model.vocabularies.targets.encode, (model.predict(self.texts), theirs))
        ours, others = ([[*ids, EOS] for ids in rows] for rows in encoded)
        return self._judge(runtime_name, ours, others, model.search.is_greedy)

    def scores(self, weights: Weights | None = None) -> list[float]:
        """Returns the score of each text as its own target, with the source's weights or these."""
        model = self.model
        if weights:
            model = model.on(Runner(model.runner.placed, is_proved=True))
            model.runner.use(weights)
        examples = model.scored_examples([(text, text) for text in self.texts])
        return model.score(examples, use_predict_fn=True)

    def against_scores(self, runtime_name: str, theirs: Sequence[float]) -> str:
        gap = float(np.abs(np.subtract(self.scores(), theirs)).mean())
        if not gap <= _TOLERANCE:
            raise self._mismatch(runtime_name, f"its scores differ by {gap:.2g} on average")
        return f"In {runtime_name}, its scores of {len(theirs)} texts are the source's."

    def _judge(
        self, runtime_name: str, ours: list[list[int]], theirs: list[list[int]], is_greedy: bool
    ) -> str:
        inputs = self.model.encode("inputs", self.texts)
        differing = [one for one in zip(inputs, ours, theirs, strict=True) if one[1] != one[2]]
        same = f"{len(ours) - len(differing)} of {len(ours)} predictions are the source's"
        if not differing:
            return f"In {runtime_name}, {same}."
        gap = sum(self._gap(*one, is_greedy) for one in differing) / len(ours)
        job, request = self._export.job, self._export.site.request
        is_exact = request.quantization == job.model.precision.activations == "float32"
        if not gap <= (_TOLERANCE if is_exact else _TOLERANCE_IF_ROUNDED):
            decode, (_, own, other) = self.model.vocabularies.targets.decode, differing[0]
            found, wanted = (console.quoted(decode(ids), 40) for ids in (other, own))
            raise self._mismatch(runtime_name, f"{same}: it gives {found} in place of {wanted}")
        return f"In {runtime_name}, {same}, and the others part from them at a near tie."

    def _gap(self, inputs: list[int], ours: list[int], theirs: list[int], is_greedy: bool) -> float:
        """Returns how far apart the source scores the two: if greedy, up to where they part."""
        shared = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
        end = shared + 1 if is_greedy else None
        room = self.model.lengths["targets"]
        examples = [self.model.example(inputs, ids[:end][:room]) for ids in (ours, theirs)]
        own, other = self.model.score(examples)
        return abs(own - other)

    def _mismatch(self, runtime_name: str, difference: str) -> MeshrunError:
        is_rounded = self._export.site.request.quantization != "float32"
        fix = "Export again without --quantization" if is_rounded else "Please report this"
        return MeshrunError(
            f"The export in {self._export.folder} does not behave as its source. In "
            f"{runtime_name}, {difference}. Do not use it. {fix}."
        )


def in_new_process(runtime_name: str, **request: Any) -> list[list[int]]:
    """Returns the ids that `runtimes.py` decodes. PyTorch and TensorFlow can crash each other."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("runtimes.py")), runtime_name]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise MeshrunError(
            f"The export in {request['folder']} is written, but {runtime_name} could not run it "
            f"({reason[:300]}). Check that installation, and export again."
        )
    return list(json.loads(done.stdout.splitlines()[-1]))
