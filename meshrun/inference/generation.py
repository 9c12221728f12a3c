"""A prediction with all that can be asked of it: candidates, tokens and log-probabilities."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from meshrun.data.tokenizers import token_texts
from meshrun.inference import agreement, windows
from meshrun.inference.decoding.batch import Beam
from meshrun.inference.results import Candidate, Generation, Wanted
from meshrun.inference.runner import Example
from meshrun.inference.text_model import TextModel


@dataclasses.dataclass(frozen=True)
class Found:
    """One candidate, as the search left it."""

    text: str
    beam: Beam


def candidates(
    model: TextModel,
    texts: Sequence[str],
    wanted: Wanted,
    on_end: Callable[[], None],
    prefixes: Sequence[str] | None = None,
) -> Iterator[list[Found]]:
    """Yields each text's beams or samples, with the prediction first, as soon as they are ready."""
    inputs = model.encode("inputs", texts)
    decoded = model.decode(inputs, wanted, prefixes, on_end)
    for samples in windows.chunks(decoded, wanted.num_samples):
        found = [
            Found(*pair) for one in samples for pair in zip(model.texts(one), one, strict=True)
        ]
        if wanted.mbr:
            found = [found[index] for index in agreement.ranking([one.text for one in found])]
        yield found


def log_probs(
    model: TextModel, texts: Sequence[str], groups: Sequence[Sequence[Found]]
) -> list[list[float]]:
    """Returns each candidate's log-probability, which is what `meshrun score` gives its text."""
    scored = _scored(model, texts, groups, lambda examples: [[x] for x in model.score(examples)])
    return [[sum(values) for _, values in group] for group in scored]


def in_full(
    model: TextModel, texts: Sequence[str], groups: Sequence[Sequence[Found]]
) -> Iterator[Generation]:
    """Yields the results that Python gets."""
    spell = functools.partial(token_texts.shown, vocabulary=model.vocabularies.targets)
    scored = _scored(model, texts, groups, model.token_scores)
    for group, scores in zip(groups, scored, strict=True):
        every = tuple(
            Candidate(one.text, sum(values), tuple(map(spell, ids)), tuple(values))
            for one, (ids, values) in zip(group, scores, strict=True)
        )
        yield Generation(**vars(every[0]), candidates=every)


def _scored(
    model: TextModel,
    texts: Sequence[str],
    groups: Sequence[Sequence[Found]],
    score: Callable[[list[Example]], list[list[float]]],
) -> list[list[tuple[list[int], list[float]]]]:
    """Returns the ids of each candidate's text, and log-probabilities that sum to its score.

    The search has them already, unless it spelled the text in other tokens than the usual.
    """
    flat = [(text, one) for text, group in zip(texts, groups, strict=True) for one in group]
    examples = model.examples_after_predicting([(text, one.text) for text, one in flat])
    ids = [[token for token in example["targets"] if token > 0] for example in examples]
    known = [
        one.beam.log_probs if one.beam.ids == own and model.model.has_encoder else None
        for own, (_, one) in zip(ids, flat, strict=True)
    ]
    others = iter(score([e for e, values in zip(examples, known, strict=True) if values is None]))
    pairs = ((own, values or next(others)) for own, values in zip(ids, known, strict=True))
    return [[next(pairs) for _ in group] for group in groups]
