"""UMT5, Pile-T5, MADLAD and CodeT5. tools/checks/families.py records what Transformers gives."""

import json
import shutil
import subprocess

import family_models
import numpy as np
import pytest
import safetensors.numpy
import support
from family_models import FOLDER, PAIRS, TOLERANCE, WRITERS, expected, own_ids, vocabulary
from hub_folders import edit, opened
from hypothesis import given
from hypothesis import strategies as st
from support import refuse, succeed, thorough

import meshrun
from meshrun.data.objectives.span_corruption import SPAN_CORRUPTION
from meshrun.data.tokenizers import token_texts
from meshrun.errors import UsageError
from meshrun.job.special_ids import EOS, PAD, SpecialIds
from meshrun.models import huggingface, usage, vocabulary_files
from meshrun.models.huggingface import EMBEDDING, LOGITS
from meshrun.settings import Settings

ID_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")


def copy(name, tmp_path, without=(), **config):
    folder = shutil.copytree(FOLDER / name, tmp_path / name, ignore=lambda *_: without)
    edit(folder / "config.json", **config)
    return folder


def export(model, folder, form="huggingface"):
    succeed("export", f"--pretrained={model}", f"--format={form}", f"--export_dir={folder}")
    return folder


@given(st.lists(st.integers(0, 6), min_size=2, max_size=2, unique=True))
def test_ids_and_rows_trade_places_and_come_back(ids):
    special, table = SpecialIds(*ids), np.arange(8)[:, None]
    assert special.to_mesh_tf(ids) == [PAD, EOS]
    assert special.to_own(special.to_mesh_tf(range(8))) == list(range(8))
    assert special.rows_to_mesh_tf(table)[:, 0].tolist() == special.to_own(range(8))
    assert (special.rows_to_own(special.rows_to_mesh_tf(table)) == table).all()


@pytest.mark.parametrize("name", WRITERS)
def test_token_ids_are_transformers_from_a_saved_vocabulary_too(name, tmp_path):
    spec = vocabulary(FOLDER / name).spec
    vocabulary_files.save((spec, spec), str(tmp_path))
    assert [own_ids(vocabulary(tmp_path), pair) for pair in PAIRS] == expected(name)["ids"]


@pytest.mark.parametrize(("name", "count"), [("codet5", len(PAIRS)), ("madlad", 9)])
def test_the_older_files_alone_give_the_same_ids(name, count, tmp_path):
    """SentencePiece itself treats runs of spaces and typed tokens otherwise, as in Transformers."""
    words = vocabulary(copy(name, tmp_path, without=["tokenizer.json"]))
    if name == "codet5":  # Its published files say that a sentinel takes the space before it.
        sentinels = [{"content": f"<extra_id_{n}>", "lstrip": True} for n in range(10)]
        edit(tmp_path / name / "tokenizer_config.json", additional_special_tokens=sentinels)
        words = vocabulary(tmp_path / name)
    assert [own_ids(words, pair) for pair in PAIRS[:count]] == expected(name)["ids"][:count]


@pytest.mark.hub
def test_robertas_own_two_files_give_transformers_ids(tmp_path):
    import huggingface_hub
    import transformers

    name = "FacebookAI/roberta-base"
    for file in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(huggingface_hub.hf_hub_download(name, file), tmp_path / file)
    texts = [*support.lines(support.ROOT / "setup.py"), "a <mask> b", "naïve 中文"]
    theirs = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    assert own_ids(vocabulary(tmp_path), texts) == theirs


@pytest.mark.parametrize("name", ["umt5", "madlad", "codet5", thorough("pile_t5")])
def test_scores_and_texts_are_transformers(name):
    ours, theirs = family_models.results(FOLDER / name), expected(name)
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=TOLERANCE, rtol=0)
    assert (ours["greedy"], ours["beams"]) == (theirs["greedy"], theirs["beams"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "binding"),
    [("umt5", f"{huggingface.MAX_DISTANCE} = 128"), ("madlad", f"{huggingface.START_ID} = 0")],
)
def test_the_scores_would_show_t5s_distance_or_start(name, binding):
    model = meshrun.load(FOLDER / name, cpu_devices=1, gin_param=[binding])
    found = model.score(*zip(*PAIRS, strict=True))
    assert np.abs(np.subtract(found, expected(name)["scores"])).max() > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["madlad", *map(thorough, ("umt5", "pile_t5", "codet5"))])
def test_losses_are_pytorchs_on_a_mesh_with_microbatches_and_a_resume(name, tmp_path):
    command = family_models.training(FOLDER / name, tmp_path / "run", family_models.ON_A_MESH)
    assert "2 microbatches" in succeed(*command, *support.bind("run.save_checkpoints_steps = 6"))
    for path in (tmp_path / "run").glob("model.ckpt-10.*"):
        path.unlink()
    assert "6 to 10, resuming" in succeed(*command, *support.bind("run.save_checkpoints_steps = 6"))
    theirs = expected(name)["losses"]
    np.testing.assert_allclose(support.losses(tmp_path / "run"), theirs, atol=TOLERANCE, rtol=0)
    succeed("export", command[2], "--format=huggingface", f"--export_dir={tmp_path / 'x'}")
    source, written = opened(FOLDER / name), opened(tmp_path / "x")
    assert (written.token_ids, written.family) == (source.token_ids, source.family)


@pytest.mark.thorough
@pytest.mark.parametrize("name", WRITERS)
def test_lora_trains_with_fused_attention_and_goes_through_pefts_format(name, tmp_path):
    command = family_models.training(FOLDER / name, tmp_path / "run", steps=2)
    assert "fused" in succeed(*command, "--lora_rank=2", "--attention=fused", "--verbose")
    assert support.losses(tmp_path / "run")[0] == pytest.approx(expected(name)["losses"][0], 1e-4)
    both = (tmp_path / "run", export(tmp_path / "run", tmp_path / "peft", "peft"))
    ours, again = (
        meshrun.load(one, cpu_devices=1, lora_base=FOLDER / name).score(*zip(*PAIRS, strict=True))
        for one in both
    )
    assert again == pytest.approx(ours, abs=1e-4) and ours != expected(name)["scores"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "count"), [("madlad", 0), ("madlad", 1), ("madlad", 20), ("codet5", 2)]
)
def test_the_card_of_adapters_predicts_in_peft_as_meshrun_does(name, count, tmp_path):
    """Transformers 5 ties any T5's head to its embedding when it resizes that, even to its size."""
    python = support.ROOT / ".venv-peers" / "bin" / "python"
    if not python.exists():
        pytest.skip("tools/peers/install has not been run")
    tokens = [f"--add_tokens=<new{number}>" for number in range(count)]
    succeed(
        *family_models.training(FOLDER / name, tmp_path / "run", steps=2), "--lora_rank=2", *tokens
    )
    card = (export(tmp_path / "run", tmp_path / "peft", "peft") / "README.md").read_text()
    code = card.split("```")[1].removeprefix("python").replace('"BASE"', repr(str(FOLDER / name)))
    code = code.replace("your text", PAIRS[1][0])
    said = subprocess.check_output([python, "-c", code], cwd=tmp_path / "peft", text=True)
    assert said.strip() == PAIRS[1][1]


@pytest.mark.parametrize("environment", [".venv-run", ".venv-run-newest"])
def test_a_host_with_jax_alone_applies_a_tokenizer_json(environment):
    python = support.ROOT / environment / "bin" / "python"
    if not python.exists():
        pytest.skip("tools/run_only/install has not been run")
    code = "import sys; from meshrun.models.vocabulary_files import in_folder; "
    code += "print(in_folder(sys.argv[1], None, None).targets.encode(sys.argv[2:]))"
    said = subprocess.check_output([python, "-c", code, FOLDER / "umt5", "red"], cwd=support.ROOT)
    assert json.loads(said) == vocabulary(FOLDER / "umt5").encode(["red"])


@pytest.mark.parametrize("name", WRITERS)
def test_an_export_has_the_models_own_ids_rows_and_class(name, tmp_path):
    import transformers

    source, folder = FOLDER / name, export(FOLDER / name, tmp_path / "x")
    before, after = (json.loads((one / "config.json").read_text()) for one in (source, folder))
    for key in (*ID_KEYS, "architectures", "model_type", "relative_attention_max_distance"):
        assert after[key] == before[key]
    generation = json.loads((folder / "generation_config.json").read_text())
    assert [generation[key] for key in ID_KEYS] == [before[key] for key in ID_KEYS]
    stored, written = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (source, folder)
    )
    assert stored.keys() == written.keys()
    assert all(np.array_equal(stored[key], written[key]) for key in stored)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert [theirs(pair).input_ids for pair in PAIRS] == expected(name)["ids"]


@pytest.mark.parametrize("name", ["madlad", *map(thorough, ("umt5", "pile_t5", "codet5"))])
def test_ctranslate2_writes_transformers_texts(name, tmp_path):
    import ctranslate2
    import transformers

    folder = export(FOLDER / name, tmp_path / "x", "ctranslate2")
    words = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [words.convert_ids_to_tokens(ids) for ids, _ in expected(name)["ids"]]
    found = ctranslate2.Translator(str(folder)).translate_batch(
        inputs, beam_size=1, min_decoding_length=0, max_decoding_length=24
    )
    ids = [words.convert_tokens_to_ids(one.hypotheses[0]) for one in found]
    assert words.batch_decode(ids, skip_special_tokens=True) == expected(name)["greedy"]


@pytest.mark.thorough
def test_a_saved_model_of_a_sentencepiece_with_other_ids_predicts_alike(tmp_path):
    model = copy("madlad", tmp_path, without=["tokenizer.json"])
    flags = [f"--pretrained={model}", "--max_decode_length=24", "--input_sequence_length=64"]
    succeed("export", *flags, f"--export_dir={tmp_path / 'x'}")
    served = support.serve_in_plain_tensorflow(tmp_path / "x", inputs=[one for one, _ in PAIRS[:8]])
    assert served["outputs"] == expected("madlad")["greedy"][:8]


def test_madlads_published_file_has_its_embedding_only_in_the_decoder(tmp_path):
    path = copy("madlad", tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    safetensors.numpy.save_file(tensors, path)
    for name in (EMBEDDING, LOGITS):
        assert np.array_equal(opened(path.parent).read(name), opened(FOLDER / "madlad").read(name))


def test_a_typed_token_that_is_also_padding_stays_text():
    words = vocabulary(FOLDER / "pile_t5")
    (ids,) = words.encode(["one <unk> two"])
    assert PAD not in ids and words.decode(ids) == "one <unk> two"


def test_an_unknown_character_that_would_be_padding_is_named(tmp_path):
    folder = copy("madlad", tmp_path, pad_token_id=0)
    with pytest.raises(UsageError, match=r"a part of 'one 中' as '<unk>', which is also"):
        vocabulary(folder).encode(["one 中"])


def test_byte_level_tokens_spell_their_bytes():
    words = vocabulary(FOLDER / "codet5")
    spellings = map(token_texts.spelling_of(words), words.encode(["né 中\n"])[0])
    found = b"".join(one if isinstance(one, bytes) else one.encode() for one in spellings)
    assert found.decode() == "né 中\n"


def test_span_corruption_begins_each_side_with_the_start_token_and_has_no_other():
    words, lengths = vocabulary(FOLDER / "codet5"), {"inputs": 32, "targets": 9}
    corrupt = SPAN_CORRUPTION.transform(lengths, words, Settings())
    documents = [np.array(ids) for ids in words.encode([text for text, _ in PAIRS[:8]] * 3)]
    made = corrupt(documents, np.random.default_rng(0))
    starts = np.cumsum([0, *made.lengths.ravel()[:-1]])
    assert np.flatnonzero(made.tokens == words.bos_ids[0]).tolist() == starts.tolist()
    assert (made.lengths.max(0) < list(lengths.values())).all()


def test_the_models_own_ids_in_its_generation_config_ask_for_nothing(tmp_path):
    folder = copy("madlad", tmp_path)
    assert usage.of_model(str(folder), None)["generation_config"] is None
    edit(folder / "generation_config.json", eos_token_id=1)
    with pytest.raises(UsageError, match=r"eos_token_id 1 in generation_config\.json, and 2 in"):
        usage.of_model(str(folder), None)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"eos_token_id": [2, 3]}, r"eos_token_id \[2, 3\], and that must be one id"),
        ({"pad_token_id": 512}, "pad_token_id 512"),
        (dict.fromkeys(ID_KEYS, 0), "only the id 0 for padding, EOS"),
        ({"relative_attention_max_distance": 16}, "above half of its 32 buckets"),
        ({"eos_token_id": 0}, "it has EOS id 2, and the model's is 0"),
        ({"pad_token_id": 40}, "pad id, 40, is its ordinary token"),
    ],
)
def test_ids_that_cannot_work_are_named(config, named, tmp_path):
    folder = copy("madlad", tmp_path, **config)
    with pytest.raises(UsageError, match=named):
        vocabulary(opened(folder).folder)


def test_pefts_adapters_of_a_renumbered_head_are_refused(tmp_path):
    arrays = {"A": np.zeros((2, 16), "float32"), "B": np.zeros((512, 2), "float32")}
    tensors = {f"base_model.model.lm_head.lora_{k}.weight": v for k, v in arrays.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"r": 2, "lora_alpha": 2, "base_model_name_or_path": str(FOLDER / "madlad")}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    said = refuse("score", f"--pretrained={tmp_path}", f"--input_file={support.PAIRS}")
    assert "special ids, adapters of lm_head" in said


@pytest.mark.parametrize(
    ("name", "target"),
    [one if one == ("UMT5-XXL", "8xH100") else thorough(*one) for one in family_models.LARGE_PLANS],
)
def test_a_large_model_plans_from_its_config_alone(name, target, tmp_path):
    plan = family_models.plan(name, target, tmp_path)
    billions = {"MADLAD-3B": 2.9, "UMT5-XXL": 13.0, "Flan-UL2": 19.6}[name]
    assert plan["fits"] and round(plan["parameters"] / 1e9, 1) == billions
