"""meshrun's side of the decoding benchmark, as tools/peers/decode.py is the peers'.

python tools/decode_passes.py MODEL TEXTS PASSES
"""

import sys
from pathlib import Path

import in_process

if __name__ == "__main__":
    support = in_process.start()
    name, file, passes = sys.argv[1:]
    settings = ["--batch_size=32", "--max_decode_length=64", "--device=cpu"]
    with support.text_model(f"--pretrained={name}", *settings) as model:
        for _ in range(int(passes)):
            predictions = [texts[0] for texts in model.predict(Path(file).read_text().splitlines())]
            print("pass done:", sum(map(len, predictions)), file=sys.stderr, flush=True)
