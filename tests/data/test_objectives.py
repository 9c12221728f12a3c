"""Prefix LM and UL2, and a vocabulary of one's own."""

import gzip
import itertools

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import PAIRS, VOCABULARY, refuse, succeed, tiny

from meshrun.data.examples import Examples
from meshrun.data.objectives.prefix_lm import PREFIX_LM
from meshrun.data.objectives.ul2 import UL2
from meshrun.data.tokenizers import learning
from meshrun.data.tokenizers.vocabulary import Bytes
from meshrun.errors import UsageError
from meshrun.libraries.compat import t5
from meshrun.models import vocabulary_files
from meshrun.settings import Settings

WORDS = Bytes(100)
ROW = {"inputs": 512, "targets": 512}
TAGS = WORDS.encode(["[NLU]", "[NLG]", "[S2S]"])


def pairs_of(examples):
    sides = np.split(examples.tokens, examples.starts.ravel()[1:])
    return [(a.tolist(), b.tolist()) for a, b in zip(sides[::2], sides[1::2], strict=True)]


def denoised(tokens, lengths=ROW, words=WORDS, **settings):
    transform = UL2.transform(lengths, words, Settings.of(**settings))
    return pairs_of(transform([tokens], np.random.default_rng(0)))


def text_of(count):
    return np.random.default_rng(1).integers(3, 259, count, np.int32)


def restored(inputs, targets):
    """Returns an example's text. A sentinel that came twice would lose a span."""
    spans, text = {}, []
    for token in targets:
        if token in WORDS.sentinels:
            span = spans[token] = []
        else:
            (span if spans else text).append(token)
    return [*itertools.chain(*(spans.get(token, [token]) for token in inputs[5:])), *text]


@pytest.mark.parametrize(
    ("span", "density"), [(3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5)]
)
def test_each_denoiser_has_its_rate_and_mean_span(span, density):
    tokens = text_of(300_000)
    pairs = denoised(tokens, regular_denoisers=f"{span}:{density}", mode_weights="1,0,0")
    is_sentinel = np.concatenate([targets for _, targets in pairs]) >= min(WORDS.sentinels)
    assert (~is_sentinel).sum() / len(tokens) == pytest.approx(density, rel=0.02)
    assert (~is_sentinel).sum() / is_sentinel.sum() == pytest.approx(span, rel=0.04)


def test_the_sequential_denoiser_hides_a_quarter_on_average():
    pairs = denoised(text_of(1_000_000), mode_weights="0,0,1")
    assert sum(len(targets) for _, targets in pairs) / 1e6 == pytest.approx(0.25, rel=0.03)


def test_the_papers_seven_denoisers_are_equally_likely():
    tags = [TAGS.index(inputs[:5]) for inputs, _ in denoised(text_of(1_500_000))]
    assert np.bincount(tags) / len(tags) == pytest.approx([2 / 7, 4 / 7, 1 / 7], abs=0.03)


@given(st.integers(9, 700), st.integers(4, 700), st.integers(1, 3000))
def test_examples_fit_their_rows_and_lose_no_text(inputs, targets, count):
    tokens = text_of(count)
    pairs = denoised(tokens, {"inputs": inputs, "targets": targets})
    assert all(len(a) < inputs and len(b) < targets for a, b in pairs)
    assert [token for pair in pairs for token in restored(*pair)] == tokens.tolist()


@pytest.mark.parametrize("length", [8, 64])
def test_prefix_lm_is_t5s(length):
    steps, documents = t5.data.preprocessors, [text_of(count) for count in (1, 2, 3, 50, 200)]
    transform = PREFIX_LM.transform({"inputs": length, "targets": length}, WORDS, Settings())
    ours = transform(documents, np.random.default_rng(0))
    room = length - 1
    chunks = [ids[at : at + room] for ids in documents for at in range(0, len(ids), room)]
    seeds = np.random.default_rng(0).integers(2**31, size=(len(chunks), 1, 2), dtype=np.int32)
    theirs = []
    for ids, seed in zip(chunks, seeds, strict=True):
        mask = steps.random_prefix_noise_mask(len(ids), 0.5, seed)
        both = (steps.drop_nonnoise_tokens, steps.drop_noise_tokens)
        theirs.append([side(ids, mask, None, seed).numpy() for side in both])
    np.testing.assert_equal(vars(ours), vars(Examples.of(theirs)))


@pytest.mark.parametrize("objective", [PREFIX_LM, UL2])
def test_both_sides_begin_with_the_models_start_token(objective):
    words = vocabulary_files.in_folder(str(support.DATA / "families/codet5"), None, None).targets
    documents = list(map(np.array, words.encode(support.lines(PAIRS)[:50])))
    transform = objective.transform({"inputs": 24, "targets": 8}, words, Settings())
    for inputs, targets in pairs_of(transform(documents, np.random.default_rng(0))):
        assert len(inputs) < 24 and len(targets) < 8
        assert [inputs[0], targets[0]] == words.bos_ids * 2
        assert words.bos_ids[0] not in inputs[1:] + targets[1:]


@pytest.mark.parametrize(
    ("lengths", "words", "named"),
    [
        ({"inputs": 7, "targets": 64}, WORDS, "no room for text"),
        (ROW, Bytes(0), "--extra_ids"),
        (ROW, vocabulary_files.sentencepiece(str(VOCABULARY), 100), "--mode_tags"),
    ],
)
def test_what_ul2_cannot_use_is_named(lengths, words, named):
    with pytest.raises(UsageError, match=named):
        denoised(text_of(9), lengths, words)


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--regular_denoisers={value}" for value in ("3", "0.15:3", "3:0.15,", "1:0.9", "3:nan")),
        *("--mode_weights=0,0,0", "--mode_weights=1,2", "--mode_weights=1,-1,1", "--mode_tags=a,b"),
    ],
)
def test_a_wrong_setting_is_named(flag, tmp_path):
    assert f"{flag[2:].partition('=')[0]} must be" in refuse(*tiny(tmp_path), flag)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("".join(" ".join(line.split()) + "\n" for line in support.lines(PAIRS)))
    return path


def learn(output, *arguments):
    succeed("vocabulary", *arguments, "--size=140", f"--output_file={output}")
    return vocabulary_files.sentencepiece(str(output), 0)


@pytest.mark.parametrize("objective", ["ul2", support.thorough("prefix_lm")])
def test_from_text_to_a_run_that_validates_and_resumes_exactly(objective, corpus, tmp_path):
    learn(tmp_path / "spiece.model", corpus)

    def train(folder, steps):
        flags = [f"--vocabulary={tmp_path / 'spiece.model'}", f"--objective={objective}"]
        flags += ["--mode_weights=1,1,2"] * (objective == "ul2")
        flags += [f"--steps={steps}", "--log_every=1", "--hold_out=0.02", "--eval_every=2"]
        succeed(*tiny(tmp_path / folder, corpus), *flags)
        return support.losses(tmp_path / folder), support.validations(tmp_path / folder)[-1]

    train("parts", 2)
    (losses, validation), (whole, last) = train("parts", 4), train("whole", 4)
    assert (
        list(losses) == list(whole) and len(whole) == 4 and validation["metrics"] == last["metrics"]
    )
    saved = (tmp_path / "whole" / "operative_config.gin").read_text()
    assert f"'{objective}'" in saved and ("'1,1,2'" in saved) == (objective == "ul2")


def test_a_vocabulary_has_t5s_ids_all_of_ascii_and_its_size(corpus, tmp_path):
    words = learn(tmp_path / "a.model", corpus)
    assert words.size == 140 and words.pieces[:3] == ["<pad>", "</s>", "<unk>"]
    assert words.decode(words.encode(["[S2S] {x} < ~Q"])[0]) == "[S2S] {x} < ~Q"
    assert words.unk_id in words.encode(["한"])[0]
    packed = tmp_path / "corpus.txt.gz"
    packed.write_bytes(gzip.compress(corpus.read_text().replace("\n", "\r\n").encode("utf-8-sig")))
    assert learn(tmp_path / "b.model", packed).pieces == words.pieces
    assert "overwrite" in refuse("vocabulary", corpus, f"--output_file={tmp_path / 'a.model'}")


def test_one_long_line_is_learned_from_and_bytes_spell_the_rest(corpus, tmp_path):
    (tmp_path / "line.txt").write_text(corpus.read_text().replace("\n", " "))
    output = f"--output_file={tmp_path / 'a.model'}"
    succeed("vocabulary", tmp_path / "line.txt", "--size=400", "--byte_fallback", output)
    words = vocabulary_files.sentencepiece(str(tmp_path / "a.model"), 0)
    assert words.decode(words.encode(["한"])[0]) == "한"
    assert sum(map(len, words.encode(support.lines(corpus)))) < len(corpus.read_text()) / 2


@given(st.lists(st.text("ab \n", max_size=900), max_size=5))
def test_stretches_are_short_and_lose_no_character(texts):
    stretches = learning.sample(texts, 10_000, 0)
    assert all(len(one) <= 200 for one in stretches)
    assert sorted("".join("".join(stretches).split())) == sorted("".join("".join(texts).split()))


def test_decomposed_accents_give_the_same_sample():
    assert learning.sample(["cafe\u0301 " * 99], 9, 0) == learning.sample(["caf\xe9 " * 99], 9, 0)


def test_a_sample_comes_from_all_over_the_text():
    numbers = list(map(int, learning.sample(map(str, range(10_000)), 500, 0)))
    assert len(numbers) == 500 and np.mean(numbers) == pytest.approx(5000, rel=0.1)


@pytest.mark.parametrize(
    ("text", "size", "named"),
    [
        ("red lamp", 9000, "only enough for"),
        ("red lamp", 20, "Raise --size"),
        (" \n", 99, "no text"),
    ],
)
def test_a_size_that_the_text_cannot_have_is_named(text, size, named, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    flags = [f"--size={size}", f"--output_file={tmp_path / 'a.model'}"]
    assert named in refuse("vocabulary", tmp_path / "a.txt", *flags)
    assert not (tmp_path / "a.model").exists()
