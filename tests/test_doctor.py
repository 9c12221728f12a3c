"""Each mismatch between hardware and runtime, on a faked host."""

import dataclasses
import types

import pytest
from support import run, succeed

from meshrun.devices import hardware
from meshrun.devices.hardware import Host
from meshrun.telemetry import doctor

GPUS = Host(gpus=4, driver="580.65.06", cuda_plugin="12")
TPU = Host(tpu_chips=4, has_libtpu=True)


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
