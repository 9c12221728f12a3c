import gc
import os
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings

# Before any library loads: no cloud look-ups, and one process that can rehearse every mesh.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", TF_CPP_MIN_LOG_LEVEL="3")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Tiny programs take longer to optimize than to run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

QUICK = {
    "test_configuration",
    "test_files",
    "test_layout",
    "test_ordinary_files",
    "test_releases",
    "test_without_tensorflow",
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow further cases")
    parser.addoption("--quick", action="store_true", help="run a subset, in under three minutes")


def pytest_ignore_collect(collection_path, config):
    is_test = collection_path.name.startswith("test_")
    return (
        True
        if config.getoption("--quick") and is_test and collection_path.stem not in QUICK
        else None
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    gc.freeze()  # The libraries have loaded, and their objects would slow every collection.
    gc.set_threshold(100_000)


def pytest_configure(config):
    """All workers share one cache, so that a program is lowered and compiled once."""
    if "MESHRUN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="meshrun-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["MESHRUN_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    if request.node.get_closest_marker("hub"):
        return
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host in ("localhost", "127.0.0.1", "::1", None), f"the test reached for {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture(scope="session")
def flan_t5_small():
    """Fetched file by file, as Transformers does: a mirror may be unable to list a commit."""
    import huggingface_hub

    tokenizer = ("spiece.model", "tokenizer.json", "tokenizer_config.json")
    for name in ("config.json", "model.safetensors", *tokenizer):
        huggingface_hub.hf_hub_download("google/flan-t5-small", name)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run from a TSV file. Tests that change it must copy it."""
    import support

    folder = tmp_path_factory.mktemp("tiny") / "model"
    support.succeed(*support.tiny(folder), "--steps=4", "--log_every=1")
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from a copy, since building leaves files behind."""
    from support import ROOT

    source, built = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    for folder in ("meshrun", "gin"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("setup.py", "pyproject.toml", "requirements-run.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", built]
    subprocess.run([*build, source], check=True, capture_output=True)
    (wheel,) = built.glob("*.whl")
    return wheel
