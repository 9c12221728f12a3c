"""Which jax the manual installs, and what any other is told. Their version numbers are mocked."""

import re

import jax
import pytest
from checks import fresh_install as check_fresh_install
from packaging.requirements import Requirement
from steps import LANGUAGE_MODEL
from support import REFERENCE, ROOT, fail_with, refuse, run, succeed, tiny

from meshrun.libraries import jax_support, versions
from meshrun.runtime.xla import kernel_trial
from meshrun.training import trainer

MENDS = "pip install 'jax[cuda12]==0.10.2'"
EXPIRED = "Exported being deserialized seems to be older than the 6-month window"


def install(monkeypatch, version, **others):
    found = {"jax": version, "jaxlib": version, "jax-cuda12-plugin": version, "libtpu": ""}
    found, real = found | others, versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: found.get(name, real(name)))


@pytest.fixture(scope="module")
def fused_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused") / "job"
    succeed("prepare", folder, *tiny("")[2:], *LANGUAGE_MODEL, "--steps=2", "--attention=fused")
    return folder


def test_the_requirements_allow_just_the_supported_versions(monkeypatch):
    (line,) = re.findall(r"(?m)^jax\b.*", (ROOT / "requirements-run.txt").read_text())
    for version in ("0.9.2", "0.10.1", "0.10.2", "0.11.2", "0.12.0", "0.12.0.1", "1.0.0"):
        install(monkeypatch, version)
        is_supported = version in ("0.10.2", "0.11.2")
        assert (version in Requirement(line).specifier) == is_supported
        assert (jax_support.problem() is None) == is_supported
    assert f'JAX = "{jax_support.PREPARING}"' in (ROOT / "setup.py").read_text()


def test_nothing_tells_users_to_install_a_jax_without_a_cap():
    patterns = ("*.md", "*.txt", "docs/*.md", "examples/*.*", "tools/**/*.py", "meshrun/**/*.py")
    texts = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    commands = [line for text in texts for line in re.findall(r"pip install[^`\n]*", text)]
    with_jax = [command for command in commands if re.search(r"[ '\"]jax\b", command)]
    assert with_jax
    for command in with_jax:
        assert re.search(r"requirements-run\.txt|==0\.1[01]\.|install \. ", command), command
    assert "requirements-run.txt" in check_fresh_install.install_commands("jobs.md")[0]


@pytest.mark.parametrize(
    ("plugins", "full"),
    [
        ({}, "pip install . 'jax[cuda12]'"),
        ({"jax-cuda12-plugin": ""}, "pip install ."),
        ({"jax-cuda12-plugin": "", "libtpu": "0.0.48"}, "pip install . 'jax[tpu]'"),
    ],
)
def test_an_advised_install_takes_the_plugin_along(plugins, full, monkeypatch):
    install(monkeypatch, "0.11.2", **plugins)
    monkeypatch.setattr(versions, "can_prepare", lambda: False)
    assert f"(in its folder: {full})" in refuse("demo")


@pytest.mark.parametrize(
    ("version", "plugin", "problem"),
    [
        ("0.12.1", "0.12.1", "jax 0.12.1 is newer"),
        ("0.10.2", "0.11.2", "plugin is version 0.11.2, and jaxlib is 0.10.2"),
        ("0.11.2", "0.11.2", "Building a model needs jax 0.10.2"),
    ],
)
def test_the_doctor_names_the_command(version, plugin, problem, monkeypatch):
    install(monkeypatch, version, **{"jax-cuda12-plugin": plugin})
    result = run("doctor", "--cpu_devices=1")
    (line,) = [line for line in result.out.splitlines() if line.startswith("Problem")]
    assert result.code == 3 and problem in line and line.endswith(MENDS)


def test_preparing_takes_only_the_pinned_jax(tmp_path, monkeypatch):
    install(monkeypatch, "0.11.2")
    assert refuse("prepare", tmp_path / "job", *tiny("")[2:], "--steps=1").endswith(MENDS)


def test_the_doctor_does_not_start_a_jax_that_is_too_old(monkeypatch):
    install(monkeypatch, "0.6.2")
    assert refuse("doctor").endswith(MENDS)
    monkeypatch.setattr(versions, "has_estimator", lambda: True)
    assert "examines the XLA engine" in refuse("doctor")


def test_an_old_or_expired_jax_gets_one_message_in_every_use(fused_job, tmp_path, monkeypatch):
    job = [f"--job={fused_job}", f"--model_dir={tmp_path}/model"]
    succeed("train", *job, "--attention=plain")
    files = [f"--input_file={REFERENCE / 'inputs.txt'}", f"--output_file={tmp_path}/out"]
    uses = [
        ["predict", *job, *files],
        ["train", job[0], f"--model_dir={tmp_path}/plain", "--attention=plain"],
        ["train", job[0], f"--model_dir={tmp_path}/fused"],
    ]
    monkeypatch.setattr(jax.export, "deserialize", fail_with(ValueError(EXPIRED)))
    for version, problem in [("0.13.0", f"program ({EXPIRED})"), ("0.9.2", "is older than")]:
        install(monkeypatch, version)
        for result in (run(*arguments) for arguments in uses):
            (message,) = result.err.splitlines()
            assert result.code == 2 and problem in message and message.endswith(MENDS)
            assert "Using plain" not in result.out
    install(monkeypatch, "0.10.2")
    assert "Prepare the job again" in run(*uses[-1]).err


def test_a_newer_jax_is_blamed_for_the_kernels_and_for_a_crash(fused_job, tmp_path, monkeypatch):
    train = ["train", f"--job={fused_job}", f"--model_dir={tmp_path}/model"]
    failed = kernel_trial.Verdict(kernel_trial.Outcome.FAILED, "does not compile")
    monkeypatch.setattr(kernel_trial, "in_new_process", lambda *_: failed)
    install(monkeypatch, "0.12.1")
    assert refuse(*train, "--attention=fused", code=1).endswith(MENDS)
    out = succeed(*train, "--attention=auto")
    assert re.search(f"warning: Using plain attention.*0.12.1 is newer.*{re.escape(MENDS)}", out)
    monkeypatch.setattr(trainer, "train", fail_with(AttributeError("jax has no attribute 'P'")))
    assert refuse(*train).endswith(MENDS)
    install(monkeypatch, "0.11.2")
    with pytest.raises(AttributeError):  # Under a supported jax, that would be our own bug.
        run(*train)
