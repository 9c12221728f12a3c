"""Decodes a file greedily again and again, printing a line each time. Runs in .venv-peers.

python decode.py MODEL TEXTS PASSES {transformers,ctranslate2}
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

BATCH, MAX_TOKENS = 32, 64
Decoder = Callable[[list[str]], list[str]]


def with_transformers(name: str) -> Decoder:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()

    @torch.inference_mode()
    def decode(texts: list[str]) -> list[str]:
        # As meshrun and CTranslate2 do by themselves.
        texts, predictions = sorted(texts, key=lambda text: len(tokenizer.tokenize(text))), []
        for start in range(0, len(texts), BATCH):
            inputs = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=MAX_TOKENS)
            predictions += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return predictions

    return decode


def with_ctranslate2(name: str) -> Decoder:
    import ctranslate2

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        translator = ctranslate2.Translator(
            folder, compute_type="float32", intra_threads=torch.get_num_threads()
        )

    def decode(texts: list[str]) -> list[str]:
        pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        results = translator.translate_batch(
            pieces, max_batch_size=BATCH, beam_size=1, max_decoding_length=MAX_TOKENS
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return decode


if __name__ == "__main__":
    model_name, file, passes, library = sys.argv[1:]
    decoder = {"transformers": with_transformers, "ctranslate2": with_ctranslate2}[library](
        model_name
    )
    for _ in range(int(passes)):
        characters = sum(map(len, decoder(Path(file).read_text().splitlines())))
        print("pass done:", characters, flush=True)
