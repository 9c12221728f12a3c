"""Decodes a file again and again, printing a line each time. Runs in .venv-peers.

python decode.py MODEL TEXTS PASSES BEAMS IDS.json [CONVERTED WORKERS]

With the last two, CTranslate2 decodes, and shares the cores among that many workers. CONVERTED is
a folder from its own converter.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import transformers

BATCH, MAX_TOKENS = 32, 64
Decoder = Callable[[list[list[int]]], list[list[int]]]


def with_transformers(name: str, beams: int) -> Decoder:
    import torch

    model = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    if torch.cuda.is_available():
        model.to("cuda", torch.bfloat16)  # As meshrun does on a GPU.

    @torch.inference_mode()
    def decode(inputs: list[list[int]]) -> list[list[int]]:
        # As CTranslate2 does by itself.
        order, found = sorted(range(len(inputs)), key=lambda index: len(inputs[index])), {}
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            padded = tokenizer.pad({"input_ids": [inputs[i] for i in batch]}, return_tensors="pt")
            padded = padded.to(model.device)
            ids = model.generate(**padded, max_new_tokens=MAX_TOKENS, num_beams=beams)
            found.update(zip(batch, ids[:, 1:].tolist(), strict=True))
        return [found[index] for index in range(len(inputs))]

    return decode


def with_ctranslate2(folder: str, workers: int, beams: int) -> Decoder:
    import ctranslate2

    threads = {"inter_threads": workers, "intra_threads": os.cpu_count() // workers}
    translator = ctranslate2.Translator(folder, compute_type="float32", **threads)

    def decode(inputs: list[list[int]]) -> list[list[int]]:
        results = translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, inputs)),
            max_batch_size=BATCH,
            beam_size=beams,
            max_decoding_length=MAX_TOKENS,
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return decode


if __name__ == "__main__":
    model_name, file, passes, beam_size, output, *converted = sys.argv[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    if converted:
        decoder = with_ctranslate2(converted[0], int(converted[1]), int(beam_size))
    else:
        decoder = with_transformers(model_name, int(beam_size))
    for _ in range(int(passes)):
        decoded = decoder(tokenizer(Path(file).read_text().splitlines()).input_ids)
        tokenizer.batch_decode(decoded, skip_special_tokens=True)
        Path(output).write_text(json.dumps(decoded))
        print("pass done", flush=True)
