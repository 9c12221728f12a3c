"""Decodes greedily with an export, as its users would. A script, which imports none of meshrun.

Its argument names the runtime. It reads a function's keywords as JSON, and prints the ids.
"""

import json
import os
import sys


def in_transformers(folder: str, texts: list[str], limit: int, base: str = "") -> list[list[int]]:
    """With a `base`, the folder holds PEFT's adapters for it."""
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base or folder).float()
    has_tokenizer = not base or os.path.isfile(os.path.join(folder, "tokenizer_config.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if has_tokenizer else base)
    if base:
        import peft

        if len(tokenizer) > model.config.vocab_size:  # Resizing would tie a head that is apart.
            model.config.tie_word_embeddings = model.lm_head.weight is model.shared.weight
            model.resize_token_embeddings(len(tokenizer))
        model = peft.PeftModel.from_pretrained(model, folder)
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": limit, "min_new_tokens": 0}
    options |= {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0}
    batches = (tokenizer(text, return_tensors="pt") for text in texts)
    return [model.generate(**batch, **options)[0, 1:].tolist() for batch in batches]


def in_ctranslate2(
    folder: str, inputs: list[list[int]], limit: int, tokens: list[str]
) -> list[list[int]]:
    import ctranslate2

    results = ctranslate2.Translator(folder).translate_batch(
        [[tokens[token] for token in ids] for ids in inputs],
        beam_size=1,
        min_decoding_length=0,
        max_decoding_length=limit,
        return_end_token=True,
    )
    ids = {name: token for token, name in enumerate(tokens)}
    return [[ids[name] for name in result.hypotheses[0]] for result in results]


if __name__ == "__main__":
    decode = in_ctranslate2 if sys.argv[1] == "CTranslate2" else in_transformers
    print(json.dumps(decode(**json.load(sys.stdin))))
