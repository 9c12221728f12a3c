"""What a caller from Python hears: warnings, notes and progress, and none of the rest."""

import contextlib
import re
import warnings
from collections.abc import Iterator

from meshrun.io import console
from meshrun.libraries import quiet

_SHOWN = re.compile(
    r"note: |Reading |(Inputs|Targets) |.* class names: |step \d|validation at step "
    r"|Stopping early|Nothing to do"
)


@contextlib.contextmanager
def for_python(verbose: bool) -> Iterator[None]:
    """With `verbose`, all that the command would show. Either way it goes to standard error."""

    def is_shown(message: str) -> bool:
        if not message.startswith(console.WARNING):
            return verbose or bool(_SHOWN.match(message))
        # `warnings.warn` would show a text once in a session, though each call has its own inputs.
        text = message.removeprefix(console.WARNING).strip()
        warnings.warn_explicit(text, UserWarning, "meshrun", 0)
        return False

    libraries = contextlib.nullcontext() if verbose else quiet.silenced()
    with (
        libraries,
        console.stdout_reserved(),
        console.details_shown(verbose),
        console.filtered(is_shown),
    ):
        yield
