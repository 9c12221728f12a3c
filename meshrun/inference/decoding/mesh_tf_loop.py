"""Decodes with Mesh-TF's own loop, on padded batches, where meshrun's does not cover a model."""

from collections.abc import Sequence

import numpy as np

from meshrun.data.tokenizers.vocabulary import EOS, before_eos
from meshrun.inference import program_kinds
from meshrun.inference.decoding.batch import Beam
from meshrun.inference.runner import Runner
from meshrun.job.spec import InferenceSpec


def decode(
    runner: Runner, spec: InferenceSpec, inputs: Sequence[Sequence[int]], best: int
) -> list[list[Beam]]:
    assert spec.search is not None
    examples = [{"inputs": ids} for ids in inputs]
    kind = program_kinds.decoding(runner.job.model, spec, all_beams=best > 1)
    first_try = program_kinds.first_try(kind, spec.search)
    outputs = runner.map(first_try or kind, spec.lengths, examples, "outputs")
    long = [index for index, ids in enumerate(outputs) if EOS not in ids]
    if first_try and long:
        again = runner.map(kind, spec.lengths, [examples[i] for i in long], "outputs")
        for index, ids in zip(long, again, strict=True):
            outputs[index] = ids
    # The loop shows no logits, and repeats one id where they are not finite. Scoring can tell.
    unfinished = ((ids, out) for ids, out in zip(inputs, outputs, strict=True) if EOS not in out)
    stuck = [ids for ids, out in unfinished if len(np.unique(out[out != 0])) < 2]
    if stuck and not spec.has_predict_fn:
        suspect = {"inputs": stuck[0], "targets": [EOS]}
        runner.map(program_kinds.scoring(runner.job.model), spec.lengths, [suspect], "scores")
    return [list(map(Beam, _beams(np.atleast_2d(output))[:best])) for output in outputs]


def _beams(rows: np.ndarray) -> list[list[int]]:
    finished = [[*before_eos(ids), EOS] for ids in rows if EOS in ids]
    return finished or [np.trim_zeros(ids, "b").tolist() for ids in rows]
