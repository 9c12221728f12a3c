"""Gin's bindings, with the origin of each and a record of which were read."""

import contextlib
import copy
import dataclasses
import difflib
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gin
from gin import config as gin_state

from meshrun.config import stored
from meshrun.errors import UsageError, blame_input, suggest, summarize
from meshrun.io import console
from meshrun.settings.origin import UNBOUND, Origin, Source
from meshrun.settings.statements import Assignment, Import, Macro, Reference, leaves, map_leaves

_MACRO = "gin.macro"
LIBRARIES = ("mesh_tensorflow", "t5", "seqio", "tensorflow", "gin", "meshrun")
_IMPORT_FIX = "If your own module defines it, name that module with --module_import."


class Key(NamedTuple):
    scope: str
    selector: str
    parameter: str

    @classmethod
    def of(cls, name: str) -> "Key":
        if "." not in name.rpartition("/")[2]:
            return cls(name, _MACRO, "value")
        return cls(*gin_state.ParsedBindingKey.parse(name).scope_selector_arg)

    def __str__(self) -> str:
        if self.selector == _MACRO:
            return self.scope
        name = f"{gin_state._REGISTRY.minimal_selector(self.selector)}.{self.parameter}"
        return f"{self.scope}/{name}" if self.scope else name


@dataclasses.dataclass(frozen=True)
class Binding:
    value: Any  # As gin holds it: references and macros are not evaluated.
    origin: Origin


class Bindings:
    """Owns gin's global config for the length of one run."""

    def __init__(self, skip_unknown: bool = False) -> None:
        self._skip_unknown = skip_unknown
        self._table: dict[Key, Binding] = {}
        self._read: set[Key] = set()
        self._imports: list[str] = []
        self._is_frozen = False
        self.skipped: list[str] = []

    def apply(self, statement: Assignment | Import) -> None:
        self._require_unfrozen()
        if isinstance(statement, Import):
            self._import(statement)
            return
        try:
            key = Key.of(statement.name)
            value = map_leaves(statement.value, _to_gin)
        except (ValueError, KeyError) as error:
            if not self._skip_unknown:
                raise UsageError(f"{statement.origin}: {_explain(statement, error)}") from error
            self.skipped.append(statement.name)
            return
        if statement.origin.is_users:
            self._drop_saved_scoped_copies(key)
        before = self._table.get(key)
        is_flag = (
            statement.origin.where.startswith("--") and statement.origin.where != "--gin_param"
        )
        if is_flag and before and before.origin.where == "--gin_param" and before.value != value:
            console.notice(f"{statement.origin} takes the place of the --gin_param for {key}.")
        self._table[key] = Binding(value, statement.origin)
        gin.bind_parameter(tuple(key), value)

    def bind(self, name: str, value: Any, origin: Origin) -> None:
        self.apply(Assignment(name, value, origin))

    def freeze(self) -> None:
        self._is_frozen = True

    def _require_unfrozen(self) -> None:
        if self._is_frozen:
            raise RuntimeError("The config is frozen. Settle this while it is being built.")

    @contextlib.contextmanager
    def overridden(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Shows gin's own readers these values for a while. The frozen table is untouched."""
        before = {owner: dict(bound) for owner, bound in gin_state._CONFIG.items()}
        try:
            for name, value in values.items():
                gin.bind_parameter(tuple(Key.of(name)), map_leaves(value, _to_gin))
            yield
        finally:
            gin_state._CONFIG.clear()
            gin_state._CONFIG.update(before)

    def uses_only_libraries(self) -> bool:
        """Whether none of the user's own Python is imported, configured or referred to."""
        modules = list(self._imports)
        for key, binding in self._table.items():
            modules.append(gin_state._REGISTRY[key.selector].wrapped.__module__)
            for leaf in leaves(binding.value):
                is_reference = isinstance(leaf, gin_state.ConfigurableReference)
                modules += [leaf.configurable.wrapped.__module__] if is_reference else []
        return all(module.partition(".")[0] in LIBRARIES for module in modules)

    def check_stored_references(self) -> None:
        """Refuses a saved config's unsafe references. Call it before anything is evaluated."""
        for key, binding in self._table.items():
            for leaf in leaves(binding.value) if binding.origin.is_stored else ():
                if isinstance(leaf, gin_state.ConfigurableReference):
                    module, name = leaf.configurable.wrapped.__module__, leaf.configurable.name
                    stored.check_reference(str(key), binding.origin, module, name, leaf.evaluate)

    def is_bound(self, name: str) -> bool:
        return Key.of(name) in self._table

    def get(self, name: str, default: Any = None, counts_as_read: bool = True) -> Any:
        """Returns the evaluated value, or `default` if nothing binds the name."""
        key = Key.of(name)
        if counts_as_read:
            self._read.add(key)
        if key not in self._table:
            return default
        self._require_macros(key)
        with blame_input(f"{self._table[key].origin}: cannot evaluate {name}"):
            return copy.deepcopy(self._table[key].value)

    def peek(self, name: str) -> Any:
        """Returns the value with macros filled in, without evaluating it or marking it read."""
        return self._resolved(Key.of(name))

    def refers_to(self, name: str, function: Any) -> bool:
        value = self.peek(name)
        if isinstance(value, gin_state.ConfigurableReference):
            value = value.configurable.wrapper
        return value is function

    def origin(self, name: str) -> Origin:
        """Returns the most deliberate origin among the binding and the macros in its value."""
        origins = [self._table[key].origin for key in self._with_macros(Key.of(name))]
        return max(origins, key=lambda origin: origin.source, default=UNBOUND)

    def macro_behind(self, name: str) -> str | None:
        return next((str(key) for key in self._with_macros(Key.of(name))[1:]), None)

    def mark_read(self, *names: str) -> None:
        """Counts these bindings as read, though they were not evaluated."""
        for name in names:
            self._read.update(self._with_macros(Key.of(name)))

    def items(self) -> list[tuple[Key, Binding]]:
        return list(self._table.items())

    def as_gin(self, replaced: Mapping[str, Any], omitted: Iterable[str]) -> str:
        """Returns the whole config as a gin file, with some bindings replaced and some left out."""
        config = {owner: dict(values) for owner, values in gin_state._CONFIG.items()}
        for key, binding in self._table.items():
            config[key[:2]][key.parameter] = map_leaves(binding.value, _as_reference)
        for key in map(Key.of, omitted):
            config.get(key[:2], {}).pop(key.parameter, None)
        for name, value in replaced.items():
            key = Key.of(name)
            config.setdefault(key[:2], {})[key.parameter] = map_leaves(value, _to_gin)
        return str(gin_state._config_str({owner: v for owner, v in config.items() if v}))

    def unwritable(self) -> list[str]:
        """Returns the bindings that `as_gin` must leave out. A vocabulary is saved separately."""
        return [
            str(key)
            for key, binding in self._table.items()
            if str(key) != "run.vocabulary"
            and not gin_state._is_literally_representable(map_leaves(binding.value, _as_reference))
        ]

    def report_unread(self) -> None:
        """Warns of each binding that the user gave and nothing has read."""
        operative = gin_state._OPERATIVE_CONFIG
        read = self._read | {
            Key(scope, of, name) for (scope, of), values in operative.items() for name in values
        }
        names = sorted({str(key) for key in read if key.selector != "gin.constant"})
        for key, binding in self._table.items():
            if binding.origin.is_users and binding.origin.must_be_read and not self._was_read(key):
                near = _nearest(str(key), names)
                console.warn(
                    f"{key} ({binding.origin}) has no effect: nothing in this run reads it."
                    + (f" The nearest name that is read is {near}." if near else "")
                )

    def _was_read(self, key: Key) -> bool:
        return key in self._read or any(
            selector == key.selector
            and key.parameter in parameters
            and (not key.scope or f"{scope}/".startswith(f"{key.scope}/"))
            for (scope, selector), parameters in gin_state._OPERATIVE_CONFIG.items()
        )

    def _import(self, statement: Import) -> None:
        if statement.origin.is_stored and not stored.may_import(statement.module):
            self.skipped.append(f"import {statement.module}")
            return
        try:
            importlib.import_module(statement.module)
        except Exception as error:
            is_absent = isinstance(error, ImportError)
            if is_absent and (self._skip_unknown or statement.origin.is_inherited):
                self.skipped.append(f"import {statement.module}")
                return
            fix = (
                "Install it, or add its folder to PYTHONPATH." if is_absent else "Mend the module."
            )
            raise UsageError(
                f"{statement.origin}: cannot import {statement.module}: {summarize(error)}. {fix}"
            ) from error
        self._imports.append(statement.module)
        gin.parse_config(f"import {statement.module}")  # So that a saved config lists it.

    def _drop_saved_scoped_copies(self, key: Key) -> None:
        # An operative config repeats each value under encoder/ and decoder/, and gin
        # prefers those copies to anything the user binds without a scope.
        if key.scope:
            return
        for other, binding in self.items():
            if other.scope and other[1:] == key[1:] and binding.origin.source == Source.SAVED:
                self._remove(other)

    def _remove(self, key: Key) -> None:
        if self._table.pop(key, None):
            del gin_state._CONFIG[key[:2]][key.parameter]
            if not gin_state._CONFIG[key[:2]]:
                del gin_state._CONFIG[key[:2]]

    def _with_macros(self, key: Key) -> list[Key]:
        found = [key] if key in self._table else []
        for current in found:
            macros = _macros_in(self._table[current].value)
            found += [macro for macro in macros if macro in self._table and macro not in found]
        return found

    def _require_macros(self, key: Key) -> None:
        for current in self._with_macros(key):
            for macro in _macros_in(self._table[current].value):
                if macro not in self._table:
                    raise UsageError(
                        f"{self._table[current].origin}: {current} uses %{macro}, which has no "
                        f'value. Set it with --gin_param="{macro} = ...".'
                    )

    def _resolved(self, key: Key, through: tuple[Key, ...] = ()) -> Any:
        if key in through:
            raise UsageError(f"The macro %{key} is defined by itself. Give it a value.")
        if key not in self._table:
            return None

        def fill(leaf: Any) -> Any:
            if getattr(leaf, "selector", None) == "gin.constant":
                return copy.deepcopy(leaf)
            macros = _macros_in(leaf)
            return self._resolved(macros[0], (*through, key)) if macros else leaf

        return map_leaves(self._table[key].value, fill)


@contextlib.contextmanager
def empty_gin_config() -> Iterator[None]:
    """Sets the caller's gin state aside for a run, and puts it back afterwards."""
    stores = (gin_state._CONFIG, gin_state._OPERATIVE_CONFIG, gin_state._IMPORTS)
    before, was_locked = [store.copy() for store in stores], gin.config_is_locked()
    gin.clear_config()
    try:
        yield
    finally:
        gin.clear_config()
        for store, content in zip(stores, before, strict=True):
            store.update(content)
        gin_state._set_config_is_locked(was_locked)


def callers_bindings() -> list[Assignment]:
    """Returns what the calling program has bound in gin itself."""
    origin = Origin(Source.COMMAND, "the caller's gin config", must_be_read=False)
    return [
        Assignment(str(Key(scope, selector, parameter)), value, origin)
        for (scope, selector), values in gin_state._CONFIG.items()
        for parameter, value in values.items()
    ]


def _nearest(name: str, names: list[str]) -> str | None:
    # These are units of the batch size, and only T5 1.0's configs read one as a macro.
    if re.fullmatch(r"(tokens|sequences)_per_(batch|replica)", name) and "run.batch_size" in names:
        return "run.batch_size"
    parameter = name.split(".")[-1]
    parameters = difflib.get_close_matches(parameter, [n.split(".")[-1] for n in names], 1, 0.8)
    alike = [other for other in names if other.split(".")[-1] in parameters]
    return next(iter(difflib.get_close_matches(name, alike, n=1, cutoff=0)), None)


def _as_reference(leaf: Any) -> Any:
    configurable = gin_state._inverse_lookup(leaf) if callable(leaf) else None
    return _to_gin(Reference(configurable.selector)) if configurable else leaf


def _to_gin(leaf: Any) -> Any:
    return gin_state.parse_value(repr(leaf)) if isinstance(leaf, Reference | Macro) else leaf


def _macros_in(value: Any) -> list[Key]:
    return [
        Key("/".join(leaf.scopes), _MACRO, "value")
        for leaf in leaves(value)
        if isinstance(leaf, gin_state.ConfigurableReference) and leaf.selector == _MACRO
    ]


def _explain(statement: Assignment, error: Exception) -> str:
    registry = gin_state._REGISTRY
    references = [leaf.name for leaf in leaves(statement.value) if isinstance(leaf, Reference)]
    for name in filter(None, [statement.configurable, *references]):
        name = name.rpartition("/")[2]
        if not registry.matching_selectors(name):
            depth = name.count(".") + 1
            known = {".".join(selector.split(".")[-depth:]) for selector, _ in registry.items()}
            return f"nothing is called {name}.{suggest(name, known)} {_IMPORT_FIX}"
    if "have a parameter named" in str(error):
        function = registry.get_match(statement.configurable).wrapped
        parameters = [name for name in inspect.signature(function).parameters if name != "self"]
        known = {f"{statement.configurable}.{name}" for name in parameters}
        hint = suggest(statement.name, known) or f" It takes {', '.join(parameters)}."
        return f"{statement.configurable} has no parameter {statement.parameter}.{hint}"
    return summarize(error)
