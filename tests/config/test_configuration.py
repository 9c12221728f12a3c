"""Flags and gin files: what binds, what gives way, and what is refused."""

import subprocess
import sys

import pytest
from support import MICROBATCH, PAIRS, ROOT, bind, refuse, succeed, tiny, training_step

FOR_ANOTHER_MACHINE = f"""
run.mesh_shape = 'batch:2'
run.mesh_devices = ['cpu:2', 'cpu:3']
{MICROBATCH} = 32
"""


def test_help_imports_neither_tensorflow_nor_jax():
    check = (
        "import sys; from meshrun.cli.main import main\n"
        "try: main(['train', '--help'])\n"
        "finally: assert not {'tensorflow', 'jax'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "--pretrained" in done.stdout


@pytest.mark.parametrize(
    ("name", "shape", "microbatches"),
    [("mine.gin", "batch:2", 4), ("operative_config.gin", "batch:4,model:1", 1)],
)
def test_only_the_users_own_files_bind_the_mesh(name, shape, microbatches, tmp_path, capsys):
    (tmp_path / name).write_text(FOR_ANOTHER_MACHINE)
    with training_step(
        *tiny(tmp_path / "m", devices=4), f"--gin_file={tmp_path / name}", "--steps=1"
    ) as run:
        assert (str(run.job.plan.mesh), run.job.plan.microbatches) == (shape, microbatches)
    assert ("left unbound: mesh_devices" in capsys.readouterr().out) == (name != "mine.gin")


def test_a_tpu_mesh_is_unbound_off_tpu(tmp_path, capsys):
    topology = bind("tpu_mesh_shape.tpu_topology = '8x8'", "tpu_mesh_shape.model_parallelism = 2")
    with training_step(*tiny(tmp_path, devices=2), *topology, "--steps=1") as run:
        assert str(run.job.plan.mesh) == "batch:2,model:1"
    assert "the TPU mesh (--gin_param)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "dtype"),
    [
        ([], "float32"),
        (["--precision=bfloat16"], "bfloat16"),
        (bind("get_variable_dtype.activation_dtype = 'bfloat16'"), "bfloat16"),
    ],
)
def test_bfloat16_in_a_file_gives_way_on_the_cpu(more, dtype, tmp_path, capsys):
    (tmp_path / "a.gin").write_text("get_variable_dtype.activation_dtype = 'bfloat16'")
    with training_step(*tiny(tmp_path), f"--gin_file={tmp_path}/a.gin", "--steps=1", *more) as run:
        assert run.job.model.precision.activations == dtype
    assert ("Using float32, not bfloat16" in capsys.readouterr().out) == (dtype == "float32")


def test_gin_params_apply_after_every_file(tmp_path):
    with training_step(*bind("d_ff = 64"), *tiny(tmp_path), "--steps=1") as run:
        assert run.training.weights[
            "encoder/block_000/layer_001/DenseReluDense/wi/kernel"
        ].shape == (
            16,
            64,
        )


def test_text_stays_text_in_the_saved_config(tmp_path):
    file = tmp_path / 'it\'s "a" %file @x #1 [é].tsv'
    file.write_bytes(PAIRS.read_bytes())
    succeed(*tiny(tmp_path / "a", file), "--steps=1")
    out = succeed(
        f"--gin_file={tmp_path}/a/operative_config.gin",
        f"--model_dir={tmp_path}/b",
        "--cpu_devices=1",
    )
    assert "2,000 examples" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step=3"], "no flag --step. Did you mean --steps?"),
        (["--steps=0"], "steps must be at least 1"),
        (["--batch_size=many"], "must be a whole number"),
        (["--learning_rate=nan"], "must be a number of at least 0"),
        (["--device=gpu"], "--cpu_devices rehearses a mesh on the CPU"),
        (["--gin_file=models/t5.1.1.smal.gin"], "Did you mean models/t5.1.1.small.gin?"),
        (["--gin_file=tests/absent.gin"], "was not found"),
        (["--module_import=absent_module"], "cannot import absent_module"),
        (["--train_file=absent.tsv"], "No file matches absent.tsv"),
        (["--vocabulary=absent.model"], "absent.model does not exist"),
        ([f"--vocabulary={PAIRS}"], "is not a SentencePiece model"),
        (bind("run.train_step = 3"), "Did you mean run.train_steps?"),
        (bind("Unitransfomer.d_model = 3"), "Did you mean Unitransformer?"),
        (bind("run.optimizer = @AdafactorOptimiser"), "Did you mean AdafactorOptimizer?"),
        (bind("meshrun/sead = 1"), "Did you mean meshrun/seed?"),
        (bind("MIXTURE_NAME = toy"), "with text in quotes"),
        (bind("run.sequence_length = {'inputs': 3"), "cannot parse"),
        (bind("run.sequence_length = 'long'"), "run.sequence_length must be like"),
        (bind("run.batch_size = %nothing"), "uses %nothing, which has no value"),
        (bind("run.batch_size = ('tokens_per_batch', 100)"), "Use 96 tokens"),
        (bind("run.model_type = 'bitransformers'"), "Did you mean bitransformer?"),
        (bind("run.variable_filter = 'zzz'"), "matches no variable"),
        (bind("run.variable_filter = '('"), "no regular expression"),
        (bind("run.mesh_shape = 'batch:2'"), "rehearse it with --cpu_devices=2"),
        (bind("run.mesh_devices = ['cpu:0', 'cpu:0']"), "different devices of one kind"),
        (
            bind("SelfAttention.relative_attention_type = 'odd'"),
            "unrecognized relative_attention_type",
        ),
        (
            ["--cpu_devices=3", *bind("run.mesh_shape = 'model:3'")],
            "heads (size 4) does not divide",
        ),
    ],
)
def test_bad_input_gets_one_message(arguments, message, tmp_path):
    assert message in refuse(*tiny(tmp_path / "model"), "--steps=1", *arguments)
    assert not (tmp_path / "model").exists()


def test_missing_essentials(tmp_path):
    assert "no training data" in refuse(*tiny(tmp_path, file=None))
    assert "Give --model_dir" in refuse("train", f"--train_file={PAIRS}")
    assert "Did you mean train?" in refuse("trian")
    assert "Give --vocabulary" in refuse(
        "train", f"--train_file={PAIRS}", f"--model_dir={tmp_path}"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_gin_files_as_windows_saves_them(encoding, tmp_path):
    (tmp_path / "a.gin").write_bytes("# größer\r\nrun.batch_size = \\\r\n  4\r\n".encode(encoding))
    with training_step(*tiny(tmp_path), f"--gin_file={tmp_path}/a.gin", "--steps=1") as run:
        assert run.job.plan.batch_size == 4
