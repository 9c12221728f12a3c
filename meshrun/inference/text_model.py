"""A trained model as functions of text: predict and score."""

import collections
import copy
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from meshrun.data.batches import statistics
from meshrun.data.tokenizers import EOS, Vocabularies, cutting
from meshrun.errors import UsageError
from meshrun.inference import program_kinds
from meshrun.inference.decoding import mesh_tf_loop, search_rules
from meshrun.inference.decoding.batch import Beams
from meshrun.inference.decoding.decoder import Decoder, SampleNumbers
from meshrun.inference.runner import Example, Runner, chunks
from meshrun.io import console
from meshrun.job.spec import InferenceSpec, ProgramKind, Search
from meshrun.layout.batching import round_up
from meshrun.libraries import versions

_CHOICE_TOKENS = 1024  # In a replica's batch. Each has logits for the whole vocabulary.
_LOOP_TOKENS = 16


class TextModel:
    def __init__(self, runner: Runner, vocabularies: Vocabularies, spec: InferenceSpec) -> None:
        self.runner = runner
        self.model = runner.job.model
        self.vocabularies = vocabularies
        self.lengths = spec.lengths
        self._spec = spec
        self.seed = runner.job.settings.run.seed
        self._sample_numbers = SampleNumbers()
        self._is_validation = runner.job.mode == "train"  # There, no long text may end the run.
        self.counts: collections.Counter[str] = collections.Counter()

    @property
    def search(self) -> Search:
        assert self._spec.search is not None
        return self._spec.search

    def searching(self, search: Search, seed: int | None = None) -> "TextModel":
        """Returns a model with the same weights, programs and counts, and another search.

        With a `seed`, samples begin at its first. Without one, they go on from this model's.
        """
        other = copy.copy(self)
        other._spec = dataclasses.replace(self._spec, search=search)
        if seed is not None:
            other.seed = seed
            other.restart_samples()
        search_rules.check(other._spec, self.model)
        return other

    def restart_samples(self) -> None:
        self._sample_numbers = SampleNumbers()

    def scoring(self, use_predict_fn: bool = False) -> ProgramKind:
        return program_kinds.scoring(self.model, use_predict_fn and self._spec.has_predict_fn)

    def predict(self, texts: Sequence[str], best: int = 1) -> list[list[str]]:
        """Returns each text's prediction, or up to `best` beams. Each call samples alike."""
        self.restart_samples()
        return list(self.stream(texts, best))

    def predict_ids(self, inputs: Sequence[Sequence[int]]) -> list[list[str]]:
        self.restart_samples()
        return list(map(self._texts, self.decode_ids(inputs)))

    def stream(self, texts: Sequence[str], best: int = 1, samples: int = 1) -> Iterator[list[str]]:
        """Yields each text's `best` beams or its samples, in order, as soon as they are ready."""
        found = map(self._texts, self.decode_ids(self.encode("inputs", texts), best, samples))
        return ([text for one in own for text in one] for own in chunks(found, samples))

    def decode_ids(
        self, inputs: Sequence[Sequence[int]], best: int = 1, samples: int = 1
    ) -> Iterator[Beams]:
        if self._spec.own_loop:
            decoder = Decoder(self.runner, self.search, self.lengths["inputs"])
            numbers = [range(samples)] * len(inputs)
            if self.search.temperature:
                numbers = [self._sample_numbers.take(ids, samples) for ids in inputs]
            return decoder.decode(inputs, self.seed, best, numbers)
        self.runner.seed = self.seed
        repeated = [ids for ids in inputs for _ in range(samples)]
        return iter(mesh_tf_loop.decode(self.runner, self._spec, repeated, best))

    def _texts(self, beams: Beams) -> list[str]:
        if EOS not in beams[0] and self.model.model_type != "aligned":
            self._count_unfinished(beams[0])
        return [self.vocabularies.targets.decode(ids) for ids in beams]

    def _count_unfinished(self, ids: list[int]) -> None:
        """Counts a prediction that did not end, or raises if a default limit cut it short."""
        search = self.search
        if search.is_limited_by_input and len(ids) < search.max_length:
            self.counts["cut by input"] += 1
        elif search.cuts_at_limit or self._is_validation or _is_in_a_loop(ids):
            self.counts["unfinished"] += 1
        else:
            start = console.quoted(self.vocabularies.targets.decode(ids), 40)
            raise UsageError(
                f"The prediction {start} did not end within {search.max_length:,} tokens, the "
                "default limit. Give --max_decode_length, at which predictions are then cut."
            )

    def choice_probabilities(self, texts: Sequence[str], choices: Sequence[str]) -> np.ndarray:
        """Returns probabilities as [text, choice]. Each row sums to 1."""
        if self.model.has_encoder and self._spec.own_loop and versions.can_prepare():
            table = self._scores_of_packed(texts, self.encode("targets", choices))
        else:
            pairs = [(text, choice) for text in texts for choice in choices]
            table = np.array(self.score(self.scored_examples(pairs)))
        table = table.reshape(len(texts), len(choices)).astype(np.float64)
        return np.asarray(np.exp(table - np.logaddexp.reduce(table, axis=1, keepdims=True)))

    def _scores_of_packed(self, texts: Sequence[str], choices: list[list[int]]) -> np.ndarray:
        """Scores all the choices in one row, so that each input is encoded once."""
        sizes = [len(ids) for ids in choices]
        packed = {
            "targets": [token for ids in choices for token in ids],
            "targets_position": [position for size in sizes for position in range(size)],
            "targets_subsegmentation": np.repeat(np.arange(len(sizes)) + 1, sizes).tolist(),
        }
        examples = [{"inputs": ids, **packed} for ids in self.encode("inputs", texts)]
        length = round_up(sum(sizes), 8)
        limits = {"inputs": self.lengths["inputs"], **dict.fromkeys(packed, length)}
        rows = max(1, _CHOICE_TOKENS // length) * self.runner.job.plan.mesh.replicas
        scores = self.runner.map(program_kinds.CHOICES, limits, examples, "scores", rows)
        starts = np.cumsum([0, *sizes[:-1]])
        return np.array([np.add.reduceat(row, starts) for row in scores])

    def scored_examples(
        self, pairs: Sequence[tuple[str, str]], score_eos: bool = True
    ) -> list[Example]:
        inputs, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if self.model.model_type != "lm":
            columns = (self.encode("inputs", inputs), self.encode("targets", targets, score_eos))
            return [{"inputs": i, "targets": t} for i, t in zip(*columns, strict=True)]
        # Negative ids are read but not scored.
        prefixes, rests = map(self.vocabularies.targets.encode, (inputs, targets))
        joined = [[-i for i in prefix] + ids for prefix, ids in zip(prefixes, rests, strict=True)]
        self._require_room("targets", joined, add_eos=False)
        return [{"targets": self._fit("targets", ids, add_eos=False)} for ids in joined]

    def score(self, examples: Sequence[Example], use_predict_fn: bool = False) -> list[float]:
        scores = self.runner.map(self.scoring(use_predict_fn), self.lengths, examples, "scores")
        return [float(score) for score in scores]

    def encode(self, feature: str, texts: Sequence[str], add_eos: bool = True) -> list[list[int]]:
        vocabulary = getattr(self.vocabularies, feature)
        encoded = vocabulary.encode([text.strip() for text in texts])
        # A plain language model continues its input, which therefore must not end.
        add_eos = add_eos and self.model.model_type != "lm"
        self._require_room(feature, encoded, add_eos)
        self.counts["tokens"] += sum(map(len, encoded))
        self.counts["unknown tokens"] += sum(ids.count(vocabulary.unk_id) for ids in encoded)
        room = self.lengths[feature] - add_eos
        self.counts[feature] += sum(len(ids) > room for ids in encoded)
        encoded = cutting.cut_on_all_hosts(texts, encoded, vocabulary, room, feature)
        return [self._fit(feature, ids, add_eos) for ids in encoded]

    def report_counts(self) -> None:
        for feature, flag in (("inputs", "input"), ("targets", "target")):
            if self.counts[feature]:
                console.warn(
                    f"{console.counted(self.counts[feature], flag)} truncated to "
                    f"{self.lengths[feature]} tokens. --{flag}_sequence_length allows more."
                )
        statistics.warn_of_unknown(self.counts["unknown tokens"] / max(1, self.counts["tokens"]))
        if search := self._spec.search:
            self._report_decoding(search)
        self.counts.clear()

    def _report_decoding(self, search: Search) -> None:
        if count := self.counts["unfinished"]:
            cause = "without ending. Raise max_decode_length"
            if not search.cuts_at_limit:
                cause = "in a loop of repeated words, which --no_repeat_ngram_size would prevent"
            console.warn(
                f"{console.counted(count, 'prediction')} reached the limit of "
                f"{search.max_length} tokens {cause}."
            )
        if count := self.counts["cut by input"]:
            console.warn(
                f"{console.counted(count, 'prediction')} reached the limit for beams, "
                f"{search.length_multiplier:g} times the input's tokens plus "
                f"{search.length_constant:g}, without ending. Raise "
                "Bitransformer.decode.decode_length_constant, or set a length_penalty."
            )

    def _require_room(self, feature: str, rows: Sequence[list[int]], add_eos: bool) -> None:
        """Raises if a length limit that the user did not choose would cut a text."""
        longest = max(rows, key=len, default=[])
        noun, size, limit = feature[:-1], len(longest) + add_eos, self.lengths[feature]
        if size > limit and not (feature in self._spec.cuts or self._is_validation):
            start = getattr(self.vocabularies, feature).decode([abs(i) for i in longest[:40]])
            raise UsageError(
                f"The {noun} {console.quoted(start, 40)} has {size:,} tokens, and the limit is "
                f"{limit:,}. --{noun}_sequence_length={size} reads it whole, and a lower value "
                "cuts it."
            )

    def _fit(self, feature: str, ids: list[int], add_eos: bool) -> list[int]:
        room = self.lengths[feature] - add_eos
        self.counts[feature] += len(ids) > room
        return [*ids[:room], EOS] if add_eos else ids[:room]


def _is_in_a_loop(ids: list[int]) -> bool:
    """Returns whether the last tokens have come before, in the same order."""
    size = min(_LOOP_TOKENS, len(ids) // 2)
    return any(ids[start : start + size] == ids[-size:] for start in range(len(ids) - size))
