"""Launches a command as two hosts on loopback."""

import socket
import subprocess
import sys

import pytest
import support


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def launch():
    started = []

    def start(*arguments, second=(), script=None, under_slurm=False):
        """`script` is Python that runs in place of the command, with the same arguments."""
        port = free_port()
        program = [sys.executable, "-c", script] if script else support.command()
        for index in range(2):
            flags = [
                f"--coordinator_address=127.0.0.1:{port}",
                "--num_processes=2",
                f"--process_id={index}",
            ]
            variables = {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
            if under_slurm:
                flags = []
                variables |= srun(2, index) | {"JAX_COORDINATOR_PORT": str(port)}
            flags += ["--cpu_devices=2", *(second if index else ())]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [*program, *map(str, arguments), *flags]
            started.append(subprocess.Popen(command, env=support.environment(**variables), **pipes))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def srun(tasks, index, **more):
    """The variables of one task of a step on one node."""
    counts = dict.fromkeys(["NTASKS", "STEP_TASKS_PER_NODE"], tasks)
    place = {"PROCID": index, "LOCALID": index, "NODEID": 0, "STEP_NUM_NODES": 1}
    variables = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", **counts, **place, **more}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def finish(processes, code=0):
    results = [support.Result(0, *process.communicate(timeout=300)) for process in processes]
    assert [process.returncode for process in processes] == [code] * len(processes), results
    return results
