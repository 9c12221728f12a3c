"""A trained model as functions of text: predict and score."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from meshrun.data.batches import statistics
from meshrun.data.tokenizers import EOS, Vocabularies, cutting
from meshrun.errors import UsageError
from meshrun.inference import int8_check, program_kinds
from meshrun.inference.decoding import bans, mesh_tf_loop, search_rules
from meshrun.inference.decoding.batch import Beam
from meshrun.inference.decoding.decoder import Decoder, Prompt
from meshrun.inference.decoding.samples import SampleNumbers
from meshrun.inference.progress import Progress
from meshrun.inference.results import Wanted
from meshrun.inference.runner import Example, Runner
from meshrun.io import console
from meshrun.job.spec import InferenceSpec, ProgramKind, Search

_ONE = Wanted()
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

    @property
    def has_own_loop(self) -> bool:
        return self._spec.own_loop

    def searching(self, search: Search, seed: int | None = None) -> "TextModel":
        """Returns a model with the same weights and programs, and another search.

        With a `seed`, samples begin at its first. Without one, they go on from this model's.
        """
        other = self.counting_afresh()
        other._spec = dataclasses.replace(self._spec, search=search)
        if seed is not None:
            other.seed = seed
            other.restart_samples()
        search_rules.check(other._spec, self.model)
        return other

    def counting_afresh(self) -> "TextModel":
        """Returns the same model, with counts of its own."""
        other = copy.copy(self)
        other.counts = collections.Counter()
        return other

    def on(self, runner: Runner) -> "TextModel":
        """Returns the same model on another runner, with counts of its own."""
        return TextModel(runner, self.vocabularies, self._spec)

    def restart_samples(self) -> None:
        self._sample_numbers = SampleNumbers()

    def scoring(self, use_predict_fn: bool = False) -> ProgramKind:
        return program_kinds.scoring(self.model, use_predict_fn and self._spec.has_predict_fn)

    def predict(self, texts: Sequence[str]) -> list[str]:
        """Returns each text's prediction. Each call samples alike."""
        return self.predict_ids(self.encode("inputs", texts))

    def predict_ids(self, inputs: Sequence[Sequence[int]]) -> list[str]:
        self.restart_samples()
        with Progress("prediction", len(inputs), not self._is_validation) as progress:
            return [self.texts(beams)[0] for beams in self.decode(inputs, on_end=progress.add)]

    def decode(
        self,
        inputs: Sequence[Sequence[int]],
        wanted: Wanted = _ONE,
        prefixes: Sequence[str] | None = None,
        on_end: Callable[[], None] = lambda: None,
    ) -> Iterator[list[Beam]]:
        """Yields the beams of each input's samples, in order. `prefixes` has each one's own."""
        forced = self._forced_ids(prefixes or [self.search.forced_prefix] * len(inputs))
        numbers = [range(wanted.num_samples)] * len(inputs)
        if self.search.temperature and self._spec.own_loop:
            numbers = [self._sample_numbers.take(ids, wanted.num_samples) for ids in inputs]
        firsts = list(map(Prompt, inputs, forced))
        if firsts:
            int8_check.require_pass(self, lambda: self._decoded_for_check(firsts))
        pairs = zip(firsts, numbers, strict=True)
        prompts = [first._replace(sample=number) for first, own in pairs for number in own]
        return self._decode(prompts, wanted, on_end)

    def _decode(
        self, prompts: Sequence[Prompt], wanted: Wanted, on_end: Callable[[], None]
    ) -> Iterator[list[Beam]]:
        if not self._spec.own_loop:
            self.runner.seed = self.seed
            inputs = [one.ids for one in prompts]
            for beams in mesh_tf_loop.decode(self.runner, self._spec, inputs, wanted.n_best):
                on_end()
                yield beams
            return
        words = self.search.banned_words
        rules = bans.of_words(words, self.vocabularies.targets) if words else None
        decoder = Decoder(
            self.runner, self.search, self.lengths["inputs"], self.seed, wanted, rules
        )
        yield from decoder.decode(prompts, on_end)

    def _forced_ids(self, prefixes: Sequence[str]) -> list[list[int]]:
        vocabulary, texts = self.vocabularies.targets, [*filter(str.strip, dict.fromkeys(prefixes))]
        encoded = dict(zip(texts, vocabulary.encode([text.strip() for text in texts]), strict=True))
        for text, ids in encoded.items():
            if ids:
                search_rules.check_prefix(text, ids, vocabulary.unk_id, self._spec)
        return [encoded.get(text, []) for text in prefixes]

    def _decoded_for_check(self, prompts: Sequence[Prompt]) -> int8_check.Scored:
        """Returns the start of a few predictions as examples, with each token's score."""
        few, most = int8_check.few_of(prompts), min(int8_check.TOKENS, self.lengths["targets"])
        beams = [found[0] for found in self._decode(few, Wanted(log_probs=True), lambda: None)]
        # Scoring takes an id of 0 for padding.
        written = [list(itertools.takewhile(bool, beam.ids[:most])) for beam in beams]
        examples = [self.example(one.ids, ids) for one, ids in zip(few, written, strict=True)]
        if not (self._spec.own_loop and self.model.has_encoder):
            return examples, self.token_scores(examples)
        pairs = zip(beams, written, strict=True)
        return examples, [(beam.log_probs or [])[: len(ids)] for beam, ids in pairs]

    def example(self, inputs: Sequence[int], targets: list[int]) -> Example:
        """Returns what `score` takes, for ids that are ready."""
        if self.model.model_type != "lm":
            return {"inputs": inputs, "targets": targets}
        return {"targets": [*(-token for token in inputs), *targets][-self.lengths["targets"] :]}

    def texts(self, beams: Sequence[Beam]) -> list[str]:
        """Returns the beams' texts, and counts the prediction if it did not end."""
        if EOS not in beams[0].ids and self.model.model_type != "aligned":
            self._count_unfinished(beams[0].ids)
        return [self.vocabularies.targets.decode(beam.ids) for beam in beams]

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

    def examples_after_predicting(self, pairs: Sequence[tuple[str, str]]) -> list[Example]:
        """Returns examples to score, without counting their truncated inputs a second time."""
        truncated = self.counts["inputs"]
        examples = self.scored_examples(pairs)
        self.counts["inputs"] = truncated
        return examples

    def check_int8_on(self, examples: Sequence[Example]) -> None:
        """Before the first scores in int8, compares a few of these examples with float32."""
        if few := int8_check.few_of(examples):
            int8_check.require_pass(self, lambda: (few, self.token_scores(few)))

    def token_scores(self, examples: Sequence[Example]) -> list[list[float]]:
        """Returns the log-probability of each token that an example's score sums over."""
        rows = self.runner.map(self.scoring(), self.lengths, examples, "tokens")
        is_joined = self.model.model_type == "delimited_lm"
        return [
            row[np.flatnonzero(np.greater(one["targets"], 0)) + start].tolist()
            for row, one in zip(rows, examples, strict=True)
            for start in [len(one["inputs"]) if is_joined else 0]
        ]

    def score(self, examples: Sequence[Example], use_predict_fn: bool = False) -> list[float]:
        self.check_int8_on(examples)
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
