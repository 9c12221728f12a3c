"""Shows what an evaluation measured."""

from collections.abc import Sequence

from meshrun.errors import UsageError
from meshrun.inference.metrics.text_metrics import Measured
from meshrun.io import console

_CLASSES_SHOWN = 50


def show(heading: str, measured: Measured) -> None:
    console.say(f"{heading}:")
    if measured.values:
        console.table(
            (name, f"{value:.6g}", measured.signatures.get(name, ""))
            for name, value in measured.values.items()
        )
    if measured.per_class:
        rows = [
            (console.quoted(label, 40), *(f"{round(value, 2):.10g}" for value in figures.values()))
            for label, figures in measured.per_class.items()
        ]
        console.table(rows[:_CLASSES_SHOWN], ["class", "precision", "recall", "f1", "support"])
        if len(rows) > _CLASSES_SHOWN:
            console.notice(f"--output_file gets all {len(rows):,} classes.")
    if strays := measured.strays:
        console.notice(
            f"{console.counted(len(strays), 'prediction')} matched no class and counted as "
            f"wrong, such as {console.quoted(strays[0])}."
        )


def say_how_merged(rows: int, examples: int) -> None:
    if examples < rows:
        console.say(
            f"Rows with one input are one example with several references: {rows:,} rows make "
            f"{console.counted(examples, 'example')}."
        )


def check_classes(targets: Sequence[str], predictions: Sequence[str]) -> None:
    """Raises if the file numbers its classes and the model names them, so none can match."""
    numbers, words = ({text.strip() for text in texts} for texts in (targets, predictions))
    if not (all(map(str.isdecimal, numbers)) and all(any(map(str.isalpha, w)) for w in words)):
        return
    if 1 < len(words) <= len(numbers) < len(targets):
        raise UsageError(
            f"The targets are numbers, and the predictions are "
            f"{console.listed(map(console.quoted, sorted(words)))}. Say which number is which, as "
            "in --labels 0=negative,1=positive."
        )
    console.warn(
        "Every target is a number, and no prediction is. If the numbers are classes, give "
        "their words, as in --labels 0=negative,1=positive."
    )
