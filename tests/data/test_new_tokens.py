"""What a run does, unasked, about text that its vocabulary lacks."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import support
from hub_folders import HUB, copy, edit, vocabulary
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, VOCABULARY, bind, refuse, succeed

from meshrun.data.tokenizers import added_tokens, round_trip
from meshrun.data.tokenizers.vocabulary import EOS
from meshrun.models.huggingface import EMBEDDING, LOGITS

ROWS = {"red": "one < two", "lamp": "one {\n  two\n}"}
ONE = "--cpu_devices=1"


def write(path, rows):
    path.write_text("".join(json.dumps({"input": i, "target": t}) + "\n" for i, t in rows.items()))
    return path


def train(start, folder, file, *more):
    return [
        "train",
        f"--pretrained={start}",
        f"--model_dir={folder}",
        f"--train_file={file}",
        ONE,
        *more,
    ]


def predictions(home, *model):
    succeed(
        "predict", *model, ONE, f"--input_file={home}/rows.jsonl", f"--output_file={home}/o.jsonl"
    )
    return [json.loads(line)["prediction"] for line in support.lines(home / "o.jsonl")]


def lora(home, folder, steps):
    flags = ["--lora_rank=8", "--lora_targets=all", "--learning_rate=0.004", "--dropout=0"]
    return train(home / "base", folder, home / "rows.jsonl", *flags, f"--steps={steps}")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A base, and a LoRA run on targets that it cannot write."""
    home = tmp_path_factory.mktemp("new_tokens")
    support.tiny_huggingface_model(home / "base")
    write(home / "rows.jsonl", ROWS)
    out = succeed(*lora(home, home / "run", 200), *bind("run.save_checkpoints_steps = 190"))
    assert "Adding to the vocabulary" in out and "never write" not in out
    return home


def test_lora_learns_to_write_them_and_so_do_its_exports(home):
    import transformers

    model, targets = f"--model_dir={home}/run", list(ROWS.values())
    assert predictions(home, model) == targets
    for kind in ("huggingface", "peft", "bundle", "saved_model"):
        succeed("export", model, f"--format={kind}", f"--export_dir={home / kind}")
    assert predictions(home, f"--pretrained={home}/huggingface") == targets
    assert predictions(home, f"--pretrained={home}/bundle") == targets
    assert predictions(home, f"--pretrained={home}/peft", f"--lora_base={home}/base") == targets
    served = support.serve_in_plain_tensorflow(home / "saved_model", inputs=list(ROWS))
    assert served["outputs"] == targets
    theirs = transformers.AutoTokenizer.from_pretrained(home / "huggingface")
    for target, ids in zip(targets, vocabulary(home / "run").encode(targets), strict=True):
        assert theirs(target).input_ids == [*ids, EOS]
        assert theirs.decode(ids) == target


def test_such_a_run_resumes_exactly(home, tmp_path):
    run = shutil.copytree(home / "run", tmp_path / "run", ignore=shutil.ignore_patterns("*-200*"))
    assert "190 to 200" in succeed(*lora(home, run, 200))
    support.assert_same_weights(home / "run/model.ckpt-200", run / "model.ckpt-200")


def test_new_tokens_start_apart_though_the_spare_rows_are_equal(tmp_path):
    start = copy("5_mt5", tmp_path)
    size, path = vocabulary(start).size, start / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    for name in ("shared.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name][:size], np.ones((256 - size, 8), "f")])
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if "embed_" not in k}, path)
    edit(start / "config.json", vocab_size=256)
    file = write(tmp_path / "rows.jsonl", {"red": "one < two {"})
    succeed(*train(start, tmp_path / "run", file, "--steps=1", "--learning_rate=0"))
    assert vocabulary(tmp_path / "run").pieces[size:] == ["<", "{"]
    saved = support.weights(tmp_path / "run/model.ckpt-1")
    for table, name in ((saved[EMBEDDING], "shared.weight"), (saved[LOGITS].T, "lm_head.weight")):
        np.testing.assert_array_equal(table[:size], tensors[name][:size])
        first, second = (row / np.linalg.norm(row) for row in table[size : size + 2])
        assert first @ second < 0.9


@given(st.text("<{}\n\t …a", min_size=1, max_size=12).map(lambda text: f"a{text}a"))
def test_a_completed_vocabulary_gives_any_such_text_back(text):
    lost = ["<", "{", "}", "\n", "\t", "…", round_trip.SPACES]
    words = added_tokens.with_lost_text(vocabulary(HUB / "4_t5_1_0"), lost)
    assert words.decode(words.encode([text])[0]) == text


def test_a_vocabulary_for_another_script_stops_the_run(tmp_path):
    file = write(tmp_path / "rows.jsonl", {"red": "красный", "lamp": "лампа"})
    message = refuse(*support.tiny(tmp_path / "run", file), "--steps=1")
    assert "made for another script" in message and "mt5" in message
    assert "Training would stop" in succeed("data", file, f"--vocabulary={VOCABULARY}")


def test_keep_vocabulary_trains_with_it_as_it_is(tmp_path):
    file = write(tmp_path / "rows.jsonl", ROWS)
    out = succeed(*support.tiny(tmp_path / "run", file), "--steps=1", "--keep_vocabulary")
    assert "can never write" in out and "<" not in vocabulary(tmp_path / "run").pieces


def test_meshrun_data_advises_no_flag_that_it_lacks(tmp_path):
    out = succeed("data", write(tmp_path / "rows.jsonl", ROWS), f"--vocabulary={VOCABULARY}")
    assert "A new training run adds them" in out and "--add_tokens" not in out


def test_a_job_refuses_data_that_its_vocabulary_cannot_write(tmp_path):
    flags = support.tiny(None)[2:]
    succeed("prepare", tmp_path / "job", *flags, "--steps=1")
    file = write(tmp_path / "rows.jsonl", ROWS)
    run = ["train", f"--job={tmp_path}/job", f"--model_dir={tmp_path}/run", ONE]
    assert "cannot write what the targets hold" in refuse(*run, f"--train_file={file}")


@pytest.mark.hub
def test_a_line_break_in_added_tokens_json_matches_no_space(tmp_path):
    import huggingface_hub

    shutil.copy(huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"\n": 32100}))
    text = (DATA / "cases" / "newline_token.tsv").read_text().partition("\t")[0]
    ids, with_break = vocabulary(tmp_path).encode([text, "one\ntwo"])
    assert len([*ids, EOS]) == 14
    assert with_break.count(32100) == 1
