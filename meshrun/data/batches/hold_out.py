"""--hold_out: which examples of the training files are kept for validation."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from meshrun.errors import UsageError
from meshrun.settings import Settings

_HASHES = 2**64


@dataclasses.dataclass(frozen=True)
class Split:
    """Splits examples by their input's hash, so neither their order nor the other rows matter."""

    share: float
    seed: int

    @classmethod
    def of(cls, settings: Settings) -> "Split | None":
        if settings.run.hold_out and settings.run.eval_file:
            raise UsageError(
                "--hold_out and --eval_file both say what to validate on. Give one of the two. "
                + how_to_clear("hold_out")
            )
        return cls(settings.run.hold_out, settings.run.seed) if settings.run.hold_out else None

    def hold_out_hash(self, text: str) -> int | None:
        """Returns the input's hash if it is held out, and None if it is trained on."""
        words = " ".join(text.split())  # A tokenizer may not see a difference in spacing.
        digest = hashlib.blake2b(f"{self.seed} {words}".encode(), digest_size=8).digest()
        number = int.from_bytes(digest, "little")
        return number if number < self.share * _HASHES else None

    def record(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what a checkpoint keeps. The held-out inputs are known by their hashes' sum."""
        inputs = f"{summary['held_out_hash_sum'] % _HASHES:016x}"
        return {"share": self.share, "seed": self.seed, "inputs": inputs}


def how_to_clear(setting: str) -> str:
    return f'If a saved config sets it, --gin_param="meshrun/{setting} = None" clears it.'


def check_same(
    before: Mapping[str, Any] | None, now: Mapping[str, Any] | None, is_same_content: bool
) -> None:
    """Checks that a resume keeps the split, so that it never validates on what it trained on."""
    was, asked = _in_flags(before), _in_flags(now)
    if is_same_content and (before or {}).get("inputs") != (now or {}).get("inputs"):
        change = f"now has {asked}" if asked != was else "now has another input column or template"
        raise UsageError(
            f"The run began with {was} and {change}, which moves examples between training and "
            "validation. Resume it as it began, or train in a new --model_dir."
        )
    if not is_same_content and now and asked != was:
        raise UsageError(
            f"The run had {was}, and now has {asked} on other files, so it could be validated on "
            "examples that it has trained on. Keep the split, or validate on an --eval_file."
        )


def _in_flags(record: Mapping[str, Any] | None) -> str:
    return f"--hold_out={record['share']} --seed={record['seed']}" if record else "no --hold_out"
