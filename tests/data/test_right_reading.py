"""With default flags, a file is read as it was meant, or the run stops and names the flag."""

import json
import shlex
import shutil
import types

import numpy as np
import pandas as pd
import pytest
import support
from support import (
    DATA,
    PAIRS,
    VOCABULARY,
    assert_same_weights,
    bind,
    lines,
    losses,
    refuse,
    succeed,
    tiny,
)

import meshrun
from meshrun.data.batches import file_data, packing
from meshrun.data.batches.hold_out import Split
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.tokenizers.vocabulary import Bytes
from meshrun.errors import UsageError

ALPACA = [
    {"instruction": "Name a colour.", "input": "", "output": "red"},
    {"instruction": "Spell it.", "input": "1 2", "output": "one two"},
]
INSTRUCTED = [["Name a colour.", "red"], ["Spell it.\n1 2", "one two"]]
SQUAD = {"id": "a1b", "title": "Ann", "context": "Ann ran.", "question": "Who?"}
ASKED = [["question: Who? context: Ann ran.", "Ann"]]
ROWS = [line.split("\t") for line in lines(PAIRS)]


def saved(path, rows):
    if isinstance(rows, str | bytes):
        path.write_bytes(rows.encode() if isinstance(rows, str) else rows)
    elif path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def examples(path, *flags):
    return json.loads(succeed("data", path, "--json", *flags))[0]["first_examples"]


def results(command, *flags, folder):
    succeed(command, *flags, "--cpu_devices=1", f"--output_file={folder / 'out.jsonl'}")
    return list(map(json.loads, lines(folder / "out.jsonl")))


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("a.jsonl", ALPACA, INSTRUCTED),
        ("a.csv", ALPACA, INSTRUCTED),
        ("a.parquet", [row | {"text": "Below is an instruction"} for row in ALPACA], INSTRUCTED),
        ("a.jsonl", [{"instruction": "Name a colour.", "output": "red"}, ALPACA[1]], INSTRUCTED),
        (
            "a.jsonl",
            [{"instruction": "Who?", "context": "Ann ran.", "response": "Ann", "category": "qa"}],
            [["Who?\n\nAnn ran.", "Ann"]],
        ),
        ("a.csv", [SQUAD | {"answer": "Ann"}], ASKED),
        ("a.parquet", [SQUAD | {"answers": {"text": ["Ann"], "answer_start": [0]}}], ASKED),
        ("a.parquet", [SQUAD | {"answers": [{"text": "Ann"}]}], ASKED),
        (
            "a.csv",
            [{"premise": "It rains.", "hypothesis": "It is wet.", "label": 0}],
            [["premise: It rains. hypothesis: It is wet.", "0"]],
        ),
        (
            "a.csv",
            [{"prefix": "sum", "input_text": "1 2", "target_text": "3"}],
            [["sum: 1 2", "3"]],
        ),
    ],
)
def test_a_well_known_shape_gets_its_template(name, rows, expected, tmp_path):
    assert examples(saved(tmp_path / name, rows)) == expected


def test_a_shape_never_puts_the_target_into_the_input(tmp_path):
    pair = saved(tmp_path / "a.csv", [{"sentence1": "It rains.", "sentence2": "It pours."}])
    assert examples(pair) == [["It rains.", "It pours."]]
    squad = saved(tmp_path / "b.csv", [SQUAD | {"answer": "Ann"}])
    assert "has text in" in refuse("data", squad, "--target_column=question")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ({"text": "Late again", "subject": "Parcel", "label": "x"}, "subject"),
        (ALPACA[1] | {"system": "Be brief."}, "instruction"),
        ({"instruction": "Rate it.", "text": "Fine", "label": "x"}, "instruction"),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": 1}, "choices"),
    ],
)
def test_other_unused_text_stops(name, row, unused, tmp_path):
    path = saved(tmp_path / name, [row])
    for command in (tiny(tmp_path / "m", path), ["data", path], ["data", path, "--inputs_only"]):
        message = refuse(*command)
        assert f"has text in '{unused}'" in message and "--input_template" in message
    assert examples(path, *shlex.split(message.rpartition("give ")[2].removesuffix(".")))
    with pytest.raises(UsageError, match=f"has text in '{unused}'"):
        meshrun.train([row], model_dir=tmp_path / "m", steps=1)


@pytest.fixture(scope="module")
def instructed(tmp_path_factory):
    """The tiny run's examples as Alpaca's rows, trained with no flag for them."""
    folder = tmp_path_factory.mktemp("instructed")
    parts = ((*text.split(" ", 1), target) for text, target in ROWS)
    rows = [dict(zip(ALPACA[0], part, strict=True)) for part in parts]
    train, few = saved(folder / "a.jsonl", rows), saved(folder / "few.jsonl", rows[:4])
    said = succeed(*tiny(folder / "m", train), "--steps=2")
    succeed("train", f"--model_dir={folder}/m", "--cpu_devices=1", "--steps=4")
    return types.SimpleNamespace(model=folder / "m", rows=rows, train=train, few=few, said=said)


def test_the_template_is_shown_saved_and_used(instructed, tiny_run, tmp_path):
    assert "Inputs are made by the template '{instruction}" in instructed.said
    assert_same_weights(instructed.model / "model.ckpt-4", tiny_run / "model.ckpt-4")
    alone = saved(tmp_path / "a.csv", "instruction\nspell: 1\n")
    for file, expected in ((instructed.few, ROWS[0][0].replace(" ", "\n", 1)), (alone, "spell: 1")):
        flags = [f"--model_dir={instructed.model}", f"--input_file={file}"]
        assert results("predict", *flags, folder=tmp_path)[0]["input"] == expected
    model = meshrun.load(instructed.model, cpu_devices=1)
    assert model.score(instructed.rows[:1], ["one"]) == model.score([ROWS[0][0]], ["one"])


def test_rows_from_python_get_the_template_too(instructed, tiny_run, tmp_path):
    flags = {"gin_file": DATA / "tiny.gin", "vocabulary": VOCABULARY, "cpu_devices": 1}
    trained = meshrun.train(instructed.rows, model_dir=tmp_path, steps=4, **flags)
    assert trained.model.input_template.startswith("{instruction}")
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


@pytest.mark.parametrize("name", ["short_header.csv", "title_and_header.csv"])
def test_a_csvs_first_row_of_short_names_is_its_header(name):
    assert examples(DATA / "cases" / name)[0] == ["spell: 6 0", "six zero"]


def test_a_class_is_not_taken_for_the_input():
    assert examples(DATA / "cases" / "label_first.csv")[1] == [
        "Great value, would buy again",
        "Praise",
    ]


@pytest.mark.parametrize(
    ("name", "content", "flag", "first"),
    [
        ("a.tsv", "went\tgo\nmice\tmouse\n", "--header=no", ["went", "go"]),
        ("a.tsv", "Vraag\tAntwoord\nspell: 5\tfive\n", "--header=yes", ["spell: 5", "five"]),
        ("a.csv", "Was it good?,Stars (1-5)?\nYes.,5\nNo.,1\n", "--header=yes", ["Yes.", "5"]),
        (
            "a.csv",
            "Title,Body\nLate,It came late.\n",
            "--input_column Body",
            ["It came late.", "Late"],
        ),
        ("a.tsv", '"Yes, sir."\tJa.\nNo.\tNein.\n', "--quoting=yes", ["Yes, sir.", "Ja."]),
        ("a.tsv", '"Yes."\t1\n"No."\t0\n', "--quoting=yes", ["Yes.", "1"]),
        ("a.tsv", '"open\ta\nshut"\tb\n', "--quoting=no", ['"open', "a"]),
        ("a.tsv", "a naïve café\t1\n".encode("cp1252"), "--encoding", ["a naïve café", "1"]),
    ],
)
def test_a_doubt_stops_and_its_flag_settles_it(name, content, flag, first, tmp_path):
    path = saved(tmp_path / name, content)
    assert flag in refuse("data", path)
    assert examples(path, *flag.replace("--encoding", "--encoding=cp1252").split())[0] == first


def test_english_lines_do_not_hide_an_encoding(tmp_path):
    polish = "Proszę wysłać paczkę jeszcze dziś, będę bardzo wdzięczny."
    text = f"{polish}\t1\n" + "".join(f"The fox went over hill {n}.\t2\n" for n in range(30))
    assert examples(saved(tmp_path / "a.tsv", text.encode("cp1250")))[0] == [polish, "1"]


@pytest.mark.parametrize("text", ["żółć: it is\t1\n", "żółć and żółć\t1\nżółć\t2\n"])
def test_one_word_does_not_decide_an_encoding(text, tmp_path):
    assert "--encoding" in refuse("data", saved(tmp_path / "a.tsv", text.encode("cp1250")))


def test_lines_that_may_have_columns_are_not_fed_whole(tmp_path):
    path = saved(tmp_path / "a.txt", "spell: 1\tone\n")
    assert "--delimiter=''" in refuse("data", path, "--inputs_only")
    assert examples(path, "--inputs_only", "--delimiter=") == [["spell: 1\tone"]]


def test_plain_text_in_json_lines_is_the_text_field(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"text": "Ann ran.", "url": "example.org"}])
    assert examples(path, "--objective=span_corruption") == [["Ann ran."]]


def test_the_originals_command_reads_every_line_as_the_original_does(tmp_path):
    path = saved(tmp_path / "a.tsv", "red\tblue\nspell: 1\tone\n")
    data = bind(
        "import t5.models.mesh_transformer",
        "run.train_dataset_fn = @t5.models.mesh_transformer.tsv_dataset_fn",
        f"tsv_dataset_fn.filename = '{path}'",
        "run.train_steps = 1",
    )
    assert "Data: 2 examples" in succeed(*tiny(tmp_path / "m", None)[1:], *data)


# With the tests' vocabulary, each of these words is one token.
AROUND = "green {passage} quiet {query} one"


def around(passage, query):
    return {"passage": "red " * passage, "query": query, "label": "two"}


def test_training_cuts_the_longest_field(tmp_path):
    for name, size in (("long", 60), ("cut", 27)):
        path = saved(tmp_path / f"{name}.jsonl", [around(size, "three"), around(2, "four")])
        succeed(*tiny(tmp_path / name, path), f"--input_template={AROUND}", "--steps=1")
    assert_same_weights(tmp_path / "long/model.ckpt-1", tmp_path / "cut/model.ckpt-1")


def test_using_a_model_cuts_the_longest_field(tiny_run, tmp_path):
    rows = [around(60, "three"), around(27, "three"), around(60, "four")]
    rows += [around(60, "five " * 50), around(14, "five " * 14)]
    flags = [f"--model_dir={tiny_run}", f"--input_file={saved(tmp_path / 'a.jsonl', rows)}"]
    flags += [f"--input_template={AROUND}", "--input_sequence_length=32"]
    scores = [row["log_prob"] for row in results("score", *flags, folder=tmp_path)]
    assert scores[0] == scores[1] != scores[2] and scores[3] == scores[4]
    chosen = results("predict", *flags, "--choices=one,two", folder=tmp_path)
    assert chosen[0]["probabilities"] == chosen[1]["probabilities"] != chosen[2]["probabilities"]
    model = meshrun.load(tiny_run, cpu_devices=1, input_template=AROUND, input_sequence_length=32)
    assert model.score(rows, ["two"] * 5) == pytest.approx(scores)
    out = f"--output_file={tmp_path}/out"
    wordy = f"--input_template={'green ' * 40}{AROUND}"
    assert "own words take" in support.run("score", *flags, wordy, "--cpu_devices=1", out).err


def test_training_cuts_nothing_at_a_length_that_nobody_chose(tmp_path):
    def plan(size, *flags):
        path = saved(tmp_path / "a.tsv", f"{'red ' * size}\tone\nspell: 2\ttwo\n")
        model = [f"--gin_file={DATA}/tiny_without_shapes.gin", f"--vocabulary={VOCABULARY}"]
        return ["plan", *model, f"--train_file={path}", "--target=cpu", "--json", *flags]

    assert json.loads(succeed(*plan(700)))["lengths"]["inputs"] > 700
    assert "--input_sequence_length=512 to cut" in refuse(*plan(2100))
    chosen = plan(2100, "--input_sequence_length=64")
    assert json.loads(succeed(*chosen))["lengths"]["inputs"] == 64


def test_held_out_examples_keep_their_references_and_their_fields(tmp_path):

    rows = [{"text": f"{n:02}", "target": ["a", "b"]} for n in range(20)]
    paths, options = (
        [str(saved(tmp_path / "a.jsonl", rows))],
        ReadOptions(input_template="({text})"),
    )
    store = TokenStore(paths, [Bytes()] * 2, options, Split(0.5, 0))
    text, target = next(store.held_out())
    store.close()
    assert getattr(target, "every", None) == ("a", "b") and text.spans == [[1, 3]]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_a_text_too_long_to_tokenize_is_refused(name, tiny_run, tmp_path):
    end = "\tone\n" if name == "a.tsv" else "\n"
    path = saved(tmp_path / name, f"spell: 1{end}{'red ' * 2**18}red{end}")
    out = f"--output_file={tmp_path}/out"
    kind = ["--objective=span_corruption"] if name == "a.txt" else []
    for command in (
        ["data", path, f"--vocabulary={VOCABULARY}", *kind],
        [*tiny(tmp_path / "m", path), "--steps=1", *kind],
        ["predict", f"--model_dir={tiny_run}", f"--input_file={path}", "--cpu_devices=1", out],
    ):
        result = support.run(*command)
        assert result.code == 2 and f"{name}:2: " in result.err and "1,048,576" in result.err
    with pytest.raises(UsageError, match="1,048,576"):
        meshrun.load(tiny_run, cpu_devices=1).predict(["a" * (2**20 + 1)])


def test_a_launch_packs_its_first_window_once(monkeypatch):

    packed, pack = [], packing.PackedRows
    monkeypatch.setattr(packing, "PackedRows", lambda *given: packed.append(1) or pack(*given))
    store = TokenStore([str(PAIRS)], [Bytes()] * 2, ReadOptions())
    data = file_data.FileData(store, {"inputs": 64, "targets": 64}, seed=0, epochs=1)
    assert data.describe() and data.steps_left(8) and next(data.batches(8, None))
    data.close()
    assert len(packed) == 1


@pytest.mark.parametrize("name", ["guessed", "cut"])
def test_a_run_that_an_earlier_release_began_reads_on_as_it_did(name, tmp_path, monkeypatch):
    """That release took a header for an example, left text unused, and cut a template's end."""
    model = tmp_path / "m"
    shutil.copytree(DATA / "formats" / "mid_run" / name, model)
    shutil.copy(VOCABULARY, model)
    support.enter_checkout_of_release(tmp_path, monkeypatch)
    for more in (["--steps=4"], ["--steps=6"]):  # Its later checkpoints are that run's too.
        out = succeed("train", f"--model_dir={model}", "--cpu_devices=1", *more)
        assert "starts over" not in out
    np.testing.assert_allclose(losses(model), np.loadtxt(model / "next_losses.txt"), rtol=1e-6)
