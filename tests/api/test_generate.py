"""`Model.generate`, and steering: a forced prefix, banned words, and choosing by agreement."""

import itertools
import json
import re

import jax
import numpy as np
import pytest
import sacrebleu
import support
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, TOY, lines, refuse, succeed

import meshrun
from meshrun.data.tokenizers import Bytes, token_texts
from meshrun.data.tokenizers.vocabulary import SentencePieces
from meshrun.errors import UsageError
from meshrun.inference import agreement, progress
from meshrun.inference.decoding import bans

FOLDER = REFERENCE / "t5_1_0"
HARD = lines(REFERENCE / "hard_inputs.txt")
LIMITS = {"input_sequence_length": 32, "max_decode_length": 32}
PREDICT = ["predict", *TOY, f"--pretrained={FOLDER}", "--cpu_devices=1"]
PREDICT += [f"--{name}={value}" for name, value in LIMITS.items()]
pytestmark = pytest.mark.filterwarnings("ignore:.*reached the limit")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = support.copy_of("t5_1_0", tmp_path_factory.mktemp("generate"))
    return meshrun.load(folder, module_import="toy_task", cpu_devices=1, **LIMITS)


def from_command(folder, *flags):
    files = [f"--input_file={REFERENCE / 'hard_inputs.txt'}", f"--output_file={folder}/out"]
    succeed(*PREDICT, *files, *flags)
    return lines(folder / "out")


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_best": 3, "beam_size": 4}, {"num_samples": 3, "temperature": 3, "seed": 1}],
)
def test_results_have_what_the_command_writes_and_their_scores(model, settings, tmp_path):
    results = model.generate(HARD, **settings)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    rows = list(map(json.loads, from_command(tmp_path, "--log_probs", *flags)))
    ours = [one for result in results for one in result.candidates]
    theirs = [one for row in rows for one in row.get("candidates", [row])]
    assert [one.text for one in ours] == [one["prediction"] for one in theirs]
    assert len(ours) == len(HARD) * (3 if settings else 1)
    inputs = [text for text, result in zip(HARD, results, strict=True) for _ in result.candidates]
    scores = model.score(inputs, [one.text for one in ours])
    for found in ([one.log_prob for one in ours], [one["log_prob"] for one in theirs]):
        assert found == pytest.approx(scores, abs=1e-3)
    for result in results:
        assert (result.text, result.log_prob) == (
            result.candidates[0].text,
            sum(result.token_log_probs),
        )
        assert len(result.tokens) == len(result.token_log_probs) and result.tokens[-1] == "</s>"


def test_each_tokens_log_probability_is_the_scoring_programs(model):
    (result,) = model.generate(["spell: 1 2 3"], beam_size=4, forced_prefix="one red")
    (scores,) = model._model.token_scores(
        model._model.scored_examples([("spell: 1 2 3", result.text)])
    )
    assert result.token_log_probs == pytest.approx(scores, abs=1e-4) and min(scores) < -3
    assert "".join(result.tokens) == f" {result.text}</s>" and result.text.startswith("one red")


def test_a_stream_reads_an_endless_input_as_it_goes(model):
    numbers = itertools.count()
    results = model.generate((f"spell: {n % 3 + 1}" for n in numbers), stream=True)
    assert next(numbers) == 0  # Nothing is read yet.
    assert [next(results).text for _ in range(3)] == ["two", "three", "one"]
    assert model.predict(["spell: 4"]) == ["four"] and next(results).text == "two"
    assert next(numbers) <= 33


def test_long_work_shows_progress(model, monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    model.generate(HARD)
    assert re.fullmatch(rf"\d+ of {len(HARD)} predictions, \S+ a second\n", capfd.readouterr().err)
    model.generate(HARD, progress=False)
    assert capfd.readouterr() == ("", "")


def test_a_prediction_goes_on_from_its_forced_prefix(model, tmp_path):
    inputs = ["spell: 1 2 3", "spell: 4 5", "spell: 6"]
    assert model.predict(inputs, forced_prefix=["one two", "", "six"]) == model.predict(inputs)
    found = model.predict(HARD, forced_prefix="red blue")
    assert all(text.startswith("red blue") for text in found) and len(set(found)) > 5
    assert from_command(tmp_path, "--forced_prefix=red blue") == found


@pytest.mark.parametrize("settings", [{}, {"beam_size": 4}, {"temperature": 3, "seed": 0}])
def test_banned_words_are_never_written(model, settings):
    pattern = re.compile(r"\b(two|three four)\b")
    free = model.predict(HARD, **settings)
    found = model.predict(HARD, banned_words=["two", "three four"], **settings)
    assert any(map(pattern.search, free)) and not any(map(pattern.search, found))
    if not settings:
        assert all(a == b for a, b in zip(free, found, strict=True) if not pattern.search(a))


def test_a_users_words_stay_text_in_a_config(tmp_path):
    found = from_command(tmp_path, "--banned_words=two", "--banned_words=it's %d\n@x()")
    assert "two" not in " ".join(found).split()


VOCABULARIES = [SentencePieces(support.VOCABULARY.read_bytes(), 0), Bytes()]
is_banned = jax.jit(lambda rules, ids, last: bans.banned_tokens(rules, ids[None], last[None]))


@given(st.data(), st.sampled_from(VOCABULARIES))
def test_a_token_is_banned_just_if_it_would_complete_a_word(data, vocabulary):
    """However the word is split: the tokens are drawn from all that have only its letters."""
    words, spell = ("one", "e t", "t"), token_texts.spelling_of(vocabulary)
    texts = {token: spell(token) for token in range(3, vocabulary.size)}
    usable = [token for token, text in texts.items() if text and set(text) <= set("onet :")]
    ids = [0, *data.draw(st.lists(st.sampled_from(usable), max_size=30))]
    before = "".join(texts[token] for token in ids[1:])
    padded, last = np.pad(ids, (0, 32 - len(ids))), np.int32(len(ids) - 1)
    banned = set(np.ravel(is_banned(bans.of_words(words, vocabulary), padded, last)))
    for token in usable:
        matches = re.finditer(rf"\b(?=({'|'.join(words)})\b)", before + texts[token])
        assert (token in banned) == any(match.end(1) > len(before) for match in matches)


@given(st.lists(st.text("ab c\u00e9", max_size=12), min_size=1, max_size=5))
def test_chrf_is_sacrebleus(texts):
    theirs = [[sacrebleu.sentence_chrf(a, [b]).score for b in texts] for a in texts]
    np.testing.assert_allclose(agreement.chrf_of_pairs(texts), theirs, atol=1e-6)


def test_the_sample_that_agrees_most_is_chosen(model, tmp_path):
    settings = {"num_samples": 5, "temperature": 3, "seed": 1}
    drawn = [[one.text for one in r.candidates] for r in model.generate(HARD, **settings)]
    chosen = model.predict(HARD, mbr=True, **settings)
    for samples, text in zip(drawn, chosen, strict=True):
        totals = {a: sum(sacrebleu.sentence_chrf(a, [b]).score for b in samples) for a in samples}
        assert totals[text] == pytest.approx(max(totals.values()))
    assert chosen != [samples[0] for samples in drawn]
    assert from_command(tmp_path, "--mbr", *(f"--{k}={v}" for k, v in settings.items())) == chosen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mbr": True}, "chooses among candidates"),
        ({"num_samples": 2}, "Set --temperature"),
        ({"n_best": 3, "beam_size": 2}, "needs as many beams"),
        ({"forced_prefix": "one " * 32}, "has 32 tokens, and a prediction has at most 32"),
        ({"forced_prefix": "\u4f60"}, "the vocabulary lacks"),
        ({"forced_prefix": "one</s>"}, "has an EOS"),
        ({"forced_prefix": ["one", "two"]}, "as many as there are inputs"),
        ({"forced_prefix": iter([])}, "as many as there are inputs"),
        ({"banned_words": [" "]}, "1 to 100 characters"),
        ({"banned_words": [3]}, "not text"),
        ({"bad_words_ids": [[3]]}, "as banned_words"),
    ],
)
def test_a_setting_that_cannot_work(model, settings, message):
    with pytest.raises(UsageError, match=message):
        model.generate(["spell: 1"], **settings)


def test_what_only_the_other_way_in_has_is_named(model, tmp_path):
    with pytest.raises(UsageError, match="call generate"):
        model.predict(HARD, n_best=2)
    export = ["export", *TOY, f"--pretrained={FOLDER}", f"--export_dir={tmp_path}/new"]
    assert "cannot hold --banned_words" in refuse(
        *export, "--format=huggingface", "--banned_words=a"
    )
