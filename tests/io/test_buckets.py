"""Runs tests/io/on_servers in a network namespace of its own."""

import subprocess
import sys

import bucket_servers
import pytest
import support


def test_against_real_servers_on_loopback(request):
    thorough = ["--thorough"] if request.config.getoption("--thorough") else []
    inner = [sys.executable, "-m", "pytest", "-q", "tests/io/on_servers", *thorough]
    command = bucket_servers.in_namespace(inner)
    if not command:
        pytest.skip("this system allows no network namespace, and the clients might reach out")
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
