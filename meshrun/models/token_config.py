"""The special ids in a Hugging Face config."""

from typing import NamedTuple

from meshrun.errors import UsageError
from meshrun.job.special_ids import EOS, PAD, SpecialIds
from meshrun.models.family import Config

_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")


class TokenIds(NamedTuple):
    """In the model's own numbering."""

    special: SpecialIds = SpecialIds()
    start: int = PAD  # What the decoder reads first.

    @property
    def as_config(self) -> dict[str, int]:
        return dict(zip(_KEYS, (self.special.pad, self.special.eos, self.start), strict=True))


def read(config: Config, name: str) -> TokenIds:
    """Returns a config's ids. Those that it leaves out are T5's."""
    pad, eos, start = (_one_id(config, key, name) for key in _KEYS)
    eos = EOS if eos is None else eos
    # Transformers masks padding by position, so there it may be EOS too. Here it needs its own id.
    padding = next((one for one in (pad, start, PAD) if one not in (None, eos)), None)
    if padding is None:
        raise UsageError(
            f"{name} has only the id {eos} for padding, EOS and the decoder's start. Give its "
            "config.json a pad_token_id that no text uses."
        )
    return TokenIds(SpecialIds(padding, eos), padding if start is None else start)


def _one_id(config: Config, key: str, name: str) -> int | None:
    value, size = config.get(key), config.get("vocab_size")
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if value is None:
        return None
    if type(value) is not int or value < 0 or (isinstance(size, int) and value >= size):
        raise UsageError(
            f"{name} has {key} {value!r:.80}, and that must be one id of its vocabulary. "
            "Correct its config.json."
        )
    return value
