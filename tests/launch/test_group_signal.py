"""`timeout` and Slurm signal every process of a run, and so also the child that builds programs."""

import contextlib
import signal
import subprocess
import sys

import pytest
import support
from support import REFERENCE

from meshrun.errors import MeshrunError
from meshrun.launch.child import Child

# The command, whose whole group gets SIGTERM between the two programs that it first validates with.
_SIGNALLED = """
import os, signal, sys, time
from meshrun.cli import huge_pages, main
from meshrun.launch.child import Child

call, kinds = Child.call, []

def signalled(child, name, *arguments, **services):
    if name == "program" and arguments[1].kind.name != "train":
        kinds.append(arguments[1].kind)
        if len(kinds) == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(1)
    return call(child, name, *arguments, **services)

Child.call = signalled
huge_pages.restart_with_them = lambda: None
sys.exit(main.launch())
"""


@pytest.mark.thorough
def test_sigterm_during_validation_saves_and_gives_one_message(tmp_path):
    flags = ["--steps=4", "--eval_every=1", f"--eval_file={REFERENCE / 'validation.tsv'}"]
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            _SIGNALLED,
            *support.tiny(tmp_path / "m"),
            *flags,
            "--eval_examples=8",
        ],
        env=support.environment(MESHRUN_CACHE_DIR=str(tmp_path / "cache")),
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    stopped = "meshrun: error: Stopped by SIGTERM after saving step 2. The same command resumes.\n"
    assert (done.returncode, done.stderr) == (143, stopped)


def test_a_child_outlives_the_signals_from_its_first_moment():
    with contextlib.closing(Child()) as child:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            child._process.send_signal(number)
        with pytest.raises(subprocess.TimeoutExpired):
            child._process.wait(1)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_child_that_was_killed_between_calls_gives_one_message():
    child = Child()
    child._process.kill()
    child._process.wait()
    with pytest.raises(MeshrunError, match="ended with code -9"):
        child.call("program")
    child.close()
