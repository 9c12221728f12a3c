"""The user's own metrics and callbacks, from Python and on the command line."""

# ruff: noqa: F811  `launch` is a fixture.

import json
import sys

import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, refuse, succeed, tiny, validations
from two_hosts import finish, launch  # noqa: F401

import meshrun
from meshrun.errors import MeshrunError, UsageError
from meshrun.inference.metrics import own_metrics

MODULE = """
def length(targets, predictions):
    return sum(map(len, predictions)) / len(predictions)

def broken(targets, predictions):
    return 1 / 0
"""


@pytest.fixture
def few(tmp_path, monkeypatch):
    (tmp_path / "few.tsv").write_text("".join(f"{line}\n" for line in support.lines(PAIRS)[:8]))
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "few.tsv"
    sys.modules.pop("mine", None)


def train(folder, few, **more):
    usual = {"steps": 8, "eval_every": 2, "log_every": 1, "cpu_devices": 1}
    model = {"gin_file": DATA / "tiny.gin", "vocabulary": VOCABULARY}
    return meshrun.train(PAIRS, model_dir=folder, validation_data=few, **model, **usual | more)


def saved_steps(folder):
    return sorted(int(path.stem.split("-")[1]) for path in folder.glob("model.ckpt-*.index"))


@pytest.mark.parametrize(("lower_is_better", "best"), [(False, 4), (True, 6)])
def test_a_function_chooses_the_best_checkpoint(few, tmp_path, lower_is_better, best):
    scores, seen = iter([2, 5, 1, 3]), []

    def mine(inputs, targets, predictions):
        seen.append((inputs[0], targets[0], len(predictions)))
        return next(scores)

    further = {"count": lambda targets, predictions: len(targets)}
    flags = {"keep_best": True, "lower_is_better": lower_is_better}
    result = train(tmp_path / "run", few, eval_metric=mine, metrics=further, **flags)
    assert result.model.step == best and result.metrics["validation/count"] == 8
    assert [one["metrics"]["mine"] for one in validations(tmp_path / "run")] == [2, 5, 1, 3]
    assert seen == [(*support.lines(few)[0].split("\t"), 8)] * 4


def test_callbacks_see_everything_and_a_stop_resumes_exactly(few, tmp_path):
    events = []

    class Stopper:
        def on_log(self, event):
            if event.step == 3:
                event.stop()

        def on_save(self, event):
            assert support.weights(event.checkpoint)["global_step"] == event.step

    result = train(tmp_path / "run", few, callbacks=[events.append, Stopper()], metrics="chrf")
    assert result.model.step == 3
    seen = [(event.kind, event.step) for event in events]
    assert seen == [("log", 1), ("log", 2), ("validation", 2), ("log", 3), ("save", 3)]
    assert events[0].metrics["loss"] == support.losses(tmp_path / "run")[0]
    assert "chrf" in events[2].metrics and set(events[2].samples[0]) == {
        "input",
        "target",
        "prediction",
    }
    train(tmp_path / "run", few)
    train(tmp_path / "whole", few)
    support.assert_same_weights(tmp_path / "run/model.ckpt-8", tmp_path / "whole/model.ckpt-8")


def test_a_callback_that_raises_loses_no_step(few, tmp_path):
    def careless(event):
        return {1: "", 2: ""}[event.step]

    with pytest.raises(
        MeshrunError, match=r"careless raised KeyError at test_own_code.py:\d+"
    ) as caught:
        train(tmp_path / "run", few, callbacks=[careless])
    assert isinstance(caught.value.__cause__, KeyError) and saved_steps(tmp_path / "run") == [3]
    with pytest.raises(UsageError, match="is no function, and no object with any of on_log"):
        train(tmp_path / "run", few, callbacks=[object()])


def test_on_the_command_a_metric_that_raises_saves_and_a_saved_one_is_not_run(few, tmp_path):
    flags = [*tiny(tmp_path / "run"), f"--eval_file={few}", "--steps=4", "--eval_every=2"]
    failed = support.run(*flags, "--eval_metric=mine:broken")
    assert failed.code == 2 and "Traceback" not in failed.err
    assert "broken raised ZeroDivisionError at mine.py:6" in failed.err.splitlines()[-1]
    assert saved_steps(tmp_path / "run") == [2]
    sys.modules.pop("mine")
    assert "add --eval_metric=mine:broken" in refuse("train", f"--model_dir={tmp_path}/run")
    assert "mine" not in sys.modules
    assert "The best length was" in succeed(*flags, "--eval_metric=mine:length")
    assert [one["step"] for one in validations(tmp_path / "run")] == [2, 4]


def test_a_key_that_no_function_returns_stops_at_the_first_validation(few, tmp_path):
    with pytest.raises(UsageError, match=r"has no metric 'recal'\. Did you mean recall"):
        train(tmp_path / "run", few, metrics=[lambda *_: {"recall": 1}], eval_metric="recal")
    assert saved_steps(tmp_path / "run") == [2]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--eval_metric=absent:length", "Cannot import the metric absent:length"),
        ("--eval_metric=mine:lenght", "Did you mean length"),
        ("--metrics=blue", "Did you mean bleu"),
        ("--metrics=mine:length", "Metrics need data to validate on"),
    ],
)
def test_mistakes(few, tmp_path, flag, message):
    assert message in refuse(*tiny(tmp_path / "run"), "--steps=1", flag)


def test_eval_takes_own_metrics_and_t5s(few, tmp_path):
    files = [f"--eval_file={REFERENCE}/inputs.txt", f"--target_file={REFERENCE}/targets.txt"]
    files += [
        "--metrics=accuracy,mine:length,t5.evaluation.metrics:sequence_accuracy",
        "--output_file=out.json",
    ]
    greedy = REFERENCE / "t5_1_1/greedy.txt"
    model = [f"--pretrained={REFERENCE}/t5_1_1", f"--vocabulary={VOCABULARY}", "--cpu_devices=1"]
    for source in (model, [f"--predictions_file={greedy}"]):
        succeed("eval", *source, *files)
        found = json.loads((tmp_path / "out.json").read_text())
        assert found["sequence_accuracy"] == pytest.approx(found["accuracy"]) and found["accuracy"]
        assert found["length"] == len("".join(support.lines(greedy))) / found["examples"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y_true, y_pred: y_true == ["a", "b"], 1),
        (lambda preds, labels: preds == ["a", "c"], 1),
        (lambda predictions, references: references == [["a"], ["b"]], 1),
        (lambda targets, predictions, scale=7: scale, 7),
        (lambda *_: {"metric": "high"}, "Have it return a number"),
        (lambda *_: None, "gave None"),
        (lambda *_: {"loss": 1}, "would hide the loss"),
    ],
)
def test_how_a_function_is_called(function, expected):
    arguments = [own_metrics.of(function)], [("x", "a"), ("y", "b")], ["a", "c"]
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            own_metrics.measure(*arguments)
    else:
        assert own_metrics.measure(*arguments) == {"metric": expected}


ON_HOSTS = """
import sys, meshrun
from meshrun.errors import UsageError

def callback(event):
    print("called", event.kind, event.step)
    if event.step == 2 and event.kind == "log":
        event.stop()
    assert event.step != 4

flags = dict(word[2:].split("=", 1) for word in sys.argv[2:])
print("stopped at", meshrun.train(callbacks=[callback], **flags).model.step)
try:
    meshrun.train(callbacks=[callback], **flags)
except UsageError as error:
    print(error)
"""


def test_two_hosts_stop_and_fail_together(launch, tmp_path):
    first, second = finish(launch(*tiny(tmp_path), "--steps=9", "--log_every=2", script=ON_HOSTS))
    assert "called save 2" in first.out and "called" not in second.out
    assert all(
        "stopped at 2" in one.out and "raised AssertionError" in one.out for one in (first, second)
    )
    assert saved_steps(tmp_path) == [2, 4]
