"""The README.md of an exported model, with the header that the Hugging Face hub reads."""

import os
import textwrap
from collections.abc import Mapping

import numpy as np

from meshrun import __version__, storage
from meshrun.checkpoints import hub, locate
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.huggingface import HuggingFaceModel
from meshrun.checkpoints.weights import Weights
from meshrun.settings import Settings

_USE = """## Use

```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")
ids = model.generate(**tokenizer("your input", return_tensors="pt"))
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def write(
    folder: str,
    checkpoint: Weights,
    weights: Mapping[str, np.ndarray],
    lengths: Mapping[str, int],
    settings: Settings,
) -> None:
    base = _base_model(checkpoint)
    lines = ["---", "library_name: transformers", "tags:", "- t5", "- text2text-generation"]
    lines += [f"base_model: {base}"] if base else []
    lines += ["---", "", f"# {os.path.basename(storage.absolute(folder).rstrip('/'))}", ""]
    parameters = sum(value.size for value in weights.values())
    lines.append(
        f"A T5 with {parameters:,} parameters{f', from `{base}`' if base else ''}, exported by "
        f"meshrun {__version__} at step {checkpoint.step:,}. There it takes inputs of up to "
        f"{lengths['inputs']:,} tokens and targets of up to {lengths['targets']:,}."
    )
    for words, text in (
        ("Its inputs have this form:", settings.input_template),
        ("Its targets have this form:", settings.target_template),
        ("It writes these words for the labels:", settings.labels),
    ):
        if text:  # Indented, since a user's text could close a fence.
            lines += ["", words, "", textwrap.indent(text, "    ")]
    storage.write(os.path.join(folder, "README.md"), "\n".join([*lines, "", _USE]))


def _base_model(checkpoint: Weights) -> str | None:
    """Only a name on the hub, since a card is published and a local path should not be."""
    if isinstance(checkpoint, HuggingFaceModel):
        name = checkpoint.name
    else:
        name = (ModelDirectory(checkpoint.folder).record(checkpoint.step) or {}).get(
            "started_from", ""
        )
    return hub.split_revision(name)[0] if name and locate.is_hub_name(name) else None
