"""The kernels' check in its own process. A CPU and programs of one number stand in for a GPU's."""

import sys
import types

import jax
import psutil
import pytest
from support import thorough

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError
from meshrun.job.spec import Blob
from meshrun.runtime.devices import hardware
from meshrun.runtime.xla import kernel_check, kernel_trial
from meshrun.runtime.xla.kernel_check import KernelError
from meshrun.runtime.xla.kernel_trial import Outcome, Verdict

ILLEGAL = "INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered"
_CHILD = """
import os, pathlib, signal, sys, jax
from meshrun.runtime.xla import kernel_trial
def fail(text): raise jax.errors.JaxRuntimeError(text)
jax.export.deserialize = lambda _: {fault}
kernel_trial._serve(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path))


def step_with(error=0.0, platform="cpu"):
    program = jax.export.export(jax.jit(lambda: error), platforms=[platform])().serialize()
    return types.SimpleNamespace(
        portable=types.SimpleNamespace(kernel_check=Blob(bytes(program))),
        mesh=types.SimpleNamespace(mesh=jax.sharding.Mesh(jax.devices()[:1], "batch")),
    )


def use_child(monkeypatch, code):
    monkeypatch.setattr(kernel_trial, "_COMMAND", (sys.executable, "-c", code))


def count_trials(monkeypatch, verdict):
    trials = []
    monkeypatch.setattr(kernel_trial, "in_new_process", lambda *_: trials.append(1) or verdict)
    return trials


def test_a_pass_is_found_elsewhere_and_kept_for_that_software(monkeypatch):
    step = step_with(0.01)
    monkeypatch.setattr(kernel_trial, "in_this_process", lambda *_: pytest.fail("It ran here."))
    kernel_check.check(step)
    trials = count_trials(monkeypatch, Verdict(Outcome.PASSED))
    kernel_check.check(step)
    assert not trials
    kernel_check.check(step_with(0.02))
    monkeypatch.setattr(jax, "__version__", "0.11.9")
    kernel_check.check(step)
    monkeypatch.setattr(hardware, "inspect_host", lambda: hardware.Host(driver="600.1"))
    kernel_check.check(step)
    client = jax.devices()[0].client
    step.mesh.mesh = types.SimpleNamespace(
        local_devices=[types.SimpleNamespace(device_kind="NVIDIA L4", client=client)]
    )
    kernel_check.check(step)
    assert len(trials) == 4


@pytest.mark.parametrize(
    ("fault", "problem", "is_kept"),
    [
        (f"fail({ILLEGAL!r})", "made an illegal access", True),
        thorough("fail('No space left on device')", "does not compile under jax", False),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "Segmentation fault", False),
    ],
)
def test_only_a_failure_that_would_recur_is_kept(fault, problem, is_kept, monkeypatch, tmp_path):
    step = step_with()
    use_child(monkeypatch, _CHILD.format(fault=fault))
    with pytest.raises(KernelError, match=problem):
        kernel_check.check(step)
    count_trials(monkeypatch, Verdict(Outcome.PASSED))
    if is_kept:
        with pytest.raises(KernelError, match=f"{problem}.*to repeat it, delete {tmp_path}"):
            kernel_check.check(step)
    else:
        kernel_check.check(step)


@pytest.mark.parametrize("error", [0.04, float("nan")])
def test_a_wrong_result_is_a_lasting_failure(error):
    step = step_with(error)
    verdict = kernel_trial.in_this_process(step.portable.kernel_check.content, jax.devices()[0])
    assert verdict.outcome is Outcome.WRONG and verdict.is_lasting


def test_a_check_that_hangs_is_ended_and_not_kept(monkeypatch):
    hangs = """import pathlib, sys, time
pathlib.Path(sys.argv[1], "verdict").write_text('{"outcome": "failed"}'); time.sleep(600)"""
    use_child(monkeypatch, hangs)
    monkeypatch.setattr(kernel_trial, "PATIENCE_SECONDS", 2)
    step, before = step_with(), psutil.Process().children()
    with pytest.raises(KernelError, match="did not finish its check in 2 s"):
        kernel_check.check(step)
    assert psutil.Process().children() == before
    count_trials(monkeypatch, Verdict(Outcome.PASSED))
    kernel_check.check(step)


def test_the_child_takes_no_pool_and_only_the_steps_gpu(monkeypatch, tmp_path):
    names = ("JAX_PLATFORMS", "XLA_PYTHON_CLIENT_PREALLOCATE")
    seen = f"print(sys.argv[2], *map(os.getenv, {names}), file=open({f'{tmp_path}/seen'!r}, 'w'))"
    use_child(monkeypatch, f"import os, sys; {seen}")
    kernel_trial.in_new_process(b"", types.SimpleNamespace(platform="gpu", local_hardware_id=3))
    assert (tmp_path / "seen").read_text() == "3 cuda false\n"


def test_a_device_that_no_second_process_can_use_is_checked_here(monkeypatch):
    use_child(monkeypatch, "raise SystemExit('CUDA_ERROR_DEVICE_UNAVAILABLE')")
    kernel_check.check(step_with(0.0))
    with pytest.raises(KernelError, match="differs from the plain form by 50%"):
        kernel_check.check(step_with(0.5))
    with pytest.raises(KernelError, match="does not compile under jax"):
        kernel_check.check(step_with(platform="cuda"))
    ruined = Verdict(Outcome.ILLEGAL_ACCESS, "made an illegal access")
    monkeypatch.setattr(kernel_trial, "in_this_process", lambda *_: ruined)
    with pytest.raises(MeshrunError, match="Run again with --attention=plain") as stop:
        kernel_check.check(step_with(0.001))
    assert not isinstance(stop.value, KernelError)  # Plain attention cannot run here either.


def test_a_child_without_memory_blames_no_kernel(monkeypatch):
    use_child(monkeypatch, _CHILD.format(fault="fail('CUDA_ERROR_OUT_OF_MEMORY')"))
    kernel_check.check(step_with())


def test_hosts_share_a_failure_and_each_keeps_its_own_verdict(monkeypatch):
    step, trials = step_with(), count_trials(monkeypatch, Verdict(Outcome.PASSED))
    with monkeypatch.context() as patch:
        patch.setattr(hosts, "gather", lambda own: [own, {"outcome": "wrong", "problem": "is off"}])
        for _ in range(2):  # A host that has a verdict must still join the others.
            with pytest.raises(KernelError, match="is off"):
                kernel_check.check(step)
    kernel_check.check(step)
    assert len(trials) == 1


def test_if_one_host_must_check_in_its_own_process_all_do(monkeypatch):
    count_trials(monkeypatch, Verdict(Outcome.PASSED))
    others = iter(["no device", "passed"])
    monkeypatch.setattr(hosts, "gather", lambda own: [own, {"outcome": next(others)}])
    with pytest.raises(KernelError, match="differs"):
        kernel_check.check(step_with(0.5))


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("INTERNAL: Triton failed", KernelError),
        ("RESOURCE_EXHAUSTED: Shared memory size limit exceeded", KernelError),
        ("RESOURCE_EXHAUSTED: Out of memory", jax.errors.JaxRuntimeError),
        ("INTERNAL: No BLAS support in stream.", jax.errors.JaxRuntimeError),
    ],
)
def test_a_step_that_does_not_compile_blames_the_kernels_unless_memory_is_short(message, raised):
    with pytest.raises(raised), kernel_check.blame_kernels(step_with()):
        raise jax.errors.JaxRuntimeError(message)
