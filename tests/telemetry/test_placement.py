"""The proof of placement, and runs broken on purpose to trip it."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.compute_on import compute_on
from support import bind, placement, refuse, run, succeed, tiny

from meshrun.job.spec import Job
from meshrun.layout.mesh import ONE_DEVICE, MeshLayout
from meshrun.runtime.devices import hardware
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import TrainStep
from meshrun.telemetry.placement import placement as judging
from meshrun.telemetry.placement import trace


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


def test_a_step_that_calls_the_host_stops_the_run(tmp_path, monkeypatch):
    jit = TrainStep._jit

    def with_callback(step, function):
        def calling(*arguments):
            state, metrics = function(*arguments)
            loss = jax.pure_callback(np.asarray, metrics["loss"], metrics["loss"])
            return state, metrics | {"loss": loss}

        return jit(step, calling)

    monkeypatch.setattr(TrainStep, "_jit", with_callback)
    result = run(*tiny(tmp_path), "--steps=2")
    assert result.code == 3 and "for a host callback (pure_callback" in result.err
    assert "Placement FAILED" in result.out and not list(tmp_path.glob("*.index"))


def start_without_the_host(folder, profiler_options, start=jax.profiler.start_trace):
    profiler_options.host_tracer_level = 0
    start(folder, profiler_options=profiler_options)


@pytest.mark.parametrize(
    ("broken", "stand_in", "reason"),
    [
        ("start_trace", None, "the profiler did not start"),
        ("start_trace", start_without_the_host, "the trace has no op on any CPU device"),
        ("ProfileData", None, "the trace cannot be read"),
    ],
)
def test_a_failing_profiler_proves_nothing(broken, stand_in, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.profiler, broken, stand_in)
    out = succeed(*tiny(tmp_path), "--steps=2")
    assert f"Placement NOT PROVEN: cpu:0 not traced, since {reason}" in out
    assert "Placement OK" not in out and "the step ran on" not in out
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


def report_on(devices, *sightings):
    coordinates = {device: {"batch": index} for index, device in enumerate(devices)}
    as_sent = json.loads(json.dumps(sightings))
    return judging.judge(judging.Evidence(coordinates, devices, {}, as_sent))


def really_traced(work, devices, executables=()):
    _, seen = trace.run_traced(work, "cpu")
    return report_on(devices, judging.sighting(seen, devices, executables))


def test_results_on_every_device_do_not_hide_that_one_did_the_work():
    devices = jax.devices()[:2]
    everywhere = DeviceMesh(MeshLayout((("batch", 2),), ()), devices).sharding()
    square, ones = jax.jit(lambda x: x @ x), np.ones((8, 8), np.float32)
    report = really_traced(lambda: jax.device_put(square(ones), everywhere), devices)
    assert judging.status(report) == "FAILED" and "cpu:1 did no work" in report["verdict"]
    report = really_traced(lambda: square(jax.device_put(ones, everywhere)), devices)
    assert judging.status(report) == "OK"


def test_devices_that_never_wait_for_each_other_are_all_seen():
    """They take turns on few cores, so the first ends long before the last begins."""
    devices = jax.devices()
    mesh = DeviceMesh(MeshLayout((("batch", 8),), (("batch", "batch"),)), devices)
    x = jax.device_put(np.ones((8, 256, 256), np.float32), mesh.sharding(["batch"]))
    step = jax.jit(lambda x: jnp.sin(x @ x) @ x).lower(x).compile()
    assert {judging.status(really_traced(lambda: step(x), devices)) for _ in range(10)} == {"OK"}


def printing(x):
    jax.debug.print("{}", x[0])
    return x


@pytest.mark.parametrize(
    ("part", "finding", "trace_suffices"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "a host callback (pure_callback", True),
        (lambda x: io_callback(np.sin, x, x), "a host callback (io_callback", True),
        (printing, "a host callback (debug_", True),
        (compute_on("device_host")(jax.jit(jnp.sin)), "compute offloaded to the host", False),
    ],
)
def test_real_programs_that_use_the_host_fail(part, finding, trace_suffices):
    x, devices = jnp.ones((8, 8)), jax.devices()[:1]
    step = jax.jit(lambda x: part(x @ x) @ x).lower(x).compile()
    report = really_traced(lambda: step(x), devices, [step.as_text()])
    assert judging.status(report) == "FAILED" and finding in report["verdict"]
    assert really_traced(lambda: step(x), devices)["ok"] != trace_suffices
    unseen = judging.sighting(trace.Trace(problem="none was taken"), devices, [step.as_text()])
    assert finding in report_on(devices, unseen)["verdict"]


def xspace(planes, more=""):
    """planes: {name: {line: [(event, start, duration, *stats)]}}, with times in microseconds."""
    text = more
    for plane, lines in planes.items():
        every = [event for events in lines.values() for event in events]
        names = sorted({event[0] for event in every})
        stat_names = sorted({name for event in every for name, _ in event[3:]})
        text += f'planes {{ name: "{plane}" '
        for number, (line, events) in enumerate(lines.items()):
            text += f'lines {{ id: {number} name: "{line}" '
            for name, start, duration, *stats in events:
                text += f"events {{ metadata_id: {names.index(name) + 1} "
                for stat, value in stats:
                    text += f"stats {{ metadata_id: {stat_names.index(stat) + 1} "
                    text += f'str_value: "{value}" }} '
                text += f"offset_ps: {start * 10**6} duration_ps: {duration * 10**6} }} "
            text += "} "
        for table, listed in (("event_metadata", names), ("stat_metadata", stat_names)):
            for key, name in enumerate(listed, 1):
                text += f'{table} {{ key: {key} value {{ id: {key} name: "{name}" }} }} '
        text += "} "
    return jax.profiler.ProfileData.text_proto_to_serialized_xspace(text)


# A GPU's planes and lines are named as an H100 gave them.
HOST = {"python3": [("PjitFunction(train_step)", 0, 500)]}
HANDED_ARRAYS = {
    "Stream #15(MemcpyH2D)": [("MemcpyH2D", 0, 16)],
    "Stream #17(MemcpyP2P)": [("MemcpyP2P", 50, 4)],
}
GPU = HANDED_ARRAYS | {
    "Stream #14(Compute)": [("gemm_fusion_dot", 20, 10), ("loop_reduce_fusion", 40, 5)],
    "Stream #16(Compute)": [("ncclDevKernel_AllReduce", 25, 10)],
}
TPU = {
    "Steps": [("0", 0, 100)],
    "XLA Modules": [("jit_train_step", 0, 100)],
    "XLA Ops": [("while.1", 0, 60), ("fusion.2", 10, 20), ("all-reduce.3", 70, 10)],
}
FULL_TPU = TPU | {"XLA TraceMe": [("Trace Buffers Dropped", 80, 20)]}
GPU_DROPPED = 'warnings: "Detected GPU events dropped on host: Profiler has collected 9 events." '
STEP = "HloModule jit_train_step, is_scheduled=true\n"


def test_a_gpu_trace():
    planes = {"/host:CPU": HOST, "/device:GPU:0": GPU, "/device:GPU:1": HANDED_ARRAYS}
    activity = trace.read(xspace(planes), "gpu").activity
    assert list(activity) == [0] and len(activity[0].ops) == 3
    assert activity[0].busy_seconds == pytest.approx(20e-6)


def test_a_tpu_trace():
    planes = {"/device:TPU:0": TPU, "/device:TPU:1": TPU, "/device:TPU:0 SparseCore 0": TPU}
    activity = trace.read(xspace(planes), "tpu").activity
    assert {ordinal: len(one.ops) for ordinal, one in activity.items()} == {0: 3, 1: 3}
    assert activity[1].busy_seconds == pytest.approx(70e-6)


@dataclasses.dataclass(frozen=True)
class Accelerator:
    platform: str
    id: int
    local_hardware_id: int
    device_kind: str = "made up"


def host_of_two(platform, lines, host=HOST, more="", executable=STEP, index=0):
    """Its devices, and its sighting. `lines` are those of each plane, or None for no plane."""
    devices = [Accelerator(platform, 2 * index + number, number) for number in range(2)]
    planes = {f"/device:{platform.upper()}:{n}": own for n, own in enumerate(lines)}
    planes = {name: own for name, own in planes.items() if own is not None} | {"/host:CPU": host}
    seen = trace.read(xspace(planes, more), platform)
    return devices, judging.sighting(seen, devices, [executable])


@pytest.mark.parametrize(
    ("platform", "lines", "more", "verdict"),
    [
        ("gpu", [GPU, GPU], "", "OK: the step ran on 2 GPU devices, with nothing on the CPU."),
        ("gpu", [GPU, HANDED_ARRAYS], "", "FAILED: gpu:1 did no work"),
        ("gpu", [None, GPU], "", "FAILED: gpu:0 did no work"),
        ("gpu", [None, None], "", "NOT PROVEN: gpu:0, gpu:1 not traced, since the trace has no op"),
        ("gpu", [GPU, None], GPU_DROPPED, "NOT PROVEN: gpu:1 not traced, since the profiler drop"),
        ("tpu", [TPU, TPU], "", "OK: the step ran on 2 TPU devices, with nothing on the CPU."),
        ("tpu", [TPU, {}], "", "FAILED: tpu:1 did no work"),
        ("tpu", [TPU, None], "", "NOT PROVEN: tpu:1 not traced, since the profiler watched only"),
        ("tpu", [TPU, {}, TPU], "", "NOT PROVEN: tpu:1 not traced"),
        ("tpu", [FULL_TPU, {}], "", "NOT PROVEN: tpu:1 not traced, since the profiler dropped"),
        ("tpu", [FULL_TPU, TPU], "", "NOT PROVEN: every device worked, but the profiler dropped"),
    ],
)
def test_what_an_accelerators_trace_proves(platform, lines, more, verdict):
    report = report_on(*host_of_two(platform, lines, more=more))
    assert f"{judging.status(report)}: {report['verdict']}".startswith(verdict)
    assert ("nothing on the CPU" in report["verdict"]) == verdict.startswith("OK")


def test_each_host_is_judged_by_its_own_trace():
    first, seen_by_first = host_of_two("gpu", [GPU, GPU])
    for lines, status, ops in (
        ([GPU, GPU], "OK", [3, 3]),
        ([GPU, None], "FAILED", [3, 0]),
        ([None, None], "NOT PROVEN", [None, None]),
    ):
        second, seen_by_second = host_of_two("gpu", lines, index=1)
        report = report_on(first + second, seen_by_first, seen_by_second)
        assert judging.status(report) == status
        assert [row["ops_executed"] for row in report["devices"]] == [3, 3, *ops]


def test_a_step_that_ran_on_the_cpu_in_place_of_gpus_fails():
    x, devices = jnp.ones((8, 8)), [Accelerator("gpu", 0, 0)]
    step = jax.jit(lambda x: x @ x).lower(x).compile()
    _, seen = trace.run_traced(lambda: step(x), "gpu")
    report = report_on(devices, judging.sighting(seen, devices, [step.as_text()]))
    assert judging.status(report) == "FAILED" and "ops on the CPU (jit_" in report["verdict"]


def test_another_program_on_the_cpu_is_named_and_stops_nothing():
    stats = {"hlo_op": "dot.1", "hlo_module": "jit_other", "run_id": 7, "device_ordinal": 0}
    host = {"tf_XLAPjRtCpuClient/1": [("dot.1", 0, 5, *stats.items())]}
    report = report_on(*host_of_two("gpu", [GPU, GPU], host))
    assert judging.status(report) == "OK" and "nothing on the CPU" not in report["verdict"]
    assert "Other programs ran on the CPU during the step: jit_other." in report["warnings"]


def test_compute_that_a_gpu_offloads_shows_in_its_trace():
    host = {"host-offloading/1": [("HostExecuteStartThunk::ExecuteOnStream::execute", 0, 5)]}
    report = report_on(*host_of_two("gpu", [GPU, GPU], host))
    assert judging.status(report) == "FAILED" and "offloaded to the host" in report["verdict"]


@pytest.mark.parametrize(
    ("instruction", "finding"),
    [
        ('custom-call(%x), custom_call_target="xla_ffi_python_gpu_callback"', "a host callback"),
        ("send(%x, %token), channel_id=2, is_host_transfer=true", "a host callback"),
        ('call-start(%x), async_execution_thread="host", to_apply=%f', "offloaded to the host"),
        ('custom-call(%x), custom_call_target="HostExecute"', "offloaded to the host"),
        ('custom-call(%x), custom_call_target="tpu_custom_call"', "nothing on the CPU"),
        ('call-start(%x), async_execution_thread="sparsecore"', "nothing on the CPU"),
    ],
)
def test_an_accelerators_executable_says_which_ops_are_the_hosts(instruction, finding):
    executable = f"{STEP}ENTRY %main {{\n  ROOT %op.1 = f32[8] {instruction}\n}}\n"
    report = report_on(*host_of_two("tpu", [TPU, TPU], executable=executable))
    assert finding in report["verdict"] and report["ok"] == (finding == "nothing on the CPU")
