"""A model is used with the weights and settings that its folder holds, as in Transformers."""

import numpy as np
import pytest
import safetensors.numpy
import support
from hub_folders import HUB, copy, edit, in_peers, peft_folder, scores
from support import PAIRS, bind, refuse, training_step

from meshrun.errors import UsageError
from meshrun.models import locate
from meshrun.settings import saved_config

SCORED = [("red lamp", "one two"), ("spell: 6 0", "six zero")]


def padded(tmp_path):
    """Its table has 128 rows more than its vocabulary needs."""
    path = copy("5_t5_1_0", tmp_path, vocab_size=256) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["shared.weight"] = np.concatenate([tensors["shared.weight"]] * 2)
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    return path.parent


def with_own_head(tmp_path):
    """A T5 1.0 whose config says tied."""
    path = copy("5_t5_1_0", tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["lm_head.weight"] = tensors["shared.weight"][::-1].copy()
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    return path.parent


IN_TRANSFORMERS = {padded: [-16.7412, -27.6152], with_own_head: [-14.4840, -24.0428]}


@pytest.mark.parametrize("make", IN_TRANSFORMERS)
def test_an_odd_folder_has_transformers_scores(make, tmp_path):
    found = scores(f"--pretrained={make(tmp_path)}", SCORED, tmp_path)
    np.testing.assert_allclose(found, IN_TRANSFORMERS[make], atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("make", IN_TRANSFORMERS)
def test_those_scores_are_transformers(make, tmp_path):
    found = [result["transformers"] for result in in_peers(make(tmp_path), SCORED)]
    np.testing.assert_allclose(found, IN_TRANSFORMERS[make], atol=1e-3)


@pytest.mark.parametrize("start", ["astra", "lora_ga", "OLoRA", "pissa_niter_4", "a_later_one"])
def test_only_adapters_whose_start_left_the_base_alone_load(start, tmp_path):
    safe = peft_folder(tmp_path / "safe", HUB / "5_mt5", init_lora_weights="gaussian")
    assert locate.open_weights(str(safe)).record.rank == 4
    with pytest.raises(UsageError, match=f"the start {start}"):
        locate.open_weights(
            str(peft_folder(tmp_path / "x", HUB / "5_mt5", init_lora_weights=start))
        )


@pytest.mark.parametrize(
    ("own", "flags", "rate"),
    [
        (0.0, [], 0.1),
        (0.2, [], 0.2),
        (0.0, ["--dropout=0"], 0),
        (0.0, bind("dropout_rate = 0.0"), 0),
    ],
)
def test_fine_tuning_has_dropout_unless_the_user_chose(own, flags, rate, tmp_path):
    start = f"--pretrained={copy('5_mt5', tmp_path, dropout_rate=own)}"
    run = [start, f"--model_dir={tmp_path}/run", f"--train_file={PAIRS}", "--steps=1"]
    with training_step(*run, "--cpu_devices=1", *flags) as started:
        assert float(saved_config.values_in(started.job.config_text)["dropout_rate"]) == rate


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("added_tokens.json", {"<far>": 10**10}, "the id 10,000,000,000"),
        ("config.json", {"num_layers": 10**9}, "the limit is 512"),
        ("tokenizer_config.json", {"extra_ids": 10**12}, "extra_ids"),
    ],
)
def test_an_absurd_size_in_a_folder_is_refused(file, change, words, tmp_path):
    folder = copy("4_bin_slow_tokenizer", tmp_path)
    edit(folder / file, **change)
    assert words in refuse("score", f"--pretrained={folder}", f"--input_file={PAIRS}")


def test_an_absurd_size_in_a_flag_is_refused(tmp_path):
    run = [*support.tiny(tmp_path), "--steps=1"]
    assert "at most 10,000" in refuse(*run, "--extra_ids=1000000000000")
    assert "the limit is 512" in refuse(*run, *bind("num_layers = 1000000000"))


def test_a_task_with_another_vocabulary_than_the_models_stops(tmp_path):
    task = [*support.TOY, "--gin_file=dataset.gin", *bind("MIXTURE_NAME = 'toy'"), "--steps=1"]
    run = ["train", f"--pretrained={HUB / '5_mt5'}", f"--model_dir={tmp_path}", *task]
    assert "If that is meant, name it with --vocabulary" in refuse(*run)
