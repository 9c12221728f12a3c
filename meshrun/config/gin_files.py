"""Finds gin files and parses them, with their includes, into statements."""

import codecs
import contextlib
import os
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from gin import config_parser

from meshrun.config import stored
from meshrun.config.bindings import Bindings, empty_gin_config
from meshrun.errors import UsageError, suggest
from meshrun.io import storage
from meshrun.libraries import versions
from meshrun.settings import Origin, Source
from meshrun.settings.statements import Assignment, Import, Include, Macro, Reference, Statement

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, beside it in a checkout.
MESHRUN_GIN = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"
# Found without importing their packages, which would take seconds.
T5_GIN = Path(str(versions.folder_of("t5")), "models", "gin")
MTF_GIN = Path(str(versions.folder_of("mesh_tensorflow")), "transformer", "gin")
DEFAULTS = str(MTF_GIN / "defaults.gin")
_WRITTEN_BY_GIN = re.compile(r"^# Parameters for [\w./]+:\s*\n# ={20}", re.MULTILINE)


class GinFiles:
    """Resolves names itself, because gin crashes on some missing relative paths."""

    def __init__(self, location_prefixes: Sequence[str] = ()) -> None:
        packaged = [T5_GIN, MESHRUN_GIN, MESHRUN_GIN.parent, MTF_GIN]
        self._folders = ["", *location_prefixes, *map(str, packaged)]
        self.saved_folders: list[str] = []  # Where each operative config that was read lies.

    def read(
        self, name: str, included_by: Sequence[str] = (), is_stored: bool = False
    ) -> list[Assignment | Import]:
        path = self._find(name, included_by)
        if path in included_by:
            raise UsageError(
                f"{name} includes itself, through {included_by[-1]}. Drop one include."
            )
        text = _decode(storage.read_bytes(path), path)
        source = _source_of(path, text)
        if source == Source.SAVED:
            self.saved_folders.append(os.path.dirname(path))
        label = "Mesh-TF's defaults.gin" if path == DEFAULTS else name
        is_stored = is_stored or source == Source.SAVED
        statements = parse(text, lambda line: Origin(source, f"{label}:{line}", True, is_stored))
        return self._expand(statements, [*included_by, path])

    def read_binding(self, text: str, where: str = "--gin_param") -> list[Assignment | Import]:
        return self._expand(parse(text.strip(), lambda _: Origin(Source.COMMAND, where)), [])

    def read_job(self, text: str) -> list[Assignment | Import]:
        origin = Origin(Source.COMMAND, "the job's config", is_stored=True)
        return self._expand(parse(text, lambda _: origin), [])

    def _expand(
        self, statements: Sequence[Assignment | Import | Include], chain: Sequence[str]
    ) -> list[Assignment | Import]:
        expanded: list[Assignment | Import] = []
        for statement in statements:
            if isinstance(statement, Include):
                expanded += self.read(statement.filename, chain, statement.origin.is_stored)
            else:
                expanded.append(statement)
        return stored.without_places(expanded)

    def _find(self, name: str, included_by: Sequence[str]) -> str:
        # The original's search order, then the folders around the including file.
        beside = [os.path.dirname(path) for path in included_by[-1:]]
        folders = [*self._folders, *beside, *map(os.path.dirname, beside)]
        for folder in folders if storage.is_local(name) else [""]:
            path = os.path.join(folder, os.path.expanduser(name))
            if storage.is_file(path):
                return storage.absolute(path)
        known = [str(p.relative_to(f)) for f in (T5_GIN, MESHRUN_GIN) for p in f.rglob("*.gin")]
        needed = f", included by {included_by[-1]}," if included_by else ""
        raise UsageError(
            f"The gin file {name}{needed} was not found.{suggest(name, known)} "
            "Give its full path, or its folder with --gin_location_prefix."
        )


@contextlib.contextmanager
def scratch_config(statements: Iterable[Assignment | Import]) -> Iterator[Bindings]:
    """Sets the run's config aside for another: Mesh-TF's defaults, and then these."""
    with empty_gin_config():
        bindings = Bindings()
        for statement in [*GinFiles().read(DEFAULTS), *statements]:
            bindings.apply(statement)
        bindings.check_stored_references()
        yield bindings


def _decode(content: bytes, path: str) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"The gin file {path} is not UTF-8 text. Save it as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


def _source_of(path: str, text: str) -> Source:
    if path == DEFAULTS:
        return Source.DEFAULT
    if path.startswith((str(T5_GIN), str(MTF_GIN))):
        return Source.PACKAGED
    if "operative_config" in os.path.basename(path) or _WRITTEN_BY_GIN.search(text):
        return Source.SAVED
    return Source.FILE


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def parse(text: str, origin_of_line: Callable[[int], Origin]) -> list[Statement]:
    statements: list[Statement] = []
    try:
        for parsed in config_parser.ConfigParser(text, _Delegate()):
            origin = origin_of_line(parsed.location.line_num)
            if isinstance(parsed, config_parser.BindingStatement):
                scoped = "/".join(filter(None, [parsed.scope, parsed.selector]))
                name = ".".join(filter(None, [scoped, parsed.arg_name]))
                statements.append(Assignment(name, parsed.value, origin))
            elif isinstance(parsed, config_parser.ImportStatement):
                statements.append(Import(parsed.module, origin))
            elif isinstance(parsed, config_parser.IncludeStatement):
                statements.append(Include(parsed.filename, origin))
    except SyntaxError as error:
        line = (error.text or "").strip()[:200]
        reason = (
            "that is no gin value"
            if "malformed" in error.msg
            else error.msg.splitlines()[0].rstrip(".")
        )
        raise UsageError(
            f"{origin_of_line(error.lineno or 1)}: cannot parse {line!r}: {reason}. "
            "A binding reads name = value, with text in quotes: MIXTURE_NAME = 'my_task'."
        ) from error
    except (tokenize.TokenError, ValueError, TypeError) as error:
        last_line = max(1, len(text.splitlines()))
        raise UsageError(
            f"{origin_of_line(last_line)}: cannot parse it: {error.args[0]}. "
            "Look for an unclosed bracket or quote."
        ) from error
    return statements
