"""`meshrun prepare`, and its job on a machine that has only jax."""

import dataclasses
import json
import shlex
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import support
from support import PAIRS, REFERENCE, ROOT, VOCABULARY, bind, lines, losses, refuse, succeed, tiny

from meshrun.job import job_files
from meshrun.layout import specs
from meshrun.libraries import versions
from meshrun.runtime.devices import runtime
from meshrun.runtime.xla.programs import TrainStep

HELD_OUT, INPUTS = REFERENCE / "validation.tsv", REFERENCE / "inputs.txt"
STEPS = 400
RUN = [
    *(f"--steps={STEPS}", "--log_every=1", f"--eval_file={HELD_OUT}", "--eval_every=200"),
    *bind("run.save_checkpoints_steps = 40", f"{support.MICROBATCH} = 128"),
]


def prepare(folder, *more, file=PAIRS):
    return succeed("prepare", folder, *tiny("", file)[2:], *more)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "job"
    prepare(folder, *RUN)
    return folder


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    succeed(*tiny(folder), *RUN)
    return folder


@pytest.fixture
def no_tensorflow(monkeypatch):
    """For messages only. The real absence is tested in environments of its own."""
    monkeypatch.setattr(versions, "can_prepare", lambda: False)
    monkeypatch.setattr(versions, "has_tensorflow", lambda: False)


def from_job(job, model_dir, *more):
    return ["train", f"--job={job}", f"--model_dir={model_dir}", *more]


def test_flags_for_decoding_have_an_effect_on_a_job(tmp_path):
    flags = ["--beam_size=2", "--length_penalty=1", "--max_decode_length=8", *bind("unread = 1")]
    said = prepare(tmp_path / "job", "--steps=1", *flags)
    assert [line.split()[1] for line in said.splitlines() if "no effect" in line] == ["unread"]
    search = job_files.load(str(tmp_path / "job")).inference.search
    assert (search.beam_size, search.max_length) == (2, 8)


@pytest.mark.parametrize("environment", [".venv-run", ".venv-run-newest"])
def test_a_whole_run_on_jax_alone(environment, job, ordinary, tmp_path):
    python = ROOT / environment / "bin" / "python"
    if not python.exists():
        pytest.skip("run tools/run_only/install")
    variables = support.environment(MESHRUN_CACHE_DIR=str(tmp_path / "cache"))
    options = {"cwd": tmp_path, "env": variables, "text": True}

    def meshrun(*arguments, code=0):
        done = subprocess.run([python, "-m", "meshrun", *arguments], capture_output=True, **options)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    names = ["tensorflow", "mesh_tensorflow", "t5", "gin"]
    absent = f"import importlib.util as u; print([*map(u.find_spec, {names})])"
    assert subprocess.check_output([python, "-c", absent], **options) == f"{[None] * 4}\n"
    shutil.copytree(job, tmp_path / "job")
    shutil.copy(PAIRS, tmp_path / "moved.tsv")
    model, train = tmp_path / "model", from_job("job", "model", "--train_file=moved.tsv")
    with subprocess.Popen(
        [python, "-m", "meshrun", *train], stdout=subprocess.PIPE, **options
    ) as run:
        deadline, saved = time.monotonic() + 300, model / "model.ckpt-40.orbax"
        while run.poll() is None and not saved.exists() and time.monotonic() < deadline:
            time.sleep(0.002)
        run.kill()
        assert "Saving with Orbax, since TensorFlow is not installed" in run.communicate()[0]
    assert run.returncode == -signal.SIGKILL
    out = meshrun(*train)
    assert ", resuming" in out and "Placement OK" in out and "warning" not in out

    if environment == ".venv-run":
        assert list(losses(model)) == list(losses(ordinary))
        support.assert_same_weights(model / f"model.ckpt-{STEPS}", ordinary / f"model.ckpt-{STEPS}")
        for ours, theirs in zip(*map(support.validations, (model, ordinary)), strict=True):
            assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-5)
    else:  # Another XLA rounds otherwise, and a ReLU model's losses then part ways.
        np.testing.assert_allclose(losses(model)[:5], losses(ordinary)[:5], rtol=1e-5)
        assert len(losses(model)) == STEPS and len(support.validations(model)) == 2
    assert list(model.glob("events.out.tfevents.*")) and support.placement(model)["traced"]

    shutil.rmtree(tmp_path / "job")  # The model directory is enough.
    here = [f"--model_dir={model}", f"--output_file={tmp_path}/here", "--cpu_devices=1"]
    meshrun("predict", "--model_dir=model", f"--input_file={INPUTS}", "--output_file=there")
    succeed("predict", *here, f"--input_file={INPUTS}")
    assert lines(tmp_path / "there") == lines(tmp_path / "here") and all(lines(tmp_path / "here"))
    meshrun("score", "--model_dir=model", f"--input_file={HELD_OUT}", "--output_file=there")
    succeed("score", *here, f"--input_file={HELD_OUT}")
    np.testing.assert_allclose(*(np.loadtxt(tmp_path / n) for n in ("there", "here")), atol=1e-4)
    assert "prepared jobs" in meshrun("doctor") and "report.html" in meshrun("report", "model")
    assert "meshrun prepare" in meshrun(*tiny("other"), code=2)


def test_a_job_serves_tables_choices_and_python(job, ordinary, no_tensorflow, tmp_path):
    import meshrun

    (tmp_path / "in.csv").write_text("id,q\n7,spell: 2\n8,spell: 1\n")
    files = [f"--input_file={tmp_path}/in.csv", "--input_column=q", f"--output_file={tmp_path}/o"]
    succeed("predict", f"--job={job}", f"--model_dir={ordinary}", *files, "--choices=one,two")
    model = meshrun.load(ordinary, job=job)
    chosen = model.predict(["spell: 2", "spell: 1"], choices=["one", "two"])
    assert lines(tmp_path / "o") == chosen == ["two", "one"]


def test_a_job_is_small_plain_data_that_reads_back_as_it_was(job, tmp_path):
    loaded = job_files.load(str(job))
    assert {path.suffix for path in job.iterdir()} == {".json", ".bin"}
    assert sum(path.stat().st_size for path in job.iterdir()) < 12 * 2**20
    assert job_files.unpack(job_files.pack(loaded), type(loaded)) == loaded
    assert loaded.training.files.paths == (str(PAIRS),) and loaded.plan.microbatches == 2


def edit_manifest(folder, change):
    manifest = json.loads((folder / "job.json").read_text())
    change(manifest)
    (folder / "job.json").write_text(json.dumps(manifest))


def largest_blob(folder):
    return max(folder.glob("*.bin"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda f: largest_blob(f).write_bytes(b"x"), "does not match its checksum"),
        (lambda f: largest_blob(f).unlink(), "is damaged"),
        (lambda f: (f / "job.json").write_text('{"format_'), "is damaged"),
        (lambda f: (f / "job.json").write_text("{}"), "is damaged"),
        (lambda f: (f / "job.json").unlink(), "holds no job.json"),
        (
            lambda f: edit_manifest(f, lambda m: m["job"].update(mode="x")),
            "job.json does not match",
        ),
        (lambda f: edit_manifest(f, lambda m: m.update(format_version=99)), "Upgrade meshrun here"),
    ],
)
def test_a_damaged_or_newer_job_gets_one_message(harm, message, job, tmp_path):
    harm(shutil.copytree(job, tmp_path / "job"))
    assert message in refuse(*from_job(tmp_path / "job", tmp_path / "model"))
    assert not (tmp_path / "model").exists()


def test_a_manifest_that_an_editor_saved_again_is_whole(job, tmp_path):
    path = shutil.copytree(job, tmp_path / "job") / "job.json"
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert job_files.load(str(path.parent)) == job_files.load(str(job))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch_size=4"], "--batch_size is settled when a job is prepared"),
        (bind("d_ff = 8"), "--gin_param is settled"),
        (["--vocabulary=bytes"], "is not the vocabulary that the job was prepared with"),
        (["--train_file=absent.tsv"], "No file matches absent.tsv"),
        ([f"--train_file={INPUTS}"], "no tab between"),
        (["--pretrained=anything"], "The job has no --pretrained"),
        (["--checkpoint_format=bundle"], "Only TensorFlow writes bundles"),
    ],
)
def test_what_a_job_cannot_follow_is_refused(flags, message, job, tmp_path, no_tensorflow):
    assert message in refuse(*from_job(job, tmp_path / "model"), *flags)
    assert not (tmp_path / "model").exists()


def test_other_devices_are_refused_with_the_command_that_mends_it(tmp_path):
    prepare(tmp_path / "job", "--steps=1", "--target", "2xH100")
    train = from_job(tmp_path / "job", tmp_path / "model", "--cpu_devices=1")
    message = refuse(*train, code=3)
    assert "prepared for 2 x H100, but this launch has 1 x cpu" in message
    _, *mend = shlex.split(message.partition(", run: ")[2])
    assert mend[-1] == "--target=cpu" and "2xH100" not in mend
    succeed(*mend)
    assert "Finished at step 1" in succeed(*train)
    assert "--memory_limit=1000" in refuse(*train, "--memory_limit=1000", code=3)


def test_a_gpu_without_bfloat16_is_named(job, tmp_path, monkeypatch):
    loaded = job_files.load(str(job))
    precision = dataclasses.replace(loaded.model.precision, activations="bfloat16")
    model = dataclasses.replace(loaded.model, precision=precision)
    job_files.save(
        dataclasses.replace(loaded, target=specs.parse_target("H100"), model=model), str(tmp_path)
    )
    found = specs.Target("gpu", "Quadro P6000", 1, 10**10, False, 1)
    monkeypatch.setattr(runtime.Devices, "as_target", lambda _: found)
    message = refuse(*from_job(tmp_path, tmp_path / "model"), code=3)
    assert "in bfloat16" in message and message.endswith("--target=1xT4 --memory_limit=10000000000")


def test_another_runs_directory_is_refused_and_untouched(job, tmp_path):
    succeed(*tiny(tmp_path / "bytes"), "--steps=1", "--vocabulary=bytes")
    succeed(*tiny(tmp_path / "tanh"), "--steps=1", *bind("DenseReluDense.activation = 'tanh'"))
    before = (tmp_path / "tanh" / "operative_config.gin").read_text()
    assert "trained with another vocabulary" in refuse(*from_job(job, tmp_path / "bytes"))
    assert "activation: 'tanh' -> unbound" in refuse(*from_job(job, tmp_path / "tanh"))
    assert (tmp_path / "tanh" / "operative_config.gin").read_text() == before
    assert "is no job" in refuse("prepare", tmp_path / "tanh", *tiny("")[2:], "--steps=1")


def test_a_job_and_the_ordinary_command_resume_each_other(tiny_run, tmp_path):
    prepare(tmp_path / "job", "--steps=3", "--log_every=1")
    succeed(*tiny(tmp_path / "m"), "--steps=1", "--log_every=1")
    assert "1 to 3, resuming" in succeed(*from_job(tmp_path / "job", tmp_path / "m"))
    succeed(*tiny(tmp_path / "m"), "--steps=4", "--log_every=1")
    support.assert_same_weights(tmp_path / "m" / "model.ckpt-4", tiny_run / "model.ckpt-4")


def test_moved_weights_are_found_by_their_flag(tiny_run, tmp_path):
    start = shutil.copytree(tiny_run, tmp_path / "start")
    prepare(tmp_path / "job", f"--pretrained={start}", "--steps=2")
    succeed(*tiny(tmp_path / "ordinary"), f"--pretrained={start}", "--steps=2")
    start.rename(tmp_path / "moved")
    train = from_job(tmp_path / "job", tmp_path / "m")
    assert "say where to with --pretrained" in refuse(*train)
    succeed(*train, f"--pretrained={tmp_path}/moved")
    assert list(losses(tmp_path / "m")) == list(losses(tmp_path / "ordinary"))
    assert "Nothing to do" in succeed(*train)  # A resume needs them no more.


def test_epochs_that_were_counted_for_other_data_are_refused(tmp_path):
    """Only where the schedule has the run's length built in. Any other job counts them again."""
    slanted = bind("run.learning_rate_schedule = @slanted_triangular")
    slanted += bind("slanted_triangular.cut_fraction = 0.5")
    prepare(tmp_path / "job", "--epochs=1", *slanted, file=HELD_OUT)
    message = refuse(*from_job(tmp_path / "job", tmp_path / "m", f"--train_file={PAIRS}"))
    assert "epochs end at step 2" in message and "meshrun prepare" in message


def test_a_job_on_a_task_runs_only_where_tensorflow_is(tmp_path, monkeypatch):
    task = [*support.TOY, "--gin_file=dataset.gin", *bind("MIXTURE_NAME = 'toy'"), "--extra_ids=0"]
    assert "needs all of meshrun" in prepare(tmp_path / "job", *task, "--steps=2", file=None)
    succeed(*from_job(tmp_path / "job", tmp_path / "a"))
    succeed(*tiny(tmp_path / "b", file=None), *task, "--steps=2")
    assert list(losses(tmp_path / "a")) == list(losses(tmp_path / "b"))
    monkeypatch.setattr(versions, "can_prepare", lambda: False)
    message = refuse(*from_job(tmp_path / "job", tmp_path / "c"))
    assert "its data comes from a seqio task" in message and "pip install ." in message


def test_running_out_of_memory_without_tensorflow_names_the_smaller_job(
    job, tmp_path, monkeypatch, no_tensorflow
):
    def short_of_memory(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(TrainStep, "__call__", short_of_memory)
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
    result = support.run(*from_job(job, tmp_path / "model"))
    assert result.code == 2 and "meshrun prepare" in result.err and "--memory_limit=" in result.err


def test_pre_training_validates_and_evaluates_from_a_job(tmp_path, monkeypatch):
    text = ["--objective=span_corruption", f"--eval_file={INPUTS}", "--steps=2"]
    prepare(tmp_path / "job", *text, f"--vocabulary={VOCABULARY}", file=INPUTS)
    monkeypatch.setattr(versions, "can_prepare", lambda: False)
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
    succeed(*from_job(tmp_path / "job", tmp_path / "m"))
    succeed(
        "eval", f"--model_dir={tmp_path}/m", f"--eval_file={INPUTS}", f"--output_file={tmp_path}/o"
    )
    validated = support.validations(tmp_path / "m")[-1]["metrics"]
    assert json.loads((tmp_path / "o").read_text())["loss"] == pytest.approx(validated["loss"])
