"""Looks up seqio tasks and mixtures."""

import importlib
from typing import Any

from meshrun.compat import seqio
from meshrun.errors import UsageError, suggest


def is_registered(name: str) -> bool:
    if name not in _names():
        importlib.import_module("t5.data.mixtures")  # Registers t5's own tasks.
    return name in _names()


def find(name: Any, origin: object) -> Any:
    if not isinstance(name, str) or not is_registered(name):
        raise UsageError(
            f"{origin}: no task or mixture is called {name!r}.{suggest(str(name), _names())} "
            "Name the module that registers it with --module_import, or use a plain file."
        )
    return seqio.get_mixture_or_task(name)


def needs_download(task: Any) -> bool:
    return any(isinstance(one.source, seqio.TfdsDataSource) for one in seqio.get_subtasks(task))


def _names() -> set[str]:
    return {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}
