"""meshrun's side of the decoding benchmark, as tools/peers/decode.py is the peers'.

python tools/common/decode_passes.py MODEL TEXTS PASSES BEAMS TEXTS.json [JOB]
"""

import json
import sys
from pathlib import Path

import meshrun
from meshrun.cli import huge_pages

if __name__ == "__main__":
    huge_pages.restart_with_them()  # As the command does.
    name, file, passes, beams, output, *job = sys.argv[1:]
    flags = {"job": job[0]} if job else {"batch_size": 32, "max_decode_length": 64, "device": "cpu"}
    model = meshrun.load(name, **flags)
    # The penalty is the peers' default, and brings Transformers' beam search.
    search = {"beam_size": int(beams), "length_penalty": 1.0} if beams != "1" else {}
    for _ in range(int(passes)):
        predictions = model.predict(Path(file).read_text().splitlines(), **search)
        Path(output).write_text(json.dumps(predictions))
        print("pass done", flush=True)
