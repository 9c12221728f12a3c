"""Batch and microbatch arithmetic, with the original's meanings, and fewer rows for long texts."""

from meshrun.errors import UsageError
from meshrun.layout.mesh import divisors

BatchSpec = tuple[str, int]
_MOST_TOKENS = 2**27  # T5 took 2**20. A host holds several batches at once.
USUAL_LENGTH = 512  # Inference plans its batches for rows of this many tokens.
DEFAULT_INPUT_LIMIT = 4096  # Attention's memory grows with the square of a length.
DEFAULT_OUTPUT_LIMIT = 512


def global_batch(spec: BatchSpec, longest: int, replicas: int, exact: bool = True) -> int:
    """Returns the sequences in a batch. Tokens are rounded down unless they must be `exact`."""
    method, amount = spec
    if method.startswith("tokens"):
        if exact and amount % longest:
            nearest = max(1, round(amount / longest)) * longest
            raise UsageError(
                f"The batch size {spec} is not a whole number of sequences of {longest} tokens. "
                f"Use {nearest} tokens, or ('sequences_per_batch', N)."
            )
        amount = max(1, amount // longest)
    rows = amount * replicas if method.endswith("replica") else amount
    if rows * longest > _MOST_TOKENS:
        raise UsageError(
            f"A batch of {rows:,} sequences of {longest:,} tokens is over the limit of "
            f"{_MOST_TOKENS:,} tokens. Lower --batch_size, or run.batch_size."
        )
    return rows


def microbatch_count(batch_per_replica: int, longest: int, tokens_per_microbatch: int) -> int:
    """Returns the fewest equal microbatches within the token limit. 0 means no limit."""
    if not tokens_per_microbatch:
        return 1
    limit = max(1, tokens_per_microbatch // longest)
    return batch_per_replica // max(d for d in divisors(batch_per_replica) if d <= limit)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def is_long(length: int) -> bool:
    return length > USUAL_LENGTH


def rows_at(length: int, rows: int, replicas: int, power: int) -> int:
    """Returns the rows of this length that take the memory of `rows` usual ones.

    A row's memory grows with this `power` of its length: 2 for attention, and 1 for KV caches.
    """
    fewer = rows * USUAL_LENGTH**power // max(length, USUAL_LENGTH) ** power
    return round_up(max(1, fewer), replicas)
