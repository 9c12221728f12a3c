"""`meshrun data`."""

import json
import subprocess
import sys

from support import DATA, PAIRS, VOCABULARY, environment, refuse, run, succeed

from meshrun.data import inspection


def findings(*arguments):
    return json.loads(succeed("data", *arguments, "--json"))


def test_without_a_model_it_shows_the_reading_and_loads_no_heavy_library():
    code = (
        "import sys; from meshrun.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'jax', 'tensorflow', 'gin', 'pandas'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "data", "hdr_label_sentence.csv", "--examples=2"]
    assert subprocess.check_output(command, cwd=DATA / "files", text=True).splitlines() == [
        "Reading hdr_label_sentence.csv as CSV, with a header on line 1: "
        "input 'sentence', target 'label'.",
        "4 examples, beginning with:",
        "  'spell: 1 2' -> 'one two'",
        "  'reverse: green quiet' -> 'quiet green'",
    ]


def test_only_a_model_makes_it_read_all(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "GLANCE_ROWS", 21)
    path = tmp_path / "a.csv"
    path.write_text("".join(f'"Line {n},\nand more",x\n' for n in range(50)))
    assert "21 examples in the first 21 rows" in succeed("data", path)
    (whole,) = findings(path, "--vocabulary=bytes")
    assert (whole["examples"], whole["is_whole"]) == (50, True)


def test_a_mistake_in_a_long_file_is_still_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "GLANCE_ROWS", 20)
    path = tmp_path / "a.tsv"
    path.write_text("a 1.\tb\n" * 3 + "oops\n" + "c 2.\td\n" * 50)
    result = run("data", path)
    assert result.code == 2 and "a.tsv:4: expected 2 columns" in result.err
    assert "as TSV, with no header" in result.out


def test_with_a_vocabulary(tmp_path):
    rows = ["red red\tone", "red red\tone", "red red\ttwo", "red " * 40 + "\t中", "blue ж\tone"]
    (tmp_path / "a.tsv").write_text("input\ttarget\n" + "\n".join(rows))
    (tmp_path / "b.tsv").write_text("input\ttarget\nred red\tone\ngreen\ttwo\n")
    command = [tmp_path / "a.tsv", f"--eval_file={tmp_path}/b.tsv", f"--vocabulary={VOCABULARY}"]
    train, valid = findings(*command, "--input_sequence_length=8")
    inputs, targets = train["features"].values()
    assert (inputs["percentiles"]["p100"], inputs["truncated"]) == (41, 1)
    assert (inputs["lost"], targets["lost"]) == ({"ж": 1}, {"中": 1})
    assert (train["duplicates"], train["conflicts"], valid["in_training"]) == (1, 1, 1)
    assert train["suggested_lengths"] == {"inputs": 64, "targets": 32}
    out = succeed("data", *command)
    assert "--input_sequence_length 64 --target_sequence_length 32" in out
    assert "warning: 1 of the 2 inputs of" in out and "of the targets: '中' in 1" in out


def test_a_model_directory_brings_its_lengths(tiny_run):
    (found,) = findings(PAIRS, f"--model_dir={tiny_run}")
    trained = json.loads((tiny_run / "run.json").read_text())["data"]
    assert found["examples"] == trained["examples"]
    for name, feature in trained["features"].items():
        assert found["features"][name] | feature == found["features"][name]


def test_inputs_and_plain_text(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("one\n\ntwo\n")
    assert "no tab" in refuse("data", path)
    assert findings(path, "--inputs_only")[0]["first_examples"] == [["one"], [""], ["two"]]
    assert findings(path, "--objective=lm")[0]["first_examples"] == [["one"], ["two"]]


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n日本,a\n")
    command = [sys.executable, "-m", "meshrun", "data", tmp_path / "a.csv"]
    out = subprocess.check_output(command, env=environment(PYTHONIOENCODING="ascii"), text=True)
    assert r"'\u65e5\u672c' -> 'a'" in out
