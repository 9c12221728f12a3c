"""Reranking by the first token's two logits."""

import csv

import numpy as np
import pytest
import support
from family_models import FOLDER
from hypothesis import given
from hypothesis import strategies as st
from support import refuse, succeed, thorough

import meshrun
from meshrun.errors import UsageError
from meshrun.inference.rank import ranks

QUERY, PASSAGES = "spell: 6", ["red lamp", "six", "one two three four", "tiger {query}"]
ANSWERS = ("six", "two")


def by_logits(model, texts):
    """As monoT5 computes it, after CodeT5's start token."""
    inputs, words = model.encode("inputs", texts), model.vocabularies.targets
    padded = [np.pad(ids, (0, 64 - len(ids))) for ids in inputs]
    logits = support.logits(model, padded, [[*words.bos_ids, 1]] * len(texts))[:, -1]
    yes, no = (logits[:, ids[len(words.bos_ids)]] for ids in words.encode(ANSWERS))
    return -np.log1p(np.exp(np.float64(no - yes)))  # Near 0, float32 would tie them.


@pytest.fixture(scope="module")
def model():
    return meshrun.load(FOLDER / "codet5", cpu_devices=1)


def rank(file, *flags):
    source = [f"--pretrained={FOLDER / 'codet5'}", "--cpu_devices=1", "--answers=six,two"]
    return ["rank", *source, f"--input_file={file}", *flags]


def test_scores_come_from_the_first_tokens_two_logits(model):
    found = model.rank(QUERY, PASSAGES, answers=ANSWERS)
    texts = [f"Query: {QUERY} Document: {passage} Relevant:" for passage in PASSAGES]
    right = by_logits(model._model, texts)
    assert [one.index for one in found] == np.argsort(-right).tolist()
    assert [one.score for one in found] == pytest.approx(sorted(right, reverse=True), rel=1e-3)
    assert [one.passage for one in found] == [PASSAGES[one.index] for one in found]
    assert model.rank(QUERY, []) == []


@pytest.mark.parametrize("has_tensorflow", [True, thorough(False)])
def test_a_table_gets_scores_and_each_querys_ranks(has_tensorflow, model, tmp_path, monkeypatch):
    rows = [(query, passage) for passage in PASSAGES for query in (QUERY, "reverse: red")]
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows([("Document", "Question"), *(row[::-1] for row in rows)])
    if not has_tensorflow:  # A job scores each answer in a row of its own.
        monkeypatch.setattr("meshrun.inference.choices._can_pack", lambda _: False)
    succeed(*rank(tmp_path / "in.csv", f"--output_file={tmp_path / 'out.csv'}"))
    written = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [(row["Question"], row["Document"]) for row in written] == rows
    for start, query in enumerate((QUERY, "reverse: red")):
        for place, one in enumerate(model.rank(query, PASSAGES, answers=ANSWERS), 1):
            row = written[start + 2 * one.index]
            assert (int(row["rank"]), float(row["score"])) == pytest.approx(
                (place, one.score), 1e-4
            )


@pytest.mark.thorough
def test_a_long_passage_is_cut_and_the_models_own_template_is_used():
    template = "{passage} / {question} ?"
    flags = {"input_template": template, "input_sequence_length": 16, "cpu_devices": 1}
    model = meshrun.load(FOLDER / "codet5", **flags)
    first, second = model.rank("red", ["one " * 30, "one " * 40], answers=ANSWERS)
    (other,) = model.rank("blue", ["one " * 30], answers=ANSWERS)
    assert first.score == pytest.approx(second.score) != other.score


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 3)), min_size=1))
def test_ranks_count_the_better_and_the_earlier_rows_of_a_query(rows):
    right = [
        1 + sum(q == query and (s, -n) > (score, -number) for n, (q, s) in enumerate(rows))
        for number, (query, score) in enumerate(rows)
    ]
    assert ranks(*zip(*rows, strict=True)).tolist() == right


@pytest.mark.parametrize(
    ("header", "flags", "named"),
    [
        ("left,right", [], "needs a column named query and one named passage"),
        ("query,passage", ["--answers=yes"], "answers must be two words"),
        ("query,passage", ["--input_template=x {query}"], "a query and a passage"),
        ("query,passage", ["--answers=six,six red"], "do not begin with two different tokens"),
    ],
)
def test_what_cannot_be_ranked_is_refused(header, flags, named, tmp_path):
    (tmp_path / "in.csv").write_text(f"{header}\nWho is it?,It is the red lamp.\n")
    assert named in refuse(*rank(tmp_path / "in.csv", f"--output_file={tmp_path}/out", *flags))


def test_python_names_a_wrong_argument(model):
    with pytest.raises(UsageError, match="passages must be a list"):
        model.rank(QUERY, "one passage")
    with pytest.raises(UsageError, match="query must be one string"):
        model.rank([QUERY], PASSAGES)
