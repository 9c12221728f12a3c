"""Exact match, BLEU and ROUGE, with the libraries and the settings that t5 uses."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

_ROUGES = ("rouge1", "rouge2", "rougeLsum")
NAMES = ("exact_match", "bleu", *_ROUGES)


def measure(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    import sacrebleu  # These take a second to import, which a run's first step need not wait for.
    from rouge_score import rouge_scorer, scoring

    pairs = list(zip(targets, predictions, strict=True))
    bleu = sacrebleu.corpus_bleu(
        list(predictions), [list(targets)], smooth_method="exp", smooth_value=0.0, tokenize="intl"
    )
    scorer, samples = rouge_scorer.RougeScorer(list(_ROUGES)), scoring.BootstrapAggregator()
    for pair in pairs:  # rougeLsum takes each line for a sentence.
        samples.add_scores(scorer.score(*(text.replace(" . ", " .\n") for text in pair)))
    with seeded_numpy():  # ROUGE is the middle of a bootstrap sample.
        rouges = samples.aggregate()
    return {
        "exact_match": 100 * float(np.mean([target == text for target, text in pairs])),
        "bleu": float(bleu.score),
        **{name: 100 * float(rouges[name].mid.fmeasure) for name in _ROUGES},
    }


@contextlib.contextmanager
def seeded_numpy() -> Iterator[None]:
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)
