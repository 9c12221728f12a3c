"""Orbax checkpoints on one host. tests/cluster/test_many_hosts.py has them on two."""

import json
import shutil
import types

import jax
import ml_dtypes
import numpy as np
import pytest
from support import REFERENCE, assert_same_weights, bind, lines, run, succeed, tiny

from meshrun.checkpoints import stores
from meshrun.checkpoints.formats import orbax_store
from meshrun.training import train_run

ORBAX = ["--checkpoint_format=orbax", *bind("run.save_checkpoints_steps = 1")]


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax") / "model"
    succeed(*tiny(folder), "--steps=3", *ORBAX)
    return folder


@pytest.fixture
def model(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "model")


def format_of(folder):
    return json.loads((folder / "meshrun.json").read_text())["format_version"]


def test_it_resumes_exactly_keeps_its_format_and_is_pruned(model, tiny_run):
    succeed(*tiny(model), "--steps=4", *bind("run.keep_checkpoint_max = 2"))
    assert sorted(p.name for p in model.glob("*.orbax")) == [
        "model.ckpt-3.orbax",
        "model.ckpt-4.orbax",
    ]
    assert_same_weights(model / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert (format_of(model), format_of(tiny_run)) == (3, 3)


def test_the_formats_can_follow_each_other(tiny_run, tmp_path):
    for steps, name in enumerate(["bundle", "orbax", "bundle", "auto"], 1):
        succeed(*tiny(tmp_path), f"--steps={steps}", f"--checkpoint_format={name}")
    assert [stores.is_orbax(f"{tmp_path}/model.ckpt-{n}") for n in range(1, 5)] == [0, 1, 0, 0]
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert "ckpt-2" not in (tmp_path / "checkpoint").read_text() and format_of(tmp_path) == 3


def test_every_command_reads_it_and_a_bundle_comes_back(model, tmp_path):
    succeed("export", f"--model_dir={model}", "--format=bundle", f"--export_dir={tmp_path}/back")
    assert_same_weights(tmp_path / "back" / "model.ckpt-3", model / "model.ckpt-3")
    results = []
    for folder in (model, tmp_path / "back"):
        files = [f"--input_file={REFERENCE}/validation.tsv", f"--output_file={tmp_path}/o"]
        succeed("score", f"--model_dir={folder}", "--cpu_devices=1", *files)
        succeed(
            "export", f"--model_dir={folder}", "--format=huggingface", f"--export_dir={folder}/hf"
        )
        results.append((lines(tmp_path / "o"), (folder / "hf" / "model.safetensors").read_bytes()))
    assert results[0] == results[1]
    out = succeed(
        *tiny(tmp_path / "tuned"), f"--pretrained={model}/model.ckpt-2.orbax", "--steps=1"
    )
    assert f"26 variables from {model}/model.ckpt-2" in out and "2 to 3" in out


def test_it_takes_over_where_the_state_does_not_fit_one_host(tmp_path, monkeypatch):
    small = types.SimpleNamespace(total_bytes=lambda: 50_000)
    monkeypatch.setattr(train_run, "host_memory", small)
    assert "does not fit one host's memory" in succeed(*tiny(tmp_path), "--steps=1")
    assert (tmp_path / "model.ckpt-1.orbax").is_dir()


def largest_file(folder):
    return max((path for path in folder.rglob("d/*")), key=lambda path: path.stat().st_size)


def flip_bits(path):
    """All over, since Orbax's files also hold index nodes that nothing reads any more."""
    content = bytearray(path.read_bytes())
    content[::500] = bytes(byte ^ 1 for byte in content[::500])
    path.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: flip_bits(largest_file(folder)),
        lambda folder: largest_file(folder).unlink(),
        lambda folder: (folder / "_CHECKPOINT_METADATA").write_text("{"),
    ],
)
def test_a_damaged_one_is_kept_and_passed_over(harm, model, tiny_run):
    harm(model / "model.ckpt-3.orbax")
    out = succeed(*tiny(model), "--steps=4", *ORBAX)
    assert "It is kept, and passed over" in out and "2 to 4, resuming" in out
    assert len(list(model.glob("damaged/*/model.ckpt-3.orbax"))) == 1
    assert_same_weights(model / "model.ckpt-4", tiny_run / "model.ckpt-4")


def test_an_unfinished_save_is_cleared_without_a_word(model):
    (model / "model.ckpt-3.orbax").rename(model / "model.ckpt-3.orbax.orbax-checkpoint-tmp")
    out = succeed(*tiny(model), "--steps=3", *ORBAX)
    assert "2 to 3, resuming" in out and "warning" not in out
    assert not list(model.glob("*tmp")) and not (model / "damaged").exists()


def test_a_state_that_is_not_finite_is_not_saved(tmp_path):
    narrow = bind("get_variable_dtype.master_dtype = 'float16'")
    result = run(*tiny(tmp_path), "--steps=1", *ORBAX, "--learning_rate=1e7", *narrow)
    assert result.code == 1 and "is not finite" in result.err and not list(tmp_path.glob("model*"))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_checksum_is_the_same_on_any_mesh_and_sees_a_swap(dtype):
    values = np.random.default_rng(0).normal(size=(8, 6)).astype(dtype)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    split = jax.device_put(values, jax.NamedSharding(mesh, jax.P("a", "b")))
    assert orbax_store.checksums_on_devices({"w": split}) == {"w": orbax_store.checksum(values)}
    assert orbax_store.checksum(values[::-1].copy()) != orbax_store.checksum(values)
