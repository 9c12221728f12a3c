"""A run whose terminal or pipe has gone."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import pytest
import support
from support import assert_same_weights, tiny

from meshrun.cli.main import main
from meshrun.io import console
from meshrun.training import interrupts


@pytest.fixture
def unread():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_training_ends_well_when_nobody_reads_its_output(unread, tiny_run, tmp_path):
    with open(unread, "w", closefd=False) as stream, contextlib.redirect_stdout(stream):
        assert main([*tiny(tmp_path), "--steps=4", "--log_every=1"]) == 0
    assert_same_weights(tmp_path / "model.ckpt-4", tiny_run / "model.ckpt-4")


@pytest.mark.parametrize("trains", [False, support.thorough(True)])
def test_the_command_keeps_its_exit_code(trains, unread, tmp_path):
    command = support.command(*([*tiny(tmp_path), "--steps=4"] if trains else ["no-such-command"]))
    done = subprocess.run(command, env=support.environment(), stdout=unread, stderr=unread)
    assert done.returncode == (0 if trains else 2)
    assert (tmp_path / "model.ckpt-4.index").exists() == trains


@pytest.mark.parametrize(
    ("writes", "is_harmless"),
    [
        ("streams.outlive_readers(); print('a'); print('b', file=sys.stderr)", True),
        ("print('a'); print('b', file=sys.stderr)", False),
        ("streams.outlive_readers(); sys.stdout.buffer.write(bytes(10**5))", False),
    ],
)
def test_anyones_messages_are_dropped_but_never_results(writes, is_harmless, unread):
    command = [sys.executable, "-c", f"import sys; from meshrun.io import streams; {writes}"]
    assert (subprocess.run(command, stdout=unread, stderr=unread).returncode == 0) == is_harmless


def test_a_caller_from_python_outlives_a_closed_terminal():
    terminal, ours = os.openpty()
    os.close(terminal)
    with open(ours, "w") as stream, contextlib.redirect_stdout(stream):
        with pytest.raises(OSError):
            os.write(ours, b"lost")
        console.say("step 1")


@pytest.mark.parametrize(("before", "stop"), [(print, signal.SIGHUP), (signal.SIG_IGN, None)])
def test_a_hangup_asks_for_a_save_except_under_nohup(before, stop, request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can handle signals")
    original = signal.signal(signal.SIGHUP, before)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, original))
    with interrupts.defer_signals() as stop_signal:
        signal.raise_signal(signal.SIGHUP)
        assert stop_signal(1) == stop
