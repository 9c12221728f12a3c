"""Embeds a file again and again with sentence-transformers. Runs in .venv-peers.

python embed.py MODEL TEXTS PASSES VECTORS.npy BATCH

It says "warm" after a first batch, and "pass done" after each pass.
"""

import sys
from pathlib import Path

import numpy as np
import sentence_transformers

if __name__ == "__main__":
    name, texts, passes, output, batch = sys.argv[1:]
    model = sentence_transformers.SentenceTransformer(name, device="cpu").float()
    model.encode(Path(texts).read_text().splitlines()[: int(batch)], batch_size=int(batch))
    print("warm", flush=True)
    for _ in range(int(passes)):
        np.save(output, model.encode(Path(texts).read_text().splitlines(), batch_size=int(batch)))
        print("pass done", flush=True)
