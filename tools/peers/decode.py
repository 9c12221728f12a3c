"""Decodes a file again and again, printing a line each time. Runs in .venv-peers.

python decode.py MODEL TEXTS PASSES BEAMS IDS.json [flags]

It says "warm" after a first batch, and "pass done" after each pass. With --converted, a folder from
its own converter, CTranslate2 decodes in place of Transformers.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

import transformers

BATCH = 32
Decoder = Callable[[list[list[int]]], list[list[int]]]


def with_transformers(name: str, beams: int, limit: int) -> Decoder:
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
            ids = model.generate(**padded, max_new_tokens=limit, num_beams=beams)
            found.update(zip(batch, ids[:, 1:].tolist(), strict=True))
        return [found[index] for index in range(len(inputs))]

    return decode


def with_ctranslate2(flags: argparse.Namespace) -> Decoder:
    """Has a worker a core, or for single texts one worker on all cores."""
    import ctranslate2

    workers = 1 if flags.singly else os.cpu_count()
    threads = {"inter_threads": workers, "intra_threads": os.cpu_count() // workers}
    translator = ctranslate2.Translator(flags.converted, compute_type=flags.precision, **threads)

    def decode(inputs: list[list[int]]) -> list[list[int]]:
        results = translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, inputs)),
            max_batch_size=flags.batch,
            beam_size=flags.beams,
            max_decoding_length=flags.limit,
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return decode


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in {"model": str, "texts": Path, "passes": int, "beams": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("output", type=Path)
    parser.add_argument("--converted")
    parser.add_argument("--precision", default="float32", help="for CTranslate2")
    parser.add_argument("--batch", type=int, default=BATCH, help="for CTranslate2")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--singly", action="store_true", help="one call for each text")
    flags = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    if flags.converted:
        decoder = with_ctranslate2(flags)
    else:
        decoder = with_transformers(flags.model, flags.beams, flags.limit)
    decoder(tokenizer(flags.texts.read_text().splitlines()[:BATCH]).input_ids)
    print("warm", flush=True)
    for _ in range(flags.passes):
        texts = flags.texts.read_text().splitlines()
        calls = [[text] for text in texts] if flags.singly else [texts]
        decoded = [ids for call in calls for ids in decoder(tokenizer(call).input_ids)]
        tokenizer.batch_decode(decoded, skip_special_tokens=True)
        flags.output.write_text(json.dumps(decoded))
        print("pass done", flush=True)
