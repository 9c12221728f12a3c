"""What a run saves, and what it starts from."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from support import (
    DATA,
    PAIRS,
    REFERENCE,
    VOCABULARY,
    assert_same_weights,
    bind,
    losses,
    metrics,
    refuse,
    succeed,
    tiny,
    toy,
    training_step,
    weights,
)

from meshrun.checkpoints.formats import bundle
from meshrun.io import storage

FILTER = "tpu_estimator_model_fn.init_variable_filter"


def altered(tiny_run, folder, change):
    """A checkpoint with some of tiny_run's arrays changed."""
    folder.mkdir()
    bundle.write(str(folder / "model.ckpt-4"), change(weights(tiny_run / "model.ckpt-4")))
    return f"--pretrained={folder}"


def test_names_and_shapes_are_the_originals_and_floats_are_float32(tmp_path):
    succeed(*toy("t5_1_0", tmp_path))
    ours, theirs = (
        weights(tmp_path / "model.ckpt-20"),
        weights(REFERENCE / "t5_1_0" / "model.ckpt-0"),
    )
    assert {k: (v.shape, v.dtype) for k, v in ours.items()} == {
        k: (v.shape, v.dtype) for k, v in theirs.items()
    }
    assert ours["global_step"] == 20


def test_master_dtype_is_honoured_and_restores(tmp_path):
    arguments = [*tiny(tmp_path), *bind("get_variable_dtype.master_dtype = 'bfloat16'")]
    succeed(*arguments, "--steps=1")
    assert weights(tmp_path / "model.ckpt-1")["shared/embedding"].dtype == ml_dtypes.bfloat16
    assert "resuming" in succeed(*arguments, "--steps=2")


def test_the_same_command_resumes_exactly_and_then_has_nothing_to_do(tiny_run, tmp_path):
    succeed(*tiny(tmp_path), "--steps=2", "--log_every=1")
    succeed(*tiny(tmp_path), "--steps=4", "--log_every=1")
    assert [record["step"] for record in metrics(tmp_path)] == [1, 2, 3, 4]
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert "already finished, at step 4" in succeed(*tiny(tmp_path), "--steps=4")


def test_the_operative_config_reproduces_the_run(tiny_run, tmp_path):
    succeed(
        f"--gin_file={tiny_run}/operative_config.gin", f"--model_dir={tmp_path}", "--cpu_devices=1"
    )
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert (tmp_path / "spiece.model").read_bytes() == VOCABULARY.read_bytes()


def test_another_seed_gives_another_run(tiny_run, tmp_path):
    succeed(*tiny(tmp_path), "--steps=4", "--log_every=1", "--seed=1")
    assert not np.allclose(losses(tmp_path), losses(tiny_run))


def test_steps_count_from_the_pretrained_checkpoint(tiny_run, tmp_path):
    arguments = [
        "train",
        f"--pretrained={tiny_run}",
        f"--train_file={PAIRS}",
        f"--model_dir={tmp_path}",
        "--cpu_devices=1",
    ]
    assert "Say how long with --steps" in refuse(*arguments)
    out = succeed(*arguments, "--steps=2")
    assert f"26 variables from {tiny_run}/model.ckpt-4" in out
    assert [(r["step"], r["learning_rate"]) for r in metrics(tmp_path)] == [
        (5, pytest.approx(0.001)),
        (6, pytest.approx(0.001)),
    ]
    assert "already finished" in succeed(*arguments, "--steps=2")


def test_absent_slots_start_fresh(tiny_run, tmp_path):
    start = altered(
        tiny_run, tmp_path / "start", lambda w: {k: v for k, v in w.items() if "slot" not in k}
    )
    out = succeed(*tiny(tmp_path / "out"), start, "--steps=1", "--keep_optimizer_state")
    assert "26 optimizer slots were not stored, and start fresh" in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: {k: v for k, v in w.items() if k != "decoder/rms_norm/scale"},
            "lacks 1 of the model's 26",
        ),
        (
            lambda w: w | {"decoder/rms_norm/scale": np.ones(3, "f")},
            "scale is [3] there, [16] here",
        ),
    ],
)
def test_a_missing_or_misshapen_weight_is_an_error_unless_filtered_out(
    change, message, tiny_run, tmp_path
):
    arguments = [
        *tiny(tmp_path / "out"),
        altered(tiny_run, tmp_path / "start", change),
        "--steps=1",
        "--keep_optimizer_state",
    ]
    assert message in refuse(*arguments)
    out = succeed(*arguments, *bind(f"{FILTER} = '^(?!decoder/rms_norm)'"))
    assert (
        "25 variables and 25 optimizer slots from" in out
        and "1 variables initialized at random" in out
    )


def test_a_filter_that_loads_nothing_is_an_error(tiny_run, tmp_path):
    message = refuse(
        *tiny(tmp_path), f"--pretrained={tiny_run}", "--steps=1", *bind(f"{FILTER} = 'zzz'")
    )
    assert "no weight to load" in message


def test_flexible_mapping_inserts_a_layer(tiny_run, tmp_path):
    prefix = tiny_run / "model.ckpt-4"
    bindings = bind(
        "encoder/make_layer_stack.layers = [@SelfAttention, @DenseReluDense, @DenseReluDense]",
        f"flexible_ckpt_init_mapping.ckpt_path = '{prefix}'",
        "flexible_ckpt_init_mapping.new_layers = [[1], []]",
        "init_checkpoint_variable_mapping.mapping_fn = @flexible_ckpt_init_mapping()",
        "should_load_variable.filter_fn = @as_filter/flexible_ckpt_init_mapping()",
        "as_filter/flexible_ckpt_init_mapping.return_mapping_fn = False",
    )
    with training_step(*tiny(tmp_path), f"--pretrained={prefix}", "--steps=1", *bindings) as run:
        kernel = "encoder/block_000/layer_00{}/DenseReluDense/wi/kernel".format
        assert (
            run.sources.stored[kernel(2)].name == kernel(1) and kernel(1) not in run.sources.stored
        )


def test_a_step_that_does_not_exist_is_an_error_listing_those_that_do(tmp_path):
    start = f"--pretrained={REFERENCE}/t5_1_0/model.ckpt-7"
    assert "That folder has steps 0, 1200" in refuse(*tiny(tmp_path), start, "--steps=1")


def test_keep_checkpoint_max(tmp_path):
    succeed(
        *tiny(tmp_path),
        "--steps=4",
        *bind("run.save_checkpoints_steps = 1", "run.keep_checkpoint_max = 2"),
    )
    assert {path.name.split(".")[1] for path in tmp_path.glob("model.ckpt-*")} == {
        "ckpt-3",
        "ckpt-4",
    }


def test_everything_goes_through_fsspec(tiny_run, tmp_path):
    root = f"memory://{tmp_path.name}"
    for path in (PAIRS, VOCABULARY, DATA / "tiny.gin"):
        storage.write(f"{root}/{path.name}", path.read_bytes())
    arguments = [
        "train",
        f"--model_dir={root}/model",
        f"--gin_file={root}/tiny.gin",
        "--cpu_devices=1",
        f"--vocabulary={root}/spiece.model",
        f"--train_file={root}/*.tsv",
    ]
    succeed(*arguments, "--steps=2")
    assert "resuming" in succeed(*arguments, "--steps=4")
    for name in storage.names_in(f"{root}/model"):
        if name.startswith("model.ckpt-4"):
            storage.download(f"{root}/model/{name}", str(tmp_path / name))
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert storage.read_bytes(f"{root}/model/metrics.jsonl").count(b"\n") == 4


def test_a_newer_format_is_refused(tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "model")
    (tmp_path / "model" / "meshrun.json").write_text('{"format_version": 999}')
    assert "Upgrade meshrun" in refuse(*tiny(tmp_path / "model"), "--steps=9")
