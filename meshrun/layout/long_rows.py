"""The default limits on a model's texts, and how a batch shrinks for long ones."""

from meshrun.layout.batching import round_up

USUAL_LENGTH = 512  # Inference plans its batches for rows of this many tokens.
DEFAULT_INPUT_LIMIT = 4096  # Attention's memory grows with the square of a length.
DEFAULT_OUTPUT_LIMIT = 512


def is_long(length: int) -> bool:
    return length > USUAL_LENGTH


def rows_at(length: int, rows: int, replicas: int, power: int) -> int:
    """Returns the rows of this length that take the memory of `rows` usual ones.

    A row's memory grows with this `power` of its length: 2 for attention, and 1 for KV caches.
    """
    fewer = rows * USUAL_LENGTH**power // max(length, USUAL_LENGTH) ** power
    return round_up(max(1, fewer), replicas)
