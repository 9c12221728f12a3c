"""Templates, labels and several references."""

import json
import re
import types

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DATA,
    PAIRS,
    assert_same_weights,
    lines,
    refuse,
    succeed,
    tiny,
    validations,
)

import meshrun
from meshrun.api import arguments
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.readers.columns import cells
from meshrun.data.readers.columns.cells import References
from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.input_files import InputFiles
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.tokenizers.vocabulary import Bytes
from meshrun.errors import UsageError
from meshrun.inference.metrics.text_metrics import Selection, measure
from meshrun.io import console

SQUAD = {"id": 7, "question": "who?", "context": "Ann ran", "answers": {"text": ["Ann", "she"]}}
BOTH = {"input_template": "q: {question} c: {context}"}


def write(path, content):
    is_text = isinstance(content, str)
    path.write_text(content if is_text else "".join(json.dumps(row) + "\n" for row in content))
    return str(path)


def read(path, content, **options):
    return list(ExampleReader(ReadOptions(**options)).pairs(write(path, content)))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{question} {question}", "who? who?"),
        (r"{id}\n{ context }\t\\n \d", "7\nAnn ran\t\\n \\d"),
        ("{{{id}}} {{id}}", "{7} {id}"),
        ("{answers.text.1} {a.b} {turns.1.by} {ok} {2}", "she dotted me true who?"),
        ("{code}", r"{id} \n %s"),
    ],
)
def test_a_template_substitutes_and_does_no_more(template, expected, tmp_path):
    row = SQUAD | {"a.b": "dotted", "turns": [{}, {"by": "me"}], "ok": True, "code": r"{id} \n %s"}
    found = read(tmp_path / "a.jsonl", [row], input_template=template, target_column="id")
    assert found == [(expected, "7")]


@given(st.text(), st.text())
def test_any_text_can_be_written_in_a_template(text, cell):
    escaped = text.replace("\\", "\\\\").replace("{", "{{").replace("}", "}}")
    template = Template.parse(f"<{escaped}{{x}}{escaped}>", "input_template")
    assert template.fill({"x": cell}) == f"<{text}{cell}{text}>"


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "n,context,question,answer\n1,b,a,x\n", BOTH),
        ("a.csv", "Export\n\nContext;Question;y;z\nb;a;x;w\n", BOTH | {"target_column": "y"}),
        ("a.csv", ",context,question,y\n0,b,a,x\n", BOTH | {"target_template": "{y}"}),
        ("a.tsv", "y\tq\nx\ta\n", {"input_template": "q: {q} c: b"}),
        ("a.tsv", "a\tx\n", {"input_template": "q: {input} c: b"}),
        ("a.tsv", "tgt\tsrc\nx\ta\n", {"input_template": "q: {input} c: b"}),
        ("a.tsv", "x\ta\n", {"input_template": "q: {2} c: b"}),
        ("a.tsv", "b\ta\tx\n", {"input_template": "q: {2} c: {1}", "target_column": "3"}),
        (
            "a.tsv",
            "m\tn\to\nb\ta\tx\n",
            {"input_template": "q: {2} c: {1}", "target_template": "{3}", "header": "yes"},
        ),
        ("a.tsv", "q: a c: b\t1\n", {"labels": "0=w, 1=x"}),
        ("a.tsv", "q: a c: b\t1.0\n", {"labels": '"0=w, or v",1=x'}),
        ("a.tsv", "q: a c: b\tx\n", {"labels": "0=w,1=x"}),
        ("a.jsonl", [{"text": "q: a c: b", "label": True}], {"labels": "true=x"}),
        (
            "a.jsonl",
            [{"translation": {"en": "q: a c: b", "de": "x"}}],
            {"input_column": "translation.en", "target_column": "translation.de"},
        ),
    ],
)
def test_any_table(name, content, options, tmp_path):
    assert read(tmp_path / name, content, **options) == [("q: a c: b", "x")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ([SQUAD], {"input_template": "{question"}, "has a { that names no column"),
        ([SQUAD], {"input_template": "{}"}, "has a {} that names no column"),
        ([SQUAD], {"input_template": "{{question}}"}, "every row would be the same"),
        ([SQUAD], {"input_template": "{questoin}"}, "Did you mean question?"),
        ([SQUAD], {"input_template": "{question!r}"}, "has no column 'question!r'"),
        ([SQUAD], {"input_template": "{question.upper}"}, "is one value, with no 'upper'"),
        ([SQUAD], {"input_template": "{answers.text}", "target_column": "id"}, "answers.text.0"),
        ([SQUAD], BOTH, "'answers' has the fields 'text'. Name one"),
        ([SQUAD], BOTH | {"target_column": "answers.txt"}, "no field 'txt', only 'text'"),
        ([SQUAD], BOTH | {"target_column": "answers.text.2"}, "2 items, so none numbered 2"),
        ([SQUAD], BOTH | {"input_column": "id"}, "Leave out one of the two"),
        ([SQUAD, {"id": 8}], BOTH | {"target_column": "id"}, "a.jsonl:2: 'question' is missing"),
        ([{"text": "a", "x": [1], "y": [2]}], {"target_template": "{x}{y}"}, "two lists"),
        ([SQUAD], BOTH | {"target_template": "{id}{1}", "labels": "7=a"}, "is for one field"),
        ("id,question,context\n1,a,b\n", BOTH, "is the target. Give --target_column"),
        ("id,question,answer\n1,a,b\n", BOTH, "has no column 'context'"),
        ("question,context,answer\na,b,c\n", BOTH | {"header": "no"}, "without names"),
        ("a,b,c\nquestion,context,answer\na,b,c\n", BOTH, "line 1 above it looks like an example"),
        ("a,0\nb,2\n", {"labels": "0=x,1=y"}, "a.csv:2: 'target' is '2', and the labels are 0, 1"),
        ("a,-1\n", {"labels": "0=x,1=y"}, "marks an example with no label"),
        ("a,0\n", {"labels": "x,y"}, "has 'x', not LABEL=WORD"),
        ("a,0\n", {"labels": "0=x,0=y"}, "has 0 twice"),
        ("a,0\n", {"labels": '"0=x'}, "no row of CSV"),
    ],
)
def test_mistakes_are_named(content, options, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(tmp_path / ("a.csv" if isinstance(content, str) else "a.jsonl"), content, **options)


def test_a_line_fills_a_template_of_one_field(tmp_path):
    path = write(tmp_path / "a.txt", "a\n\n")
    found = InputFiles(path, ReadOptions(input_template="{x}: {x}!"), needs_target=False)
    assert [row.input for row in found] == ["a: a!", ": !"]
    with pytest.raises(UsageError, match=r"needs question, context, and a line of .* has no col"):
        InputFiles(path, ReadOptions(**BOTH), needs_target=False)


def test_plain_text_from_tables(tmp_path):
    def texts(path, **options):
        reader = ExampleReader(ReadOptions(**options))
        return [text for (text,) in reader.texts(str(path))], " ".join(map(str, reader.notes))

    table = write(tmp_path / "a.jsonl", [SQUAD, {}])
    found, notes = texts(table, **BOTH, skip_bad_rows=True)
    assert found == ["q: who? c: Ann ran"] and "Skipped 1 bad row" in notes
    assert (
        texts(DATA / "data_sets/train.parquet", input_column="translation.de")[0] == ["schön"] * 4
    )
    found, notes = texts(write(tmp_path / "a.txt", "a\n"), **BOTH)
    assert found == ["a"] and "does not apply" in notes


@pytest.mark.parametrize(
    "change", [{"input_template": "x {1}"}, {"target_template": "x {2}"}, {"labels": "0=no"}]
)
def test_the_token_cache_tells_them_apart(change, tmp_path):
    path = write(tmp_path / "a.tsv", "a\t0\n")
    stores = [TokenStore([path], [Bytes()] * 2, ReadOptions(**one)) for one in ({}, change)]
    assert stores[0].summary["first_example"] != stores[1].summary["first_example"]
    for store in stores:
        store.close()


def test_a_list_as_the_target_has_several_references(tmp_path):
    rows = [SQUAD, SQUAD | {"answers": [{"text": "he"}]}, SQUAD | {"answers": {"text": []}}]
    reader = ExampleReader(ReadOptions(**BOTH, target_template="{answers.text}."))
    targets = [target for _, target in reader.pairs(write(tmp_path / "a.jsonl", rows))]
    assert targets == ["Ann.", "he.", "."]
    stored = json.loads(json.dumps(list(map(cells.to_json, targets))))
    assert cells.references(cells.from_json(stored[0])) == ("Ann.", "she.")
    assert "several references" in reader.notes[-2].text and "empty list" in reader.notes[-1].text


def test_metrics_use_every_reference():
    first = ["the cat sat on a mat today", "it rains here all day long"]
    second = "a cat lay on the rug today"
    targets = [References.of([first[0], second]), first[1]]
    predictions = [second, "it rains here all night"]
    selection = Selection(("exact_match", "token_f1", "rouge1", "bleu", "chrf", "macro_f1"))
    found, alone = (measure(t, predictions, selection) for t in (targets, first))
    overlap = 100 * (1 + 8 / 11) / 2
    # A repeated reference changes neither of sacrebleu's metrics.
    streams = [first, [second, first[1]]]
    assert found.values == pytest.approx(
        {
            **{"exact_match": 50, "token_f1": overlap, "rouge1": overlap, "macro_f1": 50},
            "bleu": sacrebleu.corpus_bleu(predictions, streams).score,
            "chrf": sacrebleu.corpus_chrf(predictions, streams).score,
        }
    )
    assert "nrefs:var" in found.signatures["bleu"]
    assert all(alone.values[name] < value for name, value in found.values.items())


def test_given_predictions(tmp_path):
    def evaluated(name, predictions, *flags):
        gold = write(tmp_path / "gold.jsonl", [SQUAD, SQUAD | {"question": "why?"}])
        files = [f"--eval_file={gold}", f"--predictions_file={write(tmp_path / name, predictions)}"]
        template = f"--input_template={BOTH['input_template']}"
        return succeed("eval", *files, template, "--metrics=exact_match", *flags)

    answers = "--target_column=answers.text"
    out = evaluated("p.csv", "question,prediction\nwho?,she\nwhy?,he\n", answers)
    assert "exact_match  50" in out and "warning" not in out
    with pytest.raises(AssertionError, match="same order"):
        evaluated("p.csv", "question,prediction\nwhy?,a\nwho?,b\n", answers)
    assert "give their words" in evaluated("p.txt", "yes\nno\n", "--target_column=id")
    out = evaluated("p.txt", "yes\nno\n", "--target_column=id", "--labels=7=no")
    assert "exact_match  50" in out and "warning" not in out


class Dataset(list):
    """What meshrun uses of a `datasets.Dataset`."""

    features = types.SimpleNamespace(
        to_dict=lambda: {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    )


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ([SQUAD], BOTH | {"target_column": "answers.text"}, ("q: who? c: Ann ran", "Ann", "she")),
        (
            [SQUAD],
            {"input_column": "context", "target_column": "answers.text.1"},
            ("Ann ran", "she"),
        ),
        ([("a", ["b", "c"])], {"input_template": "x {doc.body}"}, ("x a", "b", "c")),
        ([("a", 1)], {"labels": "0=1,1=0"}, ("a", "0")),
        (
            pd.DataFrame({"n": [np.nan, 2.5], "label": [0, 1], "tags": [np.array(["t"])] * 2}),
            {"input_template": "{n} {tags.0}", "labels": "0=1,1=0", "skip_bad_rows": True},
            ("2.5 t", "0"),
        ),
        (Dataset([{"text": "a", "label": 1}]), {}, ("a", "yes")),
        (Dataset([{"text": "a", "label": 1}]), {"labels": "yes=good"}, ("a", "good")),
    ],
)
def test_data_from_python_is_saved_so_that_it_reads_the_same(data, options, expected, tmp_path):
    with console.muted():
        rows = arguments.rows_to_save("data", data, ReadOptions(**options))
    ((text, target),) = read(tmp_path / "a.jsonl", rows, **options)
    assert (text, *cells.references(target)) == expected


def test_mistakes_from_python():
    options = ReadOptions(**BOTH)
    with pytest.raises(UsageError, match="a pair has no columns"):
        arguments.rows_to_save("data", [("a", "b")], options)
    with pytest.raises(UsageError, match="a string has no columns"):
        arguments.inputs(["a"], options)
    with pytest.raises(UsageError, match="Row 1 of inputs: 'context' is missing"):
        arguments.inputs([SQUAD, {"question": "a"}], options)
    with pytest.raises(UsageError, match="Row 1 of inputs is 'a'"):
        arguments.inputs([SQUAD, "a"], options)


# The file's inputs are "task: text". Gin must keep the rest, which names a column, as it is.
ODD = (
    """it's  "100%" @gin #1 \\ ''' %macro, @ref() and é, on and on until gin must break the line"""
)
TEMPLATE = f"{{task}}: {{{ODD}.0}}"


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    """The tiny run again, from the same examples in three columns, in two launches."""
    folder = tmp_path_factory.mktemp("templated")
    parts = (re.split(": |\t", line) for line in lines(PAIRS))
    rows = [{"task": task, ODD: [text], "gold": [answer, "x"]} for task, text, answer in parts]
    train, few = write(folder / "train.jsonl", rows), write(folder / "few.jsonl", rows[:8])
    model = folder / "model"
    flags = [f"--input_template={TEMPLATE}", "--target_template={gold}", f"--eval_file={few}"]
    said = succeed(*tiny(model, train), *flags, "--steps=2", "--eval_every=4")
    succeed("train", f"--model_dir={model}", "--cpu_devices=1", "--steps=4")
    whole = write(folder / "whole.tsv", "".join(f"{line}\n" for line in lines(PAIRS)[:8]))
    return types.SimpleNamespace(model=model, rows=rows, few=few, whole=whole, said=said)


def output(command, *flags, folder):
    said = succeed(command, *flags, "--cpu_devices=1", f"--output_file={folder / 'out.jsonl'}")
    return list(map(json.loads, lines(folder / "out.jsonl"))), said


def test_training_and_its_resume_apply_the_templates(templated, tiny_run):
    assert_same_weights(templated.model / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert TEMPLATE in templated.said and "several references" in templated.said
    assert validations(templated.model)[-1]["samples"][0]["input"] == lines(PAIRS)[0].split("\t")[0]


def test_using_the_model_applies_them(templated, tiny_run, tmp_path):
    def scores(*flags):
        rows, said = output("score", *flags, folder=tmp_path)
        return [row["log_prob"] for row in rows], said

    model, whole = f"--model_dir={templated.model}", f"--input_file={templated.whole}"
    expected, _ = scores(f"--model_dir={tiny_run}", whole)
    for source in (model, model, f"--pretrained={templated.model}"):  # The second is cached.
        found, said = scores(source, f"--input_file={templated.few}")
        assert found == expected and TEMPLATE in said
    assert "has no column 'task'" in refuse("score", model, whole)
    assert scores(model, whole, "--input_template=", "--target_template=")[0] == expected
    found, said = scores(model, whole, "--input_column=1", "--target_column=2")
    assert found == expected and "takes the place of the saved" in said
    (metrics,), _ = output("eval", model, f"--eval_file={templated.few}", folder=tmp_path)
    assert "nrefs:2" in metrics["signatures"]["bleu"]
    assert metrics["loss"] == pytest.approx(validations(templated.model)[-1]["metrics"]["loss"])


def test_from_python(templated, tiny_run, tmp_path, capfd):
    inputs, targets = zip(*(line.split("\t") for line in lines(templated.whole)), strict=True)
    plain = meshrun.load(templated.model, cpu_devices=1, input_template="")
    model = meshrun.load(templated.model, cpu_devices=1)
    assert model.input_template == TEMPLATE and TEMPLATE in capfd.readouterr().err
    rows = templated.rows[:8]
    assert model.score(pd.DataFrame(rows), targets) == plain.score(inputs, targets)
    assert model.predict(iter(rows)) == plain.predict(inputs) and model.predict([]) == []

    # The templates are inherited, so they are not among the keywords.
    call = {"pretrained": templated.model, "steps": 1, "cpu_devices": 1}
    tuned = meshrun.train(pd.DataFrame(templated.rows), model_dir=tmp_path / "tuned", **call).model
    assert tuned.input_template == TEMPLATE
    (copy,) = (tmp_path / "tuned" / "data").iterdir()
    assert json.loads(lines(copy)[0])["task"] == rows[0]["task"]


@pytest.mark.thorough
def test_a_column_takes_the_place_of_a_pretrained_models_template(templated, tmp_path):
    call = {"pretrained": templated.model, "steps": 1, "cpu_devices": 1}
    columns = {"input_column": 1, "target_column": 2}
    assert meshrun.train(PAIRS, model_dir=tmp_path, **call, **columns).model.input_template is None


def test_a_job_uses_the_templates_of_the_model_that_it_runs(templated, tiny_run, tmp_path):
    job, own = tmp_path / "job", tmp_path / "model"
    flags = [f"--input_template={TEMPLATE}", "--target_template={gold}", "--steps=4"]
    succeed("prepare", job, *tiny(own, templated.model.parent / "train.jsonl")[2:], *flags)
    succeed("train", f"--job={job}", f"--model_dir={own}")
    assert_same_weights(own / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert "is settled" in refuse("train", f"--job={job}", f"--model_dir={own}", "--labels=0=a")
    expected = [line.split("\t")[0] for line in lines(templated.whole)]
    for model, file, *more in (
        (own, templated.few),
        (own, templated.whole, "--input_column=1"),
        (own, templated.whole, "--input_template="),
        (tiny_run, templated.whole),
    ):
        flags = [f"--job={job}", f"--model_dir={model}", f"--input_file={file}", *more]
        assert [row["input"] for row in output("predict", *flags, folder=tmp_path)[0]] == expected
