"""The folder of compiled programs, which XLA also keeps its autotuning in."""

import json
import os
import subprocess
import sys

from meshrun.io import cache

_CACHE_OPTIONS = """
import json, jax
from jax._src import compiler
from meshrun.io import cache
from meshrun.runtime.devices import compile_cache
for bucket in (None, "s3://bucket/compiled"):
    cache.shared_folder = lambda kind: bucket
    jax.config.update("jax_compilation_cache_dir", None)
    compile_cache.choose_folder()
    owner = compiler.get_compile_options(1, 1)  # Its parts do not keep it alive.
    options = owner.executable_build_options.debug_options
    print(json.dumps(options.xla_gpu_per_fusion_autotune_cache_dir))
"""


def test_xla_keeps_its_autotuning_on_a_disk_and_never_in_a_bucket():
    """It compiles nothing, so no bucket is opened."""
    said = subprocess.check_output([sys.executable, "-c", _CACHE_OPTIONS], text=True)
    on_a_disk, in_a_bucket = map(json.loads, said.splitlines())
    assert on_a_disk.endswith("autotune_cache_dir") and in_a_bucket == ""


def test_trimming_counts_the_autotuning_and_goes_on_past_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(cache.MAX_BYTES, "compiled", 250)
    folder = cache.folder("compiled")
    (folder / "autotuning").mkdir()
    files = [folder / name for name in ("oldest", "autotuning/old", "autotuning/new", "newest")]
    for age, file in enumerate(files):
        file.write_bytes(bytes(100))
        os.utime(file, (age, age))
    cache.trim("compiled")
    assert [file.exists() for file in files] == [False, False, True, True]
