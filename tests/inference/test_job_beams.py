"""Without TensorFlow, a job predicts with any number of beams up to its limit."""

import contextlib
import dataclasses
import json

import pytest
import support
from support import PAIRS, REFERENCE, TOY, lines, refuse, searching, succeed

from meshrun.inference.decoding import shapes
from meshrun.job import job_files
from meshrun.libraries import versions

MODEL = [f"--pretrained={REFERENCE / 't5_1_1'}", "--cpu_devices=1"]
LIMITS = ["--input_sequence_length=32", "--max_decode_length=16"]
INPUTS = REFERENCE / "hard_inputs.txt"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "job"
    training = [f"--train_file={PAIRS}", "--steps=1", "--batch_size=16"]
    succeed("prepare", folder, *TOY, *MODEL, *LIMITS, *training, "--beam_size=3")
    return folder


@pytest.fixture
def jax_alone(tmp_path):
    """A context in which no program can be built, or found in the cache."""

    @contextlib.contextmanager
    def context():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(versions, "can_prepare", lambda: False)
            patch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
            yield

    return context


def predict(folder, *flags):
    files = [f"--input_file={INPUTS}", f"--output_file={folder}/out.jsonl"]
    return ["predict", *MODEL, *LIMITS, *files, *flags]


def predictions(folder, *flags):
    """Returns each input's texts, best first."""
    succeed(*predict(folder, *flags))
    rows = map(json.loads, lines(folder / "out.jsonl"))
    return [[one["prediction"] for one in row.get("candidates", [row])] for row in rows]


def test_the_wide_step_has_fewer_slots_and_only_the_larger_rooms(job):
    steps = shapes.in_job(job_files.load(str(job)))
    wide = {step.inputs: step.slots for step in steps if step.beams == 8}
    own = {step.inputs: step.slots for step in steps if step.beams == 3}
    assert wide == {512: 6, 4096: 1} and (own[512], own[4096], len(own)) == (16, 2, 3)


@pytest.mark.parametrize(
    "flags",
    [
        ["--beam_size=1"],
        ["--temperature=2", "--num_samples=2"],
        ["--beam_size=5", "--n_best=4"],
        support.thorough(["--beam_size=2", "--length_penalty=1", "--no_repeat_ngram_size=2"]),
        support.thorough(["--beam_size=8"]),
    ],
)
def test_a_job_writes_what_the_ordinary_command_does(job, flags, tmp_path, jax_alone):
    expected = predictions(tmp_path, *TOY, *flags)
    with jax_alone():
        assert predictions(tmp_path, f"--job={job}", *flags) == expected
    assert len({texts[0] for texts in expected}) > 10


def test_more_beams_are_refused_with_the_limit_and_the_command(job, tmp_path, jax_alone):
    with jax_alone():
        message = refuse(*predict(tmp_path, f"--job={job}", "--beam_size=9"))
    assert "at most 8 beams" in message and "meshrun prepare" in message
    assert message.endswith("--beam_size=9") and "--beam_size=3" not in message


def test_a_job_has_no_int8(job, tmp_path):
    assert "no programs in int8" in refuse(*predict(tmp_path, f"--job={job}", "--precision=int8"))


def test_a_job_without_the_wide_step_keeps_its_own_beams(job, tmp_path, jax_alone):
    whole = job_files.load(str(job))
    programs = tuple(one for one in whole.programs if one.request.kind.beams <= 3)
    job_files.save(dataclasses.replace(whole, programs=programs), str(tmp_path / "old"))
    old = f"--job={tmp_path}/old"
    with jax_alone():
        assert predictions(tmp_path, old) == predictions(tmp_path, f"--job={job}")
        assert "at most 3 beams" in refuse(*predict(tmp_path, old, "--beam_size=4"))


def test_a_job_for_mesh_tfs_loop_keeps_its_own_beams(tmp_path, jax_alone):
    training = [f"--train_file={PAIRS}", "--steps=1", "--batch_size=16"]
    needs_loop = support.bind("beam_search.num_prefilter = 3")
    succeed("prepare", tmp_path / "job", *TOY, *MODEL, *LIMITS, *training, *needs_loop)
    with jax_alone():
        message = refuse(*predict(tmp_path, f"--job={tmp_path}/job", "--beam_size=2"))
    assert "decodes with Mesh-TF's loop" in message and message.endswith("--beam_size=2")


def test_a_language_model_leaves_spare_beams_idle(jax_alone):
    flags = [f"--pretrained={support.DATA}/recorded/lm", "--gin_file=lm.gin"]
    with support.text_model(*TOY, *flags, "--max_decode_length=6") as model:
        runner, prefixes = model.runner, model.encode("inputs", lines(INPUTS)[:8])
        # This model is untrained, and writes one token for ever. Louder layers vary more.
        support.change_weights(model, lambda name, x: x * (1 if "embedding" in name else 4))

        def beams(count):
            return support.beams_of(searching(model, beam_size=count), prefixes, n_best=count)

        expected = beams(2)
        runner._programs.clear()
        beams(3)
        wide = tuple(program.portable for program in runner._programs.values())
        runner.job = dataclasses.replace(runner.job, programs=wide)
        with jax_alone():
            assert beams(2) == expected
    assert {(step.kind.beams, method.beams) for step, method in runner._slots} >= {(3, 2)}
    assert len({tuple(found[0]) for found in expected}) > 1
