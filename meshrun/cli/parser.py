"""A parser of flags that fails with one message, and makes a flag of each setting."""

import argparse
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from meshrun.cli import transformers_names
from meshrun.data.objectives import objectives
from meshrun.errors import UsageError
from meshrun.settings import FIELDS, fields
from meshrun.settings.fields import Field
from meshrun.tpu import flags as tpu_flags


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, None, description, allow_abbrev=False, formatter_class=formatter)
        self.takes_command = False  # Whether the words after `--` are another program's.
        self._settings: list[str] = []

    def add_settings(self, *groups: str, only: Collection[str] | None = None) -> None:
        """Adds the flags of the settings in these groups, or just those that `only` names."""
        for group in groups:
            add = self.add_argument_group(group).add_argument
            for name, field in FIELDS.items():
                if field.group != group or (only is not None and name not in only):
                    continue
                self._settings.append(name)
                choices = objectives.names() if name == "objective" else field.choices
                placeholder = {int: "N", float: "X"}.get(
                    field.type, name.rpartition("_")[2].upper()
                )
                options: dict[str, Any] = {
                    "metavar": f"{{{','.join(choices)}}}" if choices else placeholder
                }
                options |= {bool: SWITCH, tuple: {"action": "append"}}.get(field.type, {})
                if field.form is fields.FILES_OR_NONE:
                    options |= {"nargs": "?", "const": fields.OWN_FILES, "metavar": "FILE"}
                add(f"--{name}", help=help_of(field), **options)

    def open_help_with(self, example: str, usual_flags: Sequence[str]) -> None:
        """Puts an example and the usual flags first. argparse has no public way to move a flag."""
        example = textwrap.indent(f"meshrun {example}", "  ")
        self.description = f"{self.description}\n\nexample:\n{example}"
        usual = self.add_argument_group("most people need")
        self._action_groups.insert(0, self._action_groups.pop())
        for action in (self._option_string_actions[f"--{name}"] for name in usual_flags):
            for group in self._action_groups:
                if action in group._group_actions:
                    group._group_actions.remove(action)
            usual._group_actions.append(action)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags = argparse.Namespace()
        if self.takes_command:
            arguments, flags.command = tpu_flags.split_command(arguments)
        flags, unknown = self.parse_known_args(map(self._from_absl, arguments), flags)
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = transformers_names.hint(name, self._option_string_actions)
            if self.takes_command and not name.startswith("-"):
                self.error("Put -- between the flags and the command to run")
            raise UsageError(f"{self.prog} has no flag {name}.{hint} See `{self.prog} --help`.")
        self._refuse_repeats(arguments)
        for name in self._settings:
            if (value := getattr(flags, name)) is not None:
                setattr(flags, name, FIELDS[name].from_flag(value))
        flags.words = [*self.prog.split(), *arguments]
        return flags

    def arguments_for(self, keywords: Mapping[str, Any], function: str) -> list[str]:
        """Returns the flags that a Python function's keywords stand for. None leaves one out."""
        actions = {action.dest: action for action in self._actions if action.dest != "help"}
        arguments = []
        for name, value in keywords.items():
            if name not in actions:
                raise unknown_keyword(function, name, actions)
            is_list = isinstance(value, list | tuple)
            if is_list and not isinstance(actions[name], argparse._AppendAction):
                raise UsageError(f"{function} takes one value as {name}, not {value!r}.")
            values = value if is_list else [value]
            arguments += [f"--{name}={one}" for one in values if one is not None]
        return arguments

    def _refuse_repeats(self, arguments: Sequence[str]) -> None:
        """Refuses a repeated file flag, of which argparse would silently keep the last."""
        names = [self._from_absl(argument).partition("=")[0] for argument in arguments]
        for name, action in self._option_string_actions.items():
            takes_one_file = name.endswith(("_file", "save_predictions")) and not isinstance(
                action, argparse._AppendAction
            )
            if takes_one_file and names.count(name) > 1:
                raise UsageError(f"{name} is repeated, and takes only one file. Give it once.")

    def _from_absl(self, argument: str) -> str:
        """Translates the original's spellings: -flag and, for switches, --noflag."""
        name = re.match(r"--?(no)?(\w+)", argument)
        known = self._option_string_actions
        if name and name[1] and f"--no{name[2]}" not in known and f"--{name[2]}" in known:
            return f"--{name[2]}=false"
        return f"-{argument}" if f"-{argument.partition('=')[0]}" in known else argument


def unknown_keyword(function: str, name: str, known: Collection[str]) -> UsageError:
    return UsageError(f"{function} has no keyword {name}.{transformers_names.hint(name, known)}")


def help_of(field: Field) -> str:
    return field.help + (f" (default: {field.default})" if field.default else "")


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


SWITCH: dict[str, Any] = {"type": _truth, "nargs": "?", "const": True, "metavar": "BOOL"}
