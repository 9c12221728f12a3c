"""Data as the Hub has it: Parquet, Arrow, saved folders, JSON arrays and hf:// paths.

`datasets` wrote the files in data/data_sets. The Hub itself is a mock on loopback.
"""

import datetime
import decimal
import gzip
import hashlib
import http.server
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import urllib.parse

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from support import DATA, PAIRS, assert_same_weights, lines, refuse, succeed, tiny, validations

from meshrun.data.readers import text_lines
from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.writers.record_output import Format, record_writer
from meshrun.errors import UsageError
from meshrun.io import console, storage

HUB = DATA / "data_sets"
SENTENCE = {"input_column": "sentence", "target_column": "label"}
TRAIN = [(f"train {n}", w) for n, w in enumerate(["negative", "positive", "positive", "negative"])]
ROWS = [{"input": "schön", "target": "a"}, {"input": "two\nlines", "target": "b"}]
AS_PAIRS = [(row["input"], row["target"]) for row in ROWS]


def read(pattern, **options):
    """As training does."""
    reader = ExampleReader(ReadOptions(**options))
    return [pair for path in text_lines.expand(str(pattern)) for pair in reader.pairs(path)]


def write_arrow(path, table, new=pa.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


WRITERS = {
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "file.arrow": lambda path, rows: write_arrow(path, pa.Table.from_pylist(rows)),
    "stream.arrow": lambda path, rows: write_arrow(
        path, pa.Table.from_pylist(rows), pa.ipc.new_stream
    ),
    "line.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "indented.json": lambda path, rows: path.write_text(
        "\n" + json.dumps(rows, indent=2, ensure_ascii=False), "utf-8-sig"
    ),
    "wide.json.gz": lambda path, rows: path.write_bytes(
        gzip.compress(json.dumps(rows, ensure_ascii=False).encode("utf-16"))
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_pairs(name, tmp_path):
    WRITERS[name](tmp_path / name, ROWS * 700)
    assert read(tmp_path / name) == AS_PAIRS * 700


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path, ROWS * 50)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UsageError, match="Check that the file is whole"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"", "Cannot read"),
        ("a.parquet", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("a.arrow", b"input\ttarget\n", "is what its name says"),
        ("a.tsv", (HUB / "train.parquet").read_bytes(), "name ends in .parquet"),
        ("a.json", b'[{"input": "a", "target": "b"}, 3]', "a.json, item 2: not a JSON object"),
        ("a.json", b'[{"input": "a", "target": "b"}, {]', "not valid JSON after 1 value"),
    ],
    ids=range(6),
)
def test_what_is_not_its_format_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(message)):
        read(tmp_path / name)


def test_every_column_goes_to_the_output_as_it_reads(tmp_path):
    columns = {
        "text": pa.array([b"a"]),
        "small": pa.array([[{"x": 3.8}]], pa.list_(pa.struct({"x": pa.float32()}))),
        "gap": [float("nan")],
        "price": [decimal.Decimal("1.50")],
        "day": [datetime.date(2024, 2, 1)],
        "kind": pa.array(["k"]).dictionary_encode(),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "ok": [True],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source = InputFiles(str(tmp_path / "a.parquet"), ReadOptions("text"), needs_target=False)
    with record_writer(str(tmp_path / "out.jsonl"), Format.JSON, list, []) as writer:
        writer.write(next(iter(source)), {"prediction": "p"})
    assert lines(tmp_path / "out.jsonl") == [
        '{"text": "a", "small": [{"x": 3.8}], "gap": null, "price": 1.50, "day": "2024-02-01", '
        '"kind": "k", "map": {"k": 1}, "ok": true, "input": "a", "prediction": "p"}'
    ]


@pytest.mark.parametrize("name", ["train.parquet", "saved", "saved/train", "saved/train/*.arrow"])
def test_class_names_come_from_the_features(name):
    assert read(HUB / name, **SENTENCE) == TRAIN


def test_features_and_labels_together():
    def targets(**options):
        return [pair[1] for pair in read(HUB / "saved", input_column="sentence", **options)[:2]]

    assert targets(target_column="label", labels="0=bad,positive=good") == ["bad", "good"]
    both = {"target_template": "{stars} {label}"}
    assert targets(**both) == ["3.8 negative", "3.8 positive"]
    assert targets(**both, labels="0=0,1=1") == ["3.8 0", "3.8 1"]
    with pytest.raises(UsageError, match="row 1: 'label' is '-1', which marks an example with no"):
        read(HUB / "saved/test", **SENTENCE)
    unlabelled = InputFiles(str(HUB / "saved/test"), ReadOptions(**SENTENCE), needs_target=False)
    assert [row.input for row in unlabelled] == ["test 0", "test 1"]


def test_class_names_beside_a_file_count_as_its_content(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pq.read_table(HUB / "train.parquet").replace_schema_metadata(), path)
    before = text_lines.content_id([str(path)])
    assert read(path, **SENTENCE)[0] == ("train 0", "0")
    shutil.copy(HUB / "saved/train/dataset_info.json", tmp_path)
    assert read(path, **SENTENCE) == TRAIN and text_lines.content_id([str(path)]) != before


def test_each_use_takes_its_own_split(tmp_path):
    folder = shutil.copytree(HUB / "saved", tmp_path / "saved [1]")
    shutil.copy(next(folder.glob("test/*.arrow")), folder / "train/cache-1.arrow")
    assert read(folder, **SENTENCE) == TRAIN
    with console.muted(), support.overheard() as said:
        held_out = list(InputFiles(str(folder), ReadOptions(**SENTENCE), needs_target=True))
    assert held_out[0].input == "validation 0" and "the split 'validation'" in said[0]
    with pytest.raises(
        UsageError, match=r"splits train, validation, test\. Name one, as in .*test"
    ):
        InputFiles(str(folder), ReadOptions(), needs_target=False)
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(UsageError, match="none is validation"):
        InputFiles(str(folder), ReadOptions(), needs_target=True)
    (folder / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"lacks .*data-00001-of-00002"):
        read(folder)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["README.md", "train.csv", "train_old.csv", "dev.csv"], ["train.csv"]),
        (
            [".git/x", "data/train-0-of-1-9f.parquet", "data/train_sft-0-of-1.parquet"],
            ["data/train-0-of-1-9f.parquet"],
        ),
        (["cola/train.csv", "sst2/train.csv"], r"one of its folders \(cola, sst2\)"),
        (["train.csv", "train.jsonl"], "the split train more than once"),
        (["train-0-of-3.parquet", "train-2-of-3.parquet"], "2 of the 3 files"),
        (["a.tsv"], "is a folder. Name a file"),
    ],
)
def test_the_hubs_layouts(names, expected, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if isinstance(expected, list):
        assert text_lines.expand(str(tmp_path)) == [str(tmp_path / name) for name in expected]
    else:
        with pytest.raises(UsageError, match=expected):
            text_lines.expand(str(tmp_path))


_PEAK = """
import re, sys
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
for path in sys.argv[1:]:
    count = sum(1 for _ in ExampleReader(ReadOptions()).pairs(path))
    print(count, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("name", ["a.parquet", "file.arrow", "stream.arrow", "line.json"])
def test_memory_does_not_grow_with_the_file(name, tmp_path):
    paths = [tmp_path / f"{size}{name}" for size in ("small", "large")]
    for path, count in zip(paths, (10_000, 100_000), strict=True):  # The larger has 100 MB.
        texts = (hashlib.shake_128(str(number).encode()).hexdigest(500) for number in range(count))
        WRITERS[name](path, [{"input": text, "target": "b"} for text in texts])
    out = subprocess.check_output([sys.executable, "-c", _PEAK, *map(str, paths)], text=True)
    _, small, count, large = map(int, out.split())
    assert count == 100_000 and large - small < 30_000


class Hub(http.server.BaseHTTPRequestHandler):
    """The three routes that huggingface_hub's file system uses, for the data set `me/reviews`."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, root = urllib.parse.unquote(url.path), self.server.root
        if re.fullmatch(r"/api/datasets/me/reviews(/revision/main)?", path):
            return self.answer(200, b'{"id": "me/reviews"}')
        if match := re.fullmatch(r"/api/datasets/me/reviews/tree/main/?(.*)", path):
            if not (root / match[1]).is_dir():
                return self.answer(404, b"{}", "EntryNotFound")
            found = (root / match[1]).glob("**/*" if "recursive=true" in url.query.lower() else "*")
            return self.answer(200, json.dumps(list(map(self.entry, found))).encode())
        if match := re.fullmatch(r"/datasets/me/reviews/resolve/main/(.*)", path):
            self.server.downloads.append(match[1])
            if self.server.is_gated:
                return self.answer(403, b"{}", "GatedRepo")
            start, end = map(int, re.findall(r"\d+", self.headers["range"]))
            return self.answer(206, (root / match[1]).read_bytes()[start : end + 1])
        return self.answer(404, b"{}", "RepoNotFound")

    def entry(self, path):
        name = str(path.relative_to(self.server.root))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        digest, size = hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_size
        entry = {"type": "file", "path": name, "oid": digest[:40], "size": size}
        lfs = {"lfs": {"oid": digest, "size": size, "pointerSize": 130}}
        return entry | (lfs if path.suffix == ".parquet" else {})

    def answer(self, status, content, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def use_endpoint(monkeypatch, port):
    from huggingface_hub import constants

    # It reads the environment once, as it is imported.
    endpoint = f"http://127.0.0.1:{port}"
    downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads, server.is_gated = tmp_path / "hub", [], False
        (server.root / "data").mkdir(parents=True)
        shutil.copy(HUB / "train.parquet", server.root / "data/train-00000-of-00001.parquet")
        (server.root / "pairs.tsv").write_text("a\tb\n")
        use_endpoint(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_hub_paths(hub):
    remote = text_lines.expand("hf://datasets/me/reviews")
    assert text_lines.content_id(remote) == text_lines.content_id([str(HUB / "train.parquet")])
    assert not hub.downloads
    for end in ("", "/data", "/data/train-*.parquet", "@main/**/*.parquet"):
        assert read(f"hf://datasets/me/reviews{end}", **SENTENCE) == TRAIN
    assert read("hf://datasets/me/reviews/pairs.tsv") == [("a", "b")]
    assert (
        storage.digest("hf://datasets/me/reviews/pairs.tsv") == hashlib.sha256(b"a\tb\n").digest()
    )


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/me/other/a.csv", "repository not found"),
        ("hf://me/reviews", "hf://datasets/OWNER/NAME"),
        ("hf://reviews", "hf://datasets/OWNER/NAME"),
        ("hf://datasets/me/reviews/absent.csv", "No file matches"),
        ("hf://datasets/me/reviews/pairs.tsv", "hf auth login"),
        ("hf://datasets/me/reviews", "hf auth login"),
    ],
)
def test_what_the_hub_does_not_supply(path, message, hub):
    hub.is_gated = True
    with pytest.raises(UsageError, match=message):
        read(path)


def test_a_hub_that_does_not_answer(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, unheard.getsockname()[1])
        with pytest.raises(UsageError, match="Check the connection"):
            read("hf://datasets/me/reviews")


def test_a_hub_data_set_trains_as_its_tsv_does(hub, tiny_run, tmp_path):
    rows = [dict(zip(("q", "a"), line.split("\t"), strict=True)) for line in lines(PAIRS)]
    shutil.rmtree(hub.root / "data")
    shards = {"train-0-of-2": rows[:900], "train-1-of-2": rows[900:], "validation-0-of-1": rows[:8]}
    for name, part in shards.items():
        WRITERS["a.parquet"](hub.root / f"{name}.parquet", part)
    name, folder = "hf://datasets/me/reviews", tmp_path / "model"
    command = [*tiny(folder, name), f"--eval_file={name}", "--steps=4", "--eval_every=4"]
    assert "has no column 'question'" in refuse(*command, "--input_column=question")
    out = succeed(*command, "--input_column=q")
    assert "the split 'train'" in out and "the split 'validation'" in out
    assert_same_weights(folder / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert validations(folder)[0]["samples"][0]["input"] == rows[0]["q"]
