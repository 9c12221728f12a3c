"""The README.md of an exported model: the hub's header, and code that predicts as meshrun does."""

import os
import textwrap

from meshrun import __version__
from meshrun.checkpoints import ModelDirectory
from meshrun.checkpoints.weights import Weights
from meshrun.data.readers.columns.templates import Template, parse_labels
from meshrun.io import storage
from meshrun.job import Search
from meshrun.models import hub, huggingface_tokenizer, locate, peft
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.settings import Settings

_LOAD_MODEL = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
"""
_LOAD_ADAPTERS = """\
from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

base, revision = {base}
tokenizer = AutoTokenizer.from_pretrained({tokenizer})
model = AutoModelForSeq2SeqLM.from_pretrained(base, revision=revision)
if len(tokenizer) > model.config.vocab_size:  # Resizing would tie a head that is apart.
    model.config.tie_word_embeddings = model.lm_head.weight is model.shared.weight
    model.resize_token_embeddings(len(tokenizer))
model.generation_config = GenerationConfig.from_pretrained(".")
model = PeftModel.from_pretrained(model, ".")
"""
_LOCAL_BASE = '"BASE", None  # Name the folder of the model that these adapters were trained on.'
_ENCODE = """\
    text = "".join(pieces).strip()
    ids = tokenizer(text).input_ids
"""
# Each field is a range of the whole text's tokens, so that a cut changes no other token.
_CUT = """\
    # As in training, the longest field loses its end until there are {limit} tokens.
    starts = ("".join(pieces[:n]).strip() for n in range(1, len(pieces)))
    edges = [len(tokenizer(start).input_ids) - 1 for start in starts]
    fields = sorted((list(range(*span)) for span in zip(edges[::2], edges[1::2])), key=len)
    dropped = {{max(fields, key=len).pop() for _ in range(len(ids) - {limit})}}
    ids = [token for index, token in enumerate(ids) if index not in dropped]
"""
_GENERATE = """\
    output = model.generate(input_ids=torch.tensor([ids]))
    return tokenizer.decode(output[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
"""


def write(folder: str, checkpoint: Weights, size: int, used: Settings, search: Search) -> None:
    """Writes the card of a model with `size` parameters, which was exported from `checkpoint`."""
    is_adapter = storage.is_file(os.path.join(folder, peft.CONFIG))
    base = _base_model(checkpoint)
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}"]
    lines += ["tags:", "- t5", "- text2text-generation"]
    lines += [f"base_model: {base}"] if base else []
    lines += ["---", "", f"# {os.path.basename(storage.absolute(folder).rstrip('/'))}", ""]
    lines.append(
        f"{'LoRA adapters for a' if is_adapter else 'A'} T5 with {size:,} parameters"
        f"{f', from `{base}`' if base else ''}, exported by meshrun {__version__} at step "
        f"{checkpoint.step:,}. Decoding: {search}."
    )
    for words, text in (
        ("Its inputs have this form:", used.model.input_template),
        ("Its targets have this form:", used.model.target_template),
        ("It writes these words for the labels:", used.model.labels),
    ):
        if text:  # Indented, since a user's text could close a fence.
            lines += ["", words, "", textwrap.indent(text, "    ")]
    lines += ["", "## Use", "", "```python", _code(folder, used, is_adapter), "```", ""]
    storage.write(os.path.join(folder, "README.md"), "\n".join(lines))


def _code(folder: str, used: Settings, is_adapter: bool) -> str:
    """Returns the card's example. The user's texts go in as literals, so they add no lines."""
    load = _code_to_load_adapters(folder) if is_adapter else _LOAD_MODEL
    template = Template.parse(used.model.input_template or "{text}", "input_template")
    pieces = [repr(template.texts[0])]
    for slot, text in zip(template.slots, template.texts[1:], strict=True):
        value = f"row.get({slot[:-1]!r}, '')" if slot.endswith("?") else f"row[{slot!r}]"
        pieces += [f"str({value}).strip()", repr(text)]
    example = {name.removesuffix("?"): f"your {name.removesuffix('?')}" for name in template.fields}
    code = [f"import torch\n{load}\n\ndef predict(row):\n    pieces = [{', '.join(pieces)}]\n"]
    limit = used.model.cut_inputs_at
    code += [_ENCODE, _CUT.format(limit=limit) if limit else "", _GENERATE]
    code += [f"\n\nprediction = predict({example!r})\n"]
    if not used.model.labels:
        return "".join([*code, "print(prediction)"])
    classes = {word: label for label, word in parse_labels(used.model.labels).items()}
    return "".join([*code, f"labels = {classes!r}\nprint(prediction, labels.get(prediction))"])


def _code_to_load_adapters(folder: str) -> str:
    config = storage.read_json(os.path.join(folder, peft.CONFIG))
    base, revision = config["base_model_name_or_path"], config["revision"]
    return _LOAD_ADAPTERS.format(
        base=f"{base!r}, {revision!r}" if base else _LOCAL_BASE,
        tokenizer='"."' if huggingface_tokenizer.is_in(folder) else "base, revision=revision",
    )


def _base_model(checkpoint: Weights) -> str | None:
    """Returns the base's name on the hub. A card is published, so it never names a local path."""
    if isinstance(checkpoint, HuggingFaceModel):
        name = checkpoint.name
    else:
        record = ModelDirectory(checkpoint.folder).record(checkpoint.step) or {}
        name = record.get("started_from", "")
    return hub.split_revision(name)[0] if name and locate.is_hub_name(name) else None
