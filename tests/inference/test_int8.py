"""--precision=int8, and the screen that finds a float32 model's likeliest token in int8."""

import json
import random

import jax
import numpy as np
import pytest
import support
from support import PAIRS, REFERENCE, TOY, decoded, lines, refuse, run, succeed

from meshrun.errors import MeshrunError
from meshrun.inference import generation, int8_check, quantization
from meshrun.inference.decoding import screening
from meshrun.inference.results import Wanted
from meshrun.runtime.devices import hardware

LIMITS = ["--input_sequence_length=32", "--max_decode_length=32"]
INPUTS, HARD = (lines(REFERENCE / f"{name}.txt") for name in ("inputs", "hard_inputs"))
INT8 = "--precision=int8"
needs_vnni = pytest.mark.skipif(not hardware.has_vnni(), reason="needs a CPU with AVX-512 VNNI")


def flags(case):
    return [*TOY, f"--pretrained={REFERENCE / case}"]


def test_predict_score_and_eval_stay_close_to_float32(tmp_path):
    model, out = [*flags("t5_1_1"), "--cpu_devices=1", INT8], f"--output_file={tmp_path}/out"
    inputs = f"--input_file={REFERENCE / 'inputs.txt'}"
    assert "int8 passes its check" in succeed("predict", *model, *LIMITS, inputs, out)
    assert lines(tmp_path / "out") == lines(REFERENCE / "t5_1_1" / "greedy.txt")
    said = succeed("score", *model, inputs, f"--target_file={REFERENCE / 'targets.txt'}", out)
    assert "passes its check" not in said  # The pass is remembered.
    ours, exact = (np.loadtxt(p) for p in (tmp_path / "out", REFERENCE / "t5_1_1" / "scores.txt"))
    np.testing.assert_allclose(ours, exact, rtol=0.05, atol=0.05)
    assert np.abs(ours - exact).max() > 1e-3
    (tmp_path / "pairs.tsv").write_text("".join(f"{line}\n" for line in lines(PAIRS)[:20]))
    succeed("eval", *model, *LIMITS, f"--eval_file={tmp_path}/pairs.tsv", out)
    assert json.loads((tmp_path / "out").read_text())["exact_match"] >= 90


def test_results_do_not_depend_on_neighbours_and_the_weights_are_small():
    with support.text_model(*flags("t5_1_0"), *LIMITS, INT8) as model:
        expected, rng = decoded(model, HARD), random.Random(0)
        for count in (1, 5, 20):
            picks = rng.sample(range(len(HARD)), count)
            assert decoded(model, [HARD[i] for i in picks]) == [expected[i] for i in picks]
        held = model.runner.weights.arrays
    integers = {name for name, array in held.items() if array.dtype.itemsize == 1}
    assert "shared/embedding" in integers and not any("/wo/" in name for name in integers)
    as_floats = sum(4 * array.size for name, array in held.items() if "int8_" not in name)
    assert sum(array.nbytes for array in held.values()) < 0.6 * as_floats


@pytest.mark.parametrize("vnni", [False, pytest.param(True, marks=needs_vnni)])
def test_a_mesh_and_either_kind_of_byte_give_the_predictions(vnni, monkeypatch):
    monkeypatch.setattr(hardware, "has_vnni", lambda: vnni)
    mesh = ["--cpu_devices=4", *support.mesh("batch:2,model:2", 4)]
    with support.text_model(*flags("t5_1_0"), *LIMITS, INT8, *mesh) as model:
        assert model.predict(INPUTS) == lines(REFERENCE / "t5_1_0" / "greedy.txt")
        table = model.runner.weights.arrays["shared/embedding"]
    assert table.dtype == ("uint8" if vnni else "int8") and not table.is_fully_replicated


def test_a_model_that_int8_ruins_is_refused(monkeypatch):
    """A huge input that attention's weights undo is harmless in float32, and drowns the rest."""

    def with_outlier(name, value):
        if "Attention/" in name and name[-2:] in ("/q", "/k", "/v"):
            value[0] /= 1e4
        elif name.endswith("layer_000/rms_norm/scale") and name.startswith("encoder"):
            value[0] *= 1e4
        return value

    def of_the_encoder(name, value):
        return with_outlier(name, value) if name.startswith("encoder") else value

    monkeypatch.setattr(
        int8_check, "TOLERANCE", int8_check.TOLERANCE + 1e-9
    )  # No earlier pass counts.
    with support.text_model(*flags("t5_1_0"), *LIMITS) as model:
        support.change_weights(model, of_the_encoder)
        assert model.predict(INPUTS) == lines(REFERENCE / "t5_1_0" / "greedy.txt")
    with support.text_model(*flags("t5_1_0"), *LIMITS, INT8) as model:
        support.change_weights(model, of_the_encoder)
        for use in (model.predict, lambda x: model.score(model.scored_examples([(x[0], "one")]))):
            with pytest.raises(MeshrunError, match=r"does not keep its results in int8.*Leave out"):
                use(INPUTS)


@pytest.mark.parametrize("case", ["lm", *map(support.thorough, ("delimited_lm", "experts"))])
def test_other_kinds_of_model_pass_their_check(case):
    recorded = [f"--pretrained={support.DATA}/recorded/{case}", f"--gin_file={case}.gin"]
    with support.text_model(*TOY, *recorded, "--max_decode_length=4", INT8) as model:
        with support.overheard() as said:
            groups = list(
                generation.candidates(model, INPUTS[:2], Wanted(log_probs=True), lambda: None)
            )
        results = list(generation.in_full(model, INPUTS[:2], groups))
        scores = model.score(
            model.scored_examples([(x, r.text) for x, r in zip(INPUTS, results, strict=False)])
        )
    assert any("int8 passes its check" in message for message in said)
    assert [result.log_prob for result in results] == pytest.approx(scores, abs=1e-3)


def test_where_int8_cannot_work(tmp_path):
    assert "is for predict, score and eval" in refuse(*support.tiny(tmp_path), INT8)
    export = ["export", *flags("t5_1_0"), f"--export_dir={tmp_path}/new"]
    assert "--quantization=int8" in refuse(*export, INT8)
    assert "only for --format=ctranslate2" in run(*export, "--quantization=int8").err


def test_rounding_keeps_a_table_with_lopsided_columns():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(500, 32)) * rng.lognormal(0, 1, 32) + rng.normal(0, 30, 32)
    table[:, 0], table[0] = 7, 0

    def error(balances_columns):
        values, (scale, by_input, mean) = quantization.quantize(table, balances_columns, "int8")
        floats = values * scale[:, None]
        return np.abs((floats * by_input + mean if balances_columns else floats) - table)[1:].mean()

    assert error(True) < error(False) / 5


@needs_vnni
@pytest.mark.parametrize(("spread", "is_enough"), [(1, True), (1e-4, False)])
def test_the_screen_finds_the_likeliest_token_or_says_that_it_cannot(spread, is_enough):
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(4096, 64)).astype("f"), rng.normal(size=(64, 64)).astype("f")
    table[:200] = 3 * hidden[0] + spread * table[:200] * 3  # Close together, they defeat int8.
    table[7] = table[3] = 9 * hidden[1]  # Of equals, the first wins.
    screen, matters = screening.of_table(table), np.ones(64, bool)
    best, enough = jax.jit(screening.likeliest)(hidden, table, screen, matters, True)
    logits = hidden.astype(np.float64) @ table.T
    found = np.take_along_axis(logits, np.asarray(best.ids), 1)[:, 0]
    np.testing.assert_allclose(found, logits.max(-1), rtol=1e-6)
    assert (enough, best.ids[1, 0]) == (is_enough, 3)


@needs_vnni
def test_screening_changes_no_prediction(monkeypatch):
    monkeypatch.setattr(screening, "SMALLEST_VOCABULARY", 0)
    monkeypatch.setattr(screening, "CANDIDATES", 2)
    with support.text_model(*flags("t5_1_1"), *LIMITS) as model:
        assert model.predict(HARD) == lines(REFERENCE / "t5_1_1" / "hard_greedy.txt")
        assert all(slots.screened_table for slots in model.runner._slots.values())
        # A screen whose bounds are too low.
        screens = model.runner.weights._screens
        screens.update(jax.tree.map(lambda x: 0 * x if x.shape[0] == 128 else x, screens))
        assert model.predict(HARD) != lines(REFERENCE / "t5_1_1" / "hard_greedy.txt")
