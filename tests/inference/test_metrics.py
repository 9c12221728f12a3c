"""The metrics of a file, against values worked out by hand and by other programs."""

import csv
import itertools
import json
import random

import pytest
import sacrebleu
import support
from rouge_score import rouge_scorer
from support import REFERENCE, TOY, copy_of, lines, refuse, succeed, tiny

from meshrun.inference.metrics.text_metrics import Selection, measure
from meshrun.libraries.compat import t5

ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
VALIDATION = REFERENCE / "validation.tsv"
WORDS = filter(str.isascii, lines(REFERENCE / "inputs.txt"))
TARGETS = [f"{a} . It's {b}: $3.50_x." for a, b in itertools.pairwise(WORDS)]
PREDICTIONS = [" ".join(text.split()[n % 3 :]).replace("$", "") for n, text in enumerate(TARGETS)]


def values(targets, predictions, *names, **more):
    return measure(targets, predictions, Selection(names, **more)).values


def test_rouge_is_the_plain_mean_of_the_librarys():
    scorer = rouge_scorer.RougeScorer(ROUGES)
    lined = ([text.replace(". ", ".\n") for text in texts] for texts in (TARGETS, PREDICTIONS))
    scores = list(map(scorer.score, *lined))
    means = {name: 100 * sum(s[name].fmeasure for s in scores) / len(scores) for name in ROUGES}
    assert values(TARGETS, PREDICTIONS, *ROUGES) == pytest.approx(means)
    assert 50 < means["rougeLsum"] <= means["rouge1"] < 99


@pytest.mark.parametrize(
    ("target", "prediction", "rouge1"),
    [
        ("Кошка спит дома.", "кошка ест дома", 100 * 2 / 3),
        ("猫在家睡觉。", "猫在家吃", 100 * 2 * 3 / 9),
        ("T5は速い", "T5は遅い", 75),
        ("बिल्ली सोती है", "बिल्ली खाती है", 100 * 2 / 3),
        ("un café noir", "un caf noir", 100 * 2 / 3),
    ],
)
def test_rouge_works_in_any_script(target, prediction, rouge1):
    assert values([target], [target], *ROUGES) == dict.fromkeys(ROUGES, 100)
    assert values([target], [prediction], "rouge1") == {"rouge1": pytest.approx(rouge1)}


def test_bleu_is_sacrebleus_default_unless_t5s_is_asked_for():
    default = sacrebleu.corpus_bleu(PREDICTIONS, [TARGETS]).score
    theirs = t5.evaluation.metrics.bleu(TARGETS, PREDICTIONS)
    assert abs(default - theirs["bleu"]) > 0.1
    measured = measure(TARGETS, PREDICTIONS, Selection(("bleu", "chrf")))
    chrf = sacrebleu.corpus_chrf(PREDICTIONS, [TARGETS]).score
    assert measured.values == pytest.approx({"bleu": default, "chrf": chrf})
    assert measured.signatures["bleu"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|")
    assert values(TARGETS, PREDICTIONS, "bleu", bleu_tokenizer="intl") == pytest.approx(theirs)
    # Of 5 words, 4 pairs, 3 triples and 2 fours, all but the last of each are right.
    by_hand = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert values(["a b c d e"], ["a b c d x"], "bleu") == {"bleu": pytest.approx(by_hand)}


def test_f1_of_classes_is_scikit_learns():
    from sklearn import metrics

    draw, labels = random.Random(0), ["a", "b", "never predicted"]
    targets = draw.choices(labels, [6, 3, 1], k=200)
    predictions = draw.choices(["a", "b", "no class"], k=200)
    measured = measure(targets, predictions, Selection(("accuracy", "macro_f1", "per_class")))
    theirs = metrics.classification_report(
        targets, predictions, labels=labels, output_dict=True, zero_division=0
    )
    assert measured.values == pytest.approx(
        {
            "accuracy": 100 * metrics.accuracy_score(targets, predictions),
            "macro_f1": 100 * theirs["macro avg"]["f1-score"],
        }
    )
    assert list(measured.per_class) == labels
    for label, figures in measured.per_class.items():
        *shares, support_count = theirs[label].values()
        assert list(figures.values()) == pytest.approx([*(100 * s for s in shares), support_count])


def test_token_f1_is_squads():
    targets, predictions = ["The Eiffel Tower!", "a cat cat", "x"], ["eiffel tower", "cat dog", ""]
    theirs = t5.evaluation.metrics.squad([[target] for target in targets], predictions)["f1"]
    assert values(targets, predictions, "token_f1") == {"token_f1": pytest.approx(theirs)}
    assert theirs == pytest.approx(100 * (1 + 0.5 + 0) / 3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gold.csv").write_text("gold,q\n=a,1\n=a,2\nb,3\nb,4\n")
    (tmp_path / "p.txt").write_text("=a\nb\nb\n\n")
    return tmp_path


GOLD = ("eval", "--eval_file=gold.csv", "--input_column=q")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeff=a\r\nb \r\nb\r\n\r\n"),
        ("p.tsv", "=a\nb\nb\n\n"),
        ("q.tsv", "q\tprediction\n1\t=a\n2\tb\n3\tb\n4\t\n"),
        ("p.csv", "q,prediction\n1,'=a\n2,b\n3,b\n4,\n"),
        ("p.jsonl", "".join(f'{{"prediction": "{text}"}}\n' for text in ("=a", "b", "b", ""))),
    ],
)
def test_predictions_are_measured_without_a_model(name, content, folder):
    (folder / name).write_bytes(content.encode())
    flags = [f"--predictions_file={name}", "--metrics=accuracy,macro_f1,per_class"]
    out = succeed(*GOLD, *flags, "--output_file=m.json")
    assert json.loads((folder / "m.json").read_text()) == {
        "examples": 4,
        "accuracy": 50,
        "macro_f1": pytest.approx((200 / 3 + 50) / 2),
        "signatures": {"macro_f1": "classes:2|from:targets"},
        "per_class": {
            "=a": {"precision": 100, "recall": 50, "f1": pytest.approx(200 / 3), "support": 2},
            "b": {"precision": 50, "recall": 50, "f1": 50, "support": 2},
        },
    }
    assert "1 prediction matched no class" in out and "66.67" in out and "warning" not in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metrics=macro_f"], "Did you mean macro_f1?"),
        (["--metrics="], "--metrics can have"),
        (["--metrics=chrf", "--bleu_tokenizer=zh"], "needs bleu"),
        (["--save_predictions=gold.csv"], "would overwrite"),
        (["--save_predictions=x", "--output_file=x"], "would overwrite"),
        (["--save_predictions=-"], "Name a file"),
        (["--save_predictions=x", "--eval_file=p.txt"], "goes with one --eval_file"),
        (["--predictions_file=p.txt", "--output_file=p.txt"], "would overwrite"),
        (["--predictions_file=p.txt", "--metrics=loss"], "needs a model"),
        (["--predictions_file=p.txt", "--model_dir=m"], "--model_dir does not apply"),
        (["--predictions_file=gold.csv"], "no column named 'prediction'"),
        ([f"--predictions_file={REFERENCE}/targets.txt"], "has 4 examples"),
    ],
)
def test_bad_requests(flags, message, folder):
    assert message in refuse(*GOLD, *flags)


def test_a_task_keeps_its_own_metrics():
    assert "its own metrics" in refuse("eval", "--mixture_or_task=toy", "--metrics=bleu")


def test_saved_predictions_give_the_same_metrics_again(folder):
    model = [*TOY, f"--model_dir={copy_of('t5_1_0', folder)}", "--cpu_devices=1"]
    hard, greedy = (lines(REFERENCE / n) for n in ("hard_inputs.txt", "t5_1_0/hard_greedy.txt"))
    targets = [text if n % 4 else f"{text} more" for n, text in enumerate(greedy)]
    (folder / "hard.tsv").write_text("".join(map("{}\t{}\n".format, hard, targets)))
    evaluate = ["eval", "--eval_file=hard.tsv"]
    saving = ["--save_predictions=saved.csv", "--output_file=first", support.ORIGINALS_LIMIT]
    out = succeed(*evaluate, *model, *saving)
    with open("saved.csv", newline="") as file:
        assert list(map(tuple, csv.reader(file))) == [
            ("input", "target", "prediction"),
            *zip(hard, targets, greedy, strict=True),
        ]
    succeed(*evaluate, "--predictions_file=saved.csv", "--output_file=second")
    succeed(*evaluate, *model, "--metrics=loss", "--output_file=third")
    first, second, third = (json.loads(lines(n)[0]) for n in ("first", "second", "third"))
    assert first == second | third and third.keys() == {"step", "examples", "loss"}
    assert first["exact_match"] == pytest.approx(100 - 100 * len(greedy[::4]) / len(greedy))
    assert first["signatures"].keys() == {"bleu", "rouge1", "rouge2", "rougeLsum"}
    assert all(signature in out for signature in first["signatures"].values())


def test_training_can_keep_the_best_macro_f1(tmp_path):
    (tmp_path / "other.tsv").write_text("\n".join(lines(VALIDATION)[:8]))
    files = [f"--eval_file={VALIDATION}", f"--eval_file={tmp_path}/other.tsv", "--eval_examples=8"]
    out = succeed(*tiny(tmp_path / "m"), "--steps=1", *files, "--eval_metric=other/macro_f1")
    (record,) = support.validations(tmp_path / "m")
    assert {"macro_f1", "other/macro_f1", "validation/bleu"} <= record["metrics"].keys()
    assert "chrf" not in record["metrics"] and "The best other/macro_f1 was" in out
