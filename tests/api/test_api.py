"""`meshrun.load` and `meshrun.train`, as a notebook uses them."""

import contextlib
import logging
import re
import subprocess
import sys

import gin
import jax
import numpy as np
import pandas as pd
import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, copy_of, lines

import meshrun
from meshrun.api import arguments
from meshrun.checkpoints.formats.bundle import Bundle
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import UsageError

INPUTS, HARD, TARGETS = (
    lines(REFERENCE / f"{n}.txt") for n in ("inputs", "hard_inputs", "targets")
)
TOY = {"module_import": "toy_task", "cpu_devices": 1}
LIMITS = {"input_sequence_length": 32, "max_decode_length": 32}  # As the original had them.
# One of the hard inputs never ends.
pytestmark = pytest.mark.filterwarnings("ignore:.*reached the limit")
TINY = {"gin_file": DATA / "tiny.gin", "vocabulary": VOCABULARY, "cpu_devices": 1}


def expected(name, case="t5_1_0"):
    return lines(REFERENCE / case / f"{name}.txt")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return meshrun.load(copy_of("t5_1_0", tmp_path_factory.mktemp("api")), **TOY, **LIMITS)


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, duration_secs, **_):
        if event == "/jax/core/compile/backend_compile_duration":  # Also for a hit in the cache.
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_predictions_and_scores_are_the_originals(model, capfd):
    assert model.predict(HARD) == expected("hard_greedy") and model.step == 1200
    scores = model.score(pd.Series(INPUTS), iter(TARGETS))
    np.testing.assert_allclose(scores, np.float64(expected("scores")), atol=1e-3)
    assert {type(score) for score in scores} == {float}
    assert (
        model.predict([]) == model.score([], []) == model.predict([], choices=["one", "two"]) == []
    )
    assert capfd.readouterr() == ("", "")


def test_two_models_share_a_process_and_a_second_call_compiles_nothing(
    model, tmp_path, monkeypatch, request
):
    request.addfinalizer(gin.clear_config)
    gin.parse_config("d_model = 7")
    level = logging.getLogger("jax").level
    other = meshrun.load(copy_of("t5_1_1", tmp_path), **TOY)
    with compilations() as first:
        assert other.predict(INPUTS[:10]) == expected("greedy", "t5_1_1")[:10]
    assert model.predict(HARD) == expected("hard_greedy") != expected("hard_greedy", "t5_1_1")
    monkeypatch.setattr(Bundle, "read", None)  # Nor does it read the weights again.
    with compilations() as second:
        assert other.predict(INPUTS[10:20]) == expected("greedy", "t5_1_1")[10:20]
    assert first and not second
    assert gin.config_str().count(" = ") == 1 and gin.query_parameter("%d_model") == 7
    assert logging.getLogger("jax").level == level


def test_beam_size_holds_for_one_call(model):
    assert model.predict(HARD, beam_size=4) == expected("hard_beam") != expected("hard_greedy")
    assert model.predict(HARD) == expected("hard_greedy")


def test_a_seed_makes_sampling_repeatable(model):
    def sample(seed, **more):
        return model.predict(HARD, temperature=2, seed=seed, **more)

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, keep_top_k=1) == sample(1, top_p=1e-6) == expected("hard_greedy")


def test_beams_cannot_sample(model):
    with pytest.raises(UsageError, match="cannot sample"):
        model.predict(HARD, beam_size=2, temperature=1)


def test_what_was_cut_is_a_warning_at_every_call(model):
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            model.score(["spell: 1 " * 30, "spell: 1"], ["one", "one"])
        assert [str(one.message)[:30] for one in caught] == ["1 input truncated to 32 tokens"]
    with pytest.warns(UserWarning, match="limit of 2 tokens"):
        assert model.predict(["spell: 1 2 3"], max_decode_length=2) == ["one two"]


def test_choices(model):
    texts, choices = ["spell: 2", "spell: 1"], ["one", "two"]
    assert model.predict(texts, choices=choices) == ["two", "one"]
    odds = np.exp(model.score(texts[:1] * 2, choices))
    found = model.choice_probabilities(texts, choices)[0]
    assert found == pytest.approx(dict(zip(choices, odds / odds.sum(), strict=True)), rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict("spell: 1"), "For one, write ['spell: 1']"),
        (lambda m: m.predict(["a", None]), "inputs[1] is None"),
        (lambda m: m.predict({"a", "b"}), "must be a list of strings"),
        (lambda m: m.predict(pd.DataFrame({"text": ["a"]})), "Give one column"),
        (lambda m: m.predict(["a"], beam_size=0), "at least 1, not 0"),
        (lambda m: m.predict(["a"], beam_size=[1, 2]), "takes one value as beam_size"),
        (lambda m: m.predict(["a"], temperature=float("nan")), "at least 0"),
        (lambda m: m.predict(["a"], top_p=2), "top_p must be at most 1"),
        (lambda m: m.predict(["a"], keep_top_k=0), "-1 or a count"),
        (lambda m: m.predict(["a"], choices="a,b"), "choices must be a list"),
        (lambda m: m.predict(["a"], choices=["a", "b"], beam_size=2), "does not apply"),
        (lambda m: m.score(["a", "b"], ["c"]), "inputs has 2 and targets has 1"),
        (lambda m: meshrun.load(m.name, beam=4), "Did you mean beam_size?"),
        (lambda m: meshrun.load(m.name, model_dir="x"), "as its first argument"),
        (lambda m: meshrun.load(m.name, checkpoint_step=5, **TOY), "Its steps are 0, 1200"),
        (lambda m: meshrun.load("./absent/model"), "There is no checkpoint at"),
        (lambda m: meshrun.load(None), "needs a path or a hub name"),
    ],
)
def test_bad_calls(call, message, model):
    with pytest.raises(UsageError, match=re.escape(message)):
        call(model)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([("a", "0"), ["b", 1]], {}),
        (zip("ab", np.arange(2), strict=True), {}),
        ([{"label": 0, "text": "a"}, {"text": "b", "label": 1}], {}),
        (pd.DataFrame({"label": [0, 1], "id": [7, 8], "text": ["a", "b"]}, index=[5, 2]), {}),
        (pd.DataFrame({"y": ["0", "1"], "x": ["a", "b"]}), {"input_column": "x"}),
        (pd.DataFrame([("a", 0), ("b", 1)]), {}),
    ],
)
def test_pairs_from_python(data, options):
    assert arguments.pairs("data", data, ReadOptions(**options)) == [("a", "0"), ("b", "1")]


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [
        ([], {}, "data has no examples"),
        (["ab", "cd"], {}, "Row 0 of data is 'ab'"),
        ({"a": "b"}, {}, "must be a list of pairs"),
        (pd.DataFrame({"text": ["a", "b"], "label": ["x", None]}), {}, "target in row 1 of data"),
        (pd.DataFrame(dict.fromkeys("xyz", ("a",))), {}, "cannot tell which of its 3 columns"),
        ([("a", "b")], {"validation_data": [("a",)]}, "Row 0 of validation_data"),
        ([("a", "b")], {"train_file": "x.tsv"}, "Give one of the two"),
        ([("a", "b")], {"objective": "lm"}, "needs a text file"),
        ([("a", "b")], {"step": 1}, "Did you mean steps?"),
        ([("a", "b")], {"steps": 0}, "steps must be at least 1"),
    ],
)
def test_bad_training_calls_write_nothing(data, more, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        meshrun.train(data, model_dir=tmp_path / "model", **more)
    assert not (tmp_path / "model").exists()


def test_a_dataframe_trains_as_its_file_does(tiny_run, tmp_path, capfd):
    pairs = [line.split("\t") for line in lines(PAIRS)]
    frame = pd.DataFrame(pairs, columns=["q", "a"])[["a", "q"]]
    flags = {**TINY, "steps": 4, "log_every": 1, "input_column": "q", "eval_every": 4}
    call = {"model_dir": tmp_path, "validation_data": pairs[:8], **flags}
    metrics, trained = meshrun.train(frame, **call)
    support.assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert metrics["loss"] == support.losses(tiny_run)[-1] and metrics["step"] == trained.step == 4
    out, err = capfd.readouterr()
    assert not out and [line.split()[0] for line in err.splitlines()] == [
        *["Reading"] * 2,
        *["step"] * 4,
        "validation",
    ]

    inputs, targets = zip(*pairs[:8], strict=True)
    tokens = sum(len(target.split()) + 1 for target in targets)
    loss = -sum(trained.score(inputs, targets)) / tokens
    assert metrics["validation/loss"] == pytest.approx(loss, rel=1e-4)
    assert meshrun.train(frame, **call).metrics == metrics
    assert "Nothing to do" in capfd.readouterr().err


def test_with_keep_best_the_result_is_the_best_checkpoint(tmp_path):
    held_out = {
        "validation_data": REFERENCE / "validation.tsv",
        "eval_examples": 8,
        "eval_every": 1,
    }
    # An untrained model gets nothing right, and of equal results the earliest is the best.
    best = {"keep_best": True, "eval_metric": "exact_match"}
    result = meshrun.train(PAIRS, model_dir=tmp_path, steps=2, **held_out, **best, **TINY)
    assert result.model.step == result.metrics["step"] == 1
    assert result.metrics["validation/exact_match"] == 0


_LATER_PROCESS = """
import sys, meshrun
print(meshrun.load(sys.argv[1], cpu_devices=1).score(["spell: 1"], ["one"]))
assert "tensorflow" not in sys.modules
"""


def test_a_later_process_loads_from_the_cache_without_tensorflow(tiny_run):
    scores = meshrun.load(tiny_run, cpu_devices=1).score(["spell: 1"], ["one"])
    command = [sys.executable, "-c", _LATER_PROCESS, tiny_run]
    done = subprocess.run(command, env=support.environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{scores}\n")


@pytest.mark.hub
@pytest.mark.thorough
def test_a_name_on_the_hub():
    model = meshrun.load("google-t5/t5-small", cpu_devices=1)
    texts = ["translate English to German: The house is wonderful."]
    assert model.predict(texts) == ["Das Haus ist wunderbar."]
