"""What can be asked of a search, and what Python gets back. Importing it needs no jax."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The candidates to find for each input."""

    n_best: int = 1
    num_samples: int = 1
    mbr: bool = False  # Whether the first is the one that agrees most with the others.
    log_probs: bool = False

    @property
    def count(self) -> int:
        return self.n_best * self.num_samples


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A text that the model wrote, and how likely the model finds it."""

    text: str
    log_prob: float  # As `Model.score` gives it: a natural log, with the EOS.
    tokens: tuple[str, ...] = dataclasses.field(repr=False)
    token_log_probs: tuple[float, ...] = dataclasses.field(repr=False)  # They sum to `log_prob`.


@dataclasses.dataclass(frozen=True)
class Ranked:
    """A passage, and how relevant the model finds it."""

    index: int  # Its place among the passages as they were given.
    score: float  # The natural log of the probability that it is relevant.
    passage: str


@dataclasses.dataclass(frozen=True)
class Generation(Candidate):
    """The prediction for one input. It is also the first of its `candidates`."""

    candidates: tuple[Candidate, ...] = dataclasses.field(repr=False)
