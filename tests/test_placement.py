"""The proof of placement, and runs broken on purpose to trip it."""

import dataclasses

import jax
import numpy as np
import pytest
from support import bind, placement, refuse, run, succeed, tiny

from meshrun.devices import hardware
from meshrun.job import Job
from meshrun.layout.mesh import ONE_DEVICE, MeshLayout
from meshrun.telemetry import placement as judging
from meshrun.telemetry import trace
from meshrun.xla.device_mesh import DeviceMesh


def test_a_run_on_all_devices(tmp_path):
    out = succeed(
        *tiny(tmp_path, devices=4),
        "--steps=1",
        "--log_device_placement",
        *bind("run.mesh_shape = 'batch:2,model:2'"),
    )
    report = placement(tmp_path)
    assert (report["platform"], report["ok"], report["traced"]) == ("cpu", True, True)
    assert [row["id"] for row in report["devices"]] == [0, 1, 2, 3]
    assert report["devices"][2]["coordinates"] == {"batch": 1, "model": 0}
    assert all(row["ops_executed"] > 100 and row["busy_seconds"] > 0 for row in report["devices"])
    assert report["variables"]["shared/embedding"]["cpu:1"] == "[128:256, :]"
    assert "all-reduce" in {op["op"] for op in report["ops"]}
    assert "Placement OK: the step ran on 4 CPU devices.\n" in out and "cpu:1[128:256, :]" in out


def test_parameter_bytes_are_the_weights_without_slots(tiny_run):
    attention, feed_forward, norms, biases, embedding = (
        3 * 4 * 16 * 16,
        2 * 2 * 16 * 32,
        7 * 16,
        2 * 4 * 32,
        256 * 16,
    )
    (device,) = placement(tiny_run)["devices"]
    assert device["parameter_bytes"] == 4 * (attention + feed_forward + norms + biases + embedding)


@pytest.fixture
def only_one_device_works(monkeypatch):
    whole = Job.train_request
    monkeypatch.setattr(
        Job, "train_request", lambda job: dataclasses.replace(whole(job), mesh=ONE_DEVICE)
    )


def test_one_device_of_four_stops_the_run(only_one_device_works, tmp_path):
    result = run(*tiny(tmp_path, devices=4), "--steps=2")
    assert result.code == 3 and "cpu:1, cpu:2, cpu:3 did no work" in result.err
    assert [row["ops_executed"] > 0 for row in placement(tmp_path)["devices"]] == [
        True,
        False,
        False,
        False,
    ]
    assert not placement(tmp_path)["ok"] and not list(tmp_path.glob("*.index"))


def test_warn_never_stops_a_run(only_one_device_works, tmp_path):
    out = succeed(*tiny(tmp_path, devices=4), "--steps=2", "--placement=warn")
    assert "Placement FAILED" in out and (tmp_path / "model.ckpt-2.index").exists()


def test_devices_left_out_are_named(tmp_path):
    out = succeed(*tiny(tmp_path, devices=3), "--steps=1", *bind("run.mesh_devices = ['cpu:1']"))
    assert "The mesh leaves out cpu:0, cpu:2" in out
    assert [(row["id"], row["ops_executed"] > 0) for row in placement(tmp_path)["devices"]] == [
        (1, True)
    ]


def test_a_replicated_step_is_warned_of(tmp_path):
    out = succeed(*tiny(tmp_path, devices=2), "--steps=1", *bind("run.layout_rules = ''"))
    assert "Devices repeat each other's work: each of 2 does" in out and placement(tmp_path)["ok"]


@pytest.mark.parametrize("broken", ["start_trace", "ProfileData"])
def test_a_failing_profiler_is_not_idleness(broken, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.profiler, broken, None)
    assert "not traced" in succeed(*tiny(tmp_path), "--steps=2")
    assert placement(tmp_path)["ok"] and not placement(tmp_path)["traced"]


def without_cpu_flag(tmp_path):
    return [argument for argument in tiny(tmp_path) if "cpu_devices" not in argument] + [
        "--steps=1"
    ]


@pytest.mark.parametrize(
    "asking", [["--device=gpu"], ["--device=tpu"], bind("run.mesh_devices = ['gpu:0', 'gpu:1']")]
)
def test_a_missing_accelerator_exits_3(asking, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "inspect_host", hardware.Host)
    assert "was asked for, but this host has no" in refuse(
        *without_cpu_flag(tmp_path), *asking, code=3
    )


def test_an_unusable_gpu_exits_3_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "inspect_host", lambda: hardware.Host(gpus=2, driver="580.1"))
    message = refuse(*without_cpu_flag(tmp_path), code=3)
    assert "has a GPU that the runtime cannot use" in message and "pip install '.[cuda]'" in message
    one = bind("run.mesh_shape = 'batch:1'")
    assert "GPU" not in succeed(*without_cpu_flag(tmp_path / "a"), *one, "--device=cpu")
    assert "Going on with the CPU" in succeed(
        *without_cpu_flag(tmp_path / "b"), *one, "--placement=warn"
    )


def profile(planes):
    """planes: {name: {line: [(event, start, duration)]}}, with times in microseconds."""
    text = ""
    for plane, lines in planes.items():
        names = sorted({event[0] for events in lines.values() for event in events})
        text += f'planes {{ name: "{plane}" '
        for number, (line, events) in enumerate(lines.items()):
            text += f'lines {{ id: {number} name: "{line}" '
            for name, start, duration in events:
                text += f"events {{ metadata_id: {names.index(name) + 1} "
                text += f"offset_ps: {start * 10**6} duration_ps: {duration * 10**6} }} "
            text += "} "
        for key, name in enumerate(names, 1):
            text += f'event_metadata {{ key: {key} value {{ id: {key} name: "{name}" }} }} '
        text += "} "
    return jax.profiler.ProfileData.from_text_proto(text)


def test_a_gpu_trace():
    """Plane and line names as an H100 gave them."""
    planes = {
        "/host:CPU": {"python3": [("PjitFunction(train_step)", 0, 500)]},
        "/device:GPU:0": {
            "Stream #15(MemcpyH2D)": [("MemcpyH2D", 0, 16)],
            "Stream #14(Compute)": [("gemm_fusion_dot", 20, 10), ("loop_reduce_fusion", 40, 5)],
            "Stream #16(Compute)": [("ncclDevKernel_AllReduce", 25, 10)],
        },
        "/device:GPU:1": {"Stream #15(MemcpyH2D)": [("MemcpyH2D", 0, 16)]},
    }
    activity = trace.read_activity(profile(planes), "gpu")
    assert list(activity) == [0] and len(activity[0].ops) == 3
    assert activity[0].busy_seconds == pytest.approx(20e-6)


def test_a_tpu_trace():
    core = {
        "Steps": [("0", 0, 100)],
        "XLA Modules": [("jit_train_step", 0, 100)],
        "XLA Ops": [("while.1", 0, 60), ("fusion.2", 10, 20), ("all-reduce.3", 70, 10)],
    }
    planes = {"/device:TPU:0": core, "/device:TPU:1": core, "/device:TPU:0 SparseCore 0": core}
    activity = trace.read_activity(profile(planes), "tpu")
    assert {ordinal: len(one.ops) for ordinal, one in activity.items()} == {0: 3, 1: 3}
    assert activity[1].busy_seconds == pytest.approx(70e-6)


def test_a_trace_that_misses_a_working_device_does_not_stop_the_run():
    devices = jax.devices()[:2]
    mesh = DeviceMesh(MeshLayout((("batch", 2),), ()), devices)
    value = jax.device_put(np.ones(4, np.float32), mesh.sharding())
    activity = {0: (1, 1e-8)}
    report = judging.judge(
        judging.Evidence(mesh.coordinates(), devices, {"w": value}, value, activity)
    )
    assert report["ok"] and "cpu:1 not traced" in report["verdict"]
    assert [row["ops_executed"] for row in report["devices"]] == [1, None]
