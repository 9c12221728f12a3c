"""Generates the demo's examples and its vocabulary, in meshrun/demo."""

import datetime
import random
from pathlib import Path

import sentencepiece

FOLDER = Path(__file__).resolve().parents[2] / "meshrun" / "demo"
FORMS = ("{d.day} {d:%B} {d.year}", "{d:%B} {d.day} {d.year}", "{d:%A} {d.day} {d:%B} {d.year}")


def main() -> None:
    rng = random.Random(0)
    first, last = datetime.date(1900, 1, 1).toordinal(), datetime.date(2099, 12, 31).toordinal()
    dates = map(datetime.date.fromordinal, rng.sample(range(first, last), 4100))
    lines = [f"{rng.choice(FORMS).format(d=date)}\t{date.isoformat()}\n" for date in dates]
    (FOLDER / "train.tsv").write_text("".join(lines[100:]))
    (FOLDER / "validation.tsv").write_text("".join(lines[:100]))
    with (FOLDER / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text for line in lines for text in line.strip().split("\t")),
            model_writer=file,
            vocab_size=128,
            hard_vocab_limit=False,
            character_coverage=1.0,
            split_digits=True,
            normalization_rule_name="identity",
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )


if __name__ == "__main__":
    main()
