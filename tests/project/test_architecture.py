"""Applies the examples of docs/architecture.md to a copy of meshrun, and uses what they add."""

import json
import re
import shutil
import subprocess

import pytest
import support
from hub_folders import toy_folder
from support import PAIRS, ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
EXAMPLES = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)


def apply(diff, root):
    """`+++` starts a new file and `---` names an old one. Added lines follow their context line."""
    for mark, name, body in re.findall(
        r"(?m)^(\+\+\+|---) (.+)\n((?:(?!\+\+\+ |--- ).*\n)*)", diff
    ):
        lines, place = (root / name).read_text().splitlines() if mark == "---" else [], 0
        for line in body.splitlines():
            if line.startswith("+"):
                lines.insert(place, line[1:])
                place += 1
            else:
                place = lines.index(line[1:]) + 1
        (root / name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def extended(tmp_path):
    for name in ("meshrun", "gin"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for example in EXAMPLES:
        apply(example, tmp_path / "source")

    def run(*arguments):
        variables = support.environment(PYTHONPATH=str(tmp_path / "source"))
        command = support.command(*arguments)
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_each_example_is_one_table_and_at_most_one_new_file():
    assert len(EXAMPLES) == 4
    for example in EXAMPLES:
        assert (
            len(re.findall(r"(?m)^--- ", example)) == 1 >= len(re.findall(r"(?m)^\+\+\+ ", example))
        )


def test_a_new_flag_objective_family_and_format_train_together(extended, tmp_path):
    rows = (f'<row text="{line.split(chr(9))[1]}"/>\n' for line in support.lines(PAIRS))
    (tmp_path / "text.xml").write_text(f"<rows>\n{''.join(rows)}</rows>\n")
    assert "--shuffle_span" in extended("train", "--help")
    out = extended(
        *(
            "train",
            f"--pretrained={toy_folder(tmp_path)}",
            "--train_file=text.xml",
            "--model_dir=m",
        ),
        *("--objective=deshuffle", "--shuffle_span=3", "--steps=2", "--cpu_devices=1"),
        *("--input_sequence_length=16", "--target_sequence_length=16", "--checkpoint_format=orbax"),
    )
    assert "as XML" in out and "initialized at random" not in out and "Finished at step 2" in out
    saved = json.loads((tmp_path / "m" / "model.ckpt-2.meshrun.json").read_text())["settings"]
    assert (saved["run"]["objective"], saved["run"]["shuffle_span"]) == ("deshuffle", 3)
    assert "meshrun/shuffle_span = 3" in (tmp_path / "m" / "operative_config.gin").read_text()
