"""What differs between two saved configs."""

from typing import Any

from meshrun.config.origin import UNBOUND
from meshrun.config.statements import Assignment, Reference, map_leaves, parse


def differences(before: str, now: str, only_shared: bool) -> list[str]:
    """The original saves every default too, so with its files `only_shared` names compare."""
    old, new = _values(before), _values(now)
    names = old.keys() & new.keys() if only_shared else old.keys() | new.keys()
    return [
        f"{name}: {old.get(name, 'unbound')} -> {new.get(name, 'unbound')}"
        # Macros first: one of them usually explains several of the rest.
        for name in sorted(names, key=lambda name: ("." in name, name))
        if old.get(name) != new.get(name)
    ]


def _values(text: str) -> dict[str, str]:
    assignments = [s for s in parse(text, lambda _: UNBOUND) if isinstance(s, Assignment)]
    return {_short(a): repr(map_leaves(a.value, _plain)) for a in assignments}


def _short(assignment: Assignment) -> str:
    """Gin writes as much of a module's path as other imports make necessary."""
    if not assignment.configurable:
        return assignment.name
    scope = assignment.name.rpartition("/")[0]
    name = f"{assignment.configurable.rpartition('.')[2]}.{assignment.parameter}"
    return f"{scope}/{name}" if scope else name


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Reference):
        return Reference(leaf.name.rpartition(".")[2], leaf.evaluate)
    return leaf
