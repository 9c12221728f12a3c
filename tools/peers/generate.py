"""Transformers' texts for tools/checks/generate.py. Runs in .venv-peers.

python generate.py FOLDER REQUEST.json RESULT.json

Texts go to `generate()` with only its limit of 20 tokens lifted. Rows go to the code in the
folder's model card.
"""

import json
import os
import re
import sys
from pathlib import Path

import torch
import transformers

BATCH_TOKENS = 1024


def from_generate(folder: str, texts: list[str], most_tokens: int) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    settings = model.generation_config
    has_limit = settings.max_new_tokens or settings.max_length not in (None, 20)
    limit = {} if has_limit else {"max_new_tokens": most_tokens}
    rows = tokenizer(texts).input_ids
    waiting, found = sorted(range(len(rows)), key=lambda index: len(rows[index])), {}
    while waiting:
        count = max(1, min(8, BATCH_TOKENS // len(rows[waiting[-1]])))
        waiting, batch = waiting[:-count], waiting[-count:]
        padded = tokenizer.pad({"input_ids": [rows[i] for i in batch]}, return_tensors="pt")
        ids = model.generate(**padded, **limit)
        outputs = tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        found.update(zip(batch, outputs, strict=True))
    return [found[index] for index in range(len(rows))]


def from_card(folder: str, rows: list[dict[str, str]]) -> list[str]:
    os.chdir(folder)
    (code,) = re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.M | re.S)
    names: dict = {}
    exec(code, names)
    return list(map(names["predict"], rows))


@torch.no_grad()
def main(folder: str, request_file: str, result_file: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    request, result = json.loads(Path(request_file).read_text()), Path(result_file).absolute()
    if "rows" in request:
        texts = from_card(folder, request["rows"])
    else:
        texts = from_generate(folder, request["texts"], request["most_tokens"])
    result.write_text(json.dumps(texts))


if __name__ == "__main__":
    main(*sys.argv[1:])
