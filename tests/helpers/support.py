"""Runs meshrun the way a user does, in this process or in a new one."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from meshrun.cli.main import main
from meshrun.io import console

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "fixtures"
REFERENCE = DATA / "reference"
VOCABULARY = REFERENCE / "spiece.model"
PAIRS = REFERENCE / "train.tsv"
CASES = ("t5_1_0", "t5_1_1")
MICROBATCH = "serialize_num_microbatches.tokens_per_microbatch_per_replica"
ORIGINALS_LIMIT = "--max_decode_length=32"  # One of the reference's hard inputs never ends.
TOY = ("--module_import=toy_task", f"--gin_location_prefix={REFERENCE},{DATA / 'cases'}")


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(list(map(str, arguments)))
    return Result(code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = run(*arguments)
    assert result.code == 0, result.out + result.err
    return result.out


def refuse(*arguments, code=2):
    """The one-line message of a run that must fail before it compiles."""
    result = run(*arguments)
    assert result.code == code, result.out + result.err
    assert result.err.splitlines()[-1].startswith("meshrun: error: ")
    assert "Compiling" not in result.out + result.err
    return result.err.splitlines()[-1]


def environment(**changes):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    path = os.pathsep.join(map(str, [REFERENCE, DATA / "cases", ROOT / "tests" / "helpers"]))
    return {**inherited, "PYTHONPATH": path, **changes}


def command(*arguments):
    return [sys.executable, "-m", "meshrun", *map(str, arguments)]


def run_process(*arguments, stdin="", **variables):
    done = subprocess.run(
        command(*arguments),
        input=stdin,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def overheard():
    """Keeps a copy of each message."""
    messages = []
    with console.copied_to(lambda _, text: messages.append(text)):
        yield messages


def fail_with(error):
    """A stand-in for any function, which raises `error`."""

    def fail(*_, **__):
        raise error

    return fail


def thorough(*values):
    """A further case of a test, which runs only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def bind(*bindings):
    return [f"--gin_param={binding}" for binding in bindings]


def mesh(shape, devices):
    return bind(
        f"run.mesh_shape = '{shape}'", f"run.mesh_devices = {[f'cpu:{i}' for i in range(devices)]}"
    )


def toy(case, model_dir, steps=20):
    """The original's own command line for a reference case."""
    return [
        *TOY,
        f"--model_dir={model_dir}",
        f"--gin_file={REFERENCE / case / 'model.gin'}",
        *bind(f"utils.run.train_steps = {steps}"),
        *bind(f"utils.run.init_checkpoint = '{REFERENCE / case / 'model.ckpt-0'}'"),
        "--log_every=1",
    ]


def tiny(model_dir, file=PAIRS, devices=1):
    """The smallest useful `meshrun train`. Tests that keep its shapes share one program."""
    return [
        "train",
        f"--model_dir={model_dir}",
        f"--gin_file={DATA / 'tiny.gin'}",
        f"--vocabulary={VOCABULARY}",
        f"--cpu_devices={devices}",
        *([f"--train_file={file}"] if file else []),
    ]


def metrics(model_dir):
    return [json.loads(line) for line in Path(model_dir, "metrics.jsonl").read_text().splitlines()]


def validations(model_dir):
    return list(map(json.loads, lines(Path(model_dir, "validation.jsonl"))))


def losses(model_dir):
    return np.array([record["loss"] for record in metrics(model_dir)])


def placement(model_dir):
    return json.loads(Path(model_dir, "placement.json").read_text())


def weights(prefix):
    """Read by TensorFlow itself, or by Orbax."""
    if Path(f"{prefix}.orbax").exists():
        from meshrun.checkpoints.formats.orbax_store import OrbaxCheckpoint

        stored = OrbaxCheckpoint(str(prefix))
        return {name: stored.read(name) for name in stored.shapes} | {"global_step": stored.step}
    from meshrun.libraries.compat import tf

    reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def shared(name):
    """Third parties' files, which lie beside the checkout where they are available."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent; it is not ours to redistribute")
    return path


class Started:
    """A training run that is about to take its first step."""

    def __init__(self, run, placed):
        self.placed, self.job, self.training, self.data = placed, run.job, run.training, run.data
        self.sources = run.variable_sources()

    @functools.cached_property
    def step(self):
        from meshrun.training import trainer

        return trainer.train_step(self.placed)

    def first_state(self):
        return self.sources.placed(
            self.step.mesh, self.training.variables, self.training.initializers
        )


@contextlib.contextmanager
def training_step(*arguments):
    """What `meshrun train` would run, with its config open, as after a miss in the cache."""
    from meshrun.launch import route

    with route.launch(request_of("train", *(a for a in arguments if a != "train"))) as site:
        yield Started(*route.bind_training(site, route.get_job(site)))


def request_of(command, *arguments):
    """Without a command line, its job is never cached."""
    from meshrun.cli.commands import parser_for
    from meshrun.commands import requests

    flags = parser_for(command).parse(list(map(str, arguments)))
    request = requests.training(flags) if command == "train" else requests.inference(flags, command)
    return dataclasses.replace(request, command=())


@contextlib.contextmanager
def text_model(*arguments):
    """The model that `meshrun predict` would use."""
    from meshrun.launch import route

    request = request_of("predict", "--cpu_devices=1", *arguments)
    with contextlib.redirect_stdout(io.StringIO()), route.trained_model(request) as trained:
        trained.model.runner.use(next(trained.checkpoints).weights)
        yield trained.model


def logits(model, inputs, targets):
    from meshrun.job.spec import ProgramKind

    features = {"inputs": np.int32(inputs), "targets": np.int32(targets)}
    return model.runner.run(ProgramKind("logits", tuple(features)), features)["logits"]


def searching(model, seed=0, **settings):
    return model.searching(dataclasses.replace(model.search, **settings), seed)


def beams_of(model, inputs, **wanted):
    """The ids of each input's beams, or of each sample's."""
    from meshrun.inference.results import Wanted

    return [[beam.ids for beam in beams] for beams in model.decode(inputs, Wanted(**wanted))]


def decoded(model, texts, **settings):
    """The best beam's ids for each text."""
    found = beams_of(searching(model, **settings), model.encode("inputs", texts))
    return [beams[0] for beams in found]


def change_weights(model, change):
    """Before their first use."""
    source = model.runner.weights.source
    read = source.read
    source.read = lambda name: change(name, read(name).astype("float32"))


def first_tokens_allowed(model, texts, **settings):
    """For each text, the ids that sampling may start with."""
    import jax

    from meshrun.inference.decoding import controls, search

    inputs = [np.pad(ids, (0, 64 - len(ids))) for ids in model.encode("inputs", texts)]
    first = logits(model, inputs, np.ones((len(texts), 1)))[:, 0]
    numbers = search.Numbers.of(searching(model, **settings).search, 1)
    keys = jax.random.split(jax.random.key(0), len(texts))
    noisy = jax.jit(controls.with_noise)(first, keys, numbers.controls)
    return [np.flatnonzero(np.isfinite(row)).tolist() for row in np.asarray(noisy)]


def unpacked(features):
    """The ids of each example's input and target."""
    return [
        [
            features[side][row][features[f"{side}_segmentation"][row] == number].tolist()
            for side in ("inputs", "targets")
        ]
        for row, numbers in enumerate(features["targets_segmentation"])
        for number in range(1, numbers.max() + 1)
    ]


def to_eos(ids):
    ids = [int(token) for token in ids]
    return ids[: ids.index(1) + 1] if 1 in ids else ids


_SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["meshrun", "mesh_tensorflow", "t5", "seqio", "gin"]))
import tensorflow as tf, tensorflow_text
model = tf.saved_model.load(sys.argv[1], tags=["serve"])
texts = {k: tf.constant(v) for k, v in json.load(sys.stdin).items()}
result = model.signatures["serving_default"](**texts)
print(json.dumps({k: v.numpy().tolist() for k, v in result.items()}, default=bytes.decode))
"""


def serve_in_plain_tensorflow(folder, **texts):
    """In a process where meshrun and Mesh-TF cannot be imported."""
    arguments = [sys.executable, "-c", _SERVE, str(folder)]
    done = subprocess.run(arguments, input=json.dumps(texts), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def lines(path):
    return Path(path).read_text(encoding="utf-8").split("\n")[:-1]


def enter_checkout_of_release(folder, monkeypatch):
    """The saved configs name their data as tests/data/..., where it lay then."""
    (folder / "tests").mkdir()
    (folder / "tests" / "data").symlink_to(DATA)
    monkeypatch.chdir(folder)


def copy_of(case, folder):
    """A reference directory that a run may write into."""
    return Path(shutil.copytree(REFERENCE / case, folder / case))


def student_and_teachers(folder):
    """The reference T5 1.1 before its training, and after it, and the trained T5 1.0."""
    models = [("t5_1_1", 0), ("t5_1_1", 1200), ("t5_1_0", 1200)]
    return [tiny_huggingface_model(folder / f"{case}-{n}", case, n) for case, n in models]


def tiny_huggingface_model(folder, case="t5_1_1", step=0):
    """By default, the reference T5 1.1 before its training."""
    start = f"--pretrained={REFERENCE / case / f'model.ckpt-{step}'}"
    vocabulary = f"--vocabulary={VOCABULARY}"
    succeed("export", start, vocabulary, "--format=huggingface", f"--export_dir={folder}")
    return folder
