"""The ids and the special tokens that every kind of vocabulary has."""

import re
from collections.abc import Callable, Sequence

from meshrun.errors import UsageError
from meshrun.job.special_ids import EOS as EOS
from meshrun.job.special_ids import PAD as PAD

MOST_IDS, MOST_EXTRA_IDS = 2**21, 10_000
SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")  # In the order of their ids.
UNKNOWN = SPECIAL_TOKENS.index("<unk>")
SENTINEL = re.compile(r"<extra_id_\d+>")


def check_id(token: str, number: int) -> None:
    if not 0 <= number < MOST_IDS:
        raise UsageError(
            f"The tokenizer gives {token!r} the id {number:,}, and ids must be from 0 to "
            f"{MOST_IDS - 1:,}. Correct its files, or name another with --vocabulary."
        )


def check_extra_ids(count: int) -> None:
    if not 0 <= count <= MOST_EXTRA_IDS:
        raise UsageError(
            f"The vocabulary has {count:,} extra_ids, and they must be from 0 to "
            f"{MOST_EXTRA_IDS:,}. Correct that, or name another with --vocabulary."
        )


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def sentinel_ids(id_of: Callable[[str], int | None]) -> list[int]:
    """Returns the ids of <extra_id_0>, <extra_id_1> and so on, as far as there are any."""
    ids: list[int] = []
    while (found := id_of(sentinel(len(ids)))) is not None:
        ids.append(found)
    return ids


def before_eos(ids: Sequence[int]) -> list[int]:
    tokens = [int(token) for token in ids]
    return tokens[: tokens.index(EOS)] if EOS in tokens else tokens
