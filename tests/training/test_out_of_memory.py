"""Running out of memory, in XLA's pool and beside it. The GPU's messages are XLA's and NCCL's."""

import subprocess
import sys

import jax
import pytest
import support
from support import PAIRS, REFERENCE, fail_with, lines, run, succeed, tiny

from meshrun.checkpoints import restore
from meshrun.errors import MeshrunError, UsageError
from meshrun.inference.decoding.slots import Slots
from meshrun.libraries import versions
from meshrun.runtime.xla import out_of_memory
from meshrun.runtime.xla.programs import InferenceProgram, TrainStep

FULL_POOL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 5.96GiB."
CUDA_GRAPH = (
    "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate command buffer "
    "with 90 (total of 2 alive graphs in the process). You can try to (a) Give more memory"
)
BESIDE_THE_POOL = [
    CUDA_GRAPH,
    "RESOURCE_EXHAUSTED: Failed to instantiate CUDA graph: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
    "INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled cuda error. Last NCCL warning(error)"
    " log entry (may be unrelated) 'Cuda failure 2 'out of memory''.",
    "INTERNAL: NCCL operation ncclGroupEnd() failed: 'Failed to CUDA calloc 6291456 bytes'.",
    "INTERNAL: Failed to initialize BLAS support",
]
_REALLY_RUNS_OUT = """
import resource, jax, psutil
from meshrun.runtime.xla import out_of_memory
jax.config.update("jax_cpu_enable_async_dispatch", False)
x = jax.numpy.ones(8000)
outer = jax.jit(jax.numpy.outer).lower(x, x).compile()
kept = [outer(x, x)]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26, -1))
try:
    kept += [outer(x, x).block_until_ready() for _ in range(4)]
except out_of_memory.ERROR_TYPES as error:
    print(type(error).__name__, out_of_memory.is_in_pool(error))
"""


def test_jax_itself_runs_out_at_a_second_call():
    said = subprocess.check_output([sys.executable, "-c", _REALLY_RUNS_OUT], text=True)
    assert said == "ValueError True\n"


@pytest.mark.parametrize("kind", [jax.errors.JaxRuntimeError, ValueError])
def test_the_two_kinds_are_told_apart(kind):
    def kinds(error):
        return out_of_memory.is_in_pool(error), out_of_memory.is_outside_pool(error)

    assert kinds(kind(FULL_POOL)) == (True, False)
    assert {kinds(kind(text)) for text in BESIDE_THE_POOL} == {(False, True)}
    for other in (
        kind("RESOURCE_EXHAUSTED: Shared memory size limit exceeded"),
        kind("INTERNAL: NCCL operation ncclGroupEnd() failed: remote process exited"),
        UsageError("Line 3, 'I ran out of memory', has no target."),
    ):
        assert kinds(other) == (False, False)


@pytest.mark.parametrize(
    ("users", "advised"),
    [
        ({}, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.83"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, " XLA_CLIENT_MEM_FRACTION=0.45"),
    ],
)
def test_a_cuda_graph_at_step_2_asks_for_a_smaller_pool(users, advised, tmp_path, monkeypatch):
    call = TrainStep.__call__

    def second_fails(step, state, batch, done, seed):
        return (fail_with(ValueError(CUDA_GRAPH)) if done else call)(step, state, batch, done, seed)

    monkeypatch.setattr(TrainStep, "__call__", second_fails)
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    result = run(*tiny(tmp_path), "--steps=4", "--log_every=1")
    assert result.code == 1 and result.err.rstrip().endswith(advised)
    assert "Going on with" not in result.out


def use(command, model_dir, output):
    file = PAIRS if command == "score" else REFERENCE / "inputs.txt"
    files = [f"--input_file={file}", f"--output_file={output}"]
    return [command, f"--model_dir={model_dir}", *files, "--cpu_devices=1", "--batch_size=8"]


@pytest.mark.parametrize("command", ["predict", "score"])
def test_inference_goes_on_in_smaller_batches(command, tiny_run, tmp_path, monkeypatch):
    succeed(*use(command, tiny_run, tmp_path / "roomy"))
    program, method = (Slots, "advance") if command == "predict" else (InferenceProgram, "__call__")
    call, large_calls = getattr(program, method), []

    def short_of_memory(placed, *arguments):
        large_calls.append(placed.portable.request.rows > 4)
        if large_calls[-1] and len(large_calls) > 1:
            raise ValueError(FULL_POOL)
        return call(placed, *arguments)

    monkeypatch.setattr(program, method, short_of_memory)
    out = succeed(*use(command, tiny_run, tmp_path / "tight"))
    assert "Out of memory with batches of 8. Going on with 4." in out and sum(large_calls) == 2
    roomy, tight = lines(tmp_path / "roomy"), lines(tmp_path / "tight")
    if command == "score":
        roomy, tight = pytest.approx(list(map(float, roomy)), rel=1e-5), list(map(float, tight))
    assert tight == roomy


@pytest.mark.parametrize(
    ("failing", "text", "ending"),
    [
        ((Slots, "advance"), CUDA_GRAPH, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.68"),
        ((restore.VariableSources, "placed"), FULL_POOL, "shorter lengths or fewer beams."),
    ],
)
def test_inference_stops_where_smaller_batches_cannot_help(
    failing, text, ending, tiny_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(*failing, fail_with(ValueError(text)))
    result = run(*use("predict", tiny_run, tmp_path / "out"))
    assert result.code == 1 and result.err.rstrip().endswith(ending)
    assert "Going on with" not in result.out


def test_inference_that_cannot_build_a_smaller_program_says_what_to_run(tiny_run, monkeypatch):
    with support.text_model(f"--model_dir={tiny_run}") as model:
        monkeypatch.setattr(versions, "can_prepare", lambda: False)
        with (
            pytest.raises(MeshrunError, match="Run again with --batch_size=4"),
            model.runner.shrinking_if_out_of_memory(8),
        ):
            raise ValueError(FULL_POOL)
