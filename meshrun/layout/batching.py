"""Batch and microbatch arithmetic, with the original's meanings."""

from meshrun.errors import UsageError
from meshrun.layout.mesh import divisors

BatchSpec = tuple[str, int]
_MOST_TOKENS = 2**27  # T5 took 2**20. A host holds several batches at once.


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
