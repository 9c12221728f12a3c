"""--teacher and --keep_decoder_layers: against PyTorch's recorded losses, and in use."""

import json
import shutil

import numpy as np
import pytest
import support
from support import DATA, PAIRS, REFERENCE, bind, lines, losses, refuse, succeed, thorough
from two_hosts import finish, launch  # noqa: F401

import meshrun
from meshrun.data.readers import ReadOptions, parallel
from meshrun.errors import UsageError
from meshrun.launch import teacher_targets
from meshrun.prepare.shallow_decoder import evenly_spaced

EXPECTED = json.loads((DATA / "transformers" / "distilled.json").read_text())
RECIPE = [*EXPECTED["flags"], f"--train_file={PAIRS}"]
ONE = "--cpu_devices=1"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Three models, and a run with one of the trained T5 1.1's two decoder layers."""
    home = tmp_path_factory.mktemp("distillation")
    for name, folder in zip(
        ("untrained", "teacher", "other"), support.student_and_teachers(home), strict=True
    ):
        folder.rename(home / name)
    out = succeed(
        *shallow(home, home / "run"), *RECIPE, *bind("run.save_checkpoints_steps = 4"), ONE
    )
    (home / "out.txt").write_text(out)
    return home


def shallow(home, folder):
    return [
        "train",
        f"--teacher={home}/teacher",
        "--keep_decoder_layers=1",
        f"--model_dir={folder}",
    ]


def taught_by_other(home, folder):
    models = [f"--pretrained={home}/untrained", f"--teacher={home}/other"]
    return ["train", *models, f"--model_dir={folder}", *RECIPE]


def test_a_shallow_student_has_pytorchs_losses(home):
    np.testing.assert_allclose(losses(home / "run"), EXPECTED["shallow"], atol=1e-4)
    out = (home / "out.txt").read_text()
    assert "123,712 frozen parameters in float32; temperature 2, true targets 30%" in out
    assert "no effect" not in out and "not loaded" not in out


@pytest.mark.parametrize(
    "more",
    [
        [
            *support.mesh("batch:2,model:2", 4),
            *bind(f"{support.MICROBATCH} = 64"),
            "--recompute=yes",
        ],
        ["--rewrites=no", ONE],
        thorough([ONE]),
        thorough([*support.mesh("batch:4", 4), "--shard_state=yes", "--checkpoint_format=orbax"]),
    ],
)
def test_a_teacher_of_another_kind_gives_pytorchs_losses(home, tmp_path, more):
    succeed(*taught_by_other(home, tmp_path), *more)
    np.testing.assert_allclose(losses(tmp_path), EXPECTED["other"], atol=1e-4)


def test_the_student_alone_is_saved_and_used(home, tmp_path):
    names = support.weights(home / "run/model.ckpt-10")
    assert not any("teacher" in name or "decoder/block_001" in name for name in names)
    assert any("encoder/block_001" in name for name in names)
    succeed(
        "export", f"--model_dir={home}/run", "--format=huggingface", f"--export_dir={tmp_path}/hf"
    )
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["num_layers"], config["num_decoder_layers"]) == (2, 1)
    succeed("export", f"--model_dir={home}/run", "--format=bundle", f"--export_dir={tmp_path}/own")
    assert str(home) not in (tmp_path / "own/operative_config.gin").read_text()


def test_it_resumes_exactly_and_follows_a_moved_teacher(home, tmp_path):
    later = shutil.ignore_patterns("*ckpt-8*", "*ckpt-10*")
    run = shutil.copytree(home / "run", tmp_path / "run", ignore=later)
    config = run / "operative_config.gin"
    config.write_text(config.read_text().replace("teacher'", "gone'"))
    assert "Cannot use --teacher" in refuse("train", f"--model_dir={run}", ONE)
    out = succeed("train", f"--model_dir={run}", f"--teacher={home}/teacher", ONE)
    assert "4 to 10" in out and "other weights" not in out
    support.assert_same_weights(home / "run/model.ckpt-10", run / "model.ckpt-10")


def test_the_layers_kept_are_the_first_the_last_and_those_between():
    assert [evenly_spaced(n, 6) for n in (1, 2, 6)] == [[0], [0, 5], [0, 1, 2, 3, 4, 5]]
    assert evenly_spaced(4, 24) == [0, 8, 15, 23]
    assert all(len(set(evenly_spaced(n, of))) == n for of in range(1, 25) for n in range(1, of + 1))


def test_a_kept_layer_has_the_weights_of_its_place_in_the_teacher(tmp_path):
    deep = [*bind("decoder/make_layer_stack.num_layers = 3"), f"--train_file={PAIRS}", "--steps=1"]
    succeed(*support.tiny(tmp_path / "deep", None), *deep)
    flags = [f"--pretrained={tmp_path}/deep", f"--model_dir={tmp_path}/run", *deep[1:], ONE]
    with support.training_step(*flags, "--keep_decoder_layers=2") as started:
        stored = {name: one.name for name, one in started.sources.stored.items()}
    layer = "decoder/block_00{}/layer_000/SelfAttention/q".format
    assert (stored[layer(0)], stored[layer(1)]) == (layer(0), layer(2)) and layer(2) not in stored
    assert "has 3 decoder layers" in refuse("train", *flags, "--keep_decoder_layers=4")


@pytest.mark.parametrize("rewrites", ["yes", thorough("no")])
def test_a_narrower_student_from_scratch_with_a_table_of_another_size(home, tmp_path, rewrites):
    flags = [f"--gin_file={DATA}/tiny.gin", f"--teacher={home}/teacher", f"--train_file={PAIRS}"]
    flags += [*bind("Unitransformer.vocab_divisor = 192"), "--steps=30", "--log_every=1", ONE]
    flags += ["--true_target_share=0", f"--rewrites={rewrites}"]
    succeed("train", f"--model_dir={tmp_path}", *flags)
    assert support.weights(tmp_path / "model.ckpt-30")["shared/embedding"].shape == (192, 16)
    assert losses(tmp_path)[-5:].mean() < 0.8 * losses(tmp_path)[0]


def test_the_plan_counts_a_teacher_in_bfloat16(home):
    flags = ["plan", "--target=L4", "--estimate", "--json", f"--pretrained={home}/untrained"]
    alone, taught = (
        json.loads(succeed(*flags, *more)) for more in ([], [f"--teacher={home}/teacher"])
    )
    assert taught["memory_parts"]["teacher"] == 2 * 123_712
    for part in ("weights", "optimizer", "gradients"):
        assert taught["memory_parts"][part] == alone["memory_parts"][part]
    assert taught["estimated_bytes_per_device"] >= alone["estimated_bytes_per_device"] + 2 * 123_712
    assert 1.25 < taught["flops_per_step"] / alone["flops_per_step"] < 1.4


def test_inputs_without_targets_get_the_teachers_and_a_stop_loses_one_part(
    home, tmp_path, monkeypatch
):
    inputs, greedy = (lines(REFERENCE / name) for name in ("inputs.txt", "t5_1_1/greedy.txt"))
    rows = [{"input": text} for text in inputs] + [{"input": "spell: 1", "target": "nine"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [
        *shallow(home, tmp_path / "run"),
        *EXPECTED["flags"],
        f"--train_file={tmp_path}/rows.jsonl",
        ONE,
    ]
    monkeypatch.setattr(teacher_targets, "PART_INPUTS", 5)
    write, calls = teacher_targets._targets, []

    def interrupted_once(*arguments):
        calls.append(arguments[1])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(teacher_targets, "_targets", interrupted_once)
    assert support.run(*flags).code == 130
    assert f"targets for {len(inputs) - 5} inputs" in succeed(*flags)
    (folder,) = (tmp_path / "run/data").iterdir()
    assert list(parallel.teachers_targets(str(folder))) == greedy

    # The same pairs in a file give the same run, so the true target was kept.
    pairs = [*zip(inputs, greedy, strict=True), ("spell: 1", "nine")]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    plain = [*shallow(home, tmp_path / "plain"), *EXPECTED["flags"], ONE]
    succeed(*plain, f"--train_file={tmp_path}/pairs.tsv")
    assert losses(tmp_path / "run").tolist() == losses(tmp_path / "plain").tolist()
    assert not (tmp_path / "plain/data").exists()

    moved = (tmp_path / "run").rename(tmp_path / "moved")
    out = succeed("train", f"--model_dir={moved}", "--steps=12", ONE)
    assert "10 to 12" in out and "Writing" not in out and "starts over" not in out


@pytest.mark.parametrize(
    ("name", "text", "gaps"),
    [
        ("a.txt", "One, two.\n\nThree.\n", ["One, two.", "Three."]),
        ("a.csv", 'id,text\n1,"One, two."\n2,Three.\n', ["One, two.", "Three."]),
        ("a.csv", "text\nOne, two.\nThree.\n", ["One, two.", "Three."]),
        ("a.csv", "text,label\nOne.,yes\nThree.,\n", ["Three."]),
        ("a.txt", "One is here.\tIt is so indeed.\nThree.\t\n", ["Three."]),
        (
            "a.jsonl",
            '{"text": "One.", "answer": []}\n{"text": "Three.", "answer": null}',
            ["Three."],
        ),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Three."}]}', ["Three."]),
        ("a.csv", "text,score,stars\nOne.,1,2\n", "cannot tell which"),
        ("a.jsonl", '{"text": "One."}\n' * 300 + '{"text": "Two.", "label": "yes"}', "Later rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_which_inputs_lack_a_target(name, text, gaps, tmp_path):
    (tmp_path / name).write_text(text)

    def found():
        return list(teacher_targets._inputs_without_targets(str(tmp_path / name), ReadOptions()))

    if isinstance(gaps, str):
        with pytest.raises(UsageError, match=gaps):
            found()
    else:
        assert found() == gaps


def test_python_gives_inputs_alone(home, tmp_path):
    recipe = dict(flag[2:].split("=") for flag in EXPECTED["flags"])
    data = iter(["spell: 6 0", ("spell: 1", None), ("spell: 2", "nine")])
    flags = {"teacher": home / "teacher", "keep_decoder_layers": 1, "cpu_devices": 1}
    assert meshrun.train(data, model_dir=tmp_path, **flags, **recipe).model.step == 10
    (folder,) = tmp_path.glob("data/teacher-*")
    assert list(parallel.teachers_targets(str(folder))) == ["six zero", "one"]


def test_a_job_is_taught_too(home, tmp_path):
    models = shallow(home, "")[1:3]
    succeed("prepare", tmp_path / "job", *models, *RECIPE, ONE)
    flags = ["train", f"--job={tmp_path}/job", f"--model_dir={tmp_path}/run"]
    assert "prepared with other weights" in refuse(*flags, f"--teacher={home}/untrained")
    succeed(*flags, f"--teacher={shutil.copytree(home / 'teacher', tmp_path / 'moved')}")
    np.testing.assert_allclose(losses(tmp_path / "run"), EXPECTED["shallow"], atol=1e-4)
    unlabelled = ["prepare", tmp_path / "other", *models, f"--train_file={REFERENCE}/inputs.txt"]
    assert "meshrun predict" in refuse(*unlabelled, "--steps=1")


@pytest.mark.thorough
def test_two_hosts_write_targets_and_learn_from_them(home, launch, tmp_path):  # noqa: F811
    flags = [*shallow(home, tmp_path), *EXPECTED["flags"], f"--train_file={REFERENCE}/inputs.txt"]
    assert "on 2 hosts" in finish(launch(*flags))[0].out
    (folder,) = (tmp_path / "data").iterdir()
    assert list(parallel.teachers_targets(str(folder))) == lines(REFERENCE / "t5_1_1/greedy.txt")


@pytest.mark.thorough
def test_a_language_model_is_taught_on_plain_text(tmp_path):
    """A student that is its teacher has nothing to learn from it."""
    flags = [
        *bind("run.model_type = 'lm'", "make_layer_stack.layers = [@SelfAttention]"),
        "--steps=1",
    ]
    succeed(*support.tiny(tmp_path / "lm"), *flags)
    models = [f"--pretrained={tmp_path}/lm", f"--teacher={tmp_path}/lm", f"--train_file={PAIRS}"]
    flags = ["--true_target_share=0", "--dropout=0", "--steps=1", ONE]
    succeed("train", f"--model_dir={tmp_path}/run", *models, *flags)
    assert abs(losses(tmp_path / "run")[0]) < 1e-6
    assert "has model_type 'lm'" in refuse(
        *support.tiny(tmp_path / "other"), models[1], "--steps=1"
    )


@pytest.mark.thorough
def test_lora_learns_from_a_teacher(home, tmp_path):
    succeed(*taught_by_other(home, tmp_path), "--lora_rank=2", ONE)
    assert losses(tmp_path)[0] == pytest.approx(EXPECTED["other"][0], abs=1e-4)
    assert all(
        "/lora_" in n for n in support.weights(tmp_path / "model.ckpt-10").keys() - {"global_step"}
    )


@pytest.mark.parametrize("file", [PAIRS, REFERENCE / "inputs.txt"])
def test_another_vocabulary_is_refused_before_any_work(home, tmp_path, file):
    flags = [f"--gin_file={DATA}/tiny.gin", "--vocabulary=bytes", f"--teacher={home}/teacher"]
    message = refuse(
        "train", *flags, f"--train_file={file}", "--steps=1", f"--model_dir={tmp_path}/run", ONE
    )
    assert "has another vocabulary than the student" in message
    assert not list(tmp_path.glob("run/data"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--teacher_temperature=2"], "has no effect without --teacher"),
        (["--keep_decoder_layers=1"], "needs a model"),
        (["--keep_decoder_layers=1", "--lora_rank=2"], "LoRA's adapters need their base"),
        (
            ["--teacher=/no/such/model"],
            "Cannot use --teacher /no/such/model. There is no checkpoint",
        ),
    ],
)
def test_mistakes(tmp_path, flags, message):
    assert message in refuse(*support.tiny(tmp_path), "--steps=1", *flags)
