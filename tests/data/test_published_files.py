"""Data as it is published: nested records, parallel files, chats, archives and workbooks."""

import datetime
import gzip
import json
import shutil
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, lines, losses, refuse, succeed, tiny

import meshrun
from meshrun.api import arguments
from meshrun.data.readers import ReadOptions
from meshrun.data.readers.pairs import ExampleReader

FILES = DATA / "files"
MILL = "context: The mill was built in 1820 by the miller."
QUESTIONS = [
    [f"question: When was the mill built? {MILL}", "1820"],
    [f"question: Who built it? {MILL}", "the miller"],
    ["question: What is in the pond? context: The pond holds carp.", "carp"],
]
CHATS = [
    ["system: Answer briefly.\nuser: Name a fruit.", "Pear."],
    ["system: Answer briefly.\nuser: Name a tree.\nassistant: Oak.\nuser: Another.", "Elm."],
    ["Name a bird.", "Wren."],
]
DOORS = [["The door is open.", "Die Tür ist offen."], ["The soup is cold.", "Die Suppe ist kalt."]]
TABLE = [["input", "target"], *DOORS]


def read(*arguments):
    return json.loads(succeed("data", *arguments, "--examples=500", "--json"))[0]["first_examples"]


def written(path, content):
    if not isinstance(content, str | bytes):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def rows_of(name):
    text = (FILES / name).read_text()
    return (
        json.loads(text)["data"]
        if name.endswith(".json")
        else list(map(json.loads, text.splitlines()))
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("nested_questions.json", QUESTIONS), ("chat.jsonl", CHATS)]
)
def test_nested_records_and_chats_in_any_container(name, expected, tmp_path):
    assert read(FILES / name) == expected
    assert read(written(tmp_path / "rows.jsonl", rows_of(name))) == expected
    pd.DataFrame(rows_of(name)).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == expected
    assert (
        read(
            zipped(
                tmp_path / "rows.zip", {"a/rows.parquet": (tmp_path / "rows.parquet").read_bytes()}
            )
        )
        == expected
    )


def test_flags_reach_any_level_and_an_item_that_is_named_stays_one():
    file = FILES / "nested_questions.json"
    found = read(file, "--input_template={title}: {answers.0.text}", "--target_column=question")
    assert found[2] == ["Mill: carp", "What is in the pond?"]
    assert read(file, "--input_column=context", "--target_column=title")[1:] == [
        ["The pond holds carp.", "Mill"]
    ]
    assert len(read(file, "--input_column=paragraphs.0.context", "--target_column=title")) == 1


def test_squad_2_and_a_missing_field(tmp_path):
    (article,) = rows_of("nested_questions.json")
    unanswerable = {
        "answers": [],
        "is_impossible": True,
        "plausible_answers": [{"text": "the pond"}],
    }
    article["paragraphs"][1]["qas"][0] |= unanswerable
    assert read(written(tmp_path / "two.jsonl", [article])) == [
        *QUESTIONS[:2],
        [QUESTIONS[2][0], ""],
    ]
    del article["paragraphs"][0]["context"]
    message = refuse("data", written(tmp_path / "two.jsonl", [article]))
    assert "line 1, paragraphs 1, qas 1: 'context' is missing" in message


def test_real_files():
    assert "1,190 examples" in succeed("data", support.shared("real/xquad.en.json"))
    sts = [support.shared("real/sts-test.tsv"), "--input_template={6} {7}", "--target_column=5"]
    assert "1,379 examples" in succeed("data", *sts)


def turns(*said, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in said]


@pytest.mark.parametrize(
    "row",
    [
        {
            "id": 1,
            "conversations": turns(("human", "Hi."), ("gpt", "Yes?"), keys=("from", "value")),
        },
        {"prompt": turns(("user", "Hi.")), "completion": turns(("assistant", "Yes?"))},
        {
            "prompt": "Hi.",
            "messages": turns(("User", "Hi."), ("assistant", "Yes?"), ("user", "Oh.")),
        },
        {"messages": turns(("user", [{"type": "text", "text": "Hi."}]), ("assistant", "Yes?"))},
    ],
)
def test_other_forms_of_chats(row, tmp_path):
    assert read(written(tmp_path / "chat.jsonl", [row])) == [["Hi.", "Yes?"]]


def test_a_chat_is_answered_in_predicting_and_a_bad_one_is_named(tmp_path):
    asked = turns(("user", "Hi."), ("assistant", "Yes?"), ("user", "Oh."))
    file = written(tmp_path / "chat.jsonl", [{"messages": asked}, {"messages": asked[:2]}])
    assert read(file, "--inputs_only") == [["user: Hi.\nassistant: Yes?\nuser: Oh."], ["Hi."]]
    for last, problem in [
        (("assistant", None), "lacks its text"),
        (("asistant", "No."), "the role 'asistant'"),
    ]:
        assert problem in refuse("data", written(file, [{"messages": [*asked, *turns(last)]}]))


def test_further_columns_are_left_out_only_where_they_cannot_be_text(tmp_path):
    flags = ["--input_template={2} / {3}", "--target_column=1"]
    found = read(FILES / "further_columns.tsv", *flags)
    assert (len(found), found[-1]) == (206, ["Tea is hot. / The tea is warm.", "3.0"])
    commas = written(
        tmp_path / "a.csv", (FILES / "further_columns.tsv").read_text().replace("\t", ",")
    )
    assert "expected 3 columns, found 5" in refuse("data", commas, *flags)


@pytest.mark.parametrize(
    "text",
    [
        (FILES / "tagged_words.conll").read_text(),
        "-DOCSTART- -X- -X- O\n\nOslo NNP B-NP B-LOC\nfroze VBD B-VP O\n",
        "# text = Go\n1\tGo\tgo\tVERB\t_\t_\t0\troot\t_\t_\n\n",
    ],
)
def test_conll_is_not_trained_on_whatever_its_name(text, tmp_path):
    file = written(tmp_path / "train.txt", text)
    assert "CoNLL" in refuse(*tiny(tmp_path / "run", file), "--steps=1")


def test_conll_by_its_name_and_pairs_that_only_resemble_it(tmp_path):
    assert "CoNLL" in refuse("data", written(tmp_path / "a.conll", "Oslo\tPROPN\nfroze\tVERB\n"))
    assert len(read(FILES / "tagged_words.conll", "--input_column=1", "--header=no")) == 5
    assert (
        len(read(written(tmp_path / "a.tsv", "Ann is a donor.\tO\nSo is Bo.\tB-negative\n"))) == 2
    )


@pytest.mark.parametrize(
    "change",
    [
        str.encode,
        lambda text: text.rstrip().encode(),
        lambda text: f"{text}\n\n".replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
    ],
)
def test_parallel_files(change, tmp_path):
    targets = written(tmp_path / "targets", change((FILES / "parallel.target").read_text()))
    assert read(FILES / "parallel.source", f"--target_file={targets}") == DOORS


def test_templates_labels_patterns_and_references_with_parallel_files(tmp_path):
    for shard, (text, label) in enumerate(
        [("good\n\nfine\tenough\n", "1\n\n1\n"), ("bad\n", "0\n")]
    ):
        written(tmp_path / f"{shard}.in", text), written(tmp_path / f"{shard}.out", label)
    flags = [
        "--input_template=rate: {text}",
        "--target_template=It is {label}",
        "--labels=0=no,1=yes",
    ]
    assert read(tmp_path / "*.in", f"--target_file={tmp_path}/*.out", *flags) == [
        ["rate: good", "It is yes"],
        ["rate: fine\tenough", "It is yes"],
        ["rate: bad", "It is no"],
    ]
    assert "1 file of targets with 2" in refuse(
        "data", tmp_path / "*.in", f"--target_file={tmp_path}/0.out"
    )
    second = written(tmp_path / "second", "Offen.\nKalt.\n")
    files = [f"--eval_file={FILES}/parallel.source", f"--target_file={FILES}/parallel.target"]
    files += [f"--predictions_file={second}", "--metrics=accuracy", f"--output_file={tmp_path}/out"]
    for more, accuracy in (([], 0), ([f"--target_file={second}"], 100)):
        succeed("eval", *files, *more)
        assert json.loads((tmp_path / "out").read_text())["accuracy"] == accuracy


@pytest.mark.parametrize("count", [1999, 2001])
def test_parallel_files_of_unequal_length_are_refused_before_training(count, tmp_path):
    inputs = written(tmp_path / "in", "".join(f"spell: {n}\n" for n in range(2000)))
    targets = written(tmp_path / "out", "one\n" * count)
    message = refuse(*tiny(tmp_path / "run", inputs), f"--target_file={targets}", "--steps=1")
    assert "in has 2,000 lines, and" in message and f"out has {count:,} lines" in message


def test_training_on_parallel_files_is_training_on_their_table(tiny_run, tmp_path):
    for name, column in zip(
        ("in", "out"), zip(*(line.split("\t") for line in lines(PAIRS)), strict=True), strict=True
    ):
        written(tmp_path / name, "\n".join(column))
    run, held_out = (
        tmp_path / "run",
        [f"--eval_file={REFERENCE}/inputs.txt", f"--eval_target_file={REFERENCE}/targets.txt"],
    )
    out = succeed(
        *tiny(run, tmp_path / "in"),
        f"--target_file={tmp_path}/out",
        *held_out,
        "--steps=2",
        "--log_every=1",
    )
    assert (
        "no effect" not in out
        and support.validations(run)[0]["samples"][0]["target"]
        == lines(REFERENCE / "targets.txt")[0]
    )
    resume = ["train", f"--model_dir={run}", "--cpu_devices=1"]
    assert "starts over" not in succeed(*resume, "--steps=4")
    assert losses(run).tolist() == losses(tiny_run).tolist()
    written(tmp_path / "out", (tmp_path / "out").read_text().replace("one", "two"))
    assert "the content of --train_file" in refuse(*resume, "--steps=4")
    # The saved targets belong to the saved inputs.
    succeed(*resume, "--steps=5", f"--train_file={PAIRS}")
    assert "meshrun/target_file" not in (run / "operative_config.gin").read_text()


@pytest.mark.parametrize(
    ("name", "expected"), [("nested_questions.json", QUESTIONS), ("chat.jsonl", CHATS)]
)
def test_python_takes_chats_and_nested_records_too(name, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.commands.dispatch.run", support.fail_with(InterruptedError))
    with pytest.raises(InterruptedError):
        meshrun.train(
            rows_of(name), model_dir=tmp_path, gin_file=DATA / "tiny.gin", vocabulary=VOCABULARY
        )
    monkeypatch.undo()
    assert read(*tmp_path.glob("data/*")) == expected
    template = "question: {question} context: {context}" if name.endswith(".json") else None
    inputs = arguments.inputs(rows_of(name), ReadOptions(input_template=template))
    assert inputs == [text for text, _ in expected]


CSV = "input,target\n" + "".join(f"{a},{b}\n" for a, b in DOORS)


def test_an_archive_of_one_data_file(tmp_path):
    beside = {
        "set/": "",
        "set/README.md": "Read.",
        "LICENSE": "",
        "__MACOSX/set/._a.csv": "\0",
        ".DS_Store": "\0",
    }
    assert read(zipped(tmp_path / "set.zip", {"set/a.csv": CSV} | beside)) == DOORS
    assert read(zipped(tmp_path / "gz.ZIP", {"a.csv.gz": gzip.compress(CSV.encode())})) == DOORS
    book = workbook(tmp_path / "a.xlsx", pairs=TABLE).read_bytes()
    assert read(zipped(tmp_path / "book.zip", {"a.xlsx": book})) == DOORS


def test_archives_that_cannot_be_read(tmp_path):
    path = tmp_path / "a.zip"
    assert "2 data files (a.csv, b.csv)" in refuse(
        "data", zipped(path, {"a.csv": CSV, "b.csv": CSV})
    )
    assert "0 data files" in refuse("data", zipped(path, {}))
    assert "expands to more than 500" in refuse("data", zipped(path, {"a.csv": bytes(2**27)}))
    whole = zipped(path, {"a.csv": CSV * 9}).read_bytes()
    assert "Check that the file is whole" in refuse("data", written(path, whole[:-30]))
    assert "Check that the file is whole" in refuse(
        "data", written(path, whole[:50] + b"?" + whole[51:])
    )
    at = whole.index(b"PK\x01\x02") + 8
    assert "encrypted" in refuse("data", written(path, whole[:at] + b"\1" + whole[at + 1 :]))
    renamed = shutil.copy(workbook(tmp_path / "a.xlsx", pairs=TABLE), tmp_path / "a.csv")
    assert "save it as .xlsx" in refuse("data", renamed)


def test_a_workbooks_sheets(tmp_path):
    assert read(written(tmp_path / "really_text.xls", CSV.replace(",", "\t"))) == DOORS
    path = tmp_path / "a.xlsx"
    titled = [["Doors"], [], *([None, *row] for row in TABLE)]
    assert read(workbook(path, hidden=[["a", "b"]], pairs=titled)) == DOORS
    workbook(path, train=TABLE, test=[TABLE[0], DOORS[1]])
    assert "Name one with --sheet" in refuse("data", path)
    assert read(path, "--sheet=Test") == DOORS[1:]
    assert "Did you mean train?" in refuse("data", path, "--sheet=trian")


def test_a_workbooks_cells(tmp_path):
    cells = [1, 0.1 + 0.2, True, datetime.date(2020, 1, 2), "a_x000D_\nb", None]
    rows = [
        ["input", "target", "id"],
        *([f"row {n}", cell, "#N/A"] for n, cell in enumerate(cells)),
    ]
    found = read(workbook(tmp_path / "a.xlsx", cells=rows))
    assert [target for _, target in found] == ["1", "0.3", "true", "2020-01-02", "a\nb", ""]
    for cell, problem in [
        ("#NAME?", "the error #NAME?"),
        ("=A2", "a formula with no saved result"),
    ]:
        message = refuse("data", workbook(tmp_path / "a.xlsx", cells=[*TABLE, ["Hi.", cell]]))
        assert f"a.xlsx:4: column 2 has {problem}" in message
    assert "Save it as .xlsx" in refuse("data", written(tmp_path / "a.xlsx", b"\xd0\xcf\x11\xe0"))
    assert "Name a .csv" in refuse("predict", f"--input_file={PAIRS}", "--output_file=a.xlsx")
    assert "as a workbook" in refuse("data", zipped(tmp_path / "b.xlsx", {"a.csv": CSV}))


def large(kind, folder, count):
    """Returns a file of so many examples, and its options."""
    pairs = [(f"Question {n:09} of many, {n * 7919:x}?" * 4, f"Answer {n}.") for n in range(count)]
    if kind == "workbook":
        return workbook(folder / "a.xlsx", pairs=[TABLE[0], *pairs]), {}
    if kind == "parallel":
        files = [
            str(written(folder / str(side), "\n".join(pair[side] for pair in pairs)))
            for side in (0, 1)
        ]
        return files[0], {"train_file": files[:1], "target_file": files[1:]}
    articles = [{"qas": [{"question": question, "answer": answer}]} for question, answer in pairs]
    return zipped(folder / "a.zip", {"a.json": json.dumps({"data": articles})}), {}


@pytest.mark.parametrize(
    ("kind", "count"),
    [("workbook", 1000), support.thorough("parallel", 20_000), support.thorough("nested", 20_000)],
)
def test_memory_does_not_grow_with_the_file(kind, count, tmp_path):
    def peak(count):
        path, options = large(kind, tmp_path, count)
        tracemalloc.start()
        try:
            assert sum(1 for _ in ExampleReader(ReadOptions(**options)).pairs(str(path))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # For the imports.
    assert peak(3 * count) - peak(count) < 2 * count * 40  # Each text has over 140 characters.
