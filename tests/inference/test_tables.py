"""Tables into and out of predict and score."""

import csv
import gzip
import json

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, TOY, bind, copy_of, lines, refuse, succeed

from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.readers.record import Record
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, RecordWriter, record_writer
from meshrun.errors import UsageError
from meshrun.inference import choices, generation
from meshrun.io import console

INPUTS, TARGETS = lines(REFERENCE / "inputs.txt"), lines(REFERENCE / "targets.txt")
GREEDY = lines(REFERENCE / "t5_1_0" / "greedy.txt")


def files(path, content=None, **options):
    if content is not None:
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return InputFiles(str(path), ReadOptions(**options), needs_target=False)


def converted(source, output):
    """As predict would write it, for a model that answers in capitals."""
    with record_writer(str(output), Format.of(str(output)), source.column_names, []) as writer:
        for record in source:
            writer.write(record, {"prediction": record.input.upper()})
    return output.read_bytes().decode()


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("gold.tsv", "a, b\tX\nc\tY\n", {}),
        ("gold.tsv", "a, b\t\nc\tY\n", {"header": "no"}),
        ("gold.tsv", "X\ta, b\nY\tc\n", {"input_column": "2"}),
        ("gold.tsv.gz", "label\ttext\nX\ta, b\nY\tc\n", {}),
        ("gold.txt", "a, b\tX\nc\tY\n", {"input_column": "1"}),
        ("gold.csv", '\ufeffid,text,label\r\n1,"a, b",X\r\n2,c,Y\r\n', {}),
        ("gold.csv", "id;text;label\n1;a, b;X\n2;c;Y\n".encode("utf-16"), {}),
        ("gold.jsonl", '{"label": true, "text": "a, b"}\n{"text": "c"}\n', {}),
        ("new.csv", 'id,text\n1,"a, b"\n2,c\n', {}),
        ("new.csv", 'id,text\n1,"a, b"\n2,c\n', {"input_column": "2"}),
        ("new.csv", 'id,q\n1,"a, b"\n2,c\n', {"input_column": "q"}),
        ("new.csv", 'q,n,m\n"a, b",1,2\nc,3,4\n', {"input_column": "q", "target_column": "gone"}),
        ("one.csv", 'text\n"a, b"\nc\n', {}),
        ("one.csv", 'q\n"a, b"\nc\n', {"header": "yes"}),
        ("one.csv", "text\na, b\nc\n", {}),
        ("one.tsv", "a, b\nc\n", {}),
        ("one.tsv", "input\t\na, b\t\nc\t\n", {}),
        ("one.jsonl", '{"q": "a, b"}\n{"q": "c"}\n', {"input_column": "q"}),
    ],
)
def test_only_the_input_column_is_read(name, content, options, tmp_path):
    assert [row.input for row in files(tmp_path / name, content, **options)] == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("labels.tsv", "why\tquestion\nso\tstatement\nhow\tquestion\n", ["why", "so", "how"]),
        ("one.csv", "text\na; b\nc\ntext\n", ["a; b", "c", "text"]),
        ("prose.csv", "text\na\nb\nc, d\n", ["a", "b", "c, d"]),
        ("stray.csv", "a?\nb\nc,d\n", ["a?", "b", "c,d"]),
        ("lines.txt", "text\n\n a,b \n", ["text", "", " a,b "]),
    ],
)
def test_text_is_not_taken_for_a_header_or_a_separator(name, content, inputs, tmp_path):
    assert [row.input for row in files(tmp_path / name, content)] == inputs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "m,q,n\n1,a,2\n2,b,3\n5,c,4\n", "is the input. Give --input_column"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}\n', "a.jsonl:2: 'text' is missing"),
        ("a.tsv", "a,X\nb,Y\n", "give it as --delimiter. If each line is one input, name it .txt"),
    ],
)
def test_an_unclear_table_is_refused(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        list(files(tmp_path / name, content))


def test_what_may_surprise_is_said(tmp_path):
    def said(name, content):
        with console.muted(), support.overheard() as messages:
            list(files(tmp_path / name, content))
        return "\n".join(messages)

    assert said("a.txt", "a\n\nb\n").endswith("a.txt as one input on each line.")
    assert "blank rows" in said("a.tsv", "A.\n\nB.\n")
    assert "blank" not in said("a.tsv", "A.\nB.\n\n")
    assert "first: 'a'" in said("a.tsv", "sentence\tgold\na\tX\n")
    with pytest.raises(UsageError, match="cannot be standard input"):
        InputFiles("-", ReadOptions(input_column="1"), needs_target=False)


def test_json_values_come_back_as_they_were_written(tmp_path):
    row = '"id": 12345678901234567890, "text": "é\\u2028", "x": [1.50, {"y": null}], "z": "\\ud800"'
    source = files(tmp_path / "in.jsonl", f"{{{row}}}\n")
    expected = f'{{{row}, "input": "é", "prediction": "É"}}\n'
    assert converted(source, tmp_path / "out.jsonl") == expected


def test_a_column_with_a_results_name_is_kept(tmp_path, capsys):
    content = "prediction,original_prediction,q,input\nold,older,a,other\n"
    source = files(tmp_path / "in.csv", content, input_column="q")
    assert json.loads(converted(source, tmp_path / "out.jsonl")) == {
        "original_original_prediction": "old",
        "original_prediction": "older",
        "q": "a",
        "original_input": "other",
        "input": "a",
        "prediction": "A",
    }
    assert "is kept as 'original_input'" in capsys.readouterr().out
    assert converted(source, tmp_path / "out.csv") == (
        "original_original_prediction,original_prediction,q,input,prediction\nold,older,a,other,A\n"
    )


def test_cells_have_a_column_whatever_the_rows_and_files_lack(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"text": "a"}\n{"text": "b", "tags": ["x"], "ok": true}\n')
    (tmp_path / "2.csv").write_text(",text,n,n\n0,c,1,2\n")
    (tmp_path / "3.tsv").write_text("d\tX\n")
    assert converted(files(tmp_path / "[123].*"), tmp_path / "out.csv").split("\n") == [
        "text,tags,ok,column_1,n,n_4,input,target,prediction",
        "a,,,,,,,,A",
        'b,"[""x""]",true,,,,,,B',
        "c,,,0,1,2,,,C",
        ",,,,,,d,X,D",
        "",
    ]
    assert converted(files(tmp_path / "[123].*"), tmp_path / "out.tsv") == "A\nB\nC\nD\n"


def test_a_spreadsheet_gets_no_formula_and_json_gets_the_text(tmp_path, capsys):
    source = files(tmp_path / "in.txt", "=1+1\n@a\n-a\n -1+2\n-1.5\n1=1\n")
    converted(source, tmp_path / "out.csv")
    cells = [row["input"] for row in csv_rows(tmp_path / "out.csv")]
    assert cells == ["'=1+1", "'@a", "'-a", "' -1+2", "-1.5", "1=1"]
    assert "before 8 cells" in capsys.readouterr().out
    assert converted(source, tmp_path / "out.jsonl").startswith('{"input": "=1+1", ')


@given(st.lists(st.text("a\"',;\t\r\n\\ \x85\u2028é😀"), min_size=2, max_size=2))
def test_any_text_is_read_back_unchanged(texts):
    def written(form):
        parts = []
        writer = RecordWriter(parts.append, form, lambda: ["input"])
        writer.write(Record(texts[0], "", {"input": texts[0]}), {"prediction": texts[1]})
        return parts

    assert list(csv.reader(written(Format.CSV)))[1] == texts
    (line,) = "".join(written(Format.JSON)).splitlines()
    assert list(json.loads(line).values()) == texts


def test_a_pattern_does_not_defeat_the_overwrite_guard(tmp_path):
    (tmp_path / "a.txt").write_text("spell: 1\n")
    flags = [f"--input_file={tmp_path}/*.txt", f"--output_file={tmp_path}/a.txt"]
    assert "would overwrite an input" in refuse("predict", "--model_dir=absent", *flags)
    line_output.check_destination(f"{tmp_path}/a.csv", [f"{tmp_path}/*.txt"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--choices=a"], "needs at least two"),
        (["--choices="], "needs at least two"),
        (["--choices=a,,b"], "Choice 2 of --choices is empty"),
        (["--choices=a,b, a"], "has 'a' 2 times"),
        (['--choices=a,"b'], "must be a row of CSV"),
        (["--choices=a,b", "--beam_size=2"], "--beam_size does not apply"),
        (["--choices=a,b", "--temperature=0"], "--temperature does not apply"),
        (["--choices=a,b", "--n_best=2"], "--n_best does not apply"),
    ],
)
def test_bad_choices(flags, message):
    assert message in refuse("predict", "--model_dir=absent", "--input_file=absent", *flags)


def test_choices_lose_the_spaces_around_them():
    assert choices.validate(["a ", " b c"]) == ["a", "b c"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = copy_of("t5_1_0", tmp_path_factory.mktemp("tables"))
    return [*TOY, f"--model_dir={folder}", "--cpu_devices=1"]


@pytest.fixture
def gold(tmp_path):
    rows = (f"{n}\t{t}\t{i}\n" for n, (i, t) in enumerate(zip(INPUTS, TARGETS, strict=True)))
    (tmp_path / "gold.tsv").write_text("id\tlabel\tq\n" + "".join(rows))
    return [f"--input_file={tmp_path}/gold.tsv", "--input_column=q"]


def test_predict_never_feeds_the_gold_label(model, gold, tmp_path, monkeypatch):
    fed, written, candidates = [], [], generation.candidates

    def watched(opened, texts, *more):
        fed.extend(texts)
        for found in candidates(opened, texts, *more):
            yield found
            written.extend(len(lines(partial)) for partial in tmp_path.glob(".partial-*"))

    monkeypatch.setattr(generation, "candidates", watched)
    succeed("predict", *model, *gold, f"--output_file={tmp_path}/out.csv")
    assert fed == INPUTS
    assert written == list(range(2, len(INPUTS) + 2))  # Each row is out before the next is made.
    assert csv_rows(tmp_path / "out.csv") == [
        {"id": str(n), "label": TARGETS[n], "q": INPUTS[n], "prediction": GREEDY[n]}
        for n in range(len(INPUTS))
    ]

    fed.clear()
    names = bind(f"input_filename = '{tmp_path}/gold.tsv'", f"output_filename = '{tmp_path}/o.csv'")
    config = f"--gin_file={REFERENCE}/t5_1_0/operative_config.gin"
    succeed(*model, config, "--gin_file=infer.gin", *names)
    assert fed == lines(tmp_path / "gold.tsv")  # The original reads whole lines.
    assert len(lines(tmp_path / "o.csv-1200")) == len(fed)


def test_predict_reads_the_flags_for_files(model, gold, tmp_path):
    out = succeed("predict", *model, *gold, f"--output_file={tmp_path}/out")
    assert lines(tmp_path / "out") == GREEDY and "no effect" not in out


def test_score_gives_a_record_for_each_row(model, gold, tmp_path):
    expected = np.loadtxt(REFERENCE / "t5_1_0" / "scores.txt")
    succeed("score", *model, *gold, f"--output_file={tmp_path}/out.jsonl")
    records = [json.loads(line) for line in lines(tmp_path / "out.jsonl")]
    np.testing.assert_allclose([record["log_prob"] for record in records], expected, atol=1e-3)
    # Each word of this vocabulary is a token, and EOS is one more.
    assert [record["tokens"] for record in records] == [len(t.split()) + 1 for t in TARGETS]
    assert [record["label"] for record in records] == TARGETS

    targets = f"--target_file={REFERENCE}/targets.txt"
    succeed("score", *model, *gold, targets, f"--output_file={tmp_path}/out.csv")
    rows = csv_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["id", "label", "q", "target", "log_prob", "tokens"]
    np.testing.assert_allclose([float(row["log_prob"]) for row in rows], expected, atol=1e-3)


def test_choices_have_the_probabilities_that_score_gives(model, tmp_path):
    texts, options = ["spell: 1", "spell: 2", "spell: 3"], ["one", "two", "one, two"]
    (tmp_path / "pairs.tsv").write_text("".join(f"{t}\t{c}\n" for t in texts for c in options))
    succeed("score", *model, f"--input_file={tmp_path}/pairs.tsv", f"--output_file={tmp_path}/s")
    odds = np.exp(np.loadtxt(tmp_path / "s").reshape(3, 3))
    expected = odds / odds.sum(1, keepdims=True)

    (tmp_path / "in.txt").write_text("\n".join(texts))
    predict = ["predict", *model, f"--input_file={tmp_path}/in.txt"]
    for name in ("out", "out.csv", "out.jsonl"):
        succeed(*predict, '--choices=one,two,"one, two"', f"--output_file={tmp_path / name}")
    assert lines(tmp_path / "out")[:2] == ["one", "two"]
    rows, records = csv_rows(tmp_path / "out.csv"), map(json.loads, lines(tmp_path / "out.jsonl"))
    for row, record, wanted in zip(rows, records, expected, strict=True):
        assert row["prediction"] == record["prediction"] == options[wanted.argmax()]
        assert [float(row[f"probability_{c}"]) for c in options] == pytest.approx(wanted, rel=1e-3)
        assert [record["probabilities"][c] for c in options] == pytest.approx(wanted, rel=1e-3)
    unknown = ["--choices=да,нет", f"--output_file={tmp_path}/none"]
    assert "become the same tokens" in refuse(*predict, *unknown)
