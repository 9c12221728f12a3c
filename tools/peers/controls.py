"""What Transformers decodes under each control, for tools/checks/parity.py. Runs in .venv-peers.

python controls.py MODEL REQUEST.json RESULT.json
"""

import json
import sys
from pathlib import Path

import torch
import transformers

NAMES = {"beam_size": "num_beams", "min_length": "min_new_tokens"}


@torch.no_grad()
def main(name: str, request_file: str, result_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(request["texts"], padding=True, return_tensors="pt")

    def ids(settings: dict) -> list[list[int]]:
        named = {NAMES.get(key, key): value for key, value in settings.items()}
        rows = model.generate(**inputs, max_new_tokens=request["max_tokens"], **named)[:, 1:]
        return [row[: row.index(1) + 1] if 1 in row else row for row in rows.tolist()]

    def allowed(settings: dict) -> list[list[int]]:
        outputs = {"output_scores": True, "return_dict_in_generate": True}
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 1} | settings
        scores = model.generate(**inputs, **sampling, **outputs).scores[0]
        return [row.isfinite().nonzero().ravel().tolist() for row in scores]

    result = {
        "ids": list(map(ids, request["controls"])),
        "allowed": list(map(allowed, request["filters"])),
    }
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
