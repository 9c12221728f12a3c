"""The settings that say how a file's rows become examples."""

import dataclasses

from meshrun.data.readers.columns.templates import Template, parse_labels
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Settings

SIDES = ("input", "target")
SAVED_WITH_MODEL = ("input_template", "target_template", "labels")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    input_column: str | None = None  # A name, or a number counted from 1.
    target_column: str | None = None
    header: str = "auto"
    quoting: str = "auto"
    encoding: str | None = None
    skip_bad_rows: bool = False
    input_template: str | None = None
    target_template: str | None = None
    labels: str | None = None
    delimiter: str | None = None  # An empty one says that lines have no columns.
    sheet: str | None = None
    lenient_reading: bool = False
    # Which files have their targets elsewhere. Their content counts for a cache, and not these.
    train_file: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    target_file: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    eval_file: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    eval_target_file: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    teacher_targets: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        for side in SIDES:
            if self.template(side) and self.column(side):
                raise UsageError(
                    f"--{side}_column and --{side}_template both say what the {side} is. "
                    "Leave out one of the two."
                )
        if self.labels:
            parse_labels(self.labels)

    @classmethod
    def of(cls, settings: Settings) -> "ReadOptions":
        values = {field.name: settings[field.name] for field in dataclasses.fields(cls)}
        # An empty text switches a saved one off.
        return cls(**{n: value for n, value in values.items() if value != "" or n == "delimiter"})

    def doubt(self, message: str) -> None:
        """Stops the run with this message. Under lenient reading, the likeliest reading goes on."""
        if not self.lenient_reading:
            raise UsageError(message)

    def column(self, side: str) -> str | None:
        return self.input_column if side == "input" else self.target_column

    def template(self, side: str) -> Template | None:
        text = self.input_template if side == "input" else self.target_template
        return Template.parse(text, f"{side}_template") if text else None

    def says_what_is(self, side: str) -> bool:
        return bool(self.column(side) or self.template(side))

    @property
    def describes_a_table(self) -> bool:
        """Whether a flag says that the file has columns. A model's saved settings do not count."""
        flags = (self.input_column, self.target_column, self.delimiter, self.skip_bad_rows)
        return any(flags) or (self.header, self.quoting) != ("auto", "auto")

    def notes(self, with_target: bool) -> list[str]:
        """Returns sentences on the templates and labels, which may have come with the model."""
        notes = []
        if self.input_template:
            notes.append(f"Inputs are made by the template {_as_typed(self.input_template)}.")
        if with_target and self.target_template:
            notes.append(f"Targets are made by the template {_as_typed(self.target_template)}.")
        if with_target and self.labels:
            notes.append(f"Targets use the labels {_as_typed(self.labels)}.")
        return notes


def _as_typed(text: str) -> str:
    """Returns the text in quotation marks, without doubling backslashes as `repr` would."""
    return f"'{text}'" if text.isprintable() else console.quoted(text, len(text))


def field_of_whole_text(options: ReadOptions, side: str, what: str, fix: str) -> str | None:
    """Returns the template's only field, for a text with no columns. `what` names that text."""
    template = options.template(side)
    if template and len(template.required_fields) > 1:
        raise UsageError(
            f"The {side} template needs {console.listed(template.fields, 8)}, and {what} has no "
            f"columns. {fix} If it is the whole {side} already, use --{side}_template=''."
        )
    return template.required_fields[0] if template else None
