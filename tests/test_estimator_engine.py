"""--engine=estimator, in the environment that tools/estimator/install creates."""

import subprocess

import numpy as np
import pytest
import support
from support import REFERENCE, ROOT, bind, losses, mesh, refuse, succeed, tiny, toy

from meshrun.compat import tf1
from meshrun.estimator import step_statistics
from meshrun.layout.mesh import MeshLayout

MESHRUN = ROOT / ".venv-estimator" / "bin" / "meshrun"
needs_estimator = pytest.mark.skipif(not MESHRUN.exists(), reason="run tools/estimator/install")


def estimator(*arguments):
    done = subprocess.run(
        [MESHRUN, *arguments, "--engine=estimator"],
        env=support.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_estimator
@pytest.mark.parametrize("devices", [support.thorough(1), 2])
def test_the_reference_losses(devices, tmp_path):
    out = estimator(*toy("t5_1_0", tmp_path), *mesh(f"batch:{devices}", devices))
    assert "in 1 microbatch" in out
    np.testing.assert_allclose(
        losses(tmp_path), np.loadtxt(REFERENCE / "t5_1_0" / "losses.txt"), rtol=1e-4
    )
    report = support.placement(tmp_path)
    assert (
        report["ok"]
        and [row["ops_executed"] > 500 for row in report["devices"]] == [True] * devices
    )


@needs_estimator
def test_a_file_trains_and_the_other_engine_goes_on(tmp_path):
    out = estimator(*tiny(tmp_path), "--steps=3", *bind(f"{support.MICROBATCH} = 128"))
    assert "in 2 microbatches" in out
    assert "3 to 4, resuming" in succeed(*tiny(tmp_path), "--steps=4")


@needs_estimator
def test_validation_is_refused_and_not_dropped(tmp_path):
    with pytest.raises(AssertionError, match="The estimator engine has no --eval_file"):
        estimator(*tiny(tmp_path), "--steps=1", f"--eval_file={support.PAIRS}", "--keep_best")


def test_a_newer_tensorflow_says_how_to_get_the_environment(tmp_path):
    assert "tools/estimator/install" in refuse(*tiny(tmp_path), "--engine=estimator")


def test_products_on_the_cpu_fail_a_gpu_mesh():
    def statistics(**nodes):
        stats = tf1.RunMetadata().step_stats
        for device, name in nodes.items():
            stats.dev_stats.add(
                device=f"/job:localhost/replica:0/task:0/device:{device}:0"
            ).node_stats.add(node_name=name)
        return step_statistics.judge(
            stats.dev_stats,
            {"dense": "Einsum", "copy": "Identity"},
            MeshLayout((("batch", 1),), ()),
            ["gpu:0"],
            0,
        )

    assert statistics(CPU="copy", GPU="dense")["ok"]
    assert (
        "gpu:0 did no matrix products, and cpu:0 did"
        in statistics(CPU="dense", GPU="copy")["verdict"]
    )
    assert statistics()["ok"] and not statistics()["traced"]
