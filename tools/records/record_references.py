"""Records the original's initial weights and first losses for the cases in tests/fixtures/cases.

python tools/records/record_references.py [CASE ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import the_original
from the_original import DATA

STEPS = 10


def record(case: str) -> None:
    destination = DATA / "recorded" / case
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as model_dir:
        log = the_original.run(
            [
                "--module_import=resource_variables",
                f"--model_dir={model_dir}",
                f"--gin_file={case}.gin",
                f"--gin_param=utils.run.train_steps={STEPS}",
            ]
        )
        for path in Path(model_dir).glob("model.ckpt-0.*"):
            if path.suffix != ".meta":
                shutil.copy(path, destination)
    losses = the_original.STEP_LINE.findall(log)
    (destination / "losses.txt").write_text("".join(f"{loss}\n" for loss in losses))
    print(case, losses[0], losses[-1], flush=True)


if __name__ == "__main__":
    every_case = sorted({path.stem for path in (DATA / "cases").glob("*.gin")} - {"small"})
    for name in sys.argv[1:] or every_case:
        record(name)
