"""--add_tokens, from the vocabulary to an export."""

import json

import numpy as np
import pytest
import support
from hub_folders import HUB, in_peers, opened, scores, vocabulary
from support import VOCABULARY, refuse, succeed

from meshrun.checkpoints import restore
from meshrun.data.tokenizers import added_tokens
from meshrun.data.tokenizers.vocabulary import EOS, Bytes
from meshrun.errors import UsageError
from meshrun.job.spec import Variable
from meshrun.models.huggingface import EMBEDDING, LOGITS

TYPED = ["<", "{", "}", r"\n", "  ", "\\"]
CODE = ["one < two", "one<two {six}", "red {\n    lamp\\one\n}"]
# More than the spare rows of any table here.
MANY = [f"--add_tokens=[{number}]" for number in range(64)]


@pytest.mark.parametrize("name", ["4_t5_1_0", "5_mt5", "5_byt5"])
def test_text_comes_back_as_it_was_and_other_text_keeps_its_ids(name):
    before = vocabulary(HUB / name)
    after = added_tokens.with_tokens(before, added_tokens.parse(TYPED))
    assert list(map(after.decode, after.encode(CODE))) == CODE
    plain = ["spell: 6 0", "red <extra_id_1> lamp"]
    assert after.encode(plain) == before.encode(plain)
    assert after.sentinels == before.sentinels and after.identity != before.identity
    assert added_tokens.with_tokens(after, added_tokens.parse(TYPED)) is after


@pytest.mark.parametrize("name", ["4_added_tokens", "5_own_tokenizer"])
def test_tokens_come_after_those_that_transformers_added(name):
    before = vocabulary(HUB / name)
    after = added_tokens.with_tokens(before, ["^", "\n"])
    assert after.pieces == [*before.pieces, "^", "\n"]
    assert {before.size, before.size + 1} < set(after.encode(["one^two\nsix"])[0])
    assert after.encode(["one{two}<sep>"]) == before.encode(["one{two}<sep>"])


def test_escapes():
    assert added_tokens.parse([r"\t", r"\\n", r"\x", "\t"]) == ["\t", "\\n", "\\x"]
    with pytest.raises(UsageError, match="a single space"):
        added_tokens.parse([" "])


def test_a_sentencepiece_model_of_another_kind_is_refused():
    from sentencepiece import sentencepiece_model_pb2

    from meshrun.data.tokenizers.vocabulary import SentencePieces

    model = sentencepiece_model_pb2.ModelProto.FromString(VOCABULARY.read_bytes())
    model.trainer_spec.model_type = model.trainer_spec.BPE
    with pytest.raises(UsageError, match="unigram"):
        added_tokens.with_tokens(SentencePieces(model.SerializeToString(), 0), ["<"])


def test_tensorflow_gets_the_same_ids_or_a_refusal():
    from meshrun.graph.tasks.seqio_vocabulary import to_seqio

    before = vocabulary(HUB / "4_t5_1_0")
    pieces = added_tokens.with_tokens(before, ["<", "{", "}"])
    texts = [*CODE[:2], "red <extra_id_1> lamp"]
    assert [list(to_seqio(pieces).encode(text)) for text in texts] == pieces.encode(texts)
    for words in (before, Bytes()):
        with pytest.raises(UsageError, match="TensorFlow cannot apply"):
            to_seqio(added_tokens.with_tokens(words, ["\n\n"]))


def test_a_table_grows_only_when_asked_and_by_its_mean():
    stored = opened(HUB / "5_mt5")
    dims = (("vocab", 256), ("d_model", 8))
    variables = {
        EMBEDDING: Variable(dims, "float32", "float32"),
        LOGITS: Variable(dims[::-1], "float32", "float32"),
    }
    sources = restore.from_one(stored, variables)
    with pytest.raises(UsageError, match="another size"):
        sources.check(variables, variables, "")
    sources.grow_tables(variables, variables)
    sources.check(variables, variables, "")
    for name, value in sources.values(variables):
        old, new = (one if name == EMBEDDING else one.T for one in (stored.read(name), value))
        np.testing.assert_array_equal(new[:128], old)
        np.testing.assert_allclose(new[128:], np.tile(old.mean(0), (128, 1)), atol=1e-6)


def train(folder, file, *more):
    """From a table of an odd size, as Transformers leaves it after resizing."""
    return [
        *("train", f"--pretrained={HUB / '5_added_tokens'}", f"--model_dir={folder}"),
        *(f"--train_file={file}", "--cpu_devices=1", "--learning_rate=0.1", "--log_every=1"),
        *more,
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    file = folder / "code.jsonl"
    file.write_text(json.dumps({"input": "red", "target": "one^two\nsix[63]"}) + "\n")
    tokens = ["--add_tokens=^", r"--add_tokens=\n", "--add_tokens=<", *MANY]
    out = succeed(*train(folder / "model", file, *tokens, "--steps=80", "--verbose"))
    assert "already has '<'" in out and "Grown for the added tokens" in out
    assert "no effect" not in out
    return folder / "model", file, tokens


def test_a_model_learns_to_write_them(trained, tmp_path):
    folder, file, _ = trained
    assert support.weights(folder / "model.ckpt-80")[EMBEDDING].shape == (256, 8)
    files = [f"--input_file={file}", f"--output_file={tmp_path}/out.jsonl"]
    succeed("predict", f"--model_dir={folder}", "--cpu_devices=1", *files)
    assert json.loads((tmp_path / "out.jsonl").read_text())["prediction"] == "one^two\nsix[63]"


def test_a_resume_is_exact_without_the_flag_and_takes_no_new_token(trained, tmp_path):
    folder, file, tokens = trained
    succeed(*train(tmp_path, file, *tokens, "--steps=2"))
    assert "began without '~'" in refuse(*train(tmp_path, file, "--add_tokens=~", "--steps=80"))
    succeed(*train(tmp_path, file, f"--vocabulary={HUB / '5_added_tokens'}", "--steps=80"))
    support.assert_same_weights(folder / "model.ckpt-80", tmp_path / "model.ckpt-80")


def test_an_export_has_them(trained, tmp_path):
    import transformers

    succeed(
        "export", f"--model_dir={trained[0]}", "--format=huggingface", f"--export_dir={tmp_path}"
    )
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "one^two\nsix[63]"
    ids = theirs(text).input_ids
    assert ids == [*vocabulary(trained[0]).encode([text])[0], EOS]
    assert theirs.decode(ids, skip_special_tokens=True) == text
    assert vocabulary(tmp_path).spec == vocabulary(trained[0]).spec


@pytest.mark.thorough
def test_an_export_writes_them_in_transformers_and_ctranslate2(trained, tmp_path):
    model, pairs = f"--model_dir={trained[0]}", [("red", "one^two\nsix[63]"), ("^", "two\nred")]
    succeed("export", model, "--format=huggingface", f"--export_dir={tmp_path}/x")
    found = in_peers(tmp_path / "x", pairs)
    assert found[0]["generated"] == pairs[0][1]
    for peer in ("transformers", "ctranslate2"):
        np.testing.assert_allclose(
            [f[peer] for f in found], scores(model, pairs, tmp_path), atol=1e-3
        )


@pytest.mark.thorough
def test_an_orbax_checkpoint_grows_on_a_mesh_from_a_prepared_job(trained, tmp_path):
    first, file = tmp_path / "first", trained[1]
    succeed(*train(first, file, "--steps=1", "--checkpoint_format=orbax"))
    flags = [f"--pretrained={first}", f"--train_file={file}", "--steps=1", *MANY, "--add_tokens=^"]
    mesh = ["--cpu_devices=4", *support.mesh("batch:2,model:2", 4)]
    succeed("prepare", tmp_path / "job", *flags, *mesh)
    succeed("train", f"--job={tmp_path}/job", "--cpu_devices=4", f"--model_dir={tmp_path}/second")
    assert support.weights(tmp_path / "second" / "model.ckpt-2")[LOGITS].shape == (8, 256)


def test_a_task_takes_no_added_tokens(tmp_path):
    arguments = [*support.toy("t5_1_0", tmp_path), *support.bind("meshrun/add_tokens = ['<']")]
    assert "cannot change how the task" in refuse(*arguments)
