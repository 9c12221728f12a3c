"""Times decoding in meshrun, the original, Transformers and CTranslate2, on t5-small in float32.

    python tools/benchmarks/decoding.py

Needs tools/original/install, tools/peers/install, Debian's wordnet-base, and a machine with nothing
else to do. Each program runs in a process of its own, and is timed by when it prints its lines.
The programs take turns, a pass each, while the others are stopped.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import huggingface_hub
import numpy as np
import peer_environment
import the_original
import workload
from figures import HEADER, peak, row, spread
from measure import Measured, Program, in_turns, measure

from meshrun.data.tokenizers.vocabulary import SentencePieces

MODEL = "google-t5/t5-small"
MESHRUN = [sys.executable, "-m", "meshrun"]
PASSES, LAUNCHES = 4, 3


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pairs = workload.write_pairs(folder / "pairs.tsv", 100)
        self.environment = {
            **the_original.environment(),
            "MESHRUN_CACHE_DIR": str(folder / "cache"),
            "BENCHMARK_VOCABULARY": huggingface_hub.hf_hub_download(MODEL, "spiece.model"),
            "BENCHMARK_PAIRS": str(self.pairs),
        }
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")

    def decode(self) -> None:
        generated = self._texts("generated", workload.prompts(256))
        converter = peer_environment.ROOT / ".venv-peers" / "bin" / "ct2-transformers-converter"
        measure([converter, f"--model={MODEL}", f"--output_dir={self.folder / 'ct2'}"])
        original, *original_figure = self._original_decode(generated)
        self._decode_launches(generated, original)
        self._decode_passes("Greedy decoding", generated, 1, {"the original": original_figure})
        self._decode_passes("Real sentences", self._texts("real", workload.real_prompts(256)), 1)
        self._decode_passes("Four beams", self._texts("fewer", workload.prompts(128)), 4)

    def _texts(self, name: str, texts: Sequence[str]) -> Path:
        (self.folder / name).write_text("".join(f"{text}\n" for text in texts))
        return self.folder / name

    def _decoders(self, texts: Path, passes: int, beams: int) -> dict[str, list[object]]:
        """Each writes its output to a file of its own name."""

        def arguments(name: str) -> list[object]:
            return [MODEL, texts, passes, beams, self.folder / name]

        peers = {
            "CTranslate2, a worker a core": [self.folder / "ct2", os.cpu_count()],
            "CTranslate2, one worker": [self.folder / "ct2", 1],
            "Transformers": [],
        }
        script = the_original.ROOT / "tools" / "common" / "decode_passes.py"
        ours = [sys.executable, script, *arguments("meshrun")]
        return {"meshrun": ours} | {
            name: peer_environment.command("decode.py", *arguments(name), *more)
            for name, more in peers.items()
        }

    def _decode_passes(self, work: str, texts: Path, beams: int, more: dict | None = None) -> None:
        commands = self._decoders(texts, PASSES, beams)
        programs = {n: (Program(c, self.environment), "pass done") for n, c in commands.items()}
        runs = in_turns(programs, 1, PASSES - 1)
        figures = {name: spread(np.diff(run.times_of("pass done"))) for name, run in runs.items()}
        vocabulary = SentencePieces(
            Path(self.environment["BENCHMARK_VOCABULARY"]).read_bytes(), 100
        )
        ours, *theirs = (json.loads((self.folder / name).read_text()) for name in commands)
        for name, decoded in zip(list(commands)[1:], theirs, strict=True):
            equal = sum(map(str.__eq__, ours, map(vocabulary.decode, decoded)))
            figures[name] = figures[name][0], f"{figures[name][1]}; {equal} of {len(ours)} equal"
        row(work, figures | (more or {}))

    def _decode_launches(self, texts: Path, original: Measured) -> None:
        """The command itself: once with an empty cache, and then in turns with the peers."""
        ours = [*MESHRUN, "predict", f"--pretrained={MODEL}", f"--input_file={texts}"]
        ours += ["--max_decode_length=64", "--device=cpu", f"--output_file={self.folder / 'out'}"]
        cold = measure(ours, self.environment)
        seconds = cold.times_of("Wrote ")[0]
        row("Cold launch to its pass's end", {"meshrun": (seconds, f"{seconds:.1f} s")})
        row("Its peak memory", {"meshrun": peak(cold)})
        commands = self._decoders(texts, 1, 1) | {"meshrun": ours}
        runs: dict[str, list[Measured]] = {name: [] for name in commands}
        for _ in range(LAUNCHES):
            for name, command in commands.items():
                runs[name].append(measure(command, self.environment))
        times = {
            name: [run.times_of("Wrote " if name == "meshrun" else "pass done")[0] for run in each]
            for name, each in runs.items()
        }
        figures = {name: spread(each) for name, each in times.items()}
        figures["the original"] = original.lines[-1][0], f"{original.lines[-1][0]:.1f} s"
        row("Second launch to its pass's end", figures)
        peaks = {name: max(map(peak, each)) for name, each in runs.items()}
        row("Its peak memory", peaks | {"the original": peak(original)})

    def _original_decode(self, texts: Path) -> tuple[Measured, float, str]:
        """One pass. Its first batch cannot be told from its start-up, so seven stand for eight."""
        # A checkpoint of t5-small.
        train = [*MESHRUN, "train", f"--pretrained={MODEL}", f"--train_file={self.pairs}"]
        train += ["--steps=1", "--learning_rate=0", f"--model_dir={self.folder / 'converted'}"]
        measure([*train, "--device=cpu"], self.environment)
        shutil.rmtree(self.folder / "cache")  # Later launches are to be cold.
        settings = [
            *("run.batch_size = 32", "run.sequence_length = 64", "run.eval_checkpoint_step = 1"),
            "get_variable_dtype.master_dtype = 'float32'",
            *(f"input_filename = '{texts}'", f"output_filename = '{self.folder}/out'"),
        ]
        command = the_original.benchmark_command(self.folder / "converted", ["infer.gin"], settings)
        run = measure(command, self.environment)
        seven = (
            run.times_of("prediction_loop marked as finished")[0] - run.times_of("decoded 0:")[0]
        )
        return run, seven * 8 / 7, f"{seven * 8 / 7:.2f} s"


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        Bench(Path(scratch)).decode()
