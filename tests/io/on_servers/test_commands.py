"""Every command, with all of its files in a bucket."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import support
from google.api_core import exceptions
from support import DATA, PAIRS, REFERENCE, VOCABULARY, bind, refuse, run, succeed, tiny

from meshrun.checkpoints import stores
from meshrun.checkpoints.formats.orbax_path import BucketPath
from meshrun.data.readers.read_options import ReadOptions
from meshrun.errors import MeshrunError
from meshrun.io import buckets, cache, storage
from meshrun.models import vocabulary_files
from meshrun.telemetry import log_file, metrics

EXTENDED = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"


def local_copy(folder, tmp_path):
    storage.download(folder, str(tmp_path / "copy"))
    return tmp_path / "copy"


def assert_same_as(tiny_run, model, tmp_path):
    copy = local_copy(model, tmp_path)
    support.assert_same_weights(copy / "model.ckpt-4", tiny_run / "model.ckpt-4")
    assert list(support.losses(copy)) == list(support.losses(tiny_run))
    return copy


@pytest.mark.parametrize("checkpoint_format", ["bundle", "orbax"])
def test_with_one_request_in_twenty_failing(
    checkpoint_format, gateway, folder, no_waiting, tiny_run, tmp_path
):
    for path in (PAIRS, VOCABULARY, DATA / "tiny.gin"):
        storage.write(f"{folder}/{path.name}", path.read_bytes())
    model = f"{folder}/model"
    arguments = [
        *("train", f"--model_dir={model}", f"--gin_file={folder}/tiny.gin", "--cpu_devices=1"),
        *(f"--vocabulary={folder}/spiece.model", f"--train_file={folder}/*.tsv", "--log_every=1"),
        f"--checkpoint_format={checkpoint_format}",
    ]
    gateway.failing_share = 0.05
    succeed(*arguments, "--steps=2")
    assert "2 to 4, resuming" in succeed(*arguments, "--steps=4")
    gateway.failing_share = 0
    assert gateway.failures > 10
    copy = assert_same_as(tiny_run, model, tmp_path)
    assert not list(copy.glob("*.parts")) and len(list(copy.glob("events/*tfevents*"))) == 2


def test_a_run_is_used_where_it_lies(gateway, folder, no_waiting, tiny_run, tmp_path):
    model, inputs = f"{folder}/model", f"{folder}/inputs.txt"
    storage.move(str(shutil.copytree(tiny_run, tmp_path / "model")), model)
    storage.write(inputs, "one two\nthree\n")
    predict = ["predict", "--cpu_devices=1", f"--input_file={inputs}", "--max_decode_length=4"]
    succeed(*predict, f"--model_dir={model}", f"--output_file={folder}/out.txt")
    succeed(*predict, f"--model_dir={tiny_run}", f"--output_file={tmp_path}/out.txt")
    assert storage.read_bytes(f"{folder}/out.txt") == (tmp_path / "out.txt").read_bytes()
    succeed("export", f"--model_dir={model}", "--format=bundle", f"--export_dir={folder}/export")
    assert stores.steps_in(f"{folder}/export") == [4]
    succeed("report", model, f"--output_file={folder}/report.html")
    assert b"finished at step 4" in storage.read_bytes(f"{folder}/report.html")


def test_a_late_save_costs_what_an_early_one_does(gateway, folder, no_waiting, monkeypatch):
    """tools/checks/buckets.py measures the same over 10,000 steps."""
    from checks import buckets as check_buckets

    monkeypatch.setattr(log_file, "UPLOAD_SECONDS", 1e9)
    flags = ["--steps=24", "--log_every=1", *bind("run.save_checkpoints_steps = 3")]
    early, late = check_buckets.costs_between_saves(
        gateway, lambda: succeed(*tiny(folder), *flags), (12, 21)
    )
    assert late.requests == early.requests and late.bytes < 1.005 * early.bytes
    assert not [r for r in late.all if r.method == "GET" and "jsonl" in r.target]


@pytest.mark.parametrize("gateway", ["gs"], indirect=True)
@pytest.mark.parametrize("status", [404, 410])
def test_a_lost_upload_starts_again(status, gateway, folder, no_waiting):
    content = bytes(6 * 2**20)  # A smaller one goes in one request.
    gateway.lost_uploads = [status] * 2
    storage.write(f"{folder}/large", content)
    assert not gateway.lost_uploads and storage.read_bytes(f"{folder}/large") == content
    gateway.lost_uploads = [status] * 100
    with pytest.raises(MeshrunError):
        storage.write(f"{folder}/large", content)


@pytest.mark.parametrize("gateway", ["gs"], indirect=True)
def test_orbax_needs_no_resumable_upload(gateway, folder, no_waiting):
    gateway.lost_uploads = [404] * 100
    succeed(*tiny(folder), "--steps=1", "--checkpoint_format=orbax")
    assert stores.steps_in(folder) == [1] and len(gateway.lost_uploads) == 100


@pytest.mark.parametrize("gateway", ["gs"], indirect=True)
def test_the_folder_of_a_killed_orbax_save_is_no_obstacle(gateway, folder, no_waiting, monkeypatch):
    """A hierarchical bucket keeps it after its objects are removed."""
    gateway.keeps_folders = True
    storage.write(f"{folder}/model.ckpt-1.orbax/weight/0.0", b"half")
    storage.remove(f"{folder}/model.ckpt-1.orbax")
    assert storage.is_folder(f"{folder}/model.ckpt-1.orbax")
    arguments = [*tiny(folder), "--steps=1", "--checkpoint_format=orbax"]
    with monkeypatch.context() as broken:
        broken.delattr(BucketPath, "exists")
        assert "already exists" in run(*arguments).err
    storage.write(f"{folder}/model.ckpt-1.orbax/weight/0.0", b"half")
    succeed(*arguments)
    assert stores.steps_in(folder) == [1]
    saved = stores.open_checkpoint(f"{folder}/model.ckpt-1")
    assert saved.read(next(iter(saved.shapes))).any()
    assert BucketPath(f"{folder}/model.ckpt-1.orbax").exists()


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "GCSFileSystem GCSFileSystem"),
        ("import gcsfs", "GCSFileSystem ExtendedGcsFileSystem"),
        (f"os.environ['{EXTENDED}'] = 'true'", "ExtendedGcsFileSystem ExtendedGcsFileSystem"),
    ],
)
def test_users_get_the_gcsfs_class_that_is_tested(before, expected, gateways):
    """The second class is fsspec's, which Orbax and jax use."""
    script = f"""import fsspec, os
{before}
from meshrun.io import storage
print(type(storage._file_system("gs://bucket")).__name__, type(fsspec.filesystem("gcs")).__name__)
"""
    variables = {k: v for k, v in support.environment().items() if k != EXTENDED}
    found = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert found.strip() == expected
    assert type(storage._file_system("gs://bucket")).__name__ == "GCSFileSystem"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (exceptions.Unauthenticated("No"), "the credentials are missing or were refused"),
        (exceptions.PermissionDenied("No"), "access was denied"),
        (exceptions.ServiceUnavailable("Later"), "again and again"),
        (exceptions.RetryError("Timed out", None), "again and again"),
        (exceptions.InvalidArgument("No"), "Check the path"),
    ],
)
def test_the_errors_of_the_extended_class_get_one_message(error, message):
    for blamed in (storage.reading, storage.writing):
        with pytest.raises(MeshrunError, match=message), blamed("gs://bucket/file"):
            raise error


@pytest.mark.parametrize("checkpoint_format", ["bundle", "orbax"])
def test_no_object_is_written_twice_in_a_second(checkpoint_format, gateway, folder, monkeypatch):
    arguments = ["--steps=2", *bind("run.save_checkpoints_steps = 1")]
    arguments.append(f"--checkpoint_format={checkpoint_format}")
    succeed(*tiny(f"{folder}/paced"), *arguments)
    assert gateway.shortest_gap_between_writes() >= 1
    monkeypatch.setattr(buckets, "SECONDS_BETWEEN_WRITES", 0.0)
    for content in "ab":
        storage.write(f"{folder}/file", content)
    assert gateway.shortest_gap_between_writes() < 1


def test_a_bundle_is_read_once_and_in_order(gateway, folder, no_waiting, tiny_run, tmp_path):
    size = next(tiny_run.glob("*.data-*")).stat().st_size
    storage.move(str(shutil.copytree(tiny_run, tmp_path / "model")), folder)
    succeed(*tiny(folder), "--steps=5")
    reads = [r for r in gateway.requests if r.range and "ckpt-4.data" in r.target]
    starts = [int(re.search(r"\d+", r.range)[0]) for r in reads]
    assert starts == sorted(starts) and 0.99 * size < sum(r.received for r in reads) <= size


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        ("credentials", "the credentials are missing or were refused"),
        ("writes", "access was denied"),
        (None, "-absent does not exist. Check its name, or create it."),
    ],
)
def test_a_refusal_comes_before_compiling(refused, message, gateway, folder, no_waiting, tiny_run):
    gateway.refuses = refused
    buckets.require.cache_clear()
    folder = folder if refused else f"{gateway.root}-absent/model"
    inputs = f"--input_file={REFERENCE / 'inputs.txt'}"
    for arguments in (
        [*tiny(folder), "--steps=1"],
        ["predict", f"--model_dir={tiny_run}", inputs, f"--output_file={folder}/out.txt"],
        ["export", f"--model_dir={tiny_run}", f"--export_dir={folder}"],
    ):
        assert message in refuse(*arguments)


@pytest.mark.parametrize("unreachable", [r"\.index", r"\.data-", r"meshrun\.json"])
def test_an_outage_is_not_taken_for_damage(unreachable, gateways, no_waiting, tiny_run, tmp_path):
    gateway = gateways["gs"]
    model = f"{gateway.root}/{tmp_path.name}"
    storage.move(str(shutil.copytree(tiny_run, tmp_path / "model")), model)
    gateway.refuses, gateway.refused_targets = "everything", unreachable
    result = run(*tiny(model), "--steps=5")
    gateway.reset()
    assert result.code == 2 and "again and again" in result.err and "damaged" not in result.out
    assert stores.steps_in(model) == [4] and len(metrics.read(model)) == 4


def test_the_lines_of_a_killed_run_are_read_and_then_joined(gateway, folder, no_waiting):
    killed = metrics.MetricsFile(folder, 0)
    for step in (1, 2, 3):
        killed.append({"step": step})
        killed.log.start_upload()
    killed.log.finish_upload()
    assert [record["step"] for record in metrics.read(folder)] == [1, 2, 3]
    storage.write(f"{folder}/metrics.jsonl", '{"step": 1}\n')  # Joined, but not yet removed.
    assert [record["step"] for record in metrics.read(folder)] == [1, 2, 3]
    metrics.MetricsFile(folder, 2)
    lines = storage.read_bytes(f"{folder}/metrics.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2]
    assert storage.names_in(folder) == ["metrics.jsonl"]


def test_a_cache_serves_another_host(gateway, folder, no_waiting, tmp_path, monkeypatch):
    from meshrun.data.batches import token_store

    monkeypatch.setenv("MESHRUN_CACHE_DIR", folder)

    def on_host(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        words = vocabulary_files.sentencepiece(str(VOCABULARY), 0)
        token_store.TokenStore([str(PAIRS)], [words, words], ReadOptions()).close()
        return cache.get_or_make("programs", "key", name.encode)

    assert on_host("first") == b"first"
    monkeypatch.setattr(token_store, "_tokenize", lambda *_: pytest.fail("tokenized again"))
    assert on_host("second") == b"first"
