"""The table of export formats."""

from typing import NamedTuple


class ExportFormat(NamedTuple):
    name: str
    summary: str
    writer: str  # "module:function". It takes a `commands.export.Export`.
    decodes: bool = False  # Whether the export holds the settings for decoding.
    needs_tensorflow: bool = False


_OF_TENSORFLOW, _OF_HUB = "meshrun.commands.export.tensorflow", "meshrun.commands.export.hub"
EXPORT_FORMATS = [
    ExportFormat(
        "saved_model", "a SavedModel that predicts", f"{_OF_TENSORFLOW}:saved", True, True
    ),
    ExportFormat("scoring", "one that scores", f"{_OF_TENSORFLOW}:saved", needs_tensorflow=True),
    ExportFormat("huggingface", "a Hugging Face folder", f"{_OF_HUB}:whole_model", decodes=True),
    ExportFormat("peft", "LoRA adapters alone", f"{_OF_HUB}:adapters", decodes=True),
    ExportFormat("bundle", "the original's", f"{_OF_TENSORFLOW}:bundle", needs_tensorflow=True),
]


def named(name: str) -> ExportFormat:
    return next(one for one in EXPORT_FORMATS if one.name == name)
