"""Runs meshrun the way a user does, in this process or in a new one."""

import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from meshrun.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
REFERENCE = DATA / "reference"
VOCABULARY = REFERENCE / "spiece.model"
PAIRS = REFERENCE / "train.tsv"
CASES = ("t5_1_0", "t5_1_1")
MICROBATCH = "serialize_num_microbatches.tokens_per_microbatch_per_replica"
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
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
    }
    path = os.pathsep.join(map(str, [REFERENCE, DATA / "cases", ROOT / "tests"]))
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


def losses(model_dir):
    return np.array([record["loss"] for record in metrics(model_dir)])


def placement(model_dir):
    return json.loads(Path(model_dir, "placement.json").read_text())


def weights(prefix):
    from meshrun.compat import tf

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


@contextlib.contextmanager
def training_step(*arguments):
    """The step that `meshrun train` would run, with its data and its first variables."""
    from meshrun.cli import shorthand
    from meshrun.cli.main import parser_for
    from meshrun.modes import train
    from meshrun.modes.session import open_session

    flags = parser_for("train").parse([str(a) for a in arguments if a != "train"])
    with open_session(shorthand.training_request(flags, [])) as session:
        yield train.prepare(session)
