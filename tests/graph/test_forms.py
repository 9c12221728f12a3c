"""Whole steps with fused attention and the other rewrites, against Mesh-TF's own ops."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import support
from steps import LANGUAGE_MODEL, one_step
from support import MICROBATCH, bind, losses, refuse, run, succeed, thorough, tiny, training_step

from meshrun.job import job_files
from meshrun.kernels import fused_attention
from meshrun.layout import forms
from meshrun.layout.forms import Forms
from meshrun.prepare import machine_settings

RATE = 2.0**20  # So large that the weights' change gives each gradient to full precision.
T5_1_1 = bind(
    "DenseReluDense.activation = ['gelu', 'linear']",
    "Unitransformer.shared_embedding_and_softmax_weights = False",
    "Unitransformer.label_smoothing = 0.1",
    "d_kv = 16",
    "num_heads = 2",
    "run.sequence_length = {'inputs': 136, 'targets': 72}",
    "run.optimizer = @SgdOptimizer",
    f"run.learning_rate_schedule = {RATE}",
)
TWO_BY_TWO = ["--cpu_devices=4", *bind("run.mesh_shape = 'batch:2,model:2'")]
NO_DROPOUT = bind("dropout_rate = 0.0")


def loss_and_gradients(folder, *flags):
    """Of packed rows, rows with one example and much padding, and a row of padding alone."""
    with training_step(*tiny(folder), "--steps=1", "--extra_ids=500", *T5_1_1, *flags) as started:
        features = {k: v.copy() for k, v in next(started.data.batches(8, None)).features.items()}
        assert features["inputs_segmentation"].max(axis=1).min() > 2
        is_kept = {n: features[f"{n}_segmentation"][5:] == 1 for n in ("inputs", "targets")}
        for name, rows in features.items():
            rows[5:] *= is_kept[name.split("_")[0]]
            rows[7] = 0
        before = jax.device_get(started.first_state())
        after, metrics = one_step(started, features)
        has_kernels = started.step.portable.kernel_check is not None
    assert has_kernels == ("--attention=fused" in flags)
    return {"loss": metrics["loss"]} | {name: (before[name] - after[name]) / RATE for name in after}


def assert_agree(found, expected):
    assert found.keys() == expected.keys() and len(expected) > 25
    for name, value in expected.items():
        assert np.abs(found[name] - value).max() <= 1e-5 * np.abs(value).max(), name
        assert np.abs(value).max() > 0


def test_loss_and_gradients_with_dropout_on_a_2x2_mesh(tmp_path):
    own = loss_and_gradients(tmp_path, "--rewrites=no")
    plain = loss_and_gradients(tmp_path, "--attention=plain")
    fused = loss_and_gradients(tmp_path, "--attention=fused", *TWO_BY_TWO)
    for found, expected in [(plain, own), (fused, own), (fused, plain)]:
        assert_agree(found, expected)


def test_a_step_that_skips_padded_logits_has_the_same_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "_FLOPS_WORTH_SKIPPING", 0)
    with training_step(*tiny(tmp_path), "--steps=1", *T5_1_1) as started:
        assert started.training.row_use.target_fill > 0.7
        assert not started.job.plan.forms.skips_padded_logits
    sparse = ["--target_sequence_length=200", *NO_DROPOUT]
    layout = [*TWO_BY_TWO, *bind(f"{MICROBATCH} = 400")]
    with training_step(*tiny(tmp_path), "--steps=1", *T5_1_1, *sparse) as started:
        assert started.job.plan.forms.skips_padded_logits
    assert_agree(
        loss_and_gradients(tmp_path, *sparse, *layout),
        loss_and_gradients(tmp_path, *sparse, "--rewrites=no"),
    )


@pytest.mark.parametrize(
    "options",
    [
        ["clipping_threshold = 0.5"],
        thorough(["clipping_threshold = None", "multiply_by_parameter_scale = False"]),
    ],
)
def test_adafactors_shorter_form_gives_mesh_tfs_weights_and_slots(options, tmp_path):
    options = [f"AdafactorOptimizer.{one}" for one in ["min_dim_size_to_factor = 8", *options]]

    def trained(name, *flags):
        gelu = bind("DenseReluDense.activation = ['gelu', 'linear']", *options)
        with training_step(*tiny(tmp_path / name), "--steps=3", *gelu, *flags) as started:
            state, batches = started.first_state(), started.data.batches(8, None)
            for number in range(3):
                batch = started.step.put_batch(next(batches).features)
                state, _ = jax.block_until_ready(started.step(state, batch, number, 0))
            return jax.device_get(state), "adafactor_update" in started.step.lowered.as_text()

    (found, is_short), (expected, is_own_short) = (
        trained("short", *TWO_BY_TWO),
        trained("own", "--rewrites=no"),
    )
    assert is_short and not is_own_short and any(name.endswith("_slot_vr") for name in found)
    assert_agree(found, expected)


@pytest.mark.thorough
def test_kernels_within_each_replica_with_recomputation(tmp_path):
    layout = [*TWO_BY_TWO, "--recompute=yes", *bind(f"{MICROBATCH} = 272")]
    assert_agree(
        loss_and_gradients(tmp_path, "--attention=fused", *layout, *NO_DROPOUT),
        loss_and_gradients(tmp_path, "--rewrites=no", *NO_DROPOUT),
    )


@pytest.mark.thorough
def test_in_bfloat16_the_step_is_no_worse_than_mesh_tfs(tmp_path):
    def for_each_seed(*flags):
        return [loss_and_gradients(tmp_path, *flags, *NO_DROPOUT, f"--seed={n}") for n in range(4)]

    truths = for_each_seed("--rewrites=no")

    def error(form):
        pairs = zip(for_each_seed(form, "--precision=bfloat16"), truths, strict=True)
        size = np.linalg.norm
        return np.mean(
            [size(found[n] - true[n]) / size(true[n]) for found, true in pairs for n in true]
        )

    own, plain, fused = map(error, ["--rewrites=no", "--attention=plain", "--attention=fused"])
    print(f"Mean relative error: Mesh-TF {own:.4f}, plain {plain:.4f}, fused {fused:.4f}")
    assert 1e-4 < fused <= own and plain <= own and fused <= 1.05 * plain


def attention_row(*flags):
    arguments = [f"--gin_file={support.DATA}/tiny.gin", "--estimate", *bind("d_kv = 64"), *flags]
    out = succeed("plan", "--target=H100", *arguments)
    (row,) = [line.split(None, 1)[1] for line in out.splitlines() if line.startswith("  attention")]
    return row


@pytest.mark.parametrize(
    ("flags", "row"),
    [
        ([], "fused"),
        (["--attention=plain"], "plain"),
        (["--target=T4"], "plain, since the fused kernels need an NVIDIA GPU from Ampere on"),
        (bind("d_kv = 24"), "plain, since the fused kernels do not cover heads of size 24"),
        (
            bind("encoder/SelfAttention.relative_attention_type = 'contextual'"),
            "fused; plain in 1 layer, since the kernels do not cover contextual relative attention",
        ),
        thorough(["--rewrites=no"], "plain, in Mesh-TF's own ops"),
        thorough(["--precision=float16"], "plain, since the fused kernels do not cover float16"),
    ],
)
def test_the_plan_says_which_form_is_used(flags, row):
    assert attention_row(*flags) == row


def test_fused_attention_with_mesh_tfs_own_ops_is_refused(tmp_path):
    assert "Drop it" in refuse(*tiny(tmp_path), "--steps=1", "--attention=fused", "--rewrites=no")


def test_a_broken_kernel_trips_the_check_and_the_job_goes_on_plain(tmp_path, monkeypatch):
    """A language model, which has one kind of attention layer. The CPU stands in for a GPU."""
    scores = fused_attention._scores
    monkeypatch.setattr(fused_attention, "_scores", lambda *call: scores(*call[:4], None))
    monkeypatch.setattr(machine_settings, "choose_forms", lambda *_: Forms(True, True))
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
    flags = [*tiny("")[2:], *LANGUAGE_MODEL, "--steps=2", "--log_every=1"]
    succeed("prepare", tmp_path / "job", *flags)
    job = job_files.load(str(tmp_path / "job"))
    steps = [p.request.forms for p in job.programs if p.request.kind.name == "train"]
    assert steps == [Forms(True, True), Forms(True, False)]

    def train(name, *more):
        return run("train", f"--job={tmp_path}/job", f"--model_dir={tmp_path / name}", *more)

    assert "Using plain attention, since fused attention differs from the" in train("auto").out
    assert "Using plain" not in train("plain", "--attention=plain").out
    assert list(losses(tmp_path / "auto")) == list(losses(tmp_path / "plain"))
    insisting = train("fused", "--attention=fused")
    assert insisting.code == 1 and "Use --attention=auto or plain" in insisting.err
    assert not (tmp_path / "fused" / "metrics.jsonl").exists()


def test_a_sound_kernel_passes_and_its_checkpoint_resumes_plain(tmp_path):
    flags = [*LANGUAGE_MODEL, "--log_every=1"]
    out = succeed(*tiny(tmp_path / "a"), *flags, "--steps=2", "--attention=fused")
    assert "fused, in Pallas's slow interpreter" in out
    assert "meshrun/attention" not in (tmp_path / "a" / "operative_config.gin").read_text()
    succeed(*tiny(tmp_path / "a"), *flags, "--steps=4")
    succeed(*tiny(tmp_path / "b"), *flags, "--steps=4")
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-5)


def test_a_job_that_names_no_forms_holds_mesh_tfs_own(tmp_path):
    """As jobs of meshrun 0.2.0 do. Their plan must still ask for the program that they hold."""
    with training_step(*tiny(tmp_path), "--steps=1") as started:
        job = started.job
    plan = {k: v for k, v in dataclasses.asdict(job.plan).items() if k != "forms"}
    request = {k: v for k, v in dataclasses.asdict(job.train_request()).items() if k != "forms"}
    plan, request = (
        job_files.msgspec.json.decode(json.dumps(fields), type=type(like))
        for fields, like in [(plan, job.plan), (request, job.train_request())]
    )
    assert dataclasses.replace(job, plan=plan).train_request() == request != job.train_request()
