"""What a reader has to say of its files. The same remark on many files is made once."""

from meshrun.io import console


class Remarks:
    def __init__(self) -> None:
        self.path = ""  # Of the file that is being read.
        self._paths: dict[tuple[str, str], dict[str, None]] = {}

    def say(self, message: str) -> None:
        before, path, after = message.partition(self.path) if self.path else (message, "", "")
        paths = self._paths.setdefault((before, after), {})
        if path:
            paths[path] = None

    def note(self, message: str) -> None:
        self.say(f"{console.NOTE} {message}")

    @property
    def lines(self) -> list[str]:
        """For `console.say`, with the facts before the notes."""
        lines = []
        for (before, after), paths in self._paths.items():
            more = console.counted(len(paths) - 1, "more file")
            rest = f" (Likewise {more}.)" if len(paths) > 1 else ""
            lines.append(before + next(iter(paths), "") + after + rest)
        return sorted(lines, key=lambda line: line.startswith(console.NOTE))
