"""Chooses among a directory's checkpoints.

The original's ways are a step, a list, -1, "all", or None to follow. meshrun adds "best", and
"auto", which is the best of a run that keeps its best, and else the last.
"""

import os
import time
from collections.abc import Iterator
from typing import Any

from meshrun.checkpoints import stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.weights import Weights
from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import saved_config

LATEST, BEST, AUTO = -1, "best", "auto"
POLL_SECONDS = 2.0


def is_selection(value: Any) -> bool:
    return value in (None, "all", BEST, AUTO) or set(map(type, _as_list(value))) == {int}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def default_step(directory: ModelDirectory) -> int | None:
    """Returns the step that "auto" stands for. A best one counts only while the run keeps it."""
    steps = directory.steps()
    if len(steps) < 2:
        return max(steps, default=None)
    saved = saved_config.values_in(directory.config_text(steps[-1]) or "")
    asked = (saved.get(f"meshrun/{name}") for name in ("keep_best", "early_stopping"))
    keeps_best = any(value not in (None, "None", "False") for value in asked)
    best = directory.best_step() if keeps_best else None
    return steps[-1] if best is None else best


def default_checkpoint(folder: str) -> str:
    """Returns the checkpoint that a folder with checkpoints stands for."""
    return stores.prefix_of(folder, default_step(ModelDirectory(folder)) or 0)


def last_checkpoint(name: str) -> str:
    """Returns a folder's last checkpoint, as the original does, and any other name unchanged."""
    folder = os.path.expanduser(name)
    steps = stores.steps_in(folder)
    return stores.prefix_of(folder, steps[-1]) if steps else name


def present_steps(directory: ModelDirectory, selection: Any) -> list[int]:
    """Returns those of the selected steps that exist, for reading their settings beforehand."""
    present = directory.steps()
    if selection == "all":
        return present
    if selection in (AUTO, BEST):
        selection = default_step(directory) if selection == AUTO else directory.best_step()
    wanted = _as_list(selection)
    takes_last = LATEST in wanted or selection is None
    return [step for step in present if step in wanted or (takes_last and step == present[-1])]


def say_if_best(weights: Weights) -> None:
    """Tells the user when a run's best checkpoint is being used in place of its last."""
    if (step := stores.step_of(weights.name)) is None:
        return
    last = last_checkpoint(weights.folder)
    if step != stores.step_of(last) and step == default_step(ModelDirectory(weights.folder)):
        console.notice(f"Using the best checkpoint, step {step:,}. For the last, name {last}.")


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
    if selection in (AUTO, BEST):
        selection = _best_or_default(directory, selection, present[-1])
    if selection == "all":
        steps = [step for step in present if step > skip_until]
    else:
        steps = sorted({present[-1] if step == LATEST else step for step in _as_list(selection)})
    absent = [step for step in steps if step not in present]
    if absent or not steps:
        which = f"at step {console.listed(absent)}" if absent else f"after step {skip_until}"
        raise UsageError(
            f"{directory.path} has no checkpoint {which}. Its steps are "
            f"{console.listed(present, 50)}; -1 means the last."
        )
    return iter(steps)


def _best_or_default(directory: ModelDirectory, selection: str, last: int) -> int:
    found = directory.best_step() if selection == BEST else default_step(directory)
    step: int | None = hosts.from_first(found)
    if step is None:
        raise UsageError(
            f"{directory.path} has no best checkpoint. Train with --keep_best, or name a step."
        )
    if selection == AUTO and step != last:
        console.notice(
            f"Using the best checkpoint, step {step:,}. For the last, add --checkpoint_step={last}."
        )
    return step


def _follow(directory: ModelDirectory, seen: int, stop_after: int | None) -> Iterator[int]:
    """Yields the newest step each time there is a newer one, until the run has finished."""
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
