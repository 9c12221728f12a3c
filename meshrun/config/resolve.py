"""Resolves a request into its settings, once, from the config's text and without TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.config import inheritance, obsolete
from meshrun.config.bindings import LIBRARIES
from meshrun.errors import UsageError, suggest
from meshrun.settings import Request, precedence
from meshrun.settings.fields import PREFIX, Field, Section
from meshrun.settings.gin_names import short_name
from meshrun.settings.origin import CHOSEN, UNBOUND, Origin, Source
from meshrun.settings.sections import DECODER, FIELDS, SAMPLER, Settings
from meshrun.settings.statements import (
    Assignment,
    Import,
    Macro,
    Reference,
    Statements,
    is_plain,
    last_assignment,
    last_value,
    leaves,
)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A request with all that it inherits. It is plain data, which a child process can take."""

    request: Request
    statements: Statements
    settings: Settings
    left_to_gin: Mapping[str, str]  # Settings that only gin can evaluate, with their gin names.
    saved_folders: Sequence[str]  # Where each operative config that was read lies.
    starts_from_pretrained_config: bool

    @property
    def trains_on_files(self) -> bool:
        function = last_value(self.statements, "run.train_dataset_fn")
        return isinstance(function, Reference) and function.name.endswith("tsv_dataset_fn")

    @property
    def own_imports(self) -> list[Import]:
        """The imports of anything but the libraries that meshrun builds on."""
        imports = (s for s in self.statements if isinstance(s, Import))
        return [one for one in imports if one.module.partition(".")[0] not in LIBRARIES]


def resolve(request: Request) -> Resolved:
    gathered = inheritance.gather(request)
    statements = obsolete.translate(
        gathered.statements, request.additional_deprecated_gin_references
    )
    _refuse_unknown_names(statements)
    values, origins, left_to_gin = {}, {}, {}
    for name, field in FIELDS.items():
        gin_name = _deciding_name(field, statements)
        if not (assignment := last_assignment(statements, gin_name)):
            continue
        value, origins[name] = last_value(statements, gin_name), _origin(statements, gin_name)
        if not is_plain(value):
            left_to_gin[name] = gin_name
            continue
        if name == "train_file":  # A saved mixture has a list for each source.
            value = inheritance.paths_in(value)
        with tolerating_gins_forms(field):
            values[name] = field.validate(value, assignment.origin)

    for name in _giving_way(statements, values, origins):
        del values[name]
        names = set(map(short_name, gin_names_of(FIELDS[name])))
        statements = [s for s in statements if short_name(getattr(s, "name", "")) not in names]
    is_unchosen = _origin(statements, "run.optimizer").source == Source.DEFAULT
    if request.trains and values.get("lora_rank") and not values.get("optimizer") and is_unchosen:
        values["optimizer"] = "adamw"
        statements.append(Assignment(f"{PREFIX}optimizer", "adamw", CHOSEN))
    return Resolved(request, statements, Settings.of(**values), left_to_gin, *gathered[1:])


def tolerating_gins_forms(field: Field) -> contextlib.AbstractContextManager[None]:
    """Leaves a setting unset if gin has more forms for it, such as a schedule for the rate."""
    has_more = field.gin and field.section is not Section.DECODING
    return contextlib.suppress(*([UsageError] if has_more else []))


def gin_names_of(field: Field) -> list[str]:
    """Returns a setting's gin name, and its language-model twin if it has one."""
    has_twin = field.name in ("temperature", "keep_top_k")
    return [field.gin_name, *([field.gin_name.replace(DECODER, SAMPLER)] if has_twin else [])]


def _deciding_name(field: Field, statements: Statements) -> str:
    """Returns the gin name that counts: the more deliberate twin, or the one the model reads."""
    names = gin_names_of(field)
    if len(names) == 1:
        return names[0]
    if last_value(statements, "run.model_type") in ("lm", "delimited_lm"):
        names.reverse()
    names = [name for name in names if last_assignment(statements, name)] or names
    return max(names, key=lambda name: _origin(statements, name).source)


def _origin(statements: Statements, name: str) -> Origin:
    """Returns the most deliberate origin among a binding and the macros in its value."""
    found = last_assignment(statements, name)
    if found is None:
        return UNBOUND
    others = [statement for statement in statements if statement is not found]
    macros = (_origin(others, leaf.name) for leaf in leaves(found.value) if isinstance(leaf, Macro))
    return max([found.origin, *macros], key=lambda origin: origin.source)


def _giving_way(
    statements: Statements, values: Mapping[str, Any], origins: Mapping[str, Origin]
) -> set[str]:
    """Returns the settings that a more deliberate one replaces."""
    inherited = {name: value for name, value in values.items() if origins[name].is_inherited}
    given = {name: value for name, value in values.items() if name not in inherited}
    replaced = precedence.superseded(inherited, given)
    for old, new in replaced.items():
        precedence.announce(old, origins[new])
    names, last_step = set(replaced), _origin(statements, "run.train_steps")
    if "steps" in values and last_step.source > origins["steps"].source:
        names.add("steps")
    return names | ({"epochs"} if "epochs" in inherited and last_step.is_users else set())


def _refuse_unknown_names(statements: Statements) -> None:
    known = [field.gin_name for field in FIELDS.values() if not field.gin]
    for one in statements:
        if isinstance(one, Assignment) and one.name.startswith(PREFIX) and one.name not in known:
            of_flag = FIELDS.get(one.name.removeprefix(PREFIX))
            hint = f" Its gin name is {of_flag.gin}." if of_flag else suggest(one.name, known)
            raise UsageError(f"{one.origin}: no setting {one.name}.{hint}")
