"""meshrun's side of the decoding benchmark, as tools/peers/decode.py is the peers'.

python tools/common/decode_passes.py MODEL TEXTS PASSES BEAMS TEXTS.json [flags]

It says "warm" after a first pass, which compiles, and "pass done" after each of the others.
"""

import argparse
import json
from pathlib import Path

import meshrun
from meshrun.cli import huge_pages

if __name__ == "__main__":
    huge_pages.restart_with_them()  # As the command does.
    parser = argparse.ArgumentParser()
    for name, kind in {"model": str, "texts": Path, "passes": int, "beams": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("output", type=Path)
    parser.add_argument("--job")
    parser.add_argument("--precision")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--singly", action="store_true", help="one call for each text")
    parser.add_argument("--whole_inputs", action="store_true", help="without the model's template")
    flags = parser.parse_args()
    usual = {"max_decode_length": flags.limit, "precision": flags.precision, "device": "cpu"}
    usual |= {"input_template": ""} if flags.whole_inputs else {}
    model = meshrun.load(flags.model, **({"job": flags.job} if flags.job else usual))
    # The penalty is the peers' default, and brings Transformers' beam search.
    search = {"beam_size": flags.beams, "length_penalty": 1.0} if flags.beams > 1 else {}
    for number in range(1 + flags.passes):
        texts = flags.texts.read_text().splitlines()
        calls = [[text] for text in texts] if flags.singly else [texts]
        found = [text for call in calls for text in model.predict(call, progress=False, **search)]
        flags.output.write_text(json.dumps(found))
        print("pass done" if number else "warm", flush=True)
