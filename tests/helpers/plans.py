"""Plans for devices that are not here, with their compilers where those are installed."""

import json
import subprocess
import sys

import gpu_compiler_path
import pytest
import support
from support import (
    DATA,
    run,
)

from meshrun.runtime.devices import tpu_compiler

TINY = [f"--gin_file={DATA}/tiny.gin"]

needs_libtpu = pytest.mark.skipif(not tpu_compiler.is_installed(), reason="needs the tpu extra")


def plan(*arguments):
    result = run("plan", "--json", *arguments)
    facts = json.loads(result.out)
    assert result.code == (0 if facts["fits"] else 2)
    return facts, result.err


needs_compiler = pytest.mark.skipif(
    not gpu_compiler_path.FOLDER.exists(), reason="tools/setup dev installs the GPU compiler"
)


def with_compiler(*arguments):
    variables = gpu_compiler_path.environment(support.environment(XLA_FLAGS=""))
    done = subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
