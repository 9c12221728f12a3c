"""Trains a T5 from random weights to repeat its input, for a host that cannot download one.

python copy_model.py FOLDER TEXTS STEPS

FOLDER has a config and a tokenizer, and gets the weights. The outputs of this model end by
themselves, at mixed lengths, as a real model's do and a random one's do not.
"""

import random
import sys
from pathlib import Path

import torch
import transformers

if __name__ == "__main__":
    folder, file, steps = sys.argv[1:]
    transformers.set_seed(0)
    device, rows = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.T5Config.from_pretrained(folder, dropout_rate=0.0)
    model = transformers.T5ForConditionalGeneration(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    texts = Path(file).read_text().splitlines()
    for _ in range(int(steps)):
        inputs = random.sample(texts, rows)
        targets = [text.partition(": ")[2] for text in inputs]
        batch = tokenizer(inputs, text_target=targets, padding=True, return_tensors="pt").to(device)
        batch.labels[batch.labels == tokenizer.pad_token_id] = -100
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
    model.save_pretrained(folder)
