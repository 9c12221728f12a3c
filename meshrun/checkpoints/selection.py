"""The original's ways of choosing checkpoints: a step, a list, -1, "all", or None to follow."""

import time
from collections.abc import Iterator
from typing import Any

from meshrun import console, hosts
from meshrun.checkpoints import stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.errors import UsageError

LATEST, BEST = -1, "best"
POLL_SECONDS = 2.0


def is_selection(value: Any) -> bool:
    steps = value if isinstance(value, list | tuple) else [value]
    return value in (None, "all", BEST) or (
        len(steps) > 0 and all(type(step) is int for step in steps)
    )


def select(
    directory: ModelDirectory, selection: Any, skip_until: int = 0, stop_after: int | None = None
) -> Iterator[int]:
    """Checks the selection at once, and then yields its steps."""
    if selection is None:
        return _follow(directory, skip_until, stop_after)
    present = hosts.from_first(directory.steps())
    if not present:
        stores.refuse_if_index_is_missing(directory.path)
        raise UsageError(
            f"{directory.path} has no checkpoint. Check --model_dir; for a Hugging Face model, "
            "use --pretrained."
        )
    if selection == "all":
        steps = [step for step in present if step > skip_until]
    else:
        wanted = selection if isinstance(selection, list | tuple) else [selection]
        steps = sorted({present[-1] if step == LATEST else step for step in wanted})
    absent = [step for step in steps if step not in present]
    if absent or not steps:
        which = f"at step {console.listed(absent)}" if absent else f"after step {skip_until}"
        raise UsageError(
            f"{directory.path} has no checkpoint {which}. Its steps are "
            f"{console.listed(present, 50)}; -1 means the last."
        )
    return iter(steps)


def _follow(directory: ModelDirectory, seen: int, stop_after: int | None) -> Iterator[int]:
    """The newest checkpoint, each time there is a newer one, until the run has finished."""
    is_waiting = False
    while True:
        newer = [step for step in hosts.from_first(directory.steps()) if step > seen]
        allowed = [step for step in newer if stop_after is None or step <= stop_after]
        if allowed:
            seen, is_waiting = allowed[-1], False
            yield seen
        last_step = (directory.record(seen) or {}).get("last_step")
        if seen in (last_step, stop_after) or len(allowed) < len(newer):
            return
        if not (allowed or is_waiting):
            console.say(f"Waiting for a new checkpoint in {directory.path}. Ctrl-C ends this.")
            is_waiting = True
        time.sleep(0 if allowed else POLL_SECONDS)
