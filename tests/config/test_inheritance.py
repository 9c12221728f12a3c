"""What a later run takes from a saved config, by the kind of each setting."""

import json
import logging
import shutil
import sys

import gin
import jax
import numpy as np
import pytest
import support
from support import (
    PAIRS,
    REFERENCE,
    bind,
    lines,
    metrics,
    refuse,
    succeed,
    tiny,
    training_step,
)

from meshrun.errors import PlacementError
from meshrun.io import console
from meshrun.libraries.compat import mtf, seqio, tf, transformer
from meshrun.runtime.devices import hardware, runtime
from meshrun.settings import saved_config
from meshrun.settings.fields import PREFIX, Section
from meshrun.settings.gin_names import section_of
from meshrun.settings.origin import CHOSEN

HELD_OUT, INPUTS = REFERENCE / "validation.tsv", REFERENCE / "inputs.txt"


def using(command, model_dir, *more):
    return succeed(command, f"--model_dir={model_dir}", "--cpu_devices=1", *more)


def fine_tuning(start, model_dir, file=PAIRS):
    return [
        "train",
        f"--pretrained={start}",
        f"--model_dir={model_dir}",
        f"--train_file={file}",
        "--cpu_devices=1",
    ]


def without_lengths(arguments, folder):
    text = (support.DATA / "tiny.gin").read_text().replace("utils.run.sequence_length", "# ")
    (folder / "unsized.gin").write_text(text)
    return [f"--gin_file={folder}/unsized.gin" if "tiny.gin" in a else a for a in arguments]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("d_model", Section.MODEL),
        ("encoder/my_module.MyLayer.width", Section.MODEL),
        ("utils.run.model_type", Section.MODEL),
        ("utils.run.variable_filter", Section.RUN),
        ("decoder/Unitransformer.loss_denominator", Section.RUN),
        ("meshrun/seed", Section.RUN),
        ("meshrun/encoding", Section.DATA),
        ("run.mesh_shape", Section.LAUNCH),
        ("meshrun/device", Section.LAUNCH),
    ],
)
def test_kinds(name, kind):
    assert section_of(name) is kind


def test_launch_settings_are_not_saved_and_nothing_binds_after_the_config_is_built(tmp_path):
    with training_step(*tiny(tmp_path), "--steps=1", "--placement=warn", "--seed=3") as run:
        saved = set(saved_config.values_in(run.job.config_text))
        with pytest.raises(RuntimeError, match="frozen"):
            run.placed.builder.preparer._config.bindings.bind("d_ff", 8, CHOSEN)
    assert {name for name in saved if name.startswith(PREFIX)} == {"meshrun/seed"}


def test_a_files_encoding_and_header_belong_to_that_file(tmp_path):
    old, model = tmp_path / "old.tsv", tmp_path / "m"
    old.write_bytes(("fr\ten\n" + "café\tone\n" * 9).encode("cp1252"))
    succeed(*tiny(model, old), "--steps=1", "--encoding=cp1252", "--header=yes")
    (tmp_path / "in.txt").write_text("café\n", encoding="utf-8")
    using("predict", model, f"--input_file={tmp_path}/in.txt", f"--output_file={tmp_path}/o.jsonl")
    assert json.loads(lines(tmp_path / "o.jsonl")[0])["input"] == "café"

    def scores(file):
        using("score", model, f"--input_file={file}", f"--output_file={tmp_path}/scores")
        return len(lines(tmp_path / "scores"))

    moved = shutil.copy(old, tmp_path / "moved.tsv")
    assert (scores(HELD_OUT), scores(old), scores(moved)) == (len(lines(HELD_OUT)), 9, 9)
    assert "Data: 9 examples" in using("train", model, "--steps=2")
    assert "Data: 2,000 examples" in using("train", model, "--steps=3", f"--train_file={PAIRS}")


def test_pretrained_passes_on_the_model_and_nothing_of_its_run(tiny_run, tmp_path):
    start = shutil.copytree(tiny_run, tmp_path / "start")
    with (start / "operative_config.gin").open("a") as config:
        config.write(
            "run.variable_filter = 'embedding'\nrun.total_run_steps = 7\n"
            "tpu_estimator_model_fn.init_variable_filter = 'encoder'\n"
            "run.sequence_length = {'inputs': 64, 'targets': 512}\n"
            "DenseReluDense.activation = 'tanh'\n"
        )
    with training_step(*fine_tuning(start, tmp_path / "m"), "--steps=2") as run:
        assert run.training.trained_count == 26 and set(run.sources.stored) == set(
            run.training.weights
        )
        assert run.training.lengths == {"inputs": 32, "targets": 14}
        assert "'tanh'" in run.job.config_text and "total_run_steps" not in run.job.config_text
    with training_step(
        *fine_tuning(start, tmp_path / "m"), "--steps=2", "--keep_optimizer_state"
    ) as run:
        assert set(run.sources.stored) == set(run.training.variables)


def test_a_fresh_optimizer_behaves_as_at_step_0_and_resumes_exactly(tmp_path):
    """Late in Adafactor's schedule, statistics that start at zero would stay far too small."""

    def slot(step, *more):
        start = shutil.copytree(REFERENCE / "t5_1_0", tmp_path / f"start-{step}{len(more)}")
        arrays = support.weights(start / "model.ckpt-1200") | {"global_step": np.int64(step)}
        bundle.write(str(start / "model.ckpt-1200"), arrays)
        arguments = [*fine_tuning(start, start / "m"), *bind("dropout_rate = 0.0"), *support.TOY]
        for steps in more:
            succeed(*arguments, steps)
        succeed(*arguments, "--steps=2")
        return support.weights(start / "m" / f"model.ckpt-{step + 2}")["shared/embedding_slot_v"]

    from meshrun.checkpoints.formats import bundle

    np.testing.assert_allclose(slot(1200, "--steps=1"), slot(0), rtol=1e-4)


@pytest.mark.parametrize("batch", [support.thorough(4), 32])
def test_epochs_go_on_from_the_saved_position_with_another_batch(batch, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{line}\n" for line in lines(PAIRS)[:400]))
    arguments = [*tiny(tmp_path / "m", tmp_path / "a.tsv"), "--epochs=1", "--log_every=1"]
    succeed(*arguments, "--steps=6")
    succeed(*arguments, f"--batch_size={batch}")
    records = metrics(tmp_path / "m")
    assert sum(record["examples"] for record in records) == 400 and records[-1]["examples"] > 0
    assert "Nothing to do" in succeed(*arguments, f"--batch_size={batch}")


def test_another_pretrained_model_is_refused_and_a_moved_one_is_not(tiny_run, tmp_path):
    first = shutil.copytree(tiny_run, tmp_path / "first")
    succeed(*fine_tuning(first, tmp_path / "m"), "--steps=1")
    succeed(*tiny(tmp_path / "second"), "--steps=4", "--seed=1")
    message = refuse(*fine_tuning(tmp_path / "second", tmp_path / "m"), "--steps=2")
    assert f"began from {first}/model.ckpt-4, not from {tmp_path}/second" in message
    assert "from random weights" in refuse(*fine_tuning(first, tmp_path / "second"), "--steps=9")
    first.rename(tmp_path / "moved")
    assert "resuming" in succeed(*fine_tuning(tmp_path / "moved", tmp_path / "m"), "--steps=2")


def test_a_model_directorys_weights_come_before_the_pretrained_ones(tiny_run, tmp_path):
    tuned, files = (
        support.copy_of("t5_1_0", tmp_path),
        [f"--input_file={INPUTS}", f"--output_file={tmp_path}/o"],
    )
    out = using("predict", tuned, f"--pretrained={tiny_run}", *files, *support.TOY)
    assert f"Using the weights in {tuned}, not those of {tiny_run}" in out
    assert lines(tmp_path / "o") == lines(tuned / "greedy.txt")
    assert f"from {tiny_run}/model.ckpt-4" in using(
        "predict", tmp_path / "empty", f"--pretrained={tiny_run}", *files
    )


def test_exporting_leaves_jax_as_it_was(tiny_run, tmp_path, monkeypatch):
    import meshrun

    monkeypatch.setattr(runtime, "select", lambda *_: pytest.fail("it started the runtime"))
    assert meshrun.MtfModel(tiny_run).export(tmp_path, eval_with_score=True)


@pytest.fixture
def gpu_host(monkeypatch):
    host = hardware.Host(gpus=1, driver="580.1", cuda_plugin="12")
    monkeypatch.setattr(hardware, "inspect_host", lambda: host)
    jax.devices()


def test_a_gpu_call_after_a_cpu_call_does_not_blame_the_driver(gpu_host, monkeypatch):
    monkeypatch.setattr(runtime, "_started_platforms", [])
    with pytest.raises(PlacementError, match="an earlier call in this process chose the CPU"):
        runtime.select("gpu", None, None, strict=True)


def test_the_reason_that_jaxs_plugin_logs_is_shown(gpu_host, monkeypatch):
    devices = jax.devices

    def failing(*platform):
        if platform:
            return devices(*platform)
        error = RuntimeError("Unable to load cuSPARSE. Is it installed?")
        logging.getLogger("jax._src.xla_bridge").error(
            "Jax plugin configuration error", exc_info=error
        )
        raise RuntimeError("Backend 'cuda' is not in the list of known backends")

    monkeypatch.setattr(runtime, "_started_platforms", None)
    monkeypatch.setattr(jax, "devices", failing)
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)  # As the command sets it.
    with pytest.raises(PlacementError, match="Unable to load cuSPARSE"):
        runtime.select("gpu", None, None, strict=True)


def test_jaxs_cuda_libraries_load_before_tensorflow(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "xla_cuda12.py").write_text(
        "import sys\ndef _load_nvidia_libraries(): print('tensorflow' in sys.modules)\n"
    )
    (tmp_path / "tensorflow.py").write_text("from unittest.mock import Mock\nconfig = Mock()\n")
    command = [sys.executable, "-c", "import meshrun.libraries.tensorflow_import"]
    variables = support.environment(PYTHONPATH=str(tmp_path), JAX_PLATFORMS="")
    assert support.subprocess.check_output(command, env=variables, text=True) == "False\n"


def test_seqios_folders_come_back_on_a_bare_resume_and_end_with_the_run(tmp_path):
    def folders():
        return seqio.utils._TFDS_DATA_DIR_OVERRIDE, seqio.utils.get_global_cache_dirs()

    before = folders()
    flags = [f"--t5_tfds_data_dir={tmp_path}/tfds", f"--additional_task_cache_dirs={tmp_path}/a"]
    succeed(*tiny(tmp_path / "m"), "--steps=1", *flags)
    with training_step(f"--model_dir={tmp_path}/m", "--steps=2", "--cpu_devices=1"):
        assert folders() == (f"{tmp_path}/tfds", [*before[1], f"{tmp_path}/a"])
    assert folders() == before


def test_span_corruptions_targets_follow_the_noise_and_eval_works(tmp_path):
    arguments = without_lengths(tiny(tmp_path / "m", INPUTS), tmp_path)
    flags = ["--objective=span_corruption", "--input_sequence_length=64", f"--eval_file={INPUTS}"]
    assert "(inputs 64, targets 14)" in succeed(*arguments, *flags, "--steps=1")
    using("eval", tmp_path / "m", f"--eval_file={INPUTS}", f"--output_file={tmp_path}/o")
    measured, (validated,) = (
        json.loads((tmp_path / "o").read_text()),
        support.validations(tmp_path / "m"),
    )
    assert {name: measured[name] for name in validated["metrics"]} == pytest.approx(
        validated["metrics"]
    )


def test_each_eval_file_is_validated_under_its_own_name(tmp_path):
    for name, rows in (("short", lines(HELD_OUT)[:3]), ("long", lines(HELD_OUT)[3:11])):
        (tmp_path / f"{name}.tsv").write_text("".join(f"{row}\n" for row in rows))
    files = [f"--eval_file={tmp_path}/{name}.tsv" for name in ("short", "long")]
    out = succeed(*tiny(tmp_path / "m"), "--steps=1", *files, "--eval_metric=long/loss")
    values = support.validations(tmp_path / "m")[0]["metrics"]
    assert values["loss"] == pytest.approx((values["short/loss"] + values["long/loss"]) / 2)
    assert "The best long/loss" in out and "3 examples of" in using(
        "train", tmp_path / "m", "--steps=2", "--verbose"
    )
    using("eval", tmp_path / "m", *files, "--checkpoint_step=1", f"--output_file={tmp_path}/o")
    measured = [json.loads(line)["loss"] for line in lines(tmp_path / "o")]
    assert measured == pytest.approx([values["short/loss"], values["long/loss"]], rel=1e-5)


def test_a_plain_run_and_its_own_directory_get_no_note(tmp_path):
    out = succeed(*tiny(tmp_path), "--steps=1")
    out += using("predict", tmp_path, f"--input_file={INPUTS}", f"--output_file={tmp_path}/o")
    assert "note:" not in out + using("train", tmp_path)


@gin.configurable
class Opaque(transformer.TransformerLayer):
    """Its own TensorFlow function leaves the graph with no fingerprint."""

    def __init__(self, width=2, gain=1.0):
        self.width, self.gain = width, gain

    def call(self, context, x):
        shape = mtf.Shape([mtf.Dimension("opaque", self.width)])
        scales = mtf.get_variable(context.mesh, "scales", shape, dtype=context.variable_dtype)
        return mtf.cwise(lambda y: tf.tanh(y) * self.gain, [x * mtf.reduce_sum(scales)])


def test_a_resume_with_no_fingerprint_compares_the_variables_and_says_so(tmp_path):
    arguments = [*tiny(tmp_path), *bind("encoder/make_layer_stack.layers = [@Opaque]")]
    succeed(*arguments, "--steps=1")

    def said_on_resuming(*bindings):
        resuming = training_step(*arguments, "--steps=2", *bind(*bindings))
        with console.muted(), support.overheard() as said, resuming:
            return "\n".join(said)

    said = said_on_resuming("Opaque.gain = 2.0")
    assert "warning: A layer has its own TensorFlow code" in said and "they are the same." in said
    assert "these are meant: Opaque.gain: unbound -> 2.0." in said
    message = refuse(*arguments, "--steps=2", *bind("Opaque.width = 3"))
    assert "Opaque.width: unbound -> 3" in message and "scales: [2] -> [3]" in message
    assert "note: A layer has its own TensorFlow code" in said_on_resuming()

    config = tmp_path / "operative_config.gin"
    config.write_text(config.read_text().replace("Opaque", "Gone"))
    assert "The saved config no longer builds" in said_on_resuming()
