"""Files as people save them, and the batches made from them."""

import codecs
import collections
import csv
import gzip
import io
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packed_rows import unpacked
from support import refuse, succeed, tiny

from meshrun.data.batches import file_data, packing
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.examples import Examples
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.tokenizers.vocabulary import Bytes
from meshrun.errors import MeshrunError, UsageError

PAIRS = [("Où est le café?", "Here, I think"), ("5 € each", "cheap; very"), ("plain", "text")]
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(ExampleReader(ReadOptions(**options)).pairs(str(path)))


FORMS = {
    "clean.tsv": TSV,
    "no last newline.tsv": TSV.rstrip(),
    "bom.tsv": codecs.BOM_UTF8 + TSV.encode(),
    "utf16.txt": TSV.encode("utf-16"),
    "utf16be without mark.txt": TSV.encode("utf-16-be"),
    "windows.tsv": TSV.encode("cp1252"),
    "crlf.tsv": TSV.replace("\n", "\r\n"),
    "cr.tsv": TSV.replace("\n", "\r"),
    "blank rows.tsv": "\n" + TSV.replace("\n", "\n\t\n \n"),
    "header.tsv": "Input\tTarget\n" + TSV,
    "repeated header.tsv": "input\ttarget\n" + TSV.replace("plain", "input\ttarget\nplain"),
    "reversed.tsv": "target\tinput\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS),
    "title.tsv": "My data\t\n\nsource\ttarget\n" + TSV,
    "trailing.tsv": TSV.replace("\n", "\t\t\n"),
    "all quoted.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "commas.csv": table(PAIRS),
    "semicolons.csv": table(PAIRS, delimiter=";"),
    "semicolons.tsv": table(PAIRS, delimiter=";"),
    "hint.csv": "sep=;\n" + table(PAIRS, delimiter=";"),
    "title.csv": table(
        [["Export, 2026"], [], ["id", "input", "target"], *([1, *p] for p in PAIRS)]
    ),
    "zipped é.tsv.gz": gzip.compress(TSV.encode(), mtime=0),
    "lines.jsonl": "".join(
        json.dumps({"id": 1, "targets": b, "inputs": a}) + "\n\n" for a, b in PAIRS
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_pairs(name, tmp_path):
    assert read(tmp_path, name, FORMS[name]) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hi," she said', 'a 12" nail')],
        [('"Hello"', "x"), ("y", "z")],
        [('"one', 'two"')],
    ],
)
def test_a_plain_tsv_keeps_its_quotation_marks(pairs, tmp_path):
    assert read(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs)) == pairs


def test_a_spreadsheets_tsv_is_unquoted(tmp_path):
    pairs = [('"Hi," she said', "two\nlines"), *PAIRS]
    assert read(tmp_path, "a.tsv", table(pairs, delimiter="\t")) == pairs


def test_columns_by_name_and_by_number(tmp_path):
    rows = table([[7, b, a] for a, b in PAIRS])
    assert (
        read(tmp_path, "a.csv", "id,en,fr\n" + rows, input_column="fr", target_column="EN") == PAIRS
    )
    assert read(tmp_path, "a.csv", rows, input_column="3", target_column="2") == PAIRS
    assert read(tmp_path, "a.tsv", "fr\ten\n" + TSV, header="yes") == PAIRS
    assert read(tmp_path, "a.tsv", "привет\tмир\n".encode("cp1251"), encoding="cp1251") == [
        ("привет", "мир")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", TSV + "lonely\n", "a.tsv:4: expected 2 columns, found 1"),
        ("a.tsv", TSV + "a\tb\tc\n", "a.tsv:4: expected 2 columns, found 3"),
        ("a.tsv", "A title\n" + TSV, "a.tsv:1: expected 2 columns"),
        ("a.tsv", "A title\t\n" + TSV, "a.tsv:1 is either a title or an example"),
        ("a.tsv", "Exported\ttoday\ninput\ttarget\n" + TSV, "a.tsv:2 looks like a header"),
        ("a.tsv", "1\ta\tb\n2\tc\td\n", "cannot tell which of its 3 columns"),
        ("a.tsv", "a, b\nc, d\n", "give it as --delimiter"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', "a.csv:2: a quotation mark is unclosed"),
        (
            "a.tsv",
            "café\ta\n".encode() + (TSV * 2).encode("cp1252"),
            "a.tsv mixes encodings",
        ),
        ("a.tsv", (TSV * 2).encode() + b"\xe9\tb\n", "a.tsv:7: the line is not in the encoding"),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0)[:-12], "Check that the file is whole"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "is not text"),
        ("a.json", '{\n"input": ["a"], "target": ["b", "c"]\n}', "not one table"),
        (
            "a.jsonl",
            '{"input": "a", "target": "b"}\n{"input": "a", "target": null}\n',
            "a.jsonl:2: 'target' is missing",
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(name, content, message, tmp_path):
    with pytest.raises(UsageError) as error:
        read(tmp_path, name, content)
    assert message in str(error.value)


CELL = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
    | st.sampled_from('",;\t\n'),
    min_size=1,
)
CELL = CELL.map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(",;"),
)
def test_any_text_survives_csv_and_json_lines(tmp_path_factory, pairs, encoding, separator):
    folder, rows = tmp_path_factory.mktemp("any"), [("input", "target"), *pairs]
    assert read(folder, "a.csv", table(rows, delimiter=separator).encode(encoding)) == pairs
    records = "".join(
        json.dumps(dict(zip(rows[0], pair, strict=True)), ensure_ascii=False) + "\n"
        for pair in pairs
    )
    assert read(folder, "a.jsonl", records.encode(encoding)) == pairs


IDS = st.lists(st.integers(2, 99), max_size=12)


@given(
    st.lists(st.tuples(IDS, IDS), min_size=1, max_size=60),
    st.integers(1, 16),
    st.integers(1, 16),
    st.booleans(),
)
def test_the_packer_loses_and_duplicates_no_token(examples, input_length, target_length, tight):
    lengths = {"inputs": input_length, "targets": target_length}
    features = packing.PackedRows(
        Examples.of(examples), np.arange(len(examples)), lengths, tight
    ).features(0, 99)
    expected = [((*a[: input_length - 1], 1), (*b[: target_length - 1], 1)) for a, b in examples]
    assert collections.Counter(unpacked(features)) == collections.Counter(expected)
    assert all(
        ((features[name] != 0) == (features[f"{name}_segmentation"] != 0)).all() for name in lengths
    )


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """3,000 different examples, in several windows."""
    monkeypatch.setattr(file_data, "_WINDOW_TOKENS", 4000)
    path = tmp_path / "numbers.tsv"
    path.write_text("".join(f"{n}\t{'x' * (n % 7)}.\n" for n in range(3000)))
    return lambda: TokenStore([str(path)], [Bytes()] * 2, ReadOptions())


def test_epochs_are_real_passes(numbers):
    data = file_data.FileData(numbers(), {"inputs": 16, "targets": 16}, seed=0, epochs=2)
    batches = list(data.batches(50, None))
    seen = [example for batch in batches for example in unpacked(batch.features)]
    assert len(batches) == data.steps_left(50) and batches[-1].epoch == 2
    assert (
        set(collections.Counter(seen).values()) == {2}
        and len(seen) == 6000
        and seen[:50] != seen[3000:3050]
    )


def test_resuming_reads_one_window_however_late(numbers, monkeypatch):
    store = numbers()
    data = file_data.FileData(store, {"inputs": 16, "targets": 16}, seed=0)
    *_, before, expected = itertools.islice(data.batches(50, None), 204)
    reads, read_blocks = [], store.read
    monkeypatch.setattr(store, "read", lambda blocks: reads.append(blocks) or read_blocks(blocks))
    resumed = next(data.batches(50, json.loads(json.dumps(before.position))))
    np.testing.assert_equal(resumed.features, expected.features)
    assert before.epoch > 5 and len(reads) <= 2


def test_a_damaged_token_cache_is_never_used(numbers):
    path = numbers().path
    path.write_bytes(b"\xff" * 40 + path.read_bytes()[40:])
    with pytest.raises(MeshrunError, match="was damaged"):
        numbers().read([0])
    assert len(numbers().read([0]).lengths) == 64


def test_bad_rows_are_found_before_compiling_or_skipped_and_counted(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("spell: 1\tone\noops\n" + "red " * 40 + "\t中\n")
    assert f"{path}:2: expected 2 columns" in refuse(*tiny(tmp_path / "m", path), "--steps=1")
    out = succeed(
        *tiny(tmp_path / "m", path),
        "--epochs=9",
        "--skip_bad_rows",
        "--verbose",
        "--keep_vocabulary",
    )  # Smaller than a batch.
    assert "Skipped 1 bad row" in out and "Data: 2 examples" in out and "2.0% unknown" in out
    assert "longest 41; 1 (50.0%) truncated to 32" in out and "Finished at step 3" in out


def test_an_empty_file_is_an_error(tmp_path):
    (tmp_path / "a.tsv").write_text("\n")
    assert "No examples in" in refuse(*tiny(tmp_path / "m", tmp_path / "a.tsv"), "--steps=1")
