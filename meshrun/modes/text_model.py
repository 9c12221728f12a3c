"""A trained model as functions of text: predict and score."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun import console
from meshrun.config.run_config import RunConfig, is_count
from meshrun.data import vocabulary
from meshrun.data.packing import EOS
from meshrun.errors import UsageError
from meshrun.modes.runner import Example, Runner, Work
from meshrun.program import inference
from meshrun.program.model import Model

# Each decoded token costs in proportion to the limit, and most outputs are short.
_FIRST_TRY_TOKENS = 64
_SAMPLER = "Unitransformer.sample_autoregressive"


@dataclasses.dataclass(frozen=True)
class Search:
    beam_size: int
    temperature: float
    top_k: int
    max_length: int

    @property
    def is_greedy(self) -> bool:
        return self.beam_size == 1 and not self.temperature

    def __str__(self) -> str:
        if self.beam_size > 1:
            kind = f"beam search with {self.beam_size} beams"
        elif self.temperature:
            top = f" from the top {self.top_k}" if self.top_k > 0 else ""
            kind = f"sampling{top} at temperature {self.temperature:g}"
        else:
            kind = "greedy"
        return f"{kind}, up to {self.max_length} tokens"


def configured_search(config: RunConfig, model: Model, default_length: int) -> Search:
    bindings = config.bindings
    for setting in ("temperature", "sampling_keep_top_k"):
        # Bitransformer.decode hides the sampler's bindings behind its own defaults.
        names = [f"Bitransformer.decode.{setting}", f"{_SAMPLER}.{setting}"]
        read, hidden = names[::-1] if model.is_language_model else names
        bindings.mark_read(read, hidden)
        if bindings.origin(hidden).source > bindings.origin(read).source:
            bindings.bind(read, bindings.get(hidden), bindings.origin(hidden))
    owner = _SAMPLER if model.is_language_model else "Bitransformer.decode"
    search = Search(
        config.count("Bitransformer.decode.beam_size", 1),
        config.value(
            f"{owner}.temperature",
            0.0,
            lambda t: isinstance(t, int | float) and t >= 0,
            "0 or more",
        ),
        config.value(
            f"{owner}.sampling_keep_top_k", -1, lambda k: k == -1 or is_count(k), "-1 or a count"
        ),
        config.count("Bitransformer.decode.max_decode_length", default_length),
    )
    if search.beam_size > 1 and (search.temperature or search.top_k > 0):
        raise UsageError(
            "Beam search cannot sample. Use a temperature of 0 and no top-k, or one beam."
        )
    if search.beam_size > 1 and not model.has_encoder:
        raise UsageError(
            f"Mesh-TF has no beam search for model_type '{model.model_type}'. Use one beam."
        )
    if search.top_k > 0 and not search.temperature:
        console.notice("Top-k has no effect at temperature 0. To sample, set a temperature.")
    return search


class TextModel:
    def __init__(
        self,
        config: RunConfig,
        runner: Runner,
        model: Model,
        vocabularies: vocabulary.Vocabularies,
        lengths: Mapping[str, int],
        decode_length: int,
    ) -> None:
        self.runner, self.model, self.vocabularies, self.lengths = (
            runner,
            model,
            vocabularies,
            lengths,
        )
        self._config, self._decode_length = config, decode_length
        self._predict_fn = config.function("run.predict_fn")
        self.counts: collections.Counter[str] = collections.Counter()

    @functools.cached_property
    def search(self) -> Search:
        return configured_search(self._config, self.model, self._decode_length)

    def fit_lengths(self, lengths: Mapping[str, int]) -> None:
        """To the data's own lengths, before anything has run."""
        self.lengths, self._decode_length = lengths, max(lengths.values())

    def decoding(self, length: int | None = None, all_beams: bool = False) -> Work:
        length = length or self.search.max_length

        def make(model: Model, rows: int, lengths: Mapping[str, int]) -> Any:
            return inference.decoding(
                model, rows, lengths["inputs"], length, self._predict_fn, all_beams
            )

        # Mesh-TF ends a beam search by the longest input of the batch.
        is_free = self.model.has_encoder and self.search.beam_size == 1 and not self._predict_fn
        return Work(
            f"decode {length} {all_beams}", make, {"inputs": self.lengths["inputs"]}, is_free
        )

    def scoring(self, use_predict_fn: bool = False) -> Work:
        function = self._predict_fn if use_predict_fn else None
        names = ["targets"] if self.model.model_type == "lm" else ["inputs", "targets"]
        make = functools.partial(inference.scoring, predict_fn=function)
        is_free = self.model.model_type != "aligned" and not function
        return Work(f"score {bool(function)}", make, {n: self.lengths[n] for n in names}, is_free)

    def predict(self, texts: Sequence[str], best: int = 1) -> list[list[str]]:
        """For each text, its prediction, or up to `best` beams."""
        return self.predict_ids(self.encode("inputs", texts), best)

    def predict_ids(self, inputs: Sequence[Sequence[int]], best: int = 1) -> list[list[str]]:
        results = []
        for decoded in self.decode_ids(inputs, all_beams=best > 1):
            beams = np.atleast_2d(decoded)
            finished = [ids for ids in beams if EOS in ids]
            self.counts["unfinished"] += not finished
            kept = (finished or list(beams))[:best]
            results.append([vocabulary.decode(self.vocabularies.targets, ids) for ids in kept])
        return results

    def decode_ids(
        self, inputs: Sequence[Sequence[int]], all_beams: bool = False
    ) -> list[np.ndarray]:
        examples = [{"inputs": ids} for ids in inputs]
        work = self.decoding(all_beams=all_beams)
        self.runner.plan(work)
        can_retry = work.rows_are_independent and self.search.is_greedy
        if not can_retry or self.search.max_length <= 2 * _FIRST_TRY_TOKENS:
            return self.runner.map(work, examples, "outputs")
        outputs = self.runner.map(self.decoding(_FIRST_TRY_TOKENS), examples, "outputs")
        if long := [index for index, ids in enumerate(outputs) if EOS not in ids]:
            again = self.runner.map(work, [examples[index] for index in long], "outputs")
            for index, ids in zip(long, again, strict=True):
                outputs[index] = ids
        return outputs

    def scored_examples(
        self, pairs: Sequence[tuple[str, str]], score_eos: bool = True
    ) -> list[Example]:
        inputs, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if self.model.model_type != "lm":
            columns = (self.encode("inputs", inputs), self.encode("targets", targets, score_eos))
            return [{"inputs": i, "targets": t} for i, t in zip(*columns, strict=True)]
        # Negative ids are read but not scored.
        prefixes, rests = (
            vocabulary.encode(self.vocabularies.targets, t) for t in (inputs, targets)
        )
        joined = ([-i for i in prefix] + ids for prefix, ids in zip(prefixes, rests, strict=True))
        return [{"targets": self._fit("targets", ids, add_eos=False)} for ids in joined]

    def score(self, examples: Sequence[Example], use_predict_fn: bool = False) -> list[float]:
        scores = self.runner.map(self.scoring(use_predict_fn), examples, "scores")
        return [float(score) for score in scores]

    def encode(self, feature: str, texts: Sequence[str], add_eos: bool = True) -> list[list[int]]:
        encoded = vocabulary.encode(getattr(self.vocabularies, feature), [t.strip() for t in texts])
        # A plain language model continues its input, which therefore must not end.
        return [
            self._fit(feature, ids, add_eos and self.model.model_type != "lm") for ids in encoded
        ]

    def report_counts(self) -> None:
        for feature, flag in (("inputs", "input"), ("targets", "target")):
            if self.counts[feature]:
                console.warn(
                    f"{console.counted(self.counts[feature], flag)} truncated to "
                    f"{self.lengths[feature]} tokens. --{flag}_sequence_length allows more."
                )
        if self.counts["unfinished"]:
            console.warn(
                f"{console.counted(self.counts['unfinished'], 'prediction')} reached the limit of "
                f"{self.search.max_length} tokens without ending. Raise max_decode_length."
            )
        self.counts.clear()

    def _fit(self, feature: str, ids: list[int], add_eos: bool) -> list[int]:
        room = self.lengths[feature] - add_eos
        self.counts[feature] += len(ids) > room
        return ids[:room] + [EOS] * add_eos
