"""Two processes on loopback, with two CPU devices each."""

# ruff: noqa: F811  `launch` is a fixture.

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import support
from support import REFERENCE, TOY, bind, lines, losses, succeed, tiny, toy
from two_hosts import finish, free_port, launch, srun  # noqa: F401

from meshrun.cluster import hosts
from meshrun.errors import UsageError


def wait_for_steps(folder, processes):
    deadline = time.monotonic() + 300
    while not (folder / "metrics.jsonl").exists() or len(lines(folder / "metrics.jsonl")) < 3:
        assert all(process.poll() is None for process in processes), processes[0].communicate()
        assert time.monotonic() < deadline, "no third step"
        time.sleep(0.05)


def test_the_losses_of_one_process_and_a_checkpoint_that_it_resumes(launch, tmp_path):
    unbound = bind("run.mesh_devices = None", "run.mesh_shape = 'batch:2,model:2'")
    first, second = finish(launch(*toy("t5_1_0", tmp_path, steps=10), *unbound))
    assert "on 2 hosts" in first.out and "16 sequences" in first.out and "step" not in second.out
    report = support.placement(tmp_path)
    assert report["traced"] and len(report["devices"]) == 4
    assert "10 to 20, resuming" in succeed(*toy("t5_1_0", tmp_path))
    np.testing.assert_allclose(
        losses(tmp_path), np.loadtxt(REFERENCE / "t5_1_0" / "losses.txt"), rtol=1e-4
    )


def test_a_signal_stops_both_and_a_death_ends_the_other(launch, tmp_path):
    """The model axis spans the hosts here, so they also exchange their rows."""
    arguments = [
        *tiny(tmp_path),
        "--steps=1000000",
        "--log_every=1",
        *bind("run.mesh_shape = 'model:4'"),
    ]
    processes = launch(*arguments)
    wait_for_steps(tmp_path, processes)
    processes[1].send_signal(signal.SIGTERM)
    finish(processes, code=143)
    (record,) = tmp_path.glob("model.ckpt-*.meshrun.json")
    assert len(json.loads(record.read_text())["data"]) == 2
    (tmp_path / "metrics.jsonl").unlink()
    survivor, victim = processes = launch(*arguments)
    wait_for_steps(tmp_path, processes)
    victim.kill()
    out, _ = survivor.communicate(timeout=120)
    assert survivor.returncode != 0 and "resuming" in out and "epoch starts over" not in out


def test_each_host_saves_its_own_shards_and_one_process_resumes_on_another_mesh(launch, tmp_path):
    """The model axis spans the hosts, so neither ever holds the whole state."""
    split = [
        *bind("run.mesh_devices = None", "run.mesh_shape = 'model:4'"),
        "--checkpoint_format=orbax",
    ]
    finish(launch(*toy("t5_1_0", tmp_path, steps=5), *split))
    assert "5 to 10, resuming" in finish(launch(*toy("t5_1_0", tmp_path, steps=10), *split))[0].out
    state = sum(np.asarray(v).nbytes for v in support.weights(tmp_path / "model.ckpt-10").values())
    for host in (0, 1):
        files = (tmp_path / "model.ckpt-10.orbax" / f"ocdbt.process_{host}").rglob("d/*")
        assert 0.35 * state < sum(path.stat().st_size for path in files) < 0.7 * state
    assert "10 to 20, resuming" in succeed(*toy("t5_1_0", tmp_path), *support.mesh("batch:2", 2))
    expected = np.loadtxt(REFERENCE / "t5_1_0" / "losses.txt")
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-4)


def test_predicting_with_unequal_inputs(launch, tmp_path):
    (tmp_path / "empty.txt").touch()
    model = support.copy_of("t5_1_0", tmp_path)
    files = [f"--input_file={REFERENCE}/inputs.txt", f"--output_file={tmp_path}/out"]
    finish(
        launch(
            "predict",
            *TOY,
            f"--model_dir={model}",
            *files,
            second=[f"--input_file={tmp_path}/empty.txt"],
        )
    )
    assert lines(tmp_path / "out") == lines(model / "greedy.txt")


def test_validation_eval_and_score_give_one_hosts_results(launch, tmp_path):
    pairs, model = tmp_path / "pairs.tsv", tmp_path / "model"
    pairs.write_text("\n".join(lines(REFERENCE / "validation.tsv")[:19]) + "\n")
    flags = ["--steps=4", "--eval_every=2", "--keep_best", "--profile_steps=2:2"]
    # A model of four steps never ends a prediction, and each token waits for both hosts.
    (short,) = support.bind("Bitransformer.decode.max_decode_length = 8")
    finish(launch(*tiny(model), *flags, short, f"--eval_file={pairs}"))
    assert {record["examples"] >= 8 for record in support.metrics(model)} == {True}
    results = {}
    for command, file in (("eval", "--eval_file"), ("score", "--input_file")):
        arguments = [command, f"--model_dir={model}", f"{file}={pairs}"]
        arguments += [short] * (command == "eval")
        saving = [f"--save_predictions={tmp_path}/two.csv"] * (command == "eval")
        finish(launch(*arguments, *saving, f"--output_file={tmp_path}/two"))
        succeed(*arguments, f"--output_file={tmp_path}/one", "--cpu_devices=1")
        one, two = ([*map(json.loads, lines(tmp_path / name))] for name in ("one", "two"))
        if command == "eval":
            assert one[0].pop("signatures") == two[0].pop("signatures")
        assert two == [pytest.approx(value, rel=1e-4) for value in one]
        results[command] = one[0]
    table = [f"--model_dir={model}", f"--input_file={pairs}", f"--output_file={tmp_path}/one.csv"]
    finish(launch("predict", *table, short))
    assert lines(tmp_path / "two.csv") == lines(tmp_path / "one.csv")
    assert len(lines(tmp_path / "one.csv")) == len(lines(pairs)) + 1
    validated = support.validations(model)[-1]["metrics"]
    assert validated["loss"] == pytest.approx(results["eval"]["loss"], rel=1e-4)


def examples_in(batch):
    for ids, segments in zip(batch["inputs"], batch["inputs_segmentation"], strict=True):
        yield from (tuple(ids[segments == number]) for number in range(1, segments.max() + 1))


@pytest.mark.parametrize("source", ["file", "task"])
def test_no_example_is_read_twice_in_an_epoch(source, tmp_path, monkeypatch):
    import toy_task

    from meshrun.data.batches.file_data import FileData
    from meshrun.data.batches.token_store import TokenStore
    from meshrun.data.readers.read_options import ReadOptions
    from meshrun.graph.tasks import seqio_vocabulary, tasks
    from meshrun.libraries.compat import seqio

    path, lengths = tmp_path / "pairs.tsv", {"inputs": 32, "targets": 24}
    path.write_text("".join(f"{' '.join(str(n))}\tone\n" for n in range(301)))
    toy_task_ = seqio.TaskRegistry.get("toy")
    task = seqio.Task(
        "numbers",
        seqio.TextLineDataSource({"train": str(path)}),
        toy_task_.output_features,
        toy_task_.preprocessors,
    )
    shares = []
    for index in range(2):
        monkeypatch.setattr(hosts, "share", lambda index=index: hosts.Share(index, 2))
        if source == "file":
            data = FileData(
                TokenStore(
                    [str(path)], seqio_vocabulary.from_mesh_tf(toy_task.VOCABULARY), ReadOptions()
                ),
                lengths,
                0,
                epochs=1,
            )
            batches = [
                b.features
                for b, _ in zip(data.batches(8, None), range(data.steps_left(8)), strict=False)
            ]
        else:
            dataset = tasks.sharded_dataset(task, hosts.share(), lengths, "train", 0, False, True)
            batches = dataset.batch(4).take(40).as_numpy_iterator()
        shares.append([example for batch in batches for example in examples_in(batch)])
    assert not set(shares[0]) & set(shares[1]) and len({*shares[0], *shares[1]}) == 301
    assert source == "task" or sum(map(len, shares)) == 301


def test_clusters_are_found_without_asking_a_server():
    def arguments(environment, tpu_chips=0, gpus=0):
        return hosts.cluster_arguments(None, None, None, environment, tpu_chips, gpus)

    slurm = {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_NODES": "2"}
    assert arguments({}) is arguments({"SLURM_NTASKS": "4"}) is None
    assert arguments(slurm, gpus=2) == {
        "cluster_detection_method": "slurm",
        "local_device_ids": [0, 1],
    }
    assert arguments({"TPU_WORKER_HOSTNAMES": "a,b"}, tpu_chips=4) == {}
    assert arguments({"TPU_WORKER_HOSTNAMES": "localhost"}, tpu_chips=4) is None
    with pytest.raises(UsageError, match="Give all of"):
        hosts.cluster_arguments("a:1", 2, None, {}, 0, 0)


def gpus_taken(environment, visible):
    environment = {**environment, "CUDA_VISIBLE_DEVICES": visible}
    return hosts.cluster_arguments(None, None, None, environment, 0, 8)["local_device_ids"]


@pytest.mark.parametrize(
    ("variables", "visible", "taken"),
    [
        ({"GPUS_PER_TASK": 1}, ["0", "1"], [[0], [0]]),
        ({"GPUS_PER_TASK": 1}, ["0", "0"], [[0], [0]]),  # A cgroup numbers them afresh.
        ({"GPUS_PER_TASK": "h100:2"}, ["0,1", "2,3"], [[0, 1], [0, 1]]),
        ({"GPU_BIND": "per_task:2"}, ["0,1", "2,3"], [[0, 1], [0, 1]]),
        ({"GPUS_PER_TASK": 1, "GPU_BIND": "none"}, ["0,1", "0,1"], [[0], [1]]),
        ({}, ["2,3", "2,3"], [[0], [1]]),
        ({}, ["0,1,2,3", "0,1,2,3"], [[0, 1], [2, 3]]),
    ],
)
def test_slurms_tasks_take_every_gpu_once(variables, visible, taken):
    assert [gpus_taken(srun(2, i, **variables), visible[i]) for i in range(2)] == taken


def test_slurms_uneven_and_partial_allocations():
    bound = srun(2, 1) | {"SLURMD_TRES_BIND": "gpu:per_task:2"}
    assert gpus_taken(bound, "2,3") == [0, 1]
    uneven = srun(7, 0, STEP_TASKS_PER_NODE="2(x3),1", STEP_NUM_NODES=4)
    assert gpus_taken(uneven | {"SLURM_NODEID": "2"}, "4,5") == [0]
    assert gpus_taken(uneven | {"SLURM_NODEID": "3"}, "4,5") == [0, 1]
    with pytest.raises(UsageError, match=r"4 Slurm tasks cannot share .* 2 GPUs"):
        gpus_taken(srun(4, 3), "0,1")
    chosen = srun(2, 0) | {"JAX_LOCAL_DEVICE_IDS": "3"}
    assert "local_device_ids" not in hosts.cluster_arguments(None, None, None, chosen, 0, 8)


_DOCTOR = """
import sys
from meshrun.cluster import hosts
from meshrun.libraries import versions
from meshrun.cli.main import main
from meshrun.commands.doctor import doctor
versions.can_prepare = lambda: False
sys.modules["tensorflow"] = None
doctor.product_speed.MATRIX_SIDE["cpu"] = 64
"""


def test_the_doctor_steps_on_both_of_slurms_tasks_without_tensorflow(launch):
    script = f"{_DOCTOR}sys.exit(main())"
    first, second = finish(launch("doctor", "--run", script=script, under_slurm=True))
    assert "on 2 hosts" in first.out and first.out.count("TFLOP/s") == 4
    assert "right on 4 of 4 devices" in first.out and "No problem" not in second.out


def test_a_bug_is_told_as_one_and_the_other_host_points_to_it(launch):
    script = f"""{_DOCTOR}
def buggy(*_):
    if not hosts.is_first():
        raise KeyError("a slip")
    hosts.gather(None)
doctor._description = buggy
sys.exit(main())"""
    first, second = finish(launch("doctor", script=script), code=1)
    assert "host 1 failed with KeyError: 'a slip'" in second.err and "in buggy" in second.err
    assert "host 0 lost contact with another host" in first.err and "Traceback" not in first.err
    assert "another host" not in second.err


def test_the_doctor_gives_up_on_a_host_that_never_comes():
    script = f"{_DOCTOR}doctor.PATIENCE_SECONDS = 0.5\nsys.exit(main())"
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--coordinator_address={address}", "--num_processes=2", "--process_id=0"]
    done = subprocess.run(
        [sys.executable, "-c", script, "doctor", "--run", *flags],
        env=support.environment(JAX_COORDINATOR_BIND_ADDRESS=address),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3 and "Gave up on finding the other hosts" in done.stderr


_JOINED = """
import contextlib, os, signal, sys
import jax
from meshrun.cluster import hosts
from meshrun.cluster import sigterm
from meshrun.cli import main
from meshrun.commands import requests
from meshrun.runtime.devices import compile_cache
from meshrun.runtime.devices import selection
def join():
    selection.find(requests.settings_of(main.parser_for("doctor").parse(sys.argv[-4:])), None, [])
"""


@pytest.mark.parametrize("is_guarded", [True, support.thorough(False)])
def test_sigterm_ends_a_host_that_is_not_in_the_training_loop(is_guarded, launch):
    """The first is killed before any loop, as predict would be, and the second after one."""
    script = f"""{_JOINED}
from meshrun.training import interrupts
if not {is_guarded}:
    sigterm.kept_from_jax = contextlib.nullcontext
join()
if not hosts.is_first():
    with interrupts.defer_signals():
        signal.raise_signal(signal.SIGTERM)
assert hosts.gather(1) == [1, 1]
signal.raise_signal(signal.SIGTERM)"""
    finish(launch(script=script), code=-signal.SIGTERM if is_guarded else 0)


def test_no_host_skips_compiling_where_hosts_compile_together(launch, tmp_path):
    """CPUs need no such care, and show what jax does alone. Then they play the GPUs."""
    script = f"""{_JOINED}
jax.config.update("jax_compilation_cache_dir", os.path.join(sys.argv[1], sys.argv[-2]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(events.append)
def hits():
    join()
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P("all"))
    events.clear()
    jax.jit(lambda: jax.numpy.arange(4), out_shardings=everywhere).lower().compile()
    return events.count("/jax/compilation_cache/cache_hits")
counts = [hits(), hits()]
compile_cache._COMPILE_TOGETHER = ("cpu",)
from meshrun.io import console
with console.details_shown(True):
    print([*counts, hits()])"""
    first, second = finish(launch(tmp_path, script=script))
    assert "[0, 1, 0]" in first.out and "[0, 0, 0]" in second.out
    assert "no compiled program is kept" in first.out
