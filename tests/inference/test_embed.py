"""Embeddings. tools/checks/families.py records what sentence-transformers gives."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import support
from family_models import EMBEDDERS, FOLDER, TOLERANCE, expected, texts_for
from hub_folders import edit
from support import refuse, succeed, thorough

import meshrun
from meshrun.errors import UsageError
from meshrun.inference.embed import Embedder
from meshrun.inference.progress import Progress

SENTENCE_T5, TEXTS = FOLDER / "sentence_t5", texts_for("sentence_t5")
VECTORS = np.array(expected("sentence_t5", "vectors.json"))


@pytest.fixture(scope="module")
def model():
    return meshrun.load(SENTENCE_T5, cpu_devices=1)


def embed(file, output, *flags):
    files = [f"--input_file={file}", f"--output_file={output}"]
    return ["embed", f"--pretrained={SENTENCE_T5}", "--cpu_devices=1", *files, *flags]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_sentence_transformers(name):
    found = meshrun.load(FOLDER / name, cpu_devices=1).embed(texts_for(name))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected(name, "vectors.json"), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("shape", ["batch:2,model:2", thorough("batch:4"), thorough("model:2")])
def test_any_mesh_gives_the_same(shape):
    devices = 2 if shape == "model:2" else 4
    bindings = [one.removeprefix("--gin_param=") for one in support.mesh(shape, devices)]
    found = meshrun.load(SENTENCE_T5, gin_param=bindings).embed(TEXTS)
    np.testing.assert_allclose(found, VECTORS, atol=TOLERANCE)


def test_a_vector_does_not_depend_on_its_neighbours_or_its_window(model):
    picks = np.random.default_rng(0).integers(len(TEXTS), size=2500)
    found = model.embed(TEXTS[pick] for pick in picks)
    np.testing.assert_allclose(found, VECTORS[picks], atol=1e-5)


def test_the_keywords_take_the_place_of_the_folders_modules(model):
    states = model.embed(TEXTS, pooling="none")
    assert [len(one) for one in states][-1] == 24  # The folder's max_seq_length.
    raw = model.embed(TEXTS, normalize=False)
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert np.abs(lengths - 1).min() > 0.01
    np.testing.assert_allclose(raw / lengths, VECTORS, atol=1e-5)
    dense = safetensors.numpy.load_file(SENTENCE_T5 / "2_Dense/model.safetensors")[
        "linear.weight"
    ].T
    firsts = model.embed(TEXTS, pooling="first", normalize=False)
    np.testing.assert_allclose(firsts, [one[0] @ dense for one in states], atol=1e-4)
    np.testing.assert_allclose(model.embed(["b"], prompt="a "), model.embed(["a b"]), atol=1e-6)
    assert model.embed([]).shape == (0, 12)


def test_a_protein_is_read_by_residue_however_it_is_typed():
    found = meshrun.load(FOLDER / "prot_t5", cpu_devices=1).embed(["MKTAYIAKQR", "mktay iakqr"])
    np.testing.assert_allclose(found, expected("prot_t5", "vectors.json")[:1] * 2, atol=TOLERANCE)


def test_a_whole_model_embeds_and_then_predicts_without_a_warning(capsys):
    model = meshrun.load(FOLDER / "codet5", cpu_devices=1, max_decode_length=24)
    model.embed(texts_for("codet5"))
    assert model.predict(texts_for("codet5")[:8]) == expected("codet5")["greedy"][:8]
    assert "stored weights" not in capsys.readouterr().err


@pytest.mark.parametrize("case", ["own_layer", thorough("student_teacher"), thorough("experts")])
def test_any_model_of_gins_embeds_each_text_alone(case):
    folder = support.DATA / "recorded" / case
    flags = [*support.TOY, f"--pretrained={folder}", f"--gin_file={case}.gin"]
    with support.text_model(*flags) as opened, Progress("text") as progress:
        embedder = Embedder(opened, None, None, None)
        together, (alone,) = embedder(TEXTS[:3], progress), embedder(TEXTS[:1], progress)
    assert np.abs(together[1] - alone).max() > 0.01
    if case != "experts":  # Their capacity depends on the batch.
        np.testing.assert_allclose(together[0], alone, atol=1e-5)


def test_a_language_model_has_nothing_to_embed_with(tmp_path):
    model = [*support.TOY, f"--pretrained={support.DATA}/recorded/lm", "--gin_file=lm.gin"]
    texts = f"--input_file={support.REFERENCE / 'inputs.txt'}"
    assert "has no encoder" in refuse("embed", *model, texts, f"--output_file={tmp_path}/out")


def test_each_format_has_the_vectors_and_the_inputs_columns(tmp_path):
    more = [{"id": 2**40, "score": 1, "embedding": "own"}, {"id": 2, "score": 0.5, "tags": [1]}]
    rows = [{"text": text, **more[number % 2]} for number, text in enumerate(TEXTS)]
    file = tmp_path / "in.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for ending in ("npy", "parquet", "jsonl"):
        succeed(*embed(file, tmp_path / f"out.{ending}", "--input_column=text"))
    table = pq.read_table(tmp_path / "out.parquet")
    lines = list(map(json.loads, support.lines(tmp_path / "out.jsonl")))
    for found in (
        np.load(tmp_path / "out.npy"),
        table["embedding"].to_pylist(),
        [line["embedding"] for line in lines],
    ):
        np.testing.assert_allclose(found, VECTORS, atol=TOLERANCE)
    assert table.drop_columns("embedding").slice(0, 2).to_pydict() == {
        "text": TEXTS[:2],
        "id": [2**40, 2],
        "score": [1.0, 0.5],
        "original_embedding": ["own", None],
        "tags": [None, "[1]"],
    }
    assert table.schema.field("id").type == pa.int64()
    assert (lines[0]["id"], lines[0]["original_embedding"]) == (2**40, "own")


def test_files_grow_a_window_at_a_time(tmp_path, monkeypatch, model):
    monkeypatch.setattr("meshrun.inference.windows._BATCHES", 1)
    file = tmp_path / "in.txt"
    file.write_text("".join(f"{text}\n" for text in TEXTS * 12))
    succeed(*embed(file, tmp_path / "out.npy"))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), [*VECTORS] * 12, atol=TOLERANCE)
    succeed(*embed(file, tmp_path / "out.parquet", "--pooling=none"))
    written = pq.read_table(tmp_path / "out.parquet")["embedding"].to_pylist()
    for found, states in zip(written, model.embed(TEXTS, pooling="none") * 12, strict=True):
        np.testing.assert_allclose(found, states, atol=1e-5)


@pytest.mark.parametrize(
    ("output", "flags", "named"),
    [
        ("out.csv", ["--input_column=1"], "Name a .npy, .parquet or .jsonl"),
        ("out.npy", ["--input_column=1", "--pooling=none"], "not one array"),
        ("out.npy", ["--input_column=1", "--precision=int8"], "not computed in int8"),
        ("out.npy", [], "has text in 'passage', which the model would not see"),
    ],
)
def test_what_cannot_work_is_refused(output, flags, named, tmp_path):
    (tmp_path / "in.csv").write_text("question,passage\nWho is it?,It is the red lamp.\n")
    assert named in refuse(*embed(tmp_path / "in.csv", tmp_path / output, *flags))
    assert not (tmp_path / output).exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"type": "sentence_transformers.models.LayerNorm"}, "Pooling, LayerNorm, Normalize"),
        ({"path": "../elsewhere"}, "../elsewhere is not one of its folders"),
    ],
)
def test_other_modules_are_refused(change, named, tmp_path):
    path = shutil.copytree(SENTENCE_T5, tmp_path / "model") / "modules.json"
    modules = json.loads(path.read_text())
    modules[2] |= change
    path.write_text(json.dumps(modules))
    with pytest.raises(UsageError, match=named):
        meshrun.load(path.parent)


def test_a_dense_layer_of_another_kind_is_refused(tmp_path):
    folder = shutil.copytree(SENTENCE_T5, tmp_path / "model")
    edit(folder / "2_Dense" / "config.json", activation_function="torch.nn.GELU")
    with pytest.raises(UsageError, match="has the activation GELU"):
        meshrun.load(folder, cpu_devices=1).embed(["red"])


def test_an_encoder_alone_does_nothing_else(model, tmp_path):
    source, pairs = f"--pretrained={SENTENCE_T5}", support.PAIRS
    for command in (
        ["predict", f"--input_file={pairs}"],
        ["train", f"--train_file={pairs}", f"--model_dir={tmp_path / 'run'}"],
    ):
        assert "is an encoder alone" in refuse(*command, source)
    for call in (lambda: model.predict(["a"]), lambda: model.rank("a", ["b"])):
        with pytest.raises(UsageError, match="is an encoder alone"):
            call()
    with pytest.raises(UsageError, match="pooling must be one of mean"):
        model.embed(["a"], pooling="average")
