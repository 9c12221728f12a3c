"""What Transformers computes, for tools/checks/parity.py. Runs in .venv-peers.

python transformers_outputs.py MODEL REQUEST.json RESULT.npz
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


@torch.no_grad()
def main(name: str, request_file: str, result_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        name, dtype=torch.float32
    ).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(request["texts"], padding=True, return_tensors="pt")
    decoded = model.generate(
        **inputs, max_new_tokens=request["max_tokens"], do_sample=False, num_beams=1
    )
    ids = decoded[:, 1:].contiguous()
    first = {key: value[: request["logit_rows"]] for key, value in inputs.items()}
    np.savez(
        result_file,
        inputs=inputs["input_ids"].numpy(),
        ids=ids.numpy(),
        logits=model(**first, labels=ids[: request["logit_rows"]]).logits.numpy(),
        texts=tokenizer.batch_decode(ids, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
