"""The metrics of GLUE and SQuAD against t5's own, and the defaults for each kind of target."""

import json
import random

import pytest
import support
from support import refuse, succeed, tiny

from meshrun.data.readers.columns.cells import References
from meshrun.inference.metrics.text_metrics import Selection, measure
from meshrun.libraries.compat import t5

THEIRS, MRPC = t5.evaluation.metrics, ["not_equivalent", "equivalent"]


def values(targets, predictions, *names):
    return measure(targets, predictions, Selection(names)).values


def drawn(classes, strays, seed):
    draw = random.Random(seed)
    targets = draw.choices(classes, k=200)
    return targets, [draw.choice([one, one, *classes, *strays]) for one in targets]


def evaluation(folder, targets, predictions):
    rows = (json.dumps({"input": f"text {n}", "target": one}) for n, one in enumerate(targets))
    (folder / "gold.jsonl").write_text("\n".join(rows))
    (folder / "said.txt").write_text("\n".join(predictions))
    files = {"eval": "gold.jsonl", "predictions": "said.txt", "output": "out.json"}
    return ["eval", *(f"--{flag}_file={folder / name}" for flag, name in files.items())]


def evaluated(folder, targets, predictions, *flags):
    succeed(*evaluation(folder, targets, predictions), *flags)
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("seed", range(3))
def test_f1_and_matthews_are_t5s(seed):
    targets, predictions = drawn(MRPC, ["maybe", "what"], seed)
    number = t5.data.postprocessors.string_label_to_class_id
    ids = [[number(text, MRPC) for text in side] for side in (targets, predictions)]
    (matthews,) = t5.data.glue_utils.GLUE_METRICS["cola"]
    theirs = {"matthews": matthews(*ids)["matthews_corrcoef"], **THEIRS.f1_score_with_invalid(*ids)}
    assert values(targets, predictions, "f1", "matthews") == pytest.approx(theirs)


@pytest.mark.parametrize("seed", range(3))
def test_correlations_are_t5s(seed):
    targets, predictions = drawn(["0.0", "1.2", "2.6", "3.8", "5.0"], ["similar"], seed)
    both = [list(map(t5.data.postprocessors.string_to_float, x)) for x in (targets, predictions)]
    theirs = [*THEIRS.pearson_corrcoef(*both).values(), *THEIRS.spearman_corrcoef(*both).values()]
    assert [*values(targets, predictions, "pearson", "spearman").values()] == pytest.approx(theirs)


@pytest.mark.parametrize("said", ["2.5", "nan", "inf"])
def test_constant_predictions_correlate_with_nothing(said):
    names = ("pearson", "spearman", "matthews")
    assert values(["1", "2.5", "4"], [said] * 3, *names) == dict.fromkeys(names, 0)


def test_squads_exact_match_is_t5s():
    answers = [["The Eiffel Tower", "a tower"], ["1,000"], ["U.S."], ["an apple"], ["no one"]]
    predictions = ["tower!", "1000", "u s", "The  Apple", "one"]
    found = values(list(map(References.of, answers)), predictions, "squad_exact_match", "token_f1")
    assert [*found.values()] == pytest.approx([*THEIRS.squad(answers, predictions).values()])
    assert found["squad_exact_match"] == 60


@pytest.mark.parametrize(
    ("classes", "flags", "positive"),
    [
        (["unacceptable", "acceptable"], [], "acceptable"),
        (["False", "True"], [], "True"),
        (["ham", "spam"], ["--positive_class=ham"], "ham"),
    ],
)
def test_the_positive_class_is_found(classes, flags, positive, tmp_path):
    found = evaluated(tmp_path, *drawn(classes, [], 0), "--metrics=f1,per_class", *flags)
    assert found["f1"] == pytest.approx(found["per_class"][positive]["f1"])
    assert found["signatures"]["f1"] == f"positive:{positive}"


def test_class_one_of_the_labels_is_the_positive(tmp_path):
    flags = ["--labels=0=ham,1=spam", "--metrics=f1"]
    assert evaluated(tmp_path, list("0011"), ["ham", "spam", "spam", "spam"], *flags)["f1"] == 80


@pytest.mark.parametrize(
    ("classes", "flags", "named"),
    [
        (["ham", "spam"], ["--metrics=f1"], "--positive_class"),
        (["ham", "spam"], ["--metrics=f1", "--positive_class=eggs"], "Name one of them"),
        (["ham", "spam"], ["--positive_class=ham"], "needs f1"),
        (["a", "b", "c"], ["--metrics=f1"], "macro_f1"),
        (["1.5", "high"], ["--metrics=pearson"], "high"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(classes, flags, named, tmp_path):
    assert named in refuse(*evaluation(tmp_path, *drawn(classes, [], 0)), *flags)


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        (MRPC, {"macro_f1"}),
        (["0.2", "3", "4.5"], {"pearson", "spearman"}),
        ([f"answer {n}" for n in range(150)], {"bleu", "rouge1", "rouge2", "rougeLsum"}),
    ],
)
def test_the_default_metrics_suit_the_targets(kinds, names, tmp_path):
    found = evaluated(tmp_path, *drawn(kinds, [], 0))
    assert found.keys() - {"examples", "signatures"} == {"exact_match", *names}


def test_a_run_stops_before_training_for_a_metric_that_cannot_apply(tmp_path):
    flags = [f"--eval_file={support.PAIRS}", "--eval_metric=pearson", "--keep_best", "--steps=2"]
    assert "are numbers" in refuse(*tiny(tmp_path), *flags)
    assert not list(tmp_path.glob("model.ckpt-[12]*"))


def test_one_of_several_files_can_decide_by_a_metric_that_only_it_has(tmp_path):
    (tmp_path / "scores.tsv").write_text("".join(f"spell: {n}\t{n}.5\n" for n in range(8)))
    (tmp_path / "text.tsv").write_text("\n".join(support.lines(support.PAIRS)[:8]))
    flags = ["--steps=1", *(f"--eval_file={tmp_path}/{name}.tsv" for name in ("text", "scores"))]
    assert "text/pearson" in refuse(*tiny(tmp_path / "a"), *flags, "--eval_metric=text/pearson")
    succeed(*tiny(tmp_path / "b"), *flags, "--eval_metric=scores/pearson")
    (record,) = support.validations(tmp_path / "b")
    assert {"loss", "scores/pearson", "text/bleu"} <= record["metrics"].keys()
    assert not {"pearson", "bleu", "scores/bleu"} & record["metrics"].keys()
