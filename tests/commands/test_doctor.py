"""Each mismatch between hardware and runtime, on a faked host."""

import dataclasses
import subprocess
import sys
import types

import jax
import psutil
import pytest
import support
from support import run, succeed

from meshrun.commands.doctor import doctor
from meshrun.runtime.devices import hardware, host_memory, product_speed, runtime
from meshrun.runtime.devices.hardware import Host

GPUS = Host(gpus=4, driver="580.65.06", cuda_plugin="12")
TPU = Host(tpu_chips=4, has_libtpu=True)


@pytest.fixture(autouse=True)
def small_products(monkeypatch):
    monkeypatch.setitem(product_speed.MATRIX_SIDE, "cpu", 64)


def test_a_healthy_host(monkeypatch):
    monkeypatch.setattr(
        hardware,
        "inspect_host",
        lambda: Host(environment={"JAX_X": "1", "NCCL_TOKEN": "s3cret", "HOME": "/h"}),
    )
    out = succeed("doctor", "--cpu_devices=2")
    assert out.count("TFLOP/s") == 2 and "over 2 devices" in out and "jax==" in out
    assert "JAX_X='1'" in out and "s3cret" not in out and "HOME" not in out


@pytest.mark.parametrize(
    ("host", "changes", "fix"),
    [
        (GPUS, {"cuda_plugin": None}, "pip install '.[cuda]'"),
        (GPUS, {"driver": "470.256.02"}, "too old for CUDA 12. Install 525 or newer"),
        (GPUS, {"driver": None}, "no NVIDIA driver"),
        (GPUS, {"environment": {"CUDA_VISIBLE_DEVICES": ""}}, "CUDA_VISIBLE_DEVICES='' hides it"),
        (GPUS, {"environment": {"JAX_PLATFORMS": "cpu"}}, "JAX_PLATFORMS=cpu hides it"),
        (GPUS, {"environment": {"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_ID": "1"}}, "Slurm gave"),
        (TPU, {"has_libtpu": False}, "pip install '.[tpu]'"),
        (TPU, {"tpu_holders": (4242,)}, "process 4242 holds the TPU"),
    ],
)
def test_each_mismatch_comes_with_its_fix(host, changes, fix):
    (problem,) = doctor.mismatches(dataclasses.replace(host, **changes), [], "")
    assert fix in problem


def test_some_gpus_hidden():
    seen = [types.SimpleNamespace(platform="gpu")]
    assert doctor.mismatches(GPUS, seen * 4, "") == []
    assert (
        "1 of 4"
        in doctor.mismatches(
            dataclasses.replace(GPUS, environment={"CUDA_VISIBLE_DEVICES": "0"}), seen, ""
        )[0]
    )


def test_a_part_of_a_node_under_slurm_is_no_problem():
    job = dataclasses.replace(GPUS, environment={"CUDA_VISIBLE_DEVICES": "2", "SLURM_JOB_ID": "7"})
    assert doctor.mismatches(job, [types.SimpleNamespace(platform="gpu")], "") == []


def test_a_step_on_every_device():
    assert "right on 3 of 3 devices" in succeed("doctor", "--run", "--cpu_devices=3")


@pytest.mark.parametrize(
    ("fault", "named"), [("lost", "cpu:0, cpu:1"), support.thorough("nan", "cpu:1")]
)
def test_a_broken_collective_or_device_is_named(fault, named, monkeypatch):
    mean = jax.lax.pmean

    def broken(values, axis):
        if fault == "lost":
            return values
        factor = jax.numpy.where(jax.lax.axis_index(axis) == 1, float("nan"), 1)
        return jax.tree.map(lambda value: value * factor, mean(values, axis))

    monkeypatch.setattr(jax.lax, "pmean", broken)
    result = run("doctor", "--run", "--cpu_devices=2")
    assert result.code == 3 and f"the result on {named} is not the CPU's" in result.out


_ON_A_GPU_HOST = """
import sys
from meshrun.cli.main import main
from meshrun.libraries import versions
from meshrun.runtime.devices import hardware
from meshrun.runtime.devices import product_speed
hardware.inspect_host = lambda: hardware.Host(gpus=1, driver="580.1", cuda_plugin="12")
versions.can_prepare = lambda: False
sys.exit(main(["doctor"]))
"""


def test_the_reason_that_a_plugin_fails_in_the_real_jax_is_shown(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "xla_cuda12.py").write_text(
        "import ctypes\ndef initialize(): ctypes.CDLL('libcusparse.so.0')\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", _ON_A_GPU_HOST],
        env=support.environment(PYTHONPATH=str(tmp_path), JAX_PLATFORMS=""),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3, done.stderr
    assert "cannot use the GPU: libcusparse.so.0" in done.stdout and "Traceback" not in done.stderr


def test_a_problem_exits_3(monkeypatch):
    monkeypatch.setattr(hardware, "inspect_host", lambda: Host(gpus=1, driver="580.1"))
    result = run("doctor")
    assert result.code == 3 and "Problem: the runtime cannot use the GPU" in result.out


def test_the_host_is_read_from_its_files(tmp_path):
    files = {
        "proc/driver/nvidia/version": (
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun"
        )
    }
    cards = [
        ("0x10de", "0x2330", "0x030200"),
        ("0x10de", "0x22a3", "0x068000"),
        ("0x1ae0", "0x0063", "0xff0000"),
        ("0x1ae0", "0x0042", "0x020000"),
    ]
    for slot, card in enumerate(cards):  # A GPU, a switch, a TPU and a network card.
        files |= {
            f"sys/bus/pci/devices/{slot}/{name}": value
            for name, value in zip(("vendor", "device", "class"), card, strict=True)
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "proc/4242/fd").mkdir(parents=True)
    (tmp_path / "proc/4242/fd/7").symlink_to("/dev/vfio/0")
    host = hardware.inspect_host(tmp_path)
    assert (host.gpus, host.driver, host.tpu_chips, host.tpu_holders) == (
        1,
        "535.183.01",
        1,
        (4242,),
    )


V1 = "40 36 0:36 {} /cg/memory rw,relatime shared:9 - cgroup cgroup rw,memory"
V2 = "46 36 0:42 {} /cg rw,relatime - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "mount", "limits", "expected"),
    [
        ("0::/", V2.format("/"), {"": 4096}, 4096),
        ("0::/job/step", V2.format("/"), {"job": 4096, "job/step": "max", "other": 1}, 4096),
        ("0::/job", V2.format("/"), {"job": "max"}, None),
        ("4:memory:/job/step\n0::/", V1.format("/"), {"job": 8192, "job/step": 4096}, 4096),
        ("4:cpu,memory:/docker/abc", V1.format("/docker/abc"), {"": 4096}, 4096),
        ("4:memory:/", V1.format("/"), {"": 9223372036854771712}, None),
        ("", "", {}, None),
    ],
)
def test_memory_is_the_lowest_limit_of_the_cgroups(group, mount, limits, expected, tmp_path):
    place = "cg/memory/{}/memory.limit_in_bytes" if "memory" in mount else "cg/{}/memory.max"
    files = {place.format(name): limit for name, limit in limits.items()}
    for name, text in {"proc/self/cgroup": group, "proc/self/mountinfo": mount, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.total_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


def test_the_plan_keeps_within_that_limit(monkeypatch):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: 8000)
    two = runtime.select("cpu", 2, None, strict=True)
    assert two.as_target().memory == 3000
