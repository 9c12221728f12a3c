"""The compiled step: schedules, dropout, microbatches and embedding lookups."""

import numpy as np
import pytest
from steps import SGD, one_step
from support import MICROBATCH, bind, losses, metrics, succeed, tiny, training_step, weights

from meshrun.graph.rewrites import lookups
from meshrun.graph.training import update
from meshrun.runtime.xla.programs import TrainStep


@pytest.mark.parametrize(
    ("bindings", "formula"),
    [
        (
            [
                "run.learning_rate_schedule = @learning_rate_schedule_noam",
                "learning_rate_schedule_noam.warmup_steps = 4",
                "learning_rate_schedule_noam.linear_decay_fraction = 0.5",
            ],
            lambda step: max(step, 4) ** -0.5 * min(1, (10 - step) / 5),
        ),
        (
            [
                "run.learning_rate_schedule = [@linear_warmup, @linear_decay, 0.1]",
                "linear_warmup.steps_or_fraction = 3",
                "run.total_run_steps = 20",
                "linear_decay.steps_or_fraction = 16",
            ],
            lambda step: 0.1 * min(1, step / 3) * min(1, (20 - step) / 16),
        ),
        (
            [
                "run.learning_rate_schedule = @slanted_triangular",
                "slanted_triangular.cut_fraction = 0.5",
            ],
            lambda step: 0.01 * (1 + 31 * (step / 5 if step < 5 else 2 - step / 5)) / 32,
        ),
    ],
)
def test_schedules_follow_their_formulas(bindings, formula, tmp_path):
    succeed(*tiny(tmp_path), "--steps=10", "--log_every=1", *bind(*bindings))
    rates = [record["learning_rate"] for record in metrics(tmp_path)]
    np.testing.assert_allclose(rates, [formula(step) for step in range(10)], rtol=1e-5)


def test_adafactors_decay_rate_follows_the_step(tmp_path):
    """From empty slots, v = (1 - decay) * g^2, and 1 - decay = (step + 1) ** -0.8."""
    with training_step(*tiny(tmp_path), "--steps=1", *bind("dropout_rate = 0.0")) as run:
        slots = [one_step(run, number=n)[0]["decoder/rms_norm/scale_slot_v"] for n in (0, 1, 999)]
    np.testing.assert_allclose(slots[1] / slots[0], 2**-0.8, rtol=1e-4)
    np.testing.assert_allclose(slots[2] / slots[0], 1000**-0.8, rtol=1e-4)


def test_each_microbatch_step_and_seed_draws_fresh_dropout(tmp_path):
    with training_step(*tiny(tmp_path), "--steps=1", *bind(f"{MICROBATCH} = 128")) as run:
        assert run.job.plan.microbatches == 2
        rows = next(run.data.batches(4, None)).features

        def loss(microbatch, **when):
            """With the same rows in one microbatch, and nothing in the other."""
            features = {name: np.zeros((8, v.shape[1]), np.int32) for name, v in rows.items()}
            for name in rows:
                features[name][microbatch::2] = rows[name]
            return float(one_step(run, features, **when)[1]["loss"])

        assert loss(0) == loss(0)
        assert len({loss(0), loss(1), loss(0, number=1), loss(0, seed=1)}) == 4


def test_the_mesh_does_not_change_dropout(tiny_run, tmp_path):
    shape = bind("run.mesh_shape = 'batch:2,model:2'")
    succeed(*tiny(tmp_path, devices=4), *shape, "--steps=4", "--log_every=1")
    np.testing.assert_allclose(losses(tmp_path), losses(tiny_run), rtol=1e-5)


def test_memory_does_not_grow_with_microbatches(tmp_path):
    def temporary_bytes(batch, tokens):
        settings = [f"--batch_size={batch}", *bind(f"{MICROBATCH} = {tokens}")]
        with training_step(*tiny(tmp_path), "--steps=1", *settings) as run:
            return run.step.compiled.memory_analysis().temp_size_in_bytes

    two = temporary_bytes(8, 128)
    assert temporary_bytes(64, 128) <= 1.02 * two
    assert temporary_bytes(64, 0) > 4 * two  # The same batch in one piece.


def test_bfloat16_microbatches_accumulate_in_float32(tmp_path):
    """512 equal terms: a bfloat16 sum stops growing at 256 of them."""
    settings = [
        "--precision=bfloat16",
        "--batch_size=512",
        *bind(f"{MICROBATCH} = 32", "dropout_rate = 0.0"),
    ]
    with training_step(*tiny(tmp_path), "--steps=1", *settings) as run:
        row = next(run.data.batches(1, None)).features
        repeated = one_step(run, {k: np.repeat(v, 512, 0) for k, v in row.items()})[1]
        single = one_step(run, {k: np.pad(v, [(0, 511), (0, 0)]) for k, v in row.items()})[1]
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(repeated[name], 512 * single[name], rtol=1e-4)


def test_gathered_embeddings_equal_the_one_hot_product(tmp_path, monkeypatch):
    def result(folder):
        arguments = [*tiny(tmp_path), "--steps=1", "--extra_ids=500", *bind(*SGD)]
        monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / folder))
        with training_step(*arguments) as run:
            return "scatter" in run.step.lowered.as_text(), one_step(run)[0]["shared/embedding"]

    has_scatter, gathered = result("a")
    monkeypatch.setattr(lookups, "MIN_TABLE_ROWS", 10**6)
    has_scatter_too, multiplied = result("b")
    assert (has_scatter, has_scatter_too) == (True, False)
    np.testing.assert_allclose(gathered, multiplied, atol=1e-6)


def test_one_update_for_each_shape_gives_the_update_for_each_variable(tmp_path, monkeypatch):
    def result(*bindings):
        with training_step(*tiny(tmp_path), "--steps=1", *bind(*bindings)) as run:
            return one_step(run)[0]

    shared, by_name = result(), result("AdafactorOptimizer.exclude_from_parameter_scale = ['/q']")
    monkeypatch.setattr(update, "_goes_by_shape_alone", lambda _: False)
    separate = result()
    assert shared.keys() == separate.keys()
    for name, value in separate.items():
        np.testing.assert_allclose(shared[name], value, rtol=1e-5, atol=1e-7, err_msg=name)
        assert np.allclose(by_name[name], value, atol=1e-6) != name.endswith("/q"), name


def test_an_ensemble_trains_each_member_on_its_own_rows(tmp_path):
    ensemble = bind(
        "Unitransformer.ensemble = 2", "run.ensemble_inputs = 2", "run.mesh_shape = 'ensemble:2'"
    )
    assert "Placement OK" in succeed(*tiny(tmp_path, devices=2), "--steps=2", *ensemble)
    members = weights(tmp_path / "model.ckpt-2")["decoder/rms_norm/scale"]
    assert members.shape == (2, 16) and not np.allclose(*members)


def test_the_host_sends_iterations_per_loop_steps_before_it_waits(tmp_path, monkeypatch):
    call, events = TrainStep.__call__, []

    class Unfinished:
        def is_ready(self):
            return False

        def __float__(self):
            events.append("wait")
            return 1.0

    def send(step, state, batch, number, seed):
        events.append("send")
        state, metrics = call(step, state, batch, number, seed)
        return state, (metrics | {"loss": Unfinished()} if number else metrics)

    monkeypatch.setattr(TrainStep, "__call__", send)
    succeed(*tiny(tmp_path), "--steps=6", *bind("run.iterations_per_loop = 3"))
    assert events[:7] == ["send"] * 5 + ["wait", "send"]
