"""`meshrun tpu` against a stand-in for gcloud, with the real ssh-agent in a home of its own."""

import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import support
from support import ROOT

from meshrun.cli.main import main
from meshrun.tpu import ssh_agent

# The workers' pip, uv and sudo only take notes.
NOTE_TAKER = """#!/bin/bash
echo "$(basename "$0") $*" >> "$HOME/calls"
case "$*" in
  *"pip --version") [ ! -e "$HOME/no-pip" ] ;;
  *"--target uv"*) mkdir -p uv/bin; cp "$0" uv/bin/uv ;;
  venv*) mkdir -p venv/bin; cp "$0" venv/bin/python ;;
esac
"""
# It takes a while to stop, as a run that saves does.
SLOW_TO_STOP = "trap 'sleep 0.3; echo saved; exit 143' TERM; echo begun; sleep 600 & wait"
TPU = ("my-tpu", "--zone=us-east5-b")
NO_OP = ("--skip_setup", "--copy=.", "--", "true")  # One copy, and one run.
TOKEN = "hf_madeUp'$(touch x)"
on_both_apis = pytest.mark.parametrize("kind", ["tpu", "group"])


def tpu(*arguments):
    return main(["tpu", *TPU, *arguments])


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        self.homes = [folder / "worker-0", folder / "worker-1"]
        self.holds("tpu")

    def holds(self, kind, route=None, states=("RUNNING", "RUNNING")):
        project = {"kind": kind, "route": route, "states": states}
        (self.folder / "cloud.json").write_text(json.dumps(project))

    def calls(self):
        path = self.folder / "calls"
        return list(map(json.loads, support.lines(path))) if path.exists() else []


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    if not (shutil.which("setsid") and shutil.which("ssh-agent")):
        pytest.skip("the workers' scripts need Linux, and gcloud needs OpenSSH")
    cloud = Cloud(tmp_path)
    for folder in (*cloud.homes, tmp_path / "laptop", tmp_path / "bin", tmp_path / "home"):
        folder.mkdir()
    gcloud = (
        f"#!{sys.executable} -S\n{(ROOT / 'tests' / 'helpers' / 'gcloud_stand_in.py').read_text()}"
    )
    for name, text in (("gcloud", gcloud), ("python3", NOTE_TAKER), ("sudo", NOTE_TAKER)):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("HF_TOKEN", "SSH_AUTH_SOCK", "SSH_AGENT_PID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path / "laptop")
    return cloud


@pytest.mark.parametrize("kind", ["tpu", "vm", "group", "regional group"])
def test_it_sets_up_and_runs_with_text_intact(kind, cloud, capfd):
    cloud.holds(kind)
    (cloud.homes[0] / "no-pip").touch()
    homes = cloud.homes[:1] if kind == "vm" else cloud.homes
    words = ["--gin_param=NAME = 'a b'; $(touch x) \"$HOME\"", "--nodetach", "-zone", "--"]
    assert tpu("--", "printf", "<%s>", *words) == 0
    out = capfd.readouterr().out
    assert out.endswith("".join(f"<{word}>" for word in words) * len(homes))
    assert "meshrun tpu my-tpu --zone=us-east5-b --stop" in out
    for home in homes:
        calls = (home / "calls").read_text()
        assert "uv venv --quiet --seed --python 3.11" in calls and "./source/.[tpu]" in calls
        assert ("install python3-pip" in calls) == (home == homes[0])
        assert (home / ".meshrun/source/gin/tpu.gin").exists()


@on_both_apis
@pytest.mark.parametrize("route", ["internal_ip", "tunnel_through_iap"])
def test_workers_without_an_external_address(kind, route, cloud, capfd):
    cloud.holds(kind, route)
    assert tpu(*NO_OP) == 255 and f"--{route}" in capfd.readouterr().err
    flag = f"--{route.replace('_', '-')}"
    assert main(["tpu", "me@my-tpu", TPU[1], "--project=p", f"--{route}", *NO_OP]) == 0
    assert f"me@my-tpu {TPU[1]} --project=p {flag} --follow" in capfd.readouterr().out
    last = cloud.calls()[-1]["words"]
    assert "--project=p" in last and last[last.index("ssh") + 1].startswith("me@")


@on_both_apis
def test_the_token_reaches_the_run_and_nothing_else(kind, cloud, capfd, monkeypatch):
    cloud.holds(kind)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    keep = (
        "--skip_setup",
        "--",
        "bash",
        "-c",
        'echo "${HF_TOKEN-none}" > ../seen-by-$(basename ~)',
    )
    assert tpu("--dry_run", *keep) == 0 and tpu(*keep) == 0
    assert tpu("--", "env", f"HF_TOKEN={TOKEN}", "true") == 2
    assert tpu("--", "meshrun", f"--token={TOKEN}") == 2
    shown = "".join(capfd.readouterr())
    assert "madeUp" not in shown and shown.count("holds a Hugging Face token") == 2
    files = [path for path in cloud.folder.rglob("*") if path.is_file()]
    holders = sorted(path for path in files if b"madeUp" in path.read_bytes())
    assert holders == [cloud.folder / f"seen-by-{home.name}" for home in cloud.homes]
    assert support.lines(holders[0]) == [TOKEN]
    monkeypatch.delenv("HF_TOKEN")
    assert tpu(*keep) == 0 and support.lines(holders[0]) == ["none"]


def test_the_tokens_file_is_private_until_it_is_read(cloud, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("meshrun.tpu.scripts.start", lambda *_: "exit 255")
    assert tpu("--skip_setup", "--", "true") == 255
    assert (cloud.homes[0] / "meshrun-hf-token").stat().st_mode & 0o777 == 0o600


def make_key(path, passphrase=""):
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


@pytest.fixture
def users_agent(cloud, monkeypatch):
    """It holds another key than gcloud's, as a laptop's agent usually does."""
    started = subprocess.check_output(["ssh-agent", "-s"], text=True)
    socket, process_id = re.findall(r"SSH_\w+=([^;]+)", started)
    monkeypatch.setenv("SSH_AUTH_SOCK", socket)
    subprocess.run(["ssh-add", "-q", make_key(cloud.folder / "other")], check=True)
    yield socket
    os.kill(int(process_id), signal.SIGTERM)


def test_copying_to_all_workers_finds_the_key_in_an_agent(cloud, users_agent, capfd, monkeypatch):
    assert tpu(*NO_OP) == 0
    own = cloud.calls()[-1]["agent"]
    assert own != users_agent and subprocess.check_output(["ssh-add", "-l"]).count(b"\n") == 1
    with monkeypatch.context() as broken:
        broken.setattr(ssh_agent, "_is_in_users_agent", lambda: True)
        assert tpu(*NO_OP) == 1 and "not present in the SSH agent" in capfd.readouterr().err
    assert not os.path.exists(own)  # The agent that meshrun started has ended.
    subprocess.run(["ssh-add", "-q", ssh_agent.key_file()], check=True)
    assert tpu(*NO_OP) == 0 and cloud.calls()[-1]["agent"] == users_agent


def test_a_passphrase_is_asked_for_once(cloud, capfd, monkeypatch):
    make_key(ssh_agent.key_file(), "open sesame")
    asker = cloud.folder / "ask"
    asker.write_text("#!/bin/bash\necho >> ~/asked; cat ~/answer\n")
    asker.chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(asker))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    (Path.home() / "answer").write_text("open sesame")
    assert tpu(*NO_OP) == 0 and len(support.lines(Path.home() / "asked")) == 1
    (Path.home() / "answer").write_text("")
    assert tpu(*NO_OP) == 2 and "ssh-add cannot load" in capfd.readouterr().err


def test_a_dry_run_calls_nothing(cloud, capfd):
    assert tpu("--dry_run", "--", "false") == 0
    assert capfd.readouterr().out.count("tpu-vm ssh my-tpu --worker=all --zone=us-east5-b") == 3
    assert tpu("--dry_run", "--api=compute", "--internal-ip", "--stop") == 0
    assert "gcloud compute ssh my-tpu --zone=us-east5-b --internal-ip" in capfd.readouterr().out
    assert not cloud.calls()


@on_both_apis
def test_a_failure_on_any_worker_is_passed_on(kind, cloud, capfd):
    cloud.holds(kind)
    assert tpu("--follow") == 2 and "No run" in capfd.readouterr().err
    assert tpu("--skip_setup", "--", "bash", "-c", "[[ ~ = *0 ]] || exit 7") == 7
    assert tpu("--skip_setup", "--", "no-such-program") == 127


@pytest.mark.parametrize(("kind", "number"), [("tpu", signal.SIGHUP), ("group", signal.SIGINT)])
def test_a_run_outlives_the_terminal_until_it_is_stopped(
    kind, number, cloud, capfd, monkeypatch, request
):
    cloud.holds(kind)
    request.addfinalizer(lambda: tpu("--stop"))
    # Tests that a shell runs in the background ignore SIGINT, and so would the child.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    # With -S there are no installed packages, as on a laptop that has only the checkout.
    command = [sys.executable, "-S", "-m", "meshrun.tpu", *TPU, "--skip_setup", "--"]
    with subprocess.Popen(
        [*command, "bash", "-c", SLOW_TO_STOP],
        env=support.environment(PYTHONPATH=str(ROOT)),
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as terminal:
        for _ in cloud.homes:
            assert b"begun\n" in terminal.stdout
        os.killpg(terminal.pid, number)
    assert terminal.returncode == (130 if number == signal.SIGINT else -number)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert tpu("--skip_setup", "--detach", "--", "touch", "rival") == 2
    assert "still busy" in capfd.readouterr().err and os.listdir(cloud.homes[0]) == [".meshrun"]
    assert tpu("--stop") == 0 and capfd.readouterr().out.count("saved") == 2
    assert tpu("--follow") == 143
    assert tpu("--stop") == 0 and "Nothing is running" in capfd.readouterr().out


def test_a_run_needs_every_vm_and_stopping_does_not(cloud, capfd):
    cloud.holds("group", states=["RUNNING", "TERMINATED"])
    assert tpu(*NO_OP) == 3 and "not ready: worker-1 is TERMINATED" in capfd.readouterr().err
    assert tpu("--stop") == 0 and capfd.readouterr().out.count("Nothing is running") == 1
    cloud.holds("group", states=[])
    assert tpu("--stop") == 3 and "it has no VMs" in capfd.readouterr().err


def test_the_users_files_go_too_but_no_output(cloud, capfd):
    sent = ["my_tasks.py", "a.gin", "pack/tasks.py", "data/a b.tsv", "configs/b.gin", "words/w"]
    for name in [*sent, "out/checkpoint", "data/private.txt", "train/x", "../elsewhere.tsv"]:
        (path := cloud.folder / "laptop" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    command = [
        *("meshrun", "train", "--module_import=pack.tasks", "--train_file", "data/*.tsv"),
        *("--gin_location_prefix=.,configs", "--model_dir", "out", "--eval_file=../elsewhere.tsv"),
    ]
    for home in cloud.homes:
        (program := home / ".meshrun/venv/bin/meshrun").parent.mkdir(parents=True)
        program.write_text("#!/bin/bash\nfind * -type f > .found\n")
        program.chmod(0o755)
    assert tpu("--skip_setup", "--copy=words", "--", *command) == 0
    assert "Not copying ../elsewhere.tsv" in capfd.readouterr().out
    for home in cloud.homes:
        assert sorted(support.lines(home / ".found")) == sorted(sent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TPU], "Give the command to run after --"),
        ([*TPU, "meshrun", "doctor"], "Put -- between the flags and the command"),
        ([*TPU, "--stop", "--", "true"], "take no command"),
        ([*TPU, "--copy=missing", "--", "true"], "a relative path that exists here"),
        ([*TPU, "--internal_ip", "--tunnel_through_iap", "--stop"], "not allowed with"),
        ([*TPU, "--folow"], "Did you mean --follow?"),
        (["a:b", "--stop"], "must be like my-tpu"),
        (["absent", TPU[1], "--stop"], "Found no TPU, VM or managed instance group named absent"),
        ([*TPU, "--api=compute", "--stop"], "The resource 'my-tpu' was not found"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, cloud):
    result = support.run("tpu", *arguments)
    assert result.code == 2 and result.err.count("error") == 1 and message in result.err
    assert not any({"ssh", "scp"} & set(call["words"]) for call in cloud.calls())


def test_without_gcloud(cloud, monkeypatch):
    monkeypatch.setenv("PATH", str(cloud.folder / "laptop"))
    assert "Install the Google Cloud CLI" in support.refuse("tpu", *TPU, "--stop")


def test_an_install_without_a_checkout_sends_itself_and_its_pins(wheel, cloud):
    def install(wheel, site):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        flags = ["--no-compile", "--target", site]
        subprocess.run([*pip, *flags, wheel], check=True, capture_output=True)
        return {p.relative_to(site): p.read_bytes() for p in site.glob("meshrun/**/*.*")}

    def launch():
        command = [sys.executable, "-B", "-S", "-m", "meshrun.tpu", *TPU, "--", "true"]
        variables = support.environment(PYTHONPATH=str(here))
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    here, there = cloud.folder / "here", cloud.folder / "there"
    installed = install(wheel, here)
    assert launch().returncode == 0
    (sent,) = (cloud.homes[1] / ".meshrun/source").iterdir()
    *_, removal, installation = support.lines(cloud.homes[1] / "calls")
    assert "uninstall" in removal and installation.endswith(f"./source/{sent.name}[tpu]")
    assert install(sent, there) == installed and (there / "bin" / "meshrun").exists()
    (distribution,) = importlib.metadata.distributions(path=[str(there)])
    assert f'jax[tpu]=={importlib.metadata.version("jax")}; extra == "tpu"' in distribution.requires

    shutil.rmtree(next(here.glob("*.dist-info")))
    assert "neither in a checkout nor installed from a wheel" in launch().stderr
