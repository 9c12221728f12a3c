"""meshrun's losses against those recorded from the original."""

import numpy as np
import pytest
from support import (
    DATA,
    MICROBATCH,
    REFERENCE,
    TOY,
    bind,
    losses,
    mesh,
    placement,
    run_process,
    succeed,
    thorough,
    toy,
)

MESHES = {"batch:1": 1, "batch:4": 4, "batch:2,model:2": 4, "model:4": 4}
# Every mesh and every count. tools/checks/parity.py runs the full product.
LAYOUTS = [
    ("t5_1_0", "batch:1", 1),
    ("t5_1_0", "batch:2,model:2", 4),
    ("t5_1_1", "batch:4", 1),
    ("t5_1_1", "model:4", 2),
    thorough("t5_1_0", "batch:4", 2),
    thorough("t5_1_0", "model:4", 1),
    thorough("t5_1_1", "batch:1", 4),
    thorough("t5_1_1", "batch:2,model:2", 2),
]
RECORDED = sorted(path.name for path in (DATA / "recorded").iterdir() if path.is_dir())


def test_at_the_optimization_level_that_users_run(tmp_path):
    """The other tests compile at XLA's lowest, which is faster for tiny programs."""
    layout = [*mesh("batch:2,model:2", 4), *bind(f"{MICROBATCH} = 128")]
    trained = run_process(*toy("t5_1_1", tmp_path), *layout, XLA_FLAGS="")
    assert trained.code == 0 and "in 2 microbatches" in trained.out, trained.err
    expected = np.loadtxt(REFERENCE / "t5_1_1" / "losses.txt")
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-4)
    model = [*TOY, f"--pretrained={REFERENCE / 't5_1_0'}", f"--input_file={REFERENCE}/inputs.txt"]
    predicted = run_process("predict", *model, XLA_FLAGS="")
    assert predicted.out == (REFERENCE / "t5_1_0" / "greedy.txt").read_text(), predicted.err


@pytest.mark.parametrize(("case", "shape", "count"), LAYOUTS)
def test_twenty_losses(case, shape, count, tmp_path):
    replicas = {"batch:4": 4, "batch:2,model:2": 2}.get(shape, 1)
    tokens = 16 * 32 // replicas // count
    out = succeed(
        *toy(case, tmp_path), *mesh(shape, MESHES[shape]), *bind(f"{MICROBATCH} = {tokens}")
    )
    assert f"in {count} microbatch" in out
    np.testing.assert_allclose(
        losses(tmp_path), np.loadtxt(REFERENCE / case / "losses.txt"), rtol=1e-4
    )
    report = placement(tmp_path)
    assert report["ok"] and not report["warnings"]
    assert [row["ops_executed"] > 0 for row in report["devices"]] == [True] * MESHES[shape]


def test_a_changed_setting_breaks_the_match(tmp_path):
    succeed(*toy("t5_1_0", tmp_path), *bind("AdafactorOptimizer.decay_rate = 0.79"))
    expected = np.loadtxt(REFERENCE / "t5_1_0" / "losses.txt")
    assert np.abs(losses(tmp_path) / expected - 1).max() > 1e-4


def recorded(case, model_dir, *more, flags=()):
    start = f"run.init_checkpoint = '{DATA / 'recorded' / case / 'model.ckpt-0'}'"
    arguments = [f"--gin_file={case}.gin", *bind("run.train_steps = 10", start, *more)]
    out = succeed(*TOY, f"--model_dir={model_dir}", "--log_every=1", *arguments, *flags)
    expected = np.loadtxt(DATA / "recorded" / case / "losses.txt")
    np.testing.assert_allclose(losses(model_dir), expected, rtol=1e-4)
    return out


@pytest.mark.parametrize("case", [case for case in RECORDED if case != "student_teacher"])
def test_recorded_case(case, tmp_path):
    recorded(case, tmp_path)


def test_the_teacher_loads_its_own_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    only_the_student = "tpu_estimator_model_fn.init_variable_filter = '^student/'"
    out = recorded("student_teacher", tmp_path, only_the_student)
    assert "47 variables from reference/t5_1_0/model.ckpt-1200" in out


def test_a_checkpoint_with_2019_names_loads_into_todays_model(tmp_path):
    today = ("LayerStack.dropout_rate = None", "LayerStack.norm_epsilon = None")
    assert "2019 names" in recorded("names_2019", tmp_path, *today, flags=["--verbose"])
