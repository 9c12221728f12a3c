"""Plain language modelling: each token is predicted from those before it."""

from meshrun.data.examples import Examples
from meshrun.data.objectives.objective import Lengths, Objective, Transform, chunks_of


def _transform(lengths: Lengths, *_: object) -> Transform:
    """Cuts documents that are too long for a row into several examples."""
    room = lengths["targets"] - 1  # EOS takes the last place.
    return lambda documents, _: Examples.of(
        [[piece] for ids in documents for piece in chunks_of(ids, room)]
    )


LANGUAGE_MODEL = Objective("lm", _transform, features=("targets",))
