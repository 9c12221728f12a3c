"""Files as people save them: each is read rightly, or its message names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import support
from support import DATA, refuse, tiny

from meshrun.data.readers import limits
from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import UsageError
from meshrun.io import console

FILES = DATA / "files"
FOUR = [
    ("spell: 1 2", "one two"),
    ("reverse: green quiet", "quiet green"),
    ("spell: 5", "five"),
    ("spell: 3 4", "three four"),
]
TSV = "".join(f"{a}\t{b}\n" for a, b in FOUR)
FRAME = pd.DataFrame(FOUR, columns=["input", "target"])


def read(path, **options):
    """The pairs, and all that was said of them."""
    with console.muted(), support.overheard() as said:
        files = InputFiles(str(path), ReadOptions(**options), needs_target=True)
        return [(row.input, row.target) for row in files.to_measure_on()], "\n".join(said)


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def refusal(path, **options):
    with pytest.raises(UsageError) as error:
        read(path, **options)
    return str(error.value)


def asks(said):
    return console.NOTE in said or console.WARNING in said


@pytest.mark.parametrize(
    ("name", "reading"),
    [
        ("hdr_article_highlights.csv", "header on line 1: input 'article', target 'highlights'"),
        ("hdr_label_sentence.csv", "input 'sentence', target 'label'"),
        ("two_unknown.jsonl", "input 'en', target 'de'"),
        ("array.json", "as JSON: input 'input'"),
        ("pandas_default.json", "as JSON: input 'input'"),
        ("r_rownames.tsv", "target 'target'; left out 'column_1'"),
        ("bz.tsv.bz2", "as TSV, with no header: input column 1, target column 2"),
        ("jsonl_as_txt.txt", "as JSON Lines"),
    ],
)
def test_it_is_read_and_says_how(name, reading):
    pairs, said = read(FILES / name)
    assert pairs[:4] == FOUR and set(pairs) == set(FOUR)
    assert reading in said and not asks(said)


def test_other_values():
    assert read(FILES / "bool_label.jsonl")[0] == [("a", "true"), ("b", "false")]
    assert read(FILES / "sql_nohdr.csv")[0][1] == ("count users", "SELECT count(*) FROM users;")
    assert read(FILES / "pipe_commas.csv")[0] == [
        ("Hello, Bob", "Hallo Bob"),
        ("Yes, sir", "Ja Herr"),
    ]
    assert read(FILES / "pipe_commas.csv", delimiter=",")[0][0] == ("Hello", "Bob|Hallo Bob")
    assert (
        read(FILES / "two_unknown.jsonl", input_column="2", target_column="1")[0][2]
        == FOUR[2][::-1]
    )


def test_a_header_above_rows_that_are_sorted_by_label(tmp_path):
    """As in banking77."""
    rows = [(f"Where is my card number {n}?", "card_arrival") for n in range(150)]
    rows += [(f"Can I link card {n}", "card_linking") for n in range(150)]
    for names in ("text,category", "Kundenanfrage,Absicht"):
        text = names + "\n" + "".join(f"{a},{b}\n" for a, b in rows)
        assert read(saved(tmp_path, "a.csv", text))[0] == rows


SENTENCES = [(f"This is sentence {n} of the file.", f"Dies ist Satz {n}.") for n in range(12)]


@pytest.mark.parametrize(
    "top", ["Anfrage,Erwiderung\n", "My export\n\nfoo bar,baz\n", "Export,\n,\nx,y\n", "0,1\n"]
)
def test_a_header_of_any_names_under_any_title(top, tmp_path):
    path = saved(tmp_path, "a.csv", top + "".join(f"{a},{b}\n" for a, b in SENTENCES))
    assert read(path)[0] == SENTENCES


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        (("Go.", "Geh!"), SENTENCES),
        (("Great", "good"), [(text, "good") for text, _ in SENTENCES]),
        (("superb", "5"), [(text, str(n % 5)) for n, (text, _) in enumerate(SENTENCES)]),
    ],
)
def test_a_first_example_is_no_header(first, rest, tmp_path):
    path = saved(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in [first, *rest]))
    pairs, said = read(path)
    assert pairs == [first, *rest] and not asks(said)


def test_data_that_cannot_be_meant_stops_a_run(tmp_path):
    origin = FILES / "source_is_origin.jsonl"
    message = refuse(*tiny(tmp_path / "m", origin), "--steps=1")
    assert "has text in 'instruction'" in message
    same = saved(tmp_path, "a.csv", "source,target\nwiki,a\nwiki,b\n")
    assert "is 'wiki'. Name the input with --input_column" in refusal(same)
    assert read(origin, input_column="instruction")[0] == FOUR
    assert len(read(origin, input_column="source")[0]) == 4
    empty = saved(tmp_path, "a.csv", "input,target\na,\nb,\n")
    assert "Every target in" in refuse(*tiny(tmp_path / "m", empty), "--steps=1")
    assert "Every target in" in refusal(FILES / "sql_nohdr.csv", delimiter=";")
    assert "is empty. Name the input" in refusal(saved(tmp_path, "a.csv", "text,label\n,a\n,b\n"))
    assert "has only one column ('label')" in refusal(saved(tmp_path, "a.jsonl", '{"label": "a"}'))
    assert "No examples" in refusal(saved(tmp_path, "a.csv", "text,category\n"))
    spam = "".join(f"{'ham' if n % 3 else 'spam'}\tMessage {n}.\n" for n in range(100))
    assert "look like labels" in refusal(saved(tmp_path, "a.tsv", spam))


def test_two_delimiters_that_both_fit_are_questioned(tmp_path):
    path = saved(tmp_path, "a.csv", "a,b|c\nd,e|f\n")
    assert "has both" in refusal(path) and "--delimiter" in refusal(path)
    assert read(path, delimiter="|", header="no")[0] == [("a,b", "c"), ("d,e", "f")]
    decimals = saved(tmp_path, "a.csv", "so so.;1,5\nvery good.;4,5\n")
    assert read(decimals)[0] == [("so so.", "1,5"), ("very good.", "4,5")]
    assert "one character" in refuse("data", path, "--delimiter=ab")


def test_a_quoted_cell_over_two_lines_of_a_tsv():
    path = FILES / "quoted_nl_adjacent.tsv"
    assert "tsv:1 has quotation marks that could be text" in refusal(path)
    assert read(path, quoting="yes")[0] == [("spell: 1", "one\nuno\tein"), *FOUR]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "„Gruß“ aus Köln"),
        ("cp1252", "Non so perché è così difficile, ma la città è più bella."),
        ("cp1252", "It’s ½ cup of the “sugar” at 180 °C"),
        ("cp1250", "Proszę wysłać paczkę jeszcze dziś, będę bardzo wdzięczny."),
        ("cp1250", "Děkuji, příští týden přijedu ještě jednou."),
        ("cp1251", "Сегодня вечером мы пойдём в театр, если не будет дождя."),
        ("koi8-r", "Сегодня вечером мы пойдем в театр, если не будет дождя."),
        ("cp1253", "Σήμερα το βράδυ θα πάμε στο θέατρο, αν δεν βρέχει."),
        ("cp932", "今夜は雨が降らなければ、一緒に劇場へ行きましょう。"),
        ("gbk", "如果今天晚上不下雨，我们就一起去剧院看戏。"),
        ("cp949", "오늘 저녁에 비가 오지 않으면 함께 극장에 갑시다."),
    ],
)
def test_an_older_encoding_is_read_and_shown(encoding, text, tmp_path):
    pairs = [(f"{text} {n}", f"{n}") for n in range(40)]
    content = "".join(f"{a}\t{b}\n" for a, b in pairs).encode(encoding)
    found, said = read(saved(tmp_path, "a.tsv", content))
    assert found == pairs and "is not UTF-8" in said


def test_short_and_late_signs_of_an_encoding(tmp_path):
    for name, encoding in (("enc_cp1252_french3.tsv", "cp1252"), ("enc_cp1250.tsv", "cp1250")):
        lines = (FILES / name).read_text(encoding).split("\n")[:-1]
        assert read(FILES / name, header="no")[0] == [tuple(line.split("\t")) for line in lines]
    late = saved(tmp_path, "a.tsv", (TSV * 20_000 + "Où est le café?\tx\n").encode("cp1252"))
    assert read(late)[0][-1] == ("Où est le café?", "x")


def test_nested_fields():
    path = FILES / "nested_translation.jsonl"
    assert "like 'translation.en', 'translation.de'" in refusal(path)
    assert read(path, input_column="translation.en", target_column="translation.de")[0] == FOUR
    mistyped = refusal(path, input_column="translaton.en", target_column="translaton.de")
    assert mistyped.count("Did you mean") == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            ("a.json", FRAME.to_json(orient=orient, indent=indent))
            for orient in ("columns", "index", "records", "split", "table", "values")
            for indent in (0, 2)
        ),
        ("a.json", json.dumps(FRAME.to_dict("list"))),
        ("a.json", json.dumps({"version": 1, "data": FRAME.to_dict("records")})),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in FRAME.to_dict("records"))),
        ("a.jsonl", "\n".join(map(json.dumps, FOUR))),
        ("train.jsonl-00000-of-00002", FRAME.to_json(orient="records", lines=True)),
        ("train.csv-00000-of-00002", FRAME.to_csv()),
        ("a.txt", FRAME.to_csv(index=False)),
        ("a.tsv", FRAME.to_csv(sep="\t", quoting=csv.QUOTE_NONNUMERIC, index_label="id")),
        ("a.tsv.xz", lzma.compress(TSV.encode())),
        ("a.tsv.zst", pyarrow.compress(TSV.encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_other_layouts(name, content, tmp_path):
    assert read(saved(tmp_path, name, content))[0] == FOUR


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr("a.tsv", TSV)
    else:
        with tarfile.open(fileobj=file, mode=kind) as packed:
            packed.addfile(tarfile.TarInfo("a.tsv"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.tar", archive("w"), "is a tar archive"),
        ("a.tar.gz", archive("w:gz"), "is a tar archive"),
        ("a.zip.gz", gzip.compress(archive("zip"), mtime=0), "is a zip archive"),
        ("a.csv", "<!DOCTYPE html>\n<html>\n", "is a web page"),
        ("a.json", '{"train": [{"a": "b"}], "test": [{"a": "c"}]}', "not one table"),
        ("a.jsonl", '{"input": "so fun \\ud83d", "target": "x"}', "half of a character, \\ud83d"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_message_says_what_it_is(name, content, message, tmp_path):
    assert message in refusal(saved(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_named_column_that_is_lacking(name, tmp_path):
    frame = pd.DataFrame({"id": [1], "body": ["a"], "abstract": ["b"]})
    writers = {
        "a.csv": lambda path: frame.to_csv(path, index=False),
        "a.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "a.parquet": frame.to_parquet,
    }
    writers[name](tmp_path / name)
    message = refusal(tmp_path / name, input_column="body", target_column="summary")
    assert "has no column 'summary'. Its columns are 'id', 'body', 'abstract'." in message


def test_shards_are_described_once(tmp_path):
    for number in range(3):
        saved(tmp_path, f"{number}.tsv", TSV)
    assert read(tmp_path / "*.tsv")[1].splitlines()[-1].endswith("(Likewise 2 more files.)")


LONG = "a" * (limits.ROW_CHARACTERS + 2**20)
WIDE = range(limits.COLUMNS + 1)
BEYOND_THE_LIMITS = {
    "line.tsv": (lambda: LONG, "the line is longer than 16,777,216"),
    "item.json": (lambda: f'[{{"input": "{LONG}"}}]', "a row is longer than 16,777,216"),
    "quote.csv": (lambda: 'a,b\nc,d\ne,"' + "\n" * 2**21, "a row may have 1,048,576 lines"),
    "list.json": (lambda: f'[{{"a": {[0] * 2**20}}}]', "more than 1,048,576 values"),
    "list.jsonl": (lambda: f'{{"a": {[0] * 2**21}}}', "more than 1,048,576 values"),
    "deep.jsonl": (lambda: '{"a": ' + "[" * 100 + "]" * 100 + "}", "more than 100 deep"),
    "deep.json": (lambda: "[" * 200 + "]" * 200, "more than 100 deep"),
    "deeper.json": (lambda: "[" * 10**6, "more than 100 deep"),
    "wide.csv": (lambda: ",".join(map(str, WIDE)), "more than 10,000 columns"),
    "wide.jsonl": (lambda: json.dumps(dict.fromkeys(WIDE, 0)), "more than 10,000 columns"),
    "bomb.tsv.gz": (lambda: gzip.compress(b"a\tb\n" * 2**25), "more than 500 times"),
    "bomb.tsv.bz2": (lambda: bz2.compress(b"\n" * 2**25) * 4, "more than 500 times"),
}


@pytest.mark.parametrize("name", BEYOND_THE_LIMITS)
def test_each_limit_is_named(name, tmp_path):
    make, message = BEYOND_THE_LIMITS[name]
    assert message in refusal(saved(tmp_path, name, make()))


def test_what_is_at_the_limits_is_read(tmp_path):
    deep = '{"input": "a", "target": "b", "x": ' + "[" * 99 + "]" * 99 + "}"
    assert read(saved(tmp_path, "a.jsonl", deep))[0] == [("a", "b")]
    assert read(saved(tmp_path, "a.json", f"[{deep}]"))[0] == [("a", "b")]
    long = json.dumps({"input": "a," * 2**19, "target": "b," * 2**18})
    assert len(read(saved(tmp_path, "a.jsonl", f"{long}\n{deep}"))[0]) == 2
    wide = "input,target" + ",x" * (limits.COLUMNS - 2) + "\na,b\n"
    assert read(saved(tmp_path, "a.csv", wide))[0] == [("a", "b")]


_PLAIN = "the a house river opened quickly green doctor and never bridge sold it's 12 3.5"
WORDS = {
    "cp1252": f"{_PLAIN} café naïve Straße “so” déjà 5€",
    "cp1250": f"{_PLAIN} dzień proszę żółć będzie książka",
    "cp1251": "дом река открыл быстро зелёный врач никогда мост 12",
    "utf-8": f"{_PLAIN} café 世界 дом 🙂 \u2028x",
}
MARKS = [",", ";", ".", "?", " |", ' "no"', '"', "\t1", "\nand", " -", ":", "\\", " {x}", ",5"]
NAMES = [
    ("input", "target"),
    ("text", "category"),
    ("Sentence", "Label"),
    ("en", "fr"),
    ("Anfrage", "Erwiderung"),
    ("first part", "second part"),
]


def random_table(rng, words):
    marks = rng.sample(MARKS, rng.choice([0, 1, 2, 5]))

    def text(most):
        parts = rng.choices(words.split(" "), k=rng.randint(1, most))
        marked = (
            word + rng.choice(marks) * (rng.random() < 0.3) if marks else word for word in parts
        )
        return " ".join(marked).strip()

    target = rng.choice(
        [
            lambda: text(8),
            lambda: text(1),
            lambda: rng.choice(["yes", "no"]),
            lambda: str(rng.randint(0, 4)),
        ]
    )
    longest = rng.choice([2, 12, 12])
    return [(text(longest), target()) for _ in range(rng.choice([1, 2, 3, 8, 30, 250]))]


def write_at_random(rng, folder, pairs, encoding):
    names, has_header = rng.choice(NAMES), rng.random() < 0.7
    delimiter = rng.choice(",,;|\t\t")
    path = folder / ("a.tsv" if delimiter == "\t" else "a.csv")
    dialect = {
        "quoting": rng.choice([csv.QUOTE_MINIMAL] * 2 + [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": rng.choice(["\n", "\r\n"]),
    }
    frame, records = (
        pd.DataFrame(pairs, columns=names),
        [dict(zip(names, p, strict=True)) for p in pairs],
    )
    writer = rng.choice(["csv", "csv", "pandas", "pandas", "json", "pandas json"])
    if writer == "csv":
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter, **dialect).writerows([names] * has_header + pairs)
    elif writer == "pandas":
        path = path.with_name(path.name + rng.choice(["", "", ".gz", ".bz2", ".xz"]))
        layout = {"header": has_header, "index": rng.random() < 0.5, "encoding": encoding}
        frame.to_csv(path, sep=delimiter, **layout, **dialect)
    elif writer == "json":
        escapes, is_lines = rng.random() < 0.5, rng.random() < 0.5
        lines = "".join(json.dumps(row, ensure_ascii=escapes) + "\n" for row in records)
        whole = json.dumps(records, ensure_ascii=escapes, indent=rng.choice([None, 2]))
        path = folder / ("a.jsonl" if is_lines else "a.json")
        path.write_text(lines if is_lines else whole, encoding)
    else:
        path = folder / "a.json"
        orient = rng.choice(["columns", "index", "records", "split", "table", "values"])
        frame.to_json(path, orient=orient, force_ascii=rng.random() < 0.5)
    return path


@pytest.mark.filterwarnings("ignore:.*byte order mark")
def test_random_tables_are_read_back_equal_or_questioned(tmp_path, request):
    count = 6000 if request.config.getoption("--thorough") else 600
    equal, silent = 0, []
    for seed in range(count):
        rng = random.Random(seed)
        encoding = rng.choice([*WORDS, "utf-8", "utf-8", "utf-8-sig", "utf-16"])
        pairs = random_table(rng, WORDS.get(encoding, WORDS["utf-8"]))
        try:
            found, said = read(write_at_random(rng, tmp_path, pairs, encoding))
        except UsageError as error:
            assert "--" in str(error), (seed, error)  # It names a flag.
            continue
        equal += found == pairs
        # Nothing tells a CSV's first example from a header, if its cells are short names.
        lost_to_a_header = found == pairs[1:] and ".csv" in said and "header on line 1" in said
        if found != pairs and not lost_to_a_header:
            silent.append((seed, said, found[:2], pairs[:2]))
    print(f"{equal} of {count} equal, and {len(silent)} differ in silence")
    assert not silent
    assert equal > 0.85 * count  # So questioning everything would not pass.
