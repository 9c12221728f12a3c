"""What a user gets from the wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import support
from support import ROOT, bind, tiny, training_step

_WITHOUT_TORCH = """
import sys
import meshrun.cli.main
assert meshrun.__file__.startswith(sys.argv[1]), meshrun.__file__
assert meshrun.cli.main.main(sys.argv[2:]) == 0
assert "torch" not in sys.modules
"""


def test_the_wheel_runs_the_demo_quietly_and_without_torch(wheel, tmp_path):
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"meshrun"}
    assert {p.name for p in site.glob("meshrun/gin/*")} == {p.name for p in ROOT.glob("gin/*.gin")}
    assert (site / "meshrun" / "py.typed").exists()
    done = subprocess.run(
        [sys.executable, "-c", _WITHOUT_TORCH, site, "demo", *bind("run.train_steps = 400")],
        cwd=tmp_path,
        env=support.environment(XLA_FLAGS="", PYTHONPATH=str(site)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    losses = support.losses(tmp_path / "demo_model")
    assert losses[-1] < losses[0] / 20 and done.stdout.count("1914-07-13") == 2


@pytest.mark.parametrize(
    ("name", "devices", "mesh"),
    [
        ("finetune", 1, "batch:1,model:1"),
        ("pretrain_span_corruption", 1, "batch:1,model:1"),
        support.thorough("pretrain_prefix_lm", 1, "batch:1,model:1"),
        ("multi_gpu", 4, "batch:2,model:2"),
        ("tpu", 8, "batch:8,model:1"),
    ],
)
def test_the_bundled_gin_files_make_a_plan(name, devices, mesh, tmp_path):
    arguments = [*tiny(tmp_path, devices=devices), f"--gin_file=gin/{name}.gin", "--steps=1"]
    with training_step(*arguments, *bind("run.mesh_devices = None")) as run:
        assert str(run.job.plan.mesh) == mesh


@pytest.mark.parametrize("minor", [10, 11, 13, 14, 15])
def test_setup_takes_the_pythons_that_have_wheels(minor, tmp_path):
    """This Python plays each version, and ends the script where the venv would be made."""
    (tmp_path / "tools").mkdir()
    for name in ("tools/setup", "setup.py", "requirements-run.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    pretend = f"import sys, sysconfig; sys.version_info = (3, {minor}); exec(sys.argv[1])"
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/bash\n[ "$1" = -c ] || exit 42\nexec "{sys.executable}" -c "{pretend}" "$2"\n'
    )
    python.chmod(0o755)
    variables = {**os.environ, "PYTHON": str(python)}
    done = subprocess.run(tmp_path / "tools/setup", env=variables, capture_output=True, text=True)
    if minor in (10, 15):
        assert done.returncode == 2 and "uv venv" in done.stderr
    else:
        assert done.returncode == 42, done.stderr
