"""The Python API and --use_model_api, used as the published notebooks and scripts use them."""

import inspect

import gin
import numpy as np
import pytest
import toy_task
from support import REFERENCE, TOY, copy_of, lines, losses, metrics, refuse, succeed, weights

import meshrun
from meshrun.libraries.compat import t5, tf

HARD = REFERENCE / "hard_inputs.txt"
ONE_DEVICE = {"mesh_shape": "model:1,batch:1", "mesh_devices": ["cpu:0"]}


@pytest.fixture(autouse=True)
def clean_gin():
    yield
    gin.clear_config()


@pytest.mark.parametrize(
    "name", ["__init__", "train", "finetune", "eval", "predict", "score", "export"]
)
def test_the_signatures_are_t5s(name):
    ours, theirs = (
        inspect.signature(getattr(c, name)).parameters
        for c in (meshrun.MtfModel, t5.models.MtfModel)
    )
    assert list(ours) == list(theirs)
    assert all(
        ours[key].default == p.default for key, p in theirs.items() if p.default is not p.empty
    )


def test_the_trivia_notebook(tmp_path):
    model = meshrun.MtfModel(
        model_dir=tmp_path / "model",
        tpu=None,
        tpu_topology="2x2",
        model_parallelism=1,
        batch_size=16,
        sequence_length={"inputs": 32, "targets": 24},
        learning_rate_schedule=0.0001,
        save_checkpoints_steps=2,
        keep_checkpoint_max=None,
        iterations_per_loop=100,
        **ONE_DEVICE,
    )
    model.finetune(
        mixture_or_task_name="toy", pretrained_model_dir=REFERENCE / "t5_1_0", finetune_steps=4
    )
    assert (
        metrics(tmp_path / "model")[-1]["step"] == 1204 and losses(tmp_path / "model").max() < 0.1
    )
    model.batch_size = 32
    results = model.eval(mixture_or_task_name="toy", checkpoint_steps="all")
    assert [(r["step"], r["sequence_accuracy"] > 90) for r in results] == [
        (1202, True),
        (1204, True),
    ]
    model.predict(input_file=REFERENCE / "inputs.txt", output_file=tmp_path / "out", temperature=0)
    assert lines(tmp_path / "out-1204") == lines(REFERENCE / "t5_1_0" / "greedy.txt")
    model.batch_size = 1
    loaded = tf.saved_model.load(
        model.export(tmp_path / "x", beam_size=1, temperature=0.001).decode(), ["serve"]
    )
    assert loaded.signatures["serving_default"](tf.constant(["spell: 1 2"]))["outputs"].numpy() == [
        b"one two"
    ]


def test_training_only_the_embeddings_as_ptt5_does(tmp_path):
    model = meshrun.MtfModel(
        tmp_path,
        None,
        batch_size=16,
        learning_rate_schedule=0.003,
        variable_filter=lambda variable: "embedding" in variable.name,
        **ONE_DEVICE,
    )
    model.finetune("toy", 2, REFERENCE / "t5_1_0", pretrained_checkpoint_step=0)
    before, after = (
        weights(REFERENCE / "t5_1_0" / "model.ckpt-0"),
        weights(tmp_path / "model.ckpt-2"),
    )
    changed = {name for name in after if not np.array_equal(before[name], after[name])}
    assert changed == {"shared/embedding", "shared/embedding_slot_v", "global_step"}


def test_the_callers_bindings_win_over_the_saved_config_and_survive(tmp_path):
    folder = copy_of("t5_1_0", tmp_path)
    with (folder / "operative_config.gin").open("a") as file:
        file.write("Bitransformer.decode.beam_size = 1\n")
    gin.parse_config(
        ["Bitransformer.decode.beam_size = 4", "Bitransformer.decode.temperature = 0.0"]
    )
    meshrun.MtfModel(folder, None, **ONE_DEVICE).predict(
        HARD, tmp_path / "out", vocabulary=toy_task.VOCABULARY
    )
    assert lines(tmp_path / "out-1200") == lines(folder / "hard_beam.txt")
    assert (
        gin.query_parameter("Bitransformer.decode.beam_size") == 4
        and "d_model" not in gin.config_str()
    )


def test_score_returns_scores_and_targets(tmp_path):
    folder = copy_of("t5_1_0", tmp_path)
    model = meshrun.MtfModel(folder, None, **ONE_DEVICE)
    scores, targets = model.score(["spell: 1"], ["one", "two"])
    assert targets == ["one", "two"] and scores[0] > -0.1 > scores[1]
    assert len(model.score(mixture_or_task_name="toy", mixture_or_task_split="validation")[0]) == 37
    with pytest.raises(ValueError, match="either"):
        model.score()


def test_files_and_lists_are_pointed_to_the_calls_that_take_them(tmp_path):
    model = meshrun.MtfModel(tmp_path / "model")
    for data in ("x.tsv", str(HARD), [("a", "b")]):
        with pytest.raises(ValueError, match=r"use meshrun\.train\("):
            model.finetune(data, 1, REFERENCE / "t5_1_0")
    for arguments in ([["spell: 1"]], [["spell: 1"], "out.txt"]):
        with pytest.raises(ValueError, match=r"use meshrun\.load\("):
            model.predict(*arguments)


def test_every_mode_of_use_model_api(tmp_path):
    folder = tmp_path / "model"
    api = [*TOY, "--use_model_api", f"--model_dir={folder}", "--cpu_devices=1", "--batch_size=16"]
    task, files = (
        "--mixture_or_task=toy",
        [f"--input_file={REFERENCE}/inputs.txt", f"--output_file={tmp_path}/out"],
    )
    start = [
        f"--pretrained_model_dir={REFERENCE}/t5_1_0",
        "--gin_param=MtfModel.learning_rate_schedule = 0.0001",
    ]
    succeed(*api, "--mode=finetune", task, *start, "--train_steps=2")
    succeed(*api, "--mode=train", task, start[1], "--train_steps=1203")
    assert "sequence_accuracy" in succeed(*api, "--mode=eval", task)
    succeed(
        *api, "--mode=predict", *files, "--checkpoint_mode=specific", "--checkpoint_steps=1202,1203"
    )
    assert (
        lines(tmp_path / "out-1202")
        == lines(tmp_path / "out-1203")
        == lines(REFERENCE / "t5_1_0" / "greedy.txt")
    )
    out = succeed(
        *api, "--mode=score", *files, f"--target_file={REFERENCE}/targets.txt", "--eval_split=test"
    )
    assert (
        len(lines(tmp_path / "out.scores")) == len(lines(tmp_path / "out-1203"))
        and "--eval_split has no effect" in out
    )
    succeed(*api, "--mode=export_score", f"--export_dir={tmp_path}/x")
    assert len(list(tmp_path.glob("x/*/saved_model.pb"))) == 1
    assert "needs --input_file" in refuse(*api, "--mode=predict")
    assert "--mode needs --use_model_api" in refuse("--mode=train")
