"""Times t5-small's decoding on real text, in meshrun and its peers.

    python tools/benchmarks/decoding.py FOLDER [PART ...] [--passes N]

FOLDER has the data sets that docs/benchmarks.md lists. It needs tools/peers/install and a machine
with nothing else to do, and the part `original` needs tools/original/install. Each program runs in
a process of its own. They take turns, a pass each, while the others are stopped.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import huggingface_hub
import peer_environment
import real_data
import sacrebleu
import the_original
from figures import HEADER, peak, row, spread
from measure import measure, passes_in_turns

from meshrun.data.tokenizers.vocabulary import SentencePieces

MODEL, LIMIT = "google-t5/t5-small", 256
MESHRUN = [sys.executable, "-m", "meshrun"]
OURS = {"meshrun": [], "meshrun in int8": ["--precision=int8"]}
CTRANSLATE2 = {
    "CTranslate2": [],
    "CTranslate2 in int8": ["--precision=int8"],
    "CTranslate2, batches of 64": ["--batch=64"],
    "CTranslate2 in int8, batches of 64": ["--precision=int8", "--batch=64"],
}
USUAL = [*OURS, "CTranslate2", "CTranslate2 in int8"]
FIRST_CALLS = """
import sys, meshrun
model, texts = meshrun.load(sys.argv[1], device="cpu"), open(sys.argv[2]).read().splitlines()
print("After loading")
for search in ({}, {}, {"temperature": 1}, {"beam_size": 4}, {"beam_size": 4, "length_penalty": 1}):
    model.predict(texts, progress=False, **search)
    print("After", search)
"""


class Bench:
    def __init__(self, data: Path, folder: Path, passes: int) -> None:
        self.folder, self.passes = folder, passes
        self.newstest = list(real_data.READERS["newstest2014"](data))
        self.squad = list(real_data.READERS["SQuAD"](data))
        self.news = self._texts("news", self.newstest[::6])
        self.environment = {**os.environ, "MESHRUN_CACHE_DIR": str(folder / "cache")}
        self.pieces = Path(huggingface_hub.hf_hub_download(MODEL, "spiece.model"))
        converter = peer_environment.ROOT / ".venv-peers" / "bin" / "ct2-transformers-converter"
        measure([converter, f"--model={MODEL}", f"--output_dir={folder / 'ct2'}"])

    def greedy(self) -> None:
        self._passes("Greedy", self.news, 1, [*OURS, *CTRANSLATE2])

    def beams(self) -> None:
        self._passes("Four beams", self.news, 4, USUAL)

    def long(self) -> None:
        self._passes("SQuAD", self._texts("squad", self.squad[::100]), 1, USUAL)

    def latency(self) -> None:
        texts = self._texts("few", self.newstest[::300])
        self._passes("One at a time", texts, 1, USUAL, ["--singly"])

    def transformers(self) -> None:
        self._passes("Greedy", self.news, 1, ["meshrun", "Transformers"])
        self._passes("Four beams", self.news, 4, ["meshrun", "Transformers"])

    def launches(self) -> None:
        """The whole command: with an empty cache, and then with the cache that this leaves."""
        environment = self.environment | {"MESHRUN_CACHE_DIR": str(self.folder / "cold")}
        beams = ["--beam_size=4", "--length_penalty=1"]
        for work, flags in {
            "Greedy": [],
            "Four beams": beams,
            "int8": ["--precision=int8"],
        }.items():
            for launch in ("first", "second"):
                run = measure(self._predict(self.news, *flags), environment)
                seconds = run.times_of("Wrote ")[0]
                row(
                    f"{work}, {launch} launch", {"meshrun": (1, f"{seconds:.1f} s, {peak(run)[1]}")}
                )

    def first_calls(self) -> None:
        """In Python, with an empty cache: loading, and then eight sentences by each search."""
        environment = self.environment | {"MESHRUN_CACHE_DIR": str(self.folder / "empty")}
        texts = self._texts("eight", self.newstest[:48:6])
        run = measure([sys.executable, "-c", FIRST_CALLS, MODEL, texts], environment)
        ends = [(end, line) for end, line in run.lines if line.startswith("After ")]
        for (start, _), (end, line) in itertools.pairwise([(0, ""), *ends]):
            row(line.strip().removeprefix("After "), {"meshrun": (1, f"{end - start:.1f} s")})

    def quality(self) -> None:
        """BLEU on all of newstest2014, greedily, with the T5 paper's tokenizer."""
        texts, references = self._texts("all", self.newstest), [[de for _, de in self.newstest]]
        for name, flags in OURS.items():
            run = measure(self._predict(texts, *flags), self.environment)
            found = (self.folder / "out").read_text().split("\n")[:-1]
            bleu = sacrebleu.corpus_bleu(found, references, tokenize="intl").score
            seconds = run.times_of("Wrote ")[0]
            print(f"| BLEU | {name} | {bleu:.2f}, in {seconds:.0f} s and {peak(run)[1]} | |")

    def choices(self) -> None:
        """The peak memory of a second launch, for choices of five words of real text."""
        texts = self._texts("asked", self.newstest[:2])
        starts = (" ".join(filter(str.isalpha, de.split()[:5])) for _, de in self.newstest)
        phrases = [one for one in dict.fromkeys(starts) if one.isascii() and one.count(" ") == 4]
        for count in (100, 1000):
            command = self._predict(texts, f"--choices={','.join(phrases[:count])}", limit=None)
            measure(command, self.environment)
            row(
                f"{len(phrases[:count]):,} choices",
                {"meshrun": peak(measure(command, self.environment))},
            )

    def original(self) -> None:
        """One whole greedy launch of each, since the original cannot take turns."""
        pairs = self.folder / "pairs.tsv"
        pairs.write_text(
            "".join(f"{english}\t{german}\n" for english, german in self.newstest[:99])
        )
        environment = the_original.environment() | self.environment
        environment |= {"BENCHMARK_VOCABULARY": str(self.pieces), "BENCHMARK_PAIRS": str(pairs)}
        train = [*MESHRUN, "train", f"--pretrained={MODEL}", f"--train_file={pairs}"]
        train += ["--steps=1", "--learning_rate=0", f"--model_dir={self.folder / 'converted'}"]
        measure([*train, "--device=cpu"], environment)  # For a checkpoint of t5-small.
        settings = [
            *("run.batch_size = 32", "run.sequence_length = 128", "run.eval_checkpoint_step = 1"),
            "get_variable_dtype.master_dtype = 'float32'",
            *(f"input_filename = '{self.news}'", f"output_filename = '{self.folder}/theirs'"),
        ]
        command = the_original.benchmark_command(self.folder / "converted", ["infer.gin"], settings)
        commands = {"meshrun": self._predict(self.news), "the original": command}
        ends = {name: measure(one, environment).lines[-1][0] for name, one in commands.items()}
        row("A greedy launch", {name: (end, f"{end:.0f} s") for name, end in ends.items()})

    def _texts(self, name: str, pairs: Sequence[tuple[str, str]]) -> Path:
        (self.folder / name).write_text("".join(f"{' '.join(text.split())}\n" for text, _ in pairs))
        return self.folder / name

    def _predict(self, texts: Path, *flags: str, limit: int | None = LIMIT) -> list[str]:
        files = [f"--input_file={texts}", f"--output_file={self.folder / 'out'}"]
        limits = [f"--max_decode_length={limit}"] if limit else []
        return [
            *MESHRUN,
            "predict",
            f"--pretrained={MODEL}",
            "--device=cpu",
            *files,
            *limits,
            *flags,
        ]

    def _passes(
        self, work: str, texts: Path, beams: int, names: Sequence[str], more: Sequence[str] = ()
    ) -> None:
        def command(name: str) -> list[object]:
            arguments = [MODEL, texts, self.passes, beams, self.folder / name, f"--limit={LIMIT}"]
            if name in OURS:
                script = peer_environment.ROOT / "tools" / "common" / "decode_passes.py"
                return [sys.executable, script, *arguments, *OURS[name], *more]
            if name in CTRANSLATE2:
                arguments += [f"--converted={self.folder / 'ct2'}", *CTRANSLATE2[name]]
            return [*peer_environment.command("decode.py", *arguments, *more)]

        runs = passes_in_turns({one: command(one) for one in names}, self.environment, self.passes)
        equal = self._count_equal(names)
        figures = {}
        for name, seconds in runs.items():
            median, text = spread(seconds)
            figures[name] = median, f"{text}; {equal[name]} equal"
        row(work, figures)

    def _count_equal(self, names: Sequence[str]) -> Mapping[str, int]:
        """Returns how many of each program's texts are meshrun's. The peers wrote ids."""
        vocabulary = SentencePieces(self.pieces.read_bytes(), 100)
        found = {name: json.loads((self.folder / name).read_text()) for name in names}
        texts = {n: one if n in OURS else map(vocabulary.decode, one) for n, one in found.items()}
        return {n: sum(map(str.__eq__, found["meshrun"], one)) for n, one in texts.items()}


PARTS = [
    *("greedy", "beams", "long", "latency", "transformers"),
    *("launches", "first_calls", "quality", "choices"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join([*PARTS, "original"]))
    parser.add_argument("--passes", type=int, default=3)
    asked = parser.parse_args()
    if unknown := set(asked.parts) - {*PARTS, "original"}:
        parser.error(f"There is no part {unknown.pop()}.")
    print(f"{os.cpu_count()} cores\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(asked.data, Path(scratch), asked.passes)
        for part in asked.parts or PARTS:
            getattr(bench, part)()
