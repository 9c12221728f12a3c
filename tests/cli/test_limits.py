"""Absurd numbers, other programs' flags, and small files that stand for gigabytes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import DATA, refuse, succeed, tiny

import meshrun
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import UsageError
from meshrun.settings import sections

NUMBERS = [
    name
    for name, field in sections.FIELDS.items()
    if field.type in (int, float) and field.group != "internal"
]
OF_PREDICT = ("top_p", "repetition_penalty", "no_repeat_ngram_size", "min_decode_length")
OF_PREDICT += ("length_penalty", "n_best", "num_samples", "beam_size", "temperature")
OF_PREDICT += ("keep_top_k", "max_decode_length", "checkpoint_step")
OTHERS = ("learning_rate", "memory_limit", "batch_size", "input_sequence_length", "profile_steps")


@pytest.mark.parametrize("name", sorted({*NUMBERS, *OF_PREDICT, *OTHERS}))
def test_an_absurd_number_is_one_message(name, tmp_path):
    # The missing file stops a command that takes the number, with a message that lacks its name.
    start = tiny(tmp_path / "m", tmp_path / "absent")
    if name in OF_PREDICT:
        start = ["predict", f"--model_dir={DATA / 'formats/1'}", f"--input_file={tmp_path}/absent"]
    for value in ("1e400", "inf", "nan", "-1e400", "9" * 40, "1:" + "9" * 5000):
        assert name in refuse(*start, f"--{name}={value}"), value


@pytest.mark.parametrize("keyword", ["memory_limit", "stall_seconds", "warmup_steps"])
def test_an_absurd_keyword_is_one_message(keyword, tmp_path):
    with pytest.raises(UsageError, match=f"{keyword} must be"):
        meshrun.train(tmp_path / "absent", model_dir=tmp_path / "m", **{keyword: 10**400})


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("predict --num_beams=4", "name for --beam_size."),
        ("predict --max-new-tokens 4", "name for --max_decode_length."),
        ("predict --do_sample", "A --temperature above 0 samples"),
        ("train --run_name=a", "in the trackers of --report_to"),
        ("train --per_device_train_batch_size=8", "--batch_size is the whole batch"),
        ("train --source_prefix=a", "'summarize: {input}'"),
        ("train --num_beams=4", "--beam_size, which does not apply here"),
        ("predict --typical_p=0.9", "no counterpart"),
    ],
)
def test_transformers_flags_lead_to_ours(flags, hint):
    assert hint in refuse(*flags.split())


def test_transformers_keywords_lead_to_ours(tiny_run, tmp_path):
    with pytest.raises(UsageError, match="name for epochs"):
        meshrun.train([("a", "b")], model_dir=tmp_path, num_train_epochs=1)
    with pytest.raises(UsageError, match="name for beam_size"):
        meshrun.load(tiny_run, num_beams=4)
    with pytest.raises(UsageError, match=r"name for max_decode_length\.$"):
        meshrun.load(tiny_run, cpu_devices=1).predict(["a"], max_new_tokens=4)


def test_the_hints_name_flags_that_exist():
    from meshrun.cli import transformers_names as names
    from meshrun.cli.commands import parser_for

    ours = {a.dest for name in ("train", "predict") for a in parser_for(name)._actions}
    assert set(names._OURS.values()) <= ours and not ours & {*names._OURS, *names._SENTENCES}
    assert all(text.format_map(dict.fromkeys(ours)) for text in names._SENTENCES.values())


def repeated(form, text, rows):
    """A column of one value, which each of these forms stores once."""
    coded = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])
    if form == "run_end":
        return pa.RunEndEncodedArray.from_arrays([rows], [text])
    if form == "view":
        _, view, content = pa.array([text], pa.string_view()).buffers()
        views = pa.py_buffer(view.to_pybytes()[:16] * rows)
        return pa.Array.from_buffers(pa.string_view(), rows, [None, views, content])
    if form == "nested":
        lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32), coded)
        return pa.StructArray.from_arrays([lists], ["texts"])
    return coded.dictionary_decode() if form == "plain" else coded


def written(path, column, **options):
    table = pa.table({"text": column, "label": ["one"] * len(column)})
    if path.suffix == ".parquet":
        pq.write_table(table, path, store_schema=False, **options)
    else:
        new = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table)
    return str(path)


def first_input(path, form="dictionary"):
    options = ReadOptions(input_column="text.texts.0" if form == "nested" else "text")
    return next(ExampleReader(options).pairs(path))[0]


FORMS = [
    *(("a.arrow", form, None) for form in ("dictionary", "run_end", "view", "nested")),
    *(("a.arrows", "dictionary", codec) for codec in (None, "lz4")),
    *((name, "plain", "zstd") for name in ("a.arrow", "a.arrows")),
    *(("a.parquet", form, codec) for form in ("dictionary", "nested") for codec in (None, "zstd")),
]


@pytest.mark.parametrize(("name", "form", "codec"), FORMS)
def test_a_repeated_value_counts_each_time(name, form, codec, tmp_path):
    text = "word " * 10_000
    few = written(tmp_path / name, repeated(form, text, 100), compression=codec)
    assert first_input(few, form) == text.strip()
    many = written(tmp_path / name, repeated(form, text, 2000), compression=codec)
    with pytest.raises(UsageError, match="expands to more than 500 times"):
        first_input(many, form)


def test_a_parquet_file_of_one_kilobyte_is_refused_before_it_fills_memory(tmp_path):
    assert "more than 500 times" in refuse(
        *tiny(tmp_path / "m", DATA / "cases/one_value_repeated.parquet"), "--steps=1"
    )


def test_one_stored_batch_has_a_lower_limit(tmp_path, monkeypatch):
    """LZ4 cannot pass a file's limit, whatever it holds."""
    path = written(tmp_path / "a.arrow", repeated("plain", "word " * 2000, 200), compression="lz4")
    assert first_input(path)
    monkeypatch.setattr("meshrun.data.readers.limits._FREE_BATCH_BYTES", 2**20)
    assert "batches of fewer rows" in refuse("data", path)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_long_shared_prompt_and_missing_values_are_ordinary(name, tmp_path):
    draw = np.random.default_rng(0)
    prompts = pa.array(["prompt " * 10_000, *[None] * 4999]).dictionary_encode()
    texts = [draw.bytes(20).hex() for _ in prompts]
    table = pa.table({"system": prompts, "input": texts, "target": texts})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name, row_group_size=2000)
    else:
        with pa.ipc.new_file(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table, 2000)
    records = ExampleReader(ReadOptions(input_column="input")).records(str(tmp_path / name))
    assert [record.input for record in records] == texts
    assert "input" in succeed("data", tmp_path / name, "--input_column=input")
