"""Declares a setting, and checks a value against its declaration."""

import codecs
import contextlib
import dataclasses
import enum
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from meshrun.errors import UsageError

PREFIX = "meshrun/"  # Our gin names are macros, which the original ignores in a saved config.
TAB_SPELLINGS = ("tab", r"\t")
_LARGEST = 10**15  # For a number that states no limit. A float holds it exactly.
_NUMBER = r" *([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *"
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    tuple: "text, or a list of texts",
}


class Section(enum.StrEnum):
    """A group of settings. It decides which later runs inherit them."""

    MODEL = enum.auto()  # Inherited by everything.
    DECODING = enum.auto()  # Inherited by everything.
    DATA = enum.auto()  # Inherited by whatever reads the same file.
    OPTIMIZER = enum.auto()  # Inherited by a resume.
    RUN = enum.auto()  # Inherited by a resume.
    LAUNCH = enum.auto()  # Inherited by nothing.


ALWAYS_INHERITED = (Section.MODEL, Section.DECODING)


class Form(NamedTuple):
    """A rule that a value must meet, beyond its type and its range."""

    accepts: Callable[[Any], Any]
    description: str


@dataclasses.dataclass(frozen=True)
class Field:
    """All that meshrun knows of one setting. Its flag, keyword and help come from here."""

    default: Any
    group: str  # The flag's heading in --help. Commands take whole groups. "internal" has no flags.
    help: str
    least: float | None = None
    most: float | None = None
    form: Form | None = None
    gin: str | None = None  # The original's name for it. Without one, it is `meshrun/NAME`.
    is_saved: bool = True  # False where a saved config records its effect under another name.
    # When a prepared job takes it: for any command, only for using a model, or as a program's
    # input, whose value a cached job does not depend on. None is settled in preparing.
    job: Literal["any", "use", "input"] | None = None
    # These three come from the section's class.
    name: str = ""
    section: Section = Section.RUN
    annotation: Any = None

    @property
    def gin_name(self) -> str:
        return self.gin or PREFIX + self.name

    @property
    def choices(self) -> tuple[str, ...]:
        literals = (t for t in self._alternatives if typing.get_origin(t) is Literal)
        return next(map(typing.get_args, literals), ())

    @property
    def type(self) -> type:
        first = self._alternatives[0]
        return str if self.choices else typing.get_origin(first) or first

    @property
    def _alternatives(self) -> tuple[Any, ...]:
        parts = typing.get_args(self.annotation)
        return parts if type(None) in parts else (self.annotation,)

    def validate(self, value: Any, where: object) -> Any:
        """Returns the value in the setting's own type, or raises a message that starts `where`."""
        if value is None and self.default in (None, ()):
            return self.default
        wanted, most = self._alternatives[0], _LARGEST if self.most is None else self.most
        if self.type in (int, float):
            wanted = Annotated[self.type, msgspec.Meta(ge=self.least, le=most)]
        if self.type is tuple and isinstance(value, str | list | tuple):
            value = tuple(filter(None, [value] if isinstance(value, str) else value))
            if self.form is FILES_OR_NONE:  # It is also a switch.
                value = tuple(one for one in value if str(one).lower() != "false")
        elif type(value) is int and self.name.endswith(("_column", "_limit")):
            value = str(value)
        try:
            value = msgspec.convert(value, wanted)
        except msgspec.ValidationError as error:
            expected = self._expected(value, most)
            raise UsageError(f"{where}: {self.name} must be {expected}, not {value!r}.") from error
        if self.form and not self.form.accepts(value):
            expected = self.form.description
            raise UsageError(f"{where}: {self.name} must be {expected}, not {value!r:.200}.")
        return value

    def from_flag(self, text: Any, where: str = "") -> Any:
        """Validates a flag's text, or the texts of a flag that may be repeated."""
        with contextlib.suppress(ValueError):  # The message then says what was expected.
            text = self.type(text) if self.type in (int, float) else text
        return self.validate(text, where or f"--{self.name}")

    def _expected(self, value: Any, most: float) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.type in (int, float) and type(value) in (int, self.type):
            number = "a number of " if value != value else ""  # NaN.
            return f"at most {most:,}" if value > most else f"{number}at least {self.least}"
        return _TYPE_NAMES[self.type]


def setting(default: Any, group: str, text: str, **rules: Any) -> Any:
    """Declares a field of a section. `rules` are those of `Field`."""
    return dataclasses.field(
        default=default, metadata={Field: Field(default, group, text, **rules)}
    )


def parse_size(text: str) -> int | None:
    """Returns the bytes of a size such as 12GiB, or None if it is no size."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d+)?) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not match:
        return None
    power = " KMGT".index((match[2] or " ").upper())
    size = float(match[1]) * (1024 if match[3] else 1000) ** power
    return int(size) if size <= _LARGEST else None


def parse_range(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,10}):(\d{1,10})", text)
    return (int(match[1]), int(match[2])) if match and int(match[1]) <= int(match[2]) else None


def parse_denoisers(text: str) -> list[tuple[float, float]]:
    """Returns each mean span and density of a text such as 3:0.15,8:0.5, or none if it is wrong."""
    matches = [re.fullmatch(f"{_NUMBER}:{_NUMBER}", item) for item in text.split(",")]
    pairs = [(float(match[1]), float(match[2])) for match in matches if match]
    are_right = all(span >= 1 and 0.01 <= density <= 0.9 for span, density in pairs)
    # Spans need text between them.
    have_room = are_right and all(density / span <= 1 - density for span, density in pairs)
    return pairs if all(matches) and have_room else []


def parse_shares(text: str) -> list[float]:
    """Returns three numbers that are not all 0, or none."""
    match = re.fullmatch(",".join([_NUMBER] * 3), text)
    shares = list(map(float, match.groups())) if match else []
    return shares if any(shares) else []


def parse_trackers(text: str | None) -> list[str]:
    names = (name.strip().lower() for name in (text or "").split(","))
    return list(dict.fromkeys(name for name in names if name not in ("", "none", "tensorboard")))


def _are_patterns(texts: Any) -> bool:
    try:
        return all(re.compile(f"(?:{text})") and re.compile(text) for text in texts)
    except re.error:
        return False


def _is_encoding(name: str) -> bool:
    try:
        return bool(codecs.lookup(name)._is_text_encoding)
    except LookupError:
        return False


SIZE = Form(parse_size, "a size such as 12GiB, 500MB or a number of bytes")
STEP_RANGE = Form(parse_range, "a first and a last step, such as 5:7")
ENCODING = Form(_is_encoding, "an encoding that Python knows, such as cp1251")
DELIMITER = Form(
    lambda text: text in TAB_SPELLINGS or re.fullmatch('[^"\r\n]?', text), "one character, or 'tab'"
)
MATRICES = Form(
    lambda text: text.strip(", ") and _are_patterns(text.split(",")),
    "names or regular expressions with commas between, such as q,k,v,o",
)
OWN_FILES = "true"  # What such a flag stands for when it names none: the run's own files.
FILES_OR_NONE = Form(lambda _: True, "files")
PARTS = Form(_are_patterns, "encoder, embeddings or a regular expression")
WORDS = Form(
    lambda texts: len(texts) <= 2000 and all(0 < len(text.strip()) <= 100 for text in texts),
    "at most 2,000 words or phrases, of 1 to 100 characters each",
)
DENOISERS = Form(
    parse_denoisers,
    "pairs such as 3:0.15,8:0.5: a mean span of at least 1, and a share of tokens from 0.01 to 0.9 "
    "that leaves text between the spans",
)
THREE_SHARES = Form(parse_shares, "three numbers that are not all 0, such as 2,4,1")
THREE_TAGS = Form(lambda text: text.count(",") == 2, "three texts with commas between")
TRACKERS = Form(
    lambda text: set(parse_trackers(text)) <= {"wandb", "mlflow"},
    "wandb, mlflow, wandb,mlflow or none",
)
TOP_K = Form(bool, "-1 or a count")
# Dividing by a smaller rate or temperature would overflow float32.
AMOUNT = Form(lambda value: not 0 < value < 1e-30, "0 or from 1e-30 to 1e9")
