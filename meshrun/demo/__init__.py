"""The demo's data: dates to rewrite as ISO 8601. tools/records/make_demo_data.py generates it."""

from pathlib import Path

import gin

FOLDER = Path(__file__).parent
gin.constant("meshrun.demo.TRAIN_FILE", str(FOLDER / "train.tsv"))
gin.constant("meshrun.demo.VOCABULARY", str(FOLDER / "spiece.model"))


def held_out_pairs() -> list[list[str]]:
    return [line.split("\t") for line in (FOLDER / "validation.tsv").read_text().splitlines()]
