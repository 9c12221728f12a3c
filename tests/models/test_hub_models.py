"""Folders that Transformers 4 and 5 saved. tools/peers/hub_folders.py remakes them."""

import json
import os
import pickle
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import support
from hub_folders import HUB, cases, copy, edit, in_peers, opened, scores, vocabulary
from support import PAIRS, ROOT, VOCABULARY, succeed, thorough

from meshrun.data.tokenizers.vocabulary import EOS, SentencePieces
from meshrun.errors import UsageError
from meshrun.io import storage
from meshrun.models import hub, vocabulary_files
from meshrun.models.huggingface import EMBEDDING, LOGITS

FOLDERS = sorted(path.name for path in HUB.iterdir())
# One of each way to find the weights or the arithmetic. The rest repeat these.
USUAL = {"5_t5_1_0", "5_mt5", "5_from_a_config", "4_bin_legacy", "4_bin_sharded", "5_added_tokens"}


@pytest.mark.parametrize("name", FOLDERS)
def test_token_ids_are_transformers(name, tmp_path):
    words = vocabulary(HUB / name)
    vocabulary_files.save((words.spec, words.spec), str(tmp_path))
    assert vocabulary(tmp_path).spec == words.spec
    for case in cases(name):
        assert [[*ids, EOS] for ids in words.encode(case["texts"])] == case["ids"]


@pytest.mark.parametrize("name", [n if n in USUAL else thorough(n) for n in FOLDERS])
def test_scores_are_transformers(name, tmp_path):
    found = scores(f"--pretrained={HUB / name}", [case["texts"] for case in cases(name)], tmp_path)
    np.testing.assert_allclose(found, [case["score"] for case in cases(name)], atol=1e-3)


@pytest.mark.parametrize(
    "name", ["4_added_tokens", "5_added_tokens", "4_bin_slow_tokenizer", "5_byt5"]
)
def test_added_tokens_are_decoded(name):
    words = vocabulary(HUB / name)
    (ids,) = words.encode(["one{two}<sep>"])
    assert words.decode(ids).replace(" ", "") == "one{two}<sep>"


def test_the_usual_tokenizer_json_serves_tasks_as_its_spiece_model_would():
    rebuilt, original = vocabulary(HUB / "5_t5_1_0"), vocabulary(HUB / "4_t5_1_0")
    assert isinstance(rebuilt, SentencePieces)
    assert (rebuilt.pieces, rebuilt.sentinels) == (original.pieces, original.sentinels)
    assert original.model_file == (HUB / "4_t5_1_0" / "spiece.model").read_bytes()


@pytest.mark.parametrize("name", ["4_mt5", "5_mt5", "5_added_tokens", "5_byt5"])
def test_span_corruption_finds_the_sentinels_wherever_they_are(name):
    from meshrun.data.objectives.span_corruption import SPAN_CORRUPTION
    from meshrun.settings.sections import Settings

    words = vocabulary(HUB / name)
    corrupt = SPAN_CORRUPTION.transform(
        {"inputs": 32, "targets": 32}, words, Settings.of(noise_density=0.2)
    )
    made = corrupt([np.full(32, 5)], np.random.default_rng(0))
    used = [int(token) for token in dict.fromkeys(made.tokens) if token != 5]
    assert words.decode(used[:2]).replace(" ", "") == "<extra_id_0><extra_id_1>"


def test_a_typed_special_token_is_one_id_in_a_file_and_not_in_a_task():
    from meshrun.graph.tasks.seqio_vocabulary import to_seqio

    words = vocabulary_files.sentencepiece(str(VOCABULARY), 100)
    first, second, unknown = words.size - 1, words.size - 2, words.unk_id
    (red,), (space, _) = words.encode(["red", "("])
    typed = ["(<extra_id_0>)", "red<extra_id_1>", "red</s> red"]
    right = [[space, unknown, first, space, unknown], [red, second], [red, EOS, red]]
    assert words.encode(typed) == right
    assert not {first, second, EOS} & {n for text in typed for n in to_seqio(words).encode(text)}


@pytest.mark.parametrize("name", ["5_t5_1_0", "5_added_tokens", "5_byt5"])
def test_a_typed_pad_never_becomes_padding(name):
    assert 0 not in vocabulary(HUB / name).encode(["one <pad> two"])[0]


@pytest.mark.parametrize("model_dir", ["out", "gs://bucket/out"])
def test_a_model_without_a_tokenizer_is_given_no_other(model_dir, tmp_path, monkeypatch):
    import contextlib

    from meshrun.config.resolve import resolve
    from meshrun.graph.tasks import seqio_vocabulary
    from meshrun.prepare.configure import configure
    from meshrun.prepare.vocabulary_choice import choose_vocabularies

    # Nothing may reach a bucket, even if the guard fails.
    empty = fsspec.filesystem("memory")
    monkeypatch.setattr("meshrun.io.buckets.require", lambda *_: None)
    monkeypatch.setattr(
        storage,
        "_file_system",
        lambda p: fsspec.filesystem("file") if storage.is_local(p) else empty,
    )
    monkeypatch.setattr(seqio_vocabulary, "from_mesh_tf", lambda _: pytest.fail("a fallback"))
    folder = copy("5_t5_1_0", tmp_path)
    (folder / "tokenizer.json").unlink()
    flags = [f"--pretrained={folder}", f"--model_dir={model_dir}", f"--train_file={PAIRS}"]
    request = resolve(support.request_of("train", *flags))
    with contextlib.ExitStack() as scope, pytest.raises(UsageError, match=r"no tokenizer\.json"):
        config = configure(request, scope)
        choose_vocabularies(config, None, config.pretrained)


def test_a_tokenizer_with_another_eos_than_its_model_is_refused(tmp_path):
    folder = copy("5_own_tokenizer", tmp_path)
    edit(folder / "tokenizer_config.json", eos_token="<unk>")
    with pytest.raises(UsageError, match="EOS id 2"):
        vocabulary(folder)


def test_a_tokenizer_that_starts_a_text_with_eos_is_refused(tmp_path):
    path = copy("5_own_tokenizer", tmp_path) / "tokenizer.json"
    steps = json.loads(path.read_text())["post_processor"]
    edit(path, post_processor=steps | {"single": [steps["single"][-1], *steps["single"]]})
    with pytest.raises(UsageError, match=r"puts the ids \[1, 1\]"):
        vocabulary(path.parent).encode(["red"])


def test_a_damaged_tokenizer_is_named(tmp_path):
    edit(copy("5_t5_1_0", tmp_path) / "tokenizer.json", model={})
    with pytest.raises(UsageError, match="Cannot read the tokenizer of"):
        vocabulary(tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "longt5"}, "is LongT5"),
        ({"model_type": "t5gemma"}, "is T5Gemma"),
        ({"model_type": "switch_transformers"}, "is a Switch Transformer"),
        ({"model_type": "bart"}, "model_type 'bart'"),
        ({"architectures": ["MT5ForSequenceClassification"]}, "is a classifier"),
        ({"quantization_config": {"load_in_8bit": True}}, "is quantized"),
        ({"dense_act_fn": "gelu"}, "feed_forward_proj 'gelu'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, named, tmp_path):
    with pytest.raises(UsageError, match=named):
        opened(copy("5_t5_1_0", tmp_path, **config))


def test_an_encoder_with_an_embedding_of_its_own_is_refused(tmp_path):
    path = copy("5_t5_1_0", tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"] + 1
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(UsageError, match=r"different weights for encoder\.embed_tokens"):
        opened(path.parent).read(EMBEDDING)


def test_an_absent_head_is_not_made_up(tmp_path):
    assert LOGITS not in opened(copy("5_from_a_config", tmp_path, tie_word_embeddings=False)).shapes


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("name", ["5_t5_1_1_sharded", "4_bin_sharded"])
def test_an_absent_shard_is_named(name, has_index, tmp_path):
    folder = copy(name, tmp_path)
    next(folder.glob("*00002-of*")).unlink()
    if not has_index:
        next(folder.glob("*.index.json")).unlink()
    with pytest.raises(UsageError, match=r"lacks the shards \w+-00002-of"):
        opened(folder).read(EMBEDDING)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_runs_no_code(is_zip, tmp_path):
    path, trace = copy("4_bin_legacy", tmp_path) / "pytorch_model.bin", tmp_path / "ran"
    content = pickle.dumps({"shared.weight": MakesAFolder(trace)}, protocol=2)
    path.write_bytes(content)
    if is_zip:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", content)
    with pytest.raises(UsageError, match=r"asks for \w+\.mkdir"):
        opened(path.parent).read(EMBEDDING)
    assert not trace.exists()


@pytest.mark.parametrize("kept", [0, 100, -10])
@pytest.mark.parametrize("name", ["4_bin_legacy", "4_bin_slow_tokenizer"])
def test_a_pickle_that_was_cut_short_is_named(name, kept, tmp_path):
    path = copy(name, tmp_path) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"Cannot read the weights of model in pytorch_model\.bin"):
        opened(path.parent).read(EMBEDDING)


def export(name, tmp_path):
    succeed(
        "export", f"--pretrained={HUB / name}", "--format=huggingface", f"--export_dir={tmp_path}/x"
    )
    return tmp_path / "x"


@pytest.mark.parametrize("name", ["4_added_tokens", "5_byt5", "5_gated_silu", thorough("5_mt5")])
def test_an_export_keeps_the_tokenizer_and_says_how_to_generate(name, tmp_path):
    import transformers

    folder = export(name, tmp_path)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), vocabulary(folder)
    for case in cases(name):
        assert theirs(case["texts"]).input_ids == case["ids"]
        assert [[*ids, EOS] for ids in ours.encode(case["texts"])] == case["ids"]
    generation = transformers.GenerationConfig.from_pretrained(folder)
    assert (generation.decoder_start_token_id, generation.max_length) == (0, 513)
    card = (folder / "README.md").read_text()
    assert card.startswith("---\nlibrary_name: transformers") and str(HUB) not in card


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["5_t5_1_0", "5_mt5", "4_added_tokens", "4_byt5", "5_own_tokenizer", "5_gated_silu"]
)
def test_an_export_scores_alike_in_transformers_and_ctranslate2(name, tmp_path):
    found = in_peers(export(name, tmp_path), [case["texts"] for case in cases(name)])
    for result, case in zip(found, cases(name), strict=True):
        assert result["ids"] == case["ids"]
        assert result["transformers"] == pytest.approx(case["score"], abs=1e-3)
        assert result["ctranslate2"] == pytest.approx(case["score"], abs=1e-2)


@pytest.mark.hub
def test_t5s_own_tokenizer_gives_transformers_ids_from_either_file(tmp_path):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    theirs.save_pretrained(tmp_path)
    texts = ["(<extra_id_0>)", "tea<extra_id_1>", "a</s> b", *support.lines(ROOT / "README.md")]
    assert not (tmp_path / "spiece.model").exists()
    for folder in (hub.download("google-t5/t5-small", False), tmp_path):
        assert [[*ids, EOS] for ids in vocabulary(folder).encode(texts)] == theirs(texts).input_ids
