"""Fine-tunes T5 in Transformers, printing a line after each step. Runs in .venv-peers.

Batches are grouped by length as `Trainer` groups them, and padded to their longest example. The
first step takes the longest batch, as in `Trainer`. Each turn's first step is not timed. The others
are spread evenly over an epoch's batches by size, so that they cost about what an average one does.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

MAX_LENGTH = 512
Batch = list[dict]


def grouped_batches(examples: list[dict], size: int, rounds: int, turn: int) -> list[Batch]:
    lengths = [len(example["input_ids"]) for example in examples]
    order = get_length_grouped_indices(lengths, size, generator=torch.manual_seed(0))
    starts = range(0, len(order) - size + 1, size)
    batches = [[examples[index] for index in order[start : start + size]] for start in starts]

    def padded_tokens(batch: Batch) -> int:
        return sum(max(len(example[key]) for example in batch) for key in ("input_ids", "labels"))

    by_size, timed = sorted(batches, key=padded_tokens), rounds * (turn - 1)
    spread = [by_size[int((step + 0.5) * len(by_size) / timed)] for step in range(timed)]
    return [batch for index in range(rounds) for batch in [batches[index], *spread[index::rounds]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path, help="a TSV with a header")
    for name in ("batch", "rounds", "turn"):
        parser.add_argument(name, type=int)
    parser.add_argument("--optimizer", choices=("adafactor", "adamw"), default="adafactor")
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--lora", action="store_true", help="of rank 8, on q and v")
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.T5ForConditionalGeneration.from_pretrained(flags.model).train()
    if flags.lora:
        import peft  # Slow to import, and the launch without it is timed.

        adapters = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_alpha=16)
        model = peft.get_peft_model(model, adapters).train()
    trained = [value for value in model.parameters() if value.requires_grad]
    if flags.optimizer == "adamw":  # Both as `Trainer` makes them.
        optimizer = torch.optim.AdamW(trained, lr=1e-3, fused=True)
    else:
        optimizer = transformers.Adafactor(
            trained, lr=1e-3, scale_parameter=False, relative_step=False
        )
    forward = torch.compile(model, dynamic=True) if flags.compile else model

    rows = [line.split("\t") for line in flags.pairs.read_text("utf-8").split("\n")[1:-1]]
    inputs, targets = (
        tokenizer(list(texts), truncation=True, max_length=MAX_LENGTH).input_ids
        for texts in zip(*rows, strict=True)
    )
    examples = [{"input_ids": a, "labels": b} for a, b in zip(inputs, targets, strict=True)]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    for batch in grouped_batches(examples, flags.batch, flags.rounds, flags.turn):
        for part in np.array_split(batch, flags.microbatches):
            loss = forward(**collate(list(part)), use_cache=False).loss
            (loss / flags.microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step done", flush=True)


if __name__ == "__main__":
    main()
