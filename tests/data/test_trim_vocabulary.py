"""--trim_vocabulary."""

import json
import shutil

import family_models
import numpy as np
import pytest
import support
from family_models import FOLDER, PAIRS, WRITERS, expected, own_ids, vocabulary
from hub_folders import HUB, opened
from support import refuse, succeed, thorough

import meshrun
from meshrun.data.tokenizers import Vocabularies, trimming
from meshrun.models.huggingface import EMBEDDING, LOGITS
from meshrun.models.huggingface_tokenizer import token_names
from meshrun.prepare.trim_vocabulary import rows_in

TEXTS = [text for pair in PAIRS for text in pair]


def pieces(words, texts):
    names = token_names(words.spec, words.size)
    return [[names[token] for token in ids] for ids in own_ids(words, texts)]


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"input": a, "target": b}) + "\n" for a, b in pairs))
    return path


@pytest.mark.parametrize("name", [*WRITERS, "spiece.model"])
def test_the_texts_split_as_before_and_other_letters_stay_known(name, tmp_path):
    folder = FOLDER / name
    if name == "spiece.model":
        folder = shutil.copytree(FOLDER / "madlad", tmp_path / "model")
        (folder / "tokenizer.json").unlink()
    whole = vocabulary(folder)
    draw, others = np.random.default_rng(0), ["zuvibo kapa!", "Fig 9"]
    for count in (1, 4, len(TEXTS)):
        texts = draw.choice(TEXTS, count).tolist()
        kept = trimming.trimmed(whole, {token for ids in whole.encode(texts) for token in ids})
        assert pieces(kept, texts) == pieces(whole, texts)
        assert kept.size < whole.size or count > 4
        assert kept.size % trimming.MULTIPLE == 0 or kept.size == whole.size
        assert list(map(kept.decode, kept.encode(others))) == list(
            map(whole.decode, whole.encode(others))
        )
        rows = rows_in(*map(Vocabularies.shared, (whole, kept)))
        assert [whole.pieces[row] for row in rows[: len(kept.pieces)]] == kept.pieces and len(
            rows
        ) == kept.size
        assert len(kept.sentinels) == len(whole.sentinels)


def test_an_export_keeps_each_tokens_rows_and_is_an_ordinary_model(tmp_path):
    import transformers

    source, folder = FOLDER / "madlad", tmp_path / "x"
    written = zip(TEXTS[::2], expected("madlad")["greedy"], strict=True)
    file = write_pairs(tmp_path / "pairs.jsonl", [*PAIRS, *written])
    flags = ["--format=huggingface", f"--export_dir={folder}", f"--trim_vocabulary={file}"]
    assert "from 500 tokens to 128" in succeed("export", f"--pretrained={source}", *flags)
    before, after = vocabulary(source), vocabulary(folder)
    old, new = (np.concatenate(words.encode(TEXTS)) for words in (before, after))
    assert np.array_equal(opened(source).read(EMBEDDING)[old], opened(folder).read(EMBEDDING)[new])
    assert np.array_equal(opened(source).read(LOGITS)[:, old], opened(folder).read(LOGITS)[:, new])
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs(TEXTS).input_ids == own_ids(after, TEXTS)
    assert len(theirs) == opened(folder).config["vocab_size"] == 128
    model = meshrun.load(folder, cpu_devices=1, max_decode_length=24)
    assert model.predict(TEXTS[:16:2]) == expected("madlad")["greedy"][:8]


@pytest.mark.parametrize("form", map(thorough, ["bundle", "ctranslate2"]))
def test_other_formats_pass_their_comparison(form, tmp_path):
    flags = [f"--format={form}", f"--export_dir={tmp_path}/x", f"--trim_vocabulary={support.PAIRS}"]
    assert "the source's" in succeed("export", f"--pretrained={FOLDER / 'madlad'}", *flags)
    if form == "bundle":
        model = meshrun.load(tmp_path / "x", cpu_devices=1, max_decode_length=24)
        assert model.predict(TEXTS[:16:2]) == expected("madlad")["greedy"][:8]


def test_a_run_trims_to_its_own_files_adds_what_they_lack_and_resumes(tmp_path):
    def train(steps, *flags):
        command = family_models.training(FOLDER / "madlad", tmp_path / "run", steps=steps)
        return [*(one for one in command if one != "--keep_vocabulary"), *flags]

    said = succeed(*train(2, "--trim_vocabulary"))
    assert "from 500 tokens to 128" in said and "Adding to the vocabulary" in said
    words = vocabulary(tmp_path / "run")
    assert words.size == 129 and words.decode(words.encode(["red 中"])[0]) == "red 中"
    table = support.weights(tmp_path / "run" / "model.ckpt-2")[EMBEDDING]
    old = vocabulary(FOLDER / "madlad").encode(["red lamp"])[0]
    began = opened(FOLDER / "madlad").read(EMBEDDING)[old]
    np.testing.assert_allclose(table[words.encode(["red lamp"])[0]], began, atol=0.01)
    assert "resuming" in succeed(*train(3, "--trim_vocabulary"))
    assert vocabulary(tmp_path / "run").spec == words.spec


def test_a_run_that_began_whole_is_not_said_to_be_trimmed(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    few = write_pairs(tmp_path / "few.jsonl", [("a", "a")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trimming, "MULTIPLE", 8)  # This vocabulary is tiny already.
        said = refuse(*support.tiny(folder, few), "--steps=5", "--trim_vocabulary")
    assert "was not trimmed to these files" in said


@pytest.mark.parametrize(
    ("model", "flags", "named"),
    [
        (HUB / "5_byt5", [f"--trim_vocabulary={support.PAIRS}"], "of another kind, such as bytes"),
        (FOLDER / "umt5", ["--trim_vocabulary"], "has no files to go by"),
        (FOLDER / "umt5", ["--trim_vocabulary=absent.tsv"], "absent.tsv"),
        (
            FOLDER / "umt5",
            ["--trim_vocabulary", "--format=peft"],
            "need their base as it is stored",
        ),
    ],
)
def test_what_cannot_be_trimmed_is_refused(model, flags, named, tmp_path):
    command = ["export", f"--pretrained={model}", "--format=huggingface", *flags]
    assert named in refuse(*command, f"--export_dir={tmp_path / 'x'}")
