"""Validation during training, the best checkpoint, and early stopping."""

import json
import math
import os
import signal

import pytest
import support
from support import REFERENCE, TOY, bind, refuse, succeed, tiny, validations

from meshrun.checkpoints import selection
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.inference import evaluate
from meshrun.inference.metrics.text_metrics import Measured
from meshrun.runtime.xla.programs import TrainStep

EVAL_FILE = REFERENCE / "validation.tsv"
HELD_OUT = (f"--eval_file={EVAL_FILE}", "--eval_examples=8")


@pytest.fixture
def scripted(monkeypatch):
    """Validation losses to order, since real ones cannot be made to rise and fall."""
    queue = []

    def measure(model, pairs, selection):
        loss = queue.pop(0)
        return Measured({"loss": loss, "bleu": loss}), ["" for _ in pairs]

    monkeypatch.setattr(evaluate, "pair_metrics", measure)
    return queue


def steps_in(folder):
    return ModelDirectory(str(folder)).steps()


def test_validation_changes_no_loss_and_compiles_only_its_own_programs(
    tiny_run, tmp_path, monkeypatch
):
    built, jit = [], TrainStep._jit
    monkeypatch.setattr(TrainStep, "_jit", lambda *call: built.append(call) or jit(*call))
    out = succeed(*tiny(tmp_path), "--steps=4", "--log_every=1", "--eval_every=1", *HELD_OUT)
    assert list(support.losses(tmp_path)) == list(support.losses(tiny_run))
    support.assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert len(built) == 1 and "keeps compiling" not in out
    first, *later = (record["compilations"] for record in support.metrics(tmp_path))
    assert first == 1 and len(set(later)) == 1  # The first validation compiles all that it needs.
    assert "Validating on 8 of the" in out and "validation at step 3  loss" in out
    assert [record["step"] for record in validations(tmp_path)] == [1, 2, 3, 4]

    last, same = validations(tmp_path)[-1], tmp_path / "same.tsv"
    same.write_text("".join(f"{s['input']}\t{s['target']}\n" for s in last["samples"]))
    files = [f"--eval_file={same}", f"--output_file={tmp_path / 'out.json'}"]
    out = succeed(
        "eval", f"--model_dir={tmp_path}", "--cpu_devices=1", "--max_decode_length=24", *files
    )
    separate = json.loads((tmp_path / "out.json").read_text())
    assert last["metrics"] == pytest.approx({name: separate[name] for name in last["metrics"]})
    assert "no effect" not in out


def test_a_task_is_validated_on_its_split_with_its_own_metrics(tmp_path):
    task = [*TOY, "--gin_file=dataset.gin", *bind("MIXTURE_NAME = 'toy'"), "--extra_ids=0"]
    arguments = [*tiny(tmp_path, file=None), *task, "--steps=2", "--eval_every=2"]
    assert "has no split 'dev'" in refuse(*arguments, "--validation_split=dev")
    assert "Did you mean sequence_accuracy?" in refuse(*arguments, "--eval_metric=accuracy")
    assert "of the split 'validation' of toy" in succeed(
        *arguments, "--eval_examples=8", "--verbose"
    )
    (record,) = validations(tmp_path)
    assert list(record["metrics"]) == ["loss", "sequence_accuracy"]
    assert record["samples"][0]["input"] == support.lines(EVAL_FILE)[0].split("\t")[0]


def test_pre_training_is_validated_on_plain_text_with_the_same_noise_each_time(tmp_path):
    text = REFERENCE / "inputs.txt"
    flags = ["--objective=span_corruption", "--learning_rate=0", "--steps=2", "--eval_every=1"]
    succeed(*tiny(tmp_path, text), *flags, f"--eval_file={text}")
    first, second = (record["metrics"] for record in validations(tmp_path))
    assert first == second and first.keys() == {"loss", "token_accuracy"} and first["loss"] > 1


def test_the_best_checkpoint_outlives_pruning_and_later_runs(scripted, tmp_path):
    scripted += [5, 3, 2, 4, 6, 7]
    saving = bind("run.save_checkpoints_steps = 2", "run.keep_checkpoint_max = 1")
    out = succeed(*tiny(tmp_path), "--steps=6", "--eval_every=1", "--keep_best", *HELD_OUT, *saving)
    assert "The best loss was 2, at step 3." in out and steps_in(tmp_path) == [3, 6]
    succeed(*tiny(tmp_path), "--steps=8", *saving)
    assert steps_in(tmp_path) == [3, 8]
    export = ["export", f"--model_dir={tmp_path}", "--format=huggingface"]
    out = succeed(*export, f"--export_dir={tmp_path / 'a'}", "--checkpoint_step=best")
    assert "Exported step 3 " in out
    out = succeed(*export, f"--export_dir={tmp_path / 'b'}")
    assert "Exported step 8 " in out and "best" not in out.replace(str(tmp_path), "")


def test_a_beaten_best_goes_unless_it_was_saved_anyway(scripted, tmp_path):
    scripted += [1, 2, 3, 4]
    flags = ["--steps=4", "--eval_every=1", "--keep_best", "--eval_metric=bleu"]
    succeed(*tiny(tmp_path), *flags, *HELD_OUT, *bind("run.save_checkpoints_steps = 2"))
    assert steps_in(tmp_path) == [2, 4]


def test_early_stopping_ends_the_run_for_the_same_command_and_for_followers(scripted, tmp_path):
    scripted += [3, 2, 2, 4]
    arguments = [*tiny(tmp_path), "--steps=50", "--eval_every=2", *HELD_OUT]
    out = succeed(*arguments, "--early_stopping=2")
    assert "Stopping early: loss has not improved in 2 validations since step 4." in out
    assert steps_in(tmp_path) == [4, 8]
    assert list(selection.select(ModelDirectory(str(tmp_path)), None)) == [8]
    assert "Nothing to do" in succeed(*arguments, "--early_stopping=2")
    scripted += [5]
    assert "Finished at step 10." in succeed(*arguments, "--early_stopping=3")


@pytest.mark.parametrize(("metric", "sign"), [("bleu", 1), support.thorough("loss", -1)])
def test_nan_ranks_worst_also_after_a_resume(metric, sign, scripted, tmp_path):
    scripted += [math.nan, 60 * sign, 80 * sign, 90 * sign, math.nan, 85 * sign]
    flags = ["--eval_every=1", "--keep_best", "--early_stopping=2", f"--eval_metric={metric}"]
    arguments = [*tiny(tmp_path), *flags, *HELD_OUT]
    assert f"No checkpoint is the best, since {metric} was NaN" in succeed(*arguments, "--steps=1")
    out = succeed(*arguments, "--steps=9")
    assert f"The best {metric} was {90 * sign}, at step 4. Predicting and exporting use" in out
    assert "Stopping early" in out and steps_in(tmp_path) == [1, 4, 6]
    assert [record["step"] for record in validations(tmp_path) if record["kept"]] == [2, 3, 4]
    succeed("report", tmp_path)
    assert f"step 4: loss {90 * sign}" in (tmp_path / "report.html").read_text()


def test_a_validation_that_a_signal_put_off_is_made_up(scripted, tmp_path, monkeypatch):
    call = TrainStep.__call__

    def signalled(step, state, batch, number, seed):
        if number == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return call(step, state, batch, number, seed)

    monkeypatch.setattr(TrainStep, "__call__", signalled)
    scripted += [1, 2]
    arguments = [*tiny(tmp_path), "--steps=4", "--eval_every=2", "--keep_best", *HELD_OUT]
    assert support.run(*arguments).code == 143 and scripted == [1, 2]
    succeed(*arguments, *bind("run.keep_checkpoint_max = 1"))
    assert [(r["step"], r["kept"]) for r in validations(tmp_path)] == [(2, True), (4, False)]
    assert steps_in(tmp_path) == [2, 4] and not (tmp_path / "damaged").exists()


def test_results_on_other_examples_do_not_count(scripted, tmp_path):
    scripted += [1, 8, 9]  # Step 1 is validated again, on the new examples.
    arguments = [*tiny(tmp_path), "--eval_every=1", "--early_stopping=1", *HELD_OUT]
    succeed(*arguments, "--steps=1")
    out = succeed(*arguments, "--steps=2", "--eval_examples=7")
    assert "earlier results do not count" in out and "The best loss was 8" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep_best"], "nothing to validate on"),
        (["--eval_file=absent.tsv"], "No file matches absent.tsv"),
        ([f"--eval_file={REFERENCE / 'inputs.txt'}"], "no tab between"),
        ([*HELD_OUT, "--eval_metric=blue"], "Did you mean bleu?"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(flags, message, tmp_path):
    assert message in refuse(*tiny(tmp_path / "model"), "--steps=2", *flags)
    assert not (tmp_path / "model").exists()


def test_best_needs_keep_best(tiny_run, tmp_path):
    flags = [f"--model_dir={tiny_run}", f"--export_dir={tmp_path}/x", "--checkpoint_step=best"]
    assert "Train with --keep_best" in refuse("export", *flags)
