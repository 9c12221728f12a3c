"""Collects what a reader has to say about its files, so that each thing is said once."""

from typing import NamedTuple

from meshrun.io import console


class Remark(NamedTuple):
    is_notice: bool  # The user may want to act on it.
    text: str

    def show(self) -> None:
        (console.notice if self.is_notice else console.status)(self.text)

    def __str__(self) -> str:
        return f"{console.NOTE} {self.text}" if self.is_notice else self.text


class Remarks:
    def __init__(self) -> None:
        self.path = ""  # Of the file that is being read.
        self._paths: dict[tuple[bool, str, str], dict[str, None]] = {}

    def say(self, message: str, is_notice: bool = False) -> None:
        before, path, after = message.partition(self.path) if self.path else (message, "", "")
        paths = self._paths.setdefault((is_notice, before, after), {})
        if path:
            paths[path] = None

    def note(self, message: str) -> None:
        self.say(message, is_notice=True)

    def merged(self) -> list[Remark]:
        """Returns the facts and then the notices. Those that differ only in their file are one."""
        found = []
        for (is_notice, before, after), paths in self._paths.items():
            more = console.counted(len(paths) - 1, "more file")
            rest = f" (Likewise {more}.)" if len(paths) > 1 else ""
            found.append(Remark(is_notice, before + next(iter(paths), "") + after + rest))
        return sorted(found, key=lambda remark: remark.is_notice)
