"""The table of export formats."""

from typing import NamedTuple

QUANTIZATIONS = ("float32", "float16", "int16", "int8")  # Of CTranslate2's weights.


class ExportFormat(NamedTuple):
    name: str
    summary: str
    writer: str  # "module:function". It takes a `commands.export.Export`.
    comparer: str  # The same. It runs what was written, and compares that with the source.
    runtime: tuple[str, ...] = ()  # The packages that comparing needs.
    decodes: bool = False  # Whether the export holds the settings for decoding.
    needs_tensorflow: bool = False


_OF_TENSORFLOW, _OF_HUB = "meshrun.commands.export.tensorflow", "meshrun.commands.export.hub"
_TRANSFORMERS = ("transformers", "torch")
EXPORT_FORMATS = [
    ExportFormat(
        "saved_model", "a SavedModel that predicts",
        f"{_OF_TENSORFLOW}:saved", f"{_OF_TENSORFLOW}:compare_saved",
        decodes=True, needs_tensorflow=True,
    ),
    ExportFormat(
        "scoring", "one that scores",
        f"{_OF_TENSORFLOW}:saved", f"{_OF_TENSORFLOW}:compare_saved", needs_tensorflow=True,
    ),
    ExportFormat(
        "huggingface", "a Hugging Face folder",
        f"{_OF_HUB}:whole_model", f"{_OF_HUB}:compare_whole_model", _TRANSFORMERS, decodes=True,
    ),
    ExportFormat(
        "peft", "LoRA adapters alone",
        f"{_OF_HUB}:adapters", f"{_OF_HUB}:compare_adapters", (*_TRANSFORMERS, "peft"),
        decodes=True,
    ),
    ExportFormat(
        "ctranslate2", "a CTranslate2 model",
        f"{_OF_HUB}:for_ctranslate2", f"{_OF_HUB}:compare_ctranslate2", ("ctranslate2",),
        decodes=True,
    ),
    ExportFormat(
        "bundle", "the original's",
        f"{_OF_TENSORFLOW}:bundle", f"{_OF_TENSORFLOW}:compare_bundle", needs_tensorflow=True,
    ),
]  # fmt: skip


def named(name: str) -> ExportFormat:
    return next(one for one in EXPORT_FORMATS if one.name == name)
