"""--engine=estimator, in the environment that tools/estimator/install creates."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import cloud_tpu_mock
import numpy as np
import psutil
import pytest
import support
from support import REFERENCE, ROOT, bind, losses, mesh, refuse, succeed, tiny, toy, validations

from meshrun.checkpoints.directory import ModelDirectory
from meshrun.commands.estimator import hooks, step_statistics
from meshrun.commands.estimator.between_steps import BetweenSteps
from meshrun.errors import MeshrunError
from meshrun.layout.mesh import MeshLayout
from meshrun.libraries.compat import tf1
from meshrun.settings.sections import Settings

ENVIRONMENT = ROOT / ".venv-estimator"
MESHRUN = ENVIRONMENT / "bin" / "meshrun"
needs_estimator = pytest.mark.skipif(not MESHRUN.exists(), reason="run tools/estimator/install")
HELD_OUT = (f"--eval_file={REFERENCE / 'validation.tsv'}", "--eval_examples=8")
PLACE = ("--tpu_zone=zone-a", "--gcp_project=ours")
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # The installer compiles none.


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with cloud_tpu_mock.serving(ENVIRONMENT, tmp_path_factory.mktemp("gcloud")) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def estimator(cloud):
    """Runs a command with --engine=estimator. All of them share one import of TensorFlow."""
    with subprocess.Popen(
        [ENVIRONMENT / "bin" / "python", ROOT / "tests" / "helpers" / "forked_commands.py"],
        env=support.environment(**cloud.variables, **KEEP_BYTECODE),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run(*arguments, code=0, meanwhile=lambda _server: None):
            print(json.dumps([*arguments, "--engine=estimator"]), file=server.stdin, flush=True)
            meanwhile(server)
            result = support.Result(*json.loads(server.stdout.readline()))
            assert result.code == code, result.out + result.err
            assert result.err.count("\n") == bool(code), result.err
            return result.out + result.err

        yield run


def succeed_in_own_process(*command):
    done = subprocess.run(
        command, env=support.environment(**KEEP_BYTECODE), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return done


def on_tpu(name, model_dir):
    words = [word for word in tiny(model_dir) if "cpu_devices" not in word]
    return [*words, f"--tpu={name}", "--steps=1", *bind("run.mesh_shape = 'batch:8'")]


def forget_last_validation(folder):
    """The next launch then validates that checkpoint before its first step."""
    *earlier, last = support.lines(folder / "validation.jsonl")
    (folder / "validation.jsonl").write_text("".join(f"{line}\n" for line in earlier))
    return json.loads(last)


def assert_same_validation(ours, defaults):
    assert list(ours) == list(defaults)
    assert ours["metrics"] == pytest.approx(defaults["metrics"], rel=1e-5)
    for key in ours.keys() - {"metrics", "time"}:
        assert ours[key] == defaults[key], key


@needs_estimator
@pytest.mark.parametrize(
    ("case", "devices", "microbatches"),
    # Microbatches round differently, and only a GELU model's losses stay together after that.
    [("t5_1_1", 2, 2), support.thorough("t5_1_1", 1, 4), support.thorough("t5_1_0", 2, 1)],
)
def test_the_reference_losses(case, devices, microbatches, tmp_path):
    tokens = 16 * 32 // devices // microbatches
    flags = [*mesh(f"batch:{devices}", devices), *bind(f"{support.MICROBATCH} = {tokens}")]
    done = succeed_in_own_process(
        MESHRUN, *toy(case, tmp_path), *flags, "--engine=estimator", "--verbose"
    )
    assert f"num_microbatches={microbatches}" in done.stderr  # Mesh-TF's count, not the plan's.
    np.testing.assert_allclose(
        losses(tmp_path), np.loadtxt(REFERENCE / case / "losses.txt"), rtol=1e-4
    )
    report = support.placement(tmp_path)
    assert report["ok"] and report["traced"]
    assert [row["ops_executed"] > 500 for row in report["devices"]] == [True] * devices


@needs_estimator
@pytest.mark.parametrize("is_mended", [True, False])
def test_no_variable_is_updated_before_it_is_read(is_mended, tmp_path):
    script = [
        ROOT / "tests" / "helpers" / "unordered_reads.py",
        *([] if is_mended else ["--unmended"]),
    ]
    flags = ["--steps=1", "--engine=estimator", *bind(f"{support.MICROBATCH} = 128")]
    done = succeed_in_own_process(ENVIRONMENT / "bin" / "python", *script, *tiny(tmp_path), *flags)
    racing = json.loads(done.stdout.splitlines()[-1])
    if is_mended:
        assert racing == []
    else:
        assert "global_step" in racing and len(racing) > 1


@needs_estimator
def test_it_validates_keeps_the_best_and_stops_as_the_other_engine_does(
    estimator, tiny_run, tmp_path
):
    # No prediction is right this early, so the first validation stays the best.
    flags = [*HELD_OUT, "--eval_every=1", "--eval_metric=exact_match", "--keep_best"]
    flags += bind("run.save_checkpoints_steps = 2", "run.keep_checkpoint_max = 1")
    out = estimator(*tiny(tmp_path), *flags, "--steps=9", "--early_stopping=2")
    assert "Stopping early: exact_match has not improved in 2 validations since step 1" in out
    assert [record["kept"] for record in validations(tmp_path)] == [True, False, False]
    directory = ModelDirectory(str(tmp_path))
    assert directory.steps() == [1, 3]
    events = tf1.train.summary_iterator(str(next(tmp_path.glob("events.out.*"))))
    steps = [e.step for e in events for v in e.summary.value if v.tag == "validation/loss"]
    assert steps == [1, 2, 3]

    ours = forget_last_validation(tmp_path)
    assert "3 to 4, resuming" in succeed(*tiny(tmp_path), *flags, "--steps=4")
    *_, before, same_weights, _ = validations(tmp_path)
    assert_same_validation(ours, same_weights)
    assert ours["metrics"]["loss"] != pytest.approx(before["metrics"]["loss"], rel=1e-3)
    # The other engine went on in the data where this one stopped.
    assert directory.record(4)["data"] == ModelDirectory(str(tiny_run)).record(4)["data"]


@needs_estimator
@pytest.mark.parametrize(
    ("file", "flags"),
    [
        (
            None,
            [
                *support.TOY,
                "--gin_file=dataset.gin",
                *bind("MIXTURE_NAME = 'toy'"),
                "--extra_ids=0",
            ],
        ),
        support.thorough(support.PAIRS, ["--hold_out=0.1"]),
        support.thorough(support.PAIRS, ["--hold_out=0.1", "--objective=span_corruption"]),
        support.thorough(support.PAIRS, [*HELD_OUT, *mesh("model:2", 2), "--cpu_devices=2"]),
    ],
    ids=["task", "hold_out", "plain_text", "split_model"],
)
def test_it_resumes_the_other_engine_and_repeats_its_validation(file, flags, estimator, tmp_path):
    command = [*tiny(tmp_path, file), *flags, "--eval_examples=8", "--eval_every=2"]
    succeed(*command, "--steps=2")
    defaults = forget_last_validation(tmp_path)
    (tmp_path / "checkpoint").unlink()  # Without it, Estimator alone would start at random.
    assert "2 to 3, resuming" in estimator(*command, "--steps=3")
    ours, after = validations(tmp_path)
    assert_same_validation(ours, defaults)
    assert after["step"] == 3 and after["metrics"]["loss"] < ours["metrics"]["loss"]


@needs_estimator
@pytest.mark.parametrize(
    ("number", "resumes"), [(signal.SIGTERM, False), support.thorough(signal.SIGINT, True)]
)
def test_a_signal_saves_the_step_and_its_place_in_the_data(number, resumes, estimator, tmp_path):
    def signal_after_a_step(server):
        log = tmp_path / "a" / "metrics.jsonl"
        while not (log.exists() and log.stat().st_size):
            assert not select.select([server.stdout], [], [], 0.01)[0], "the run has ended"
        psutil.Process(server.pid).children()[0].send_signal(number)

    flags = ["--steps=4000", "--log_every=1"]
    out = estimator(*tiny(tmp_path / "a"), *flags, code=128 + number, meanwhile=signal_after_a_step)
    step, directory = support.metrics(tmp_path / "a")[-1]["step"], ModelDirectory(f"{tmp_path}/a")
    assert f"Stopped by {number.name} after saving step {step}." in out
    assert directory.steps()[-1] == step and directory.record(step)["data"]
    if not resumes:
        return
    assert "resuming" in succeed(*tiny(tmp_path / "a"), f"--steps={step + 1}")
    succeed(*tiny(tmp_path / "b"), f"--steps={step + 1}")
    unbroken = ModelDirectory(f"{tmp_path}/b")
    assert directory.record(step + 1)["data"] == unbroken.record(step + 1)["data"]


def test_a_signal_has_tensorflows_own_saver_save(tmp_path):
    """With --tpu, that saver writes the checkpoints."""
    before = signal.getsignal(signal.SIGTERM)
    with tf1.Graph().as_default(), contextlib.ExitStack() as scope:
        take_step = tf1.train.get_or_create_global_step().assign_add(1)
        signals = hooks.SignalHook(scope)
        saver = tf1.train.CheckpointSaverHook(str(tmp_path), save_steps=100)
        with tf1.train.SingularMonitoredSession([signals, saver]) as session:
            for step in range(1, 9):
                if step == 3:
                    signal.raise_signal(signal.SIGTERM)
                if not session.should_stop():
                    session.run(take_step)
    assert tf1.train.latest_checkpoint(str(tmp_path)).endswith("-3")
    assert signals.received == signal.SIGTERM and signal.getsignal(signal.SIGTERM) == before


@needs_estimator
def test_a_tpu_is_found_by_name(estimator, cloud, tmp_path):
    """The mock's worker turns TensorFlow away, so that is as far as a run can get."""
    out = estimator(*on_tpu("ready", tmp_path), code=2)
    assert f"TPU ready: 127.0.0.1:{cloud.worker_port}" in out and cloud_tpu_mock.NO_REAL_TPU in out


@needs_estimator
@pytest.mark.parametrize(
    ("name", "flags", "is_a_vm", "code", "message"),
    [
        ("absent", [], True, 2, "no TPU absent (Resource 'projects/ours/locations/zone-a/"),
        ("ready", ["--tpu_zone=zone-b"], True, 2, "no TPU ready (Resource 'projects/ours/loc"),
        ("preempted", [], True, 3, "The TPU preempted is PREEMPTED, not READY."),
        ("unauthenticated", [], True, 2, "Google rejects the credentials"),
        ("forbidden", [], True, 2, "is denied: Permission 'tpu.nodes.get'"),
        ("failing", [], True, 1, "Cannot ask the Cloud TPU API"),
        ("ready", [], False, 2, "Give --tpu_zone and --gcp_project."),
        ("ready", PLACE[:1], False, 2, "Give --gcp_project."),
        ("ready", PLACE, False, 2, "needs Google credentials: none were found"),
        ("ready", HELD_OUT, True, 2, "has no --eval_file on a TPU"),
        ("ready", ["--profile_steps=2:3"], True, 2, "has no --profile_steps"),
    ],
)
def test_one_message_says_why_a_tpu_cannot_be_used(
    name, flags, is_a_vm, code, message, estimator, cloud, tmp_path, monkeypatch
):
    monkeypatch.setattr(cloud, "is_a_vm", is_a_vm)
    assert message in estimator(*on_tpu(name, tmp_path), *flags, code=code)
    assert not os.listdir(tmp_path)


@needs_estimator
def test_a_damaged_login_is_named(estimator, cloud, tmp_path, request):
    cloud.gcloud_login.write_text("{")
    request.addfinalizer(cloud.gcloud_login.unlink)
    assert str(cloud.gcloud_login) in estimator(*on_tpu("ready", tmp_path), code=2)


def test_the_installer_names_the_python_that_it_needs(tmp_path):
    shutil.copytree(ROOT / "tools" / "estimator", tmp_path / "tools" / "estimator")
    # A real interpreter, which reports a version that TensorFlow 2.15 has no wheels for.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 12, 0)")
    done = subprocess.run(
        [tmp_path / "tools" / "estimator" / "install"],
        env={**os.environ, "PYTHON": sys.executable, "PYTHONPATH": tmp_path, "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "PYTHON=/path/to/python3.11" in done.stderr
    assert not (tmp_path / ".venv-estimator").exists()


def test_a_newer_tensorflow_says_how_to_get_the_environment(tmp_path):
    assert "tools/estimator/install" in refuse(*tiny(tmp_path), "--engine=estimator")


def test_a_failed_validation_saves_the_step_unless_it_has_diverged(tmp_path):
    directory = ModelDirectory(str(tmp_path))
    training = SimpleNamespace(first_step=0, last_step=9, save_every=9, keep_checkpoints=None)
    run = SimpleNamespace(
        directory=directory, training=training, start=0, resumed=None, checkpoint_record={}
    )
    run.lock = SimpleNamespace(check=lambda refresh=True: None)
    run.job = SimpleNamespace(settings=Settings.of(save_every_minutes=30))
    failing = SimpleNamespace(is_due=lambda _: True, measure=lambda *_: 1 / 0)
    between = BetweenSteps(run, failing)
    with pytest.raises(ZeroDivisionError):
        between.after_step(1, lambda: {"weight": np.float32([1])})
    with pytest.raises(MeshrunError, match="the variable weight is not finite at step 2"):
        between.after_step(2, lambda: {"weight": np.float32([np.inf])})
    logging = hooks.MetricsHook(str(tmp_path), 2, 9, 1, 1)
    with pytest.raises(MeshrunError, match="the loss is not finite at step 3"):
        logging.after_run(None, SimpleNamespace(results=np.nan))
    assert directory.steps() == [1]
    run.job.settings = Settings.of(save_every_minutes=1e-12)
    BetweenSteps(run, None).after_step(3, lambda: {"weight": np.float32([1])})
    assert directory.steps() == [3]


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
    assert not statistics()["traced"]
    assert "nothing proves where the step ran" in statistics()["verdict"]


@pytest.mark.parametrize(("places", "is_ok"), [((0, 1), True), ((0, 0), False)])
def test_the_verdict_follows_where_a_real_step_ran(places, is_ok):
    reports, layout = [], MeshLayout((("batch", 2),), ())
    hook = hooks.TraceHook(
        lambda *trace: reports.append(step_statistics.judge(*trace, layout, ["cpu:0", "cpu:1"], 0))
    )
    with tf1.Graph().as_default():
        inputs, products = [tf1.placeholder("float32", [2, 2]) for _ in places], []
        for place, matrix in zip(places, inputs, strict=True):
            with tf1.device(f"cpu:{place}"):
                products.append(tf1.matmul(matrix, matrix))
        config = tf1.ConfigProto(device_count={"CPU": 2})
        with tf1.train.SingularMonitoredSession([hook], config=config) as session:
            session.run(products, dict.fromkeys(inputs, np.eye(2)))
    assert (reports[0]["ok"], reports[0]["traced"]) == (is_ok, True)
    assert ("cpu:1 did no matrix products" in reports[0]["verdict"]) != is_ok
