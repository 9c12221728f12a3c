"""Decides what a new run does about text that its vocabulary lacks: add it, or stop."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.cluster import hosts
from meshrun.data.tokenizers import round_trip
from meshrun.errors import UsageError
from meshrun.io import console

# Under T5's vocabulary, German lacks under 1% of its letters, and Russian over 20%.
MOST_FOREIGN = 0.15
TO_KEEP = "--keep_vocabulary trains with this one as it is."


@dataclasses.dataclass(frozen=True)
class Gaps:
    """What a vocabulary lacks for some training data."""

    lost: dict[str, int]  # What the targets lose, with the number of targets that do.
    foreign: dict[str, float]  # For each side, the share of its letters that are unknown.

    @classmethod
    def of(cls, summaries: Iterable[Mapping[str, Any]]) -> "Gaps":
        """Adds up summaries of a `round_trip.Census`."""
        lost, counts = collections.Counter[str](), collections.Counter[str]()
        for summary in summaries:
            lost.update(summary["lost"])
            counts.update({key: summary[key] for key in round_trip.LETTER_COUNTS})
        foreign = {
            side: counts[f"foreign_in_{side}"] / max(1, counts[f"letters_in_{side}"])
            for side in round_trip.SIDES
        }
        return cls(dict(lost), foreign)

    @classmethod
    def on_all_hosts(cls, summaries: Iterable[Mapping[str, Any]]) -> "Gaps":
        """Adds up all hosts' summaries, since they must arrive at the same vocabulary."""
        own = [{key: one[key] for key in ("lost", *round_trip.LETTER_COUNTS)} for one in summaries]
        return cls.of(one for of_host in hosts.gather(own) for one in of_host)

    @property
    def other_script(self) -> str | None:
        """Returns the reason not to train, if the vocabulary was made for another script."""
        side, share = max(self.foreign.items(), key=lambda item: item[1])
        if share <= MOST_FOREIGN:
            return None
        return (
            f"The vocabulary was made for another script: it lacks {share:.0%} of the letters of "
            f"the {side}, and the limit is {MOST_FOREIGN:.0%}. Start from a model that has them, "
            f"such as google/mt5-small or google/byt5-small. {TO_KEEP}"
        )

    def require_script(self) -> None:
        if self.other_script:
            raise UsageError(self.other_script)

    def require_none(self, why: str) -> None:
        """Stops where nothing more can be added. `why` gives the reason and the fix."""
        self.require_script()
        if self.lost:
            raise UsageError(
                f"The vocabulary cannot write what the targets hold: "
                f"{round_trip.named(self.lost)}. {why}"
            )


def forecast(census: round_trip.Census, is_training: bool) -> None:
    """Tells the user of `meshrun data` what training would do about this file's text."""
    gaps = Gaps.of([census.summary])
    if is_training and gaps.other_script:
        console.warn(f"Training would stop. {gaps.other_script}")
        return
    if lost := census.lost_by("inputs"):
        console.say(f"  The vocabulary lacks, of the inputs: {round_trip.named(lost)}.")
    if gaps.lost:
        then = " A new training run adds them." if is_training else ""
        console.say(f"  The vocabulary lacks, of the targets: {round_trip.named(gaps.lost)}.{then}")
