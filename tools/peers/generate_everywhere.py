"""The text that an exported folder writes, in each library that reads it. Runs in .venv-peers.

python generate_everywhere.py FOLDER [ADAPTERS] < INPUTS.json > OUTPUTS.json
"""

import json
import sys
import tempfile
from typing import Any

import ctranslate2
import peft
import torch
import transformers

MOST_TOKENS = 64


@torch.no_grad()
def generated(model: Any, folder: str, texts: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids = model.eval().generate(**batch, max_new_tokens=MOST_TOKENS)
    return list(tokenizer.batch_decode(ids, skip_special_tokens=True))


def in_int8(folder: str, texts: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as converted:
        converter = ctranslate2.converters.TransformersConverter(folder)
        converter.convert(converted, quantization="int8", force=True)
        translator = ctranslate2.Translator(converted, compute_type="int8")
    sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
    results = translator.translate_batch(sources, beam_size=1, max_decoding_length=MOST_TOKENS)
    return [tokenizer.decode(tokenizer.convert_tokens_to_ids(r.hypotheses[0])) for r in results]


def main(folder: str, adapters: str | None = None) -> None:
    texts = json.load(sys.stdin)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    found = {
        "Transformers": generated(model, folder, texts),
        "CTranslate2, int8": in_int8(folder, texts),
    }
    if adapters:
        adapted = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(adapters)
        found["PEFT"] = generated(adapted, adapters, texts)
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
