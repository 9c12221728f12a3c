"""Reports what tokenized files hold, and how much the sequence lengths will cut."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.batches.packing import Features
from meshrun.data.readers.remarks import Remark
from meshrun.data.tokenizers import round_trip
from meshrun.io import console

_PERCENTILES = (50, 90, 99, 100)
_MANY_UNKNOWN, _MANY_TRUNCATED = 0.02, 0.05
_LENGTH_MULTIPLE = 32


def token_count(summary: Mapping[str, Any]) -> int:
    return sum(length * count for feature in summary["histograms"] for length, count in feature)


def percentile(histogram: Sequence[Sequence[int]], percent: float) -> int:
    """Returns a percentile of the examples' lengths, counting their EOS."""
    lengths, counts = np.array(histogram).T
    return int(lengths[np.searchsorted(np.cumsum(counts), counts.sum() * percent / 100)]) + 1


def length_for(histogram: Sequence[Sequence[int]], percent: float) -> int:
    """Returns a round sequence length that holds this percentage of the examples."""
    return round_length(percentile(histogram, percent))


def round_length(tokens: int) -> int:
    return math.ceil(tokens / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE


def of_lengths(histogram: Sequence[Sequence[int]], limit: int) -> dict[str, Any]:
    cut = sum(count for length, count in histogram if length + 1 > limit)
    return {
        "length": limit,
        "percentiles": {f"p{percent}": percentile(histogram, percent) for percent in _PERCENTILES},
        "truncated": cut,
        "truncated_share": cut / sum(count for _, count in histogram),
        "histogram": [[length + 1, count] for length, count in histogram],
    }


def lengths_in_words(name: str, feature: Mapping[str, Any]) -> str:
    median, most, nearly_all, longest = feature["percentiles"].values()
    return (
        f"  {name}: median {median} tokens, 90% {most}, 99% {nearly_all}, longest {longest}; "
        f"{feature['truncated']:,} ({feature['truncated_share']:.1%}) truncated to "
        f"{feature['length']}"
    )


def warn_of_truncation(name: str, feature: Mapping[str, Any]) -> None:
    if feature["truncated_share"] > _MANY_TRUNCATED:
        fitting = length_for([(length - 1, count) for length, count in feature["histogram"]], 99)
        console.warn(
            f"{feature['truncated_share']:.1%} of the {name} are cut to {feature['length']} "
            f"tokens. --{name[:-1]}_sequence_length {fitting} would hold 99% of them whole."
        )


def warn_of_unknown(share: float) -> None:
    if share > _MANY_UNKNOWN:
        console.warn("Much of the text is not in the vocabulary. Try one made for its language.")


def describe(
    summary: Mapping[str, Any], lengths: Mapping[str, int], sample: Features, is_text: bool
) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "examples": summary["examples"],
        "skipped_rows": summary["skipped"],
        "unknown_token_share": summary["unknown_tokens"] / max(1, token_count(summary)),
        "packing_efficiency": {name: float((sample[name] != 0).mean()) for name in lengths},
        "features": {},
    }
    for is_notice, text in summary["notes"]:
        Remark(is_notice, text.replace(f" {os.getcwd()}{os.sep}", " ")).show()  # Shorter paths.
    share = f" (the first host's share of {hosts.share().count})" if hosts.share().count > 1 else ""
    count = console.counted(summary["examples"], "line" if is_text else "example")
    first = " -> ".join(console.quoted(text, 60) for text in summary["first_example"])
    console.say(f"Data{share}: {count}, the first being {first}")
    full = ", ".join(f"{name} {share:.0%}" for name, share in facts["packing_efficiency"].items())
    console.detail(
        f"  {facts['unknown_token_share']:.1%} unknown tokens, packing efficiency {full}"
    )
    warn_of_unknown(facts["unknown_token_share"])
    if is_text:  # Text is cut into pieces, and nothing is lost.
        return facts
    for (name, limit), histogram in zip(lengths.items(), summary["histograms"], strict=True):
        feature = facts["features"][name] = of_lengths(histogram, limit)
        tell = console.say if feature["truncated_share"] else console.detail
        tell(lengths_in_words(name, feature))
        warn_of_truncation(name, feature)
    facts["lossy_targets"] = round_trip.report(summary)
    return facts
