"""With default flags, the metrics are those that a paper would report."""

import hashlib
import json

import pytest
import sacrebleu
import support
from support import DATA, REFERENCE, TOY, copy_of, lines, refuse, succeed, tiny, validations

CASES = DATA / "cases"
ROWS = CASES / "references_in_rows.csv"
KILN, LOOM = "Kiln is a shop that sells mugs.", "Loom is a shop that sells rugs."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(name, rows):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def gold(pairs):
    return write("gold.jsonl", ({"input": text, "target": target} for text, target in pairs))


def evaluated(eval_file, *flags):
    out = succeed("eval", f"--eval_file={eval_file}", *flags, "--output_file=m.json")
    assert "--bleu_tokenizer" not in out
    return json.loads(lines("m.json")[0])


def measured(eval_file, predictions, *flags):
    given = write("p.jsonl", ({"prediction": text} for text in predictions))
    return evaluated(eval_file, f"--predictions_file={given}", *flags)


def of_texts(targets, predictions, *flags):
    pairs = [(f"input {number}", target) for number, target in enumerate(targets)]
    return measured(gold(pairs), predictions, *flags)


def test_rouge_lsum_finds_the_sentences_of_prose():
    found = measured(CASES / "sentences.tsv", lines(CASES / "sentences.predictions.txt"))
    assert found["rougeLsum"] == 100 and "sent:punct" in found["signatures"]["rougeLsum"]


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [
        ('She said "go home."', "Why would he stay?", " "),
        ("the bridge closed.", "buses ran!", " "),
        ("桥关闭了。", "公交车代替火车。", ""),
        ("पुल बंद हुआ।", "बसें चलीं।", " "),
    ],
)
def test_sentences_may_come_in_any_order(first, second, gap):
    assert of_texts([first + gap + second], [second + gap + first])["rougeLsum"] == 100


@pytest.mark.parametrize("start", ["We met Dr.", "We met J.", "In the U.S.", "It rose 3."])
def test_not_every_period_ends_a_sentence(start):
    rest = "5 or so" if start[-2].isdigit() else " Lee ran off"
    found = of_texts([start + rest], [f"{rest} {start}"], "--metrics=rougeL,rougeLsum")
    assert found["rougeLsum"] == found["rougeL"] < 100


@pytest.mark.parametrize("predictions", [[KILN] * 3 + [LOOM] * 2, [KILN, LOOM]])
def test_rows_with_one_input_are_one_example(predictions):
    found = measured(ROWS, predictions, "--metrics=exact_match,token_f1,bleu,chrf,rouge2")
    del found["signatures"]
    assert found.pop("examples") == 2 and found == pytest.approx(dict.fromkeys(found, 100))


def test_an_example_counts_once_wherever_its_rows_lie():
    file = gold([("a", "one"), ("b", "two"), ("a", "1"), ("a", "uno")])
    assert measured(file, ["1", "no", "1", "1"])["exact_match"] == 50
    sampled = measured(file, ["1", "no", "uno", "ein"])
    assert (sampled["examples"], sampled["exact_match"]) == (4, 50)
    write("p.jsonl", [{"prediction": "1"}] * 3)
    assert "2 examples in 4 rows" in refuse(
        "eval", f"--eval_file={file}", "--predictions_file=p.jsonl"
    )


def test_two_labels_for_one_input_are_not_both_right():
    file = gold([("fine", "good"), ("fine", "bad"), ("great", "good"), ("awful", "bad")])
    found = measured(file, ["good", "good", "good", "bad"])
    assert (found["examples"], found["exact_match"]) == (4, 75)


def test_a_test_sets_chance_repeats_count_as_in_sacrebleu():
    pairs = [(f"input {n % 199}", f"this is the target number {n}") for n in range(200)]
    predictions = [f"this is the target number {n % 199}" for n in range(200)]
    theirs = sacrebleu.corpus_bleu(predictions, [[target for _, target in pairs]]).score
    assert measured(gold(pairs), predictions)["bleu"] == pytest.approx(theirs) != 100


@pytest.mark.parametrize(
    ("target", "prediction", "tokenizer"),
    [
        ("今天北京的天气很好。", "今天上海的天气很好。", "zh"),
        ("きょうは雨がふった。", "きょうは雪がやった。", "char"),
        ("กขคงจฉชซฌ", "กขคงจฉชดต", "char"),
    ],
)
def test_the_script_chooses_the_tokenizer(target, prediction, tokenizer):
    found = of_texts([target], [prediction], "--metrics=bleu,token_f1,rouge1")
    assert found["token_f1"] == found["rouge1"] == pytest.approx(100 * 7 / 9)
    theirs = sacrebleu.corpus_bleu([prediction], [[target]], tokenize=tokenizer).score
    assert found["bleu"] == pytest.approx(theirs) and theirs > 30
    signatures = found["signatures"]
    assert f"tok:{tokenizer}|" in signatures["bleu"]
    assert "+char" in signatures["token_f1"] and "+char" in signatures["rouge1"]


def test_a_flag_or_a_quoted_name_leaves_the_tokenizer_alone():
    chinese, english = (
        ["今天天气很好"],
        ["The city of Beijing, or 北京, has been the capital for long"],
    )
    assert "tok:13a" in of_texts(chinese, chinese, "--bleu_tokenizer=13a")["signatures"]["bleu"]
    assert "tok:13a" in of_texts(english, english)["signatures"]["bleu"]


@pytest.mark.parametrize(
    ("columns", "values", "is_refused"),
    [
        ("question", ["why", "who"], True),
        ("question", ["who", "where"], True),
        ("id", [8, 7], True),
        ("input", ["why", "who"], True),
        ("question", ["who", "why"], False),
        ("question", ["ask: who", "ask: why"], False),
        ("id", [0, 1], False),
    ],
)
def test_predictions_in_another_order_are_refused(columns, values, is_refused):
    rows = [
        {"id": 7, "question": "who", "answer": "a"},
        {"id": 8, "question": "why", "answer": "b"},
    ]
    given = write("p.jsonl", ({columns: value, "prediction": "a"} for value in values))
    flags = ["eval", f"--eval_file={write('gold.jsonl', rows)}", f"--predictions_file={given}"]
    if is_refused:
        assert "in the same order" in refuse(*flags)
    else:
        assert "exact_match  50" in succeed(*flags)


def test_numbered_classes_are_not_measured_against_their_words():
    file = gold(zip("abcd", "0110", strict=True))
    given = write("p.jsonl", ({"prediction": text} for text in ("no", "yes", "yes", "no")))
    flags = ["eval", f"--eval_file={file}", f"--predictions_file={given}"]
    assert "--labels" in refuse(*flags)
    assert "exact_match  100" in succeed(*flags, "--labels=0=no,1=yes")


def test_predictions_lose_only_by_what_they_can_write():
    targets = ["wait\u2026 for  it", "two\nlines"]
    found = of_texts(targets, ["wait... for it", "two lines"])
    assert found["exact_match"] == 100 and found["signatures"]["bleu"].endswith("refs:normalized")
    assert of_texts(targets, ["wait\u2026 for it", "two\n  lines"])["exact_match"] == 0


def test_a_model_loses_nothing_by_its_vocabularys_spelling_nor_by_rows(folder):
    model = [*TOY, f"--model_dir={copy_of('t5_1_0', folder)}", "--cpu_devices=1"]
    texts, greedy = (lines(REFERENCE / n) for n in ("hard_inputs.txt", "t5_1_0/hard_greedy.txt"))
    pairs = list(dict(zip(texts, greedy, strict=True)).items())
    wide = {code: code + 0xFEE0 for code in range(ord("a"), ord("z") + 1)}
    spelled = [(text, target.translate(wide).replace(" ", " \n ")) for text, target in pairs]
    rows = [*((text, f"not {text}") for text, _ in pairs), *spelled]
    found = evaluated(gold(rows), *model, "--save_predictions=saved.jsonl", support.ORIGINALS_LIMIT)
    assert (found["examples"], found["exact_match"], found["rouge1"]) == (len(pairs), 100, 100)
    again = evaluated("gold.jsonl", "--predictions_file=saved.jsonl")
    assert len(lines("saved.jsonl")) == len(rows) and again | {"loss": found["loss"]} == {
        name: value for name, value in found.items() if name != "step"
    }


def test_what_a_vocabulary_lacks_stays_in_the_reference():
    from meshrun.data.tokenizers.vocabulary import Bytes, SentencePieces
    from meshrun.inference.metrics.spelling import of_vocabulary

    respell = of_vocabulary(SentencePieces((REFERENCE / "spiece.model").read_bytes(), 0))
    assert respell("\uff4f\uff4e\uff45  two 猫 one\ntwo") == "one two 猫 one two"
    assert respell("one </s> two") == "one </s> two"
    assert of_vocabulary(Bytes())("one\n  \uff4f") == "one\n  \uff4f"


@pytest.mark.parametrize("has_changed", [True, False])
def test_a_resume_compares_only_scores_of_one_definition(has_changed, folder):
    pairs = [("spell: 1", "one"), ("spell: 1" if has_changed else "spell: 2", "two")]
    pairs.append(("spell: 3", "three"))
    flags = [*tiny(folder / "m"), f"--eval_file={gold(pairs)}", "--eval_metric=exact_match"]
    succeed(*flags, "--steps=1")
    (record,) = validations(folder / "m")
    # As a release that took each row for an example wrote it.
    record["data"] = hashlib.sha256(repr(pairs).encode()).hexdigest()[:16]
    write("m/validation.jsonl", [record | {"metrics": {"exact_match": 99}}])
    out = succeed(*flags, "--steps=2")
    assert ("earlier results do not count" in out) == has_changed
    assert ("The best exact_match was 99" in out) != has_changed


@pytest.mark.parametrize("source", ["--eval_file=gold.jsonl", "--hold_out=0.5"])
def test_validation_takes_every_row_of_an_example(source, folder):
    file = gold((f"spell: {n % 20}", f"target {n}") for n in range(60))
    out = succeed(*tiny(folder / "m", file), source, "--eval_examples=2", "--steps=1", "--verbose")
    assert "2 examples in 6 rows" in out
