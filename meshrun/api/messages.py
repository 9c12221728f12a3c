"""What a caller from Python hears: warnings, notes and progress, and none of the rest."""

import contextlib
from collections.abc import Iterator

from meshrun.io import console
from meshrun.libraries import quiet


@contextlib.contextmanager
def for_python(verbose: bool) -> Iterator[None]:
    """With `verbose`, all that the command would show. Either way it goes to standard error."""
    with contextlib.nullcontext() if verbose else quiet.silenced(), console.for_python(verbose):
        yield
