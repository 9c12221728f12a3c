"""Finds a TPU's workers in either of Google's APIs, and reaches them through gcloud."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshrun.errors import MeshrunError, PlacementError, UsageError
from meshrun.tpu import ssh_agent

_CLOUD_TPU_API = ("compute", "tpus", "tpu-vm")
_ALL_WORKERS = "--worker=all"
_SSH_FAILED = 255
_LIST_GROUP = ("compute", "instance-groups", "managed", "list-instances")


class GcloudError(MeshrunError):
    """gcloud failed, or passed on the exit code of a script that did."""

    def __init__(self, code: int) -> None:
        self.exit_code = code if code > 0 else 128 - code
        message = f"gcloud, or what it ran, ended with exit code {self.exit_code}; see above."
        if code == _SSH_FAILED:
            message += (
                " If the workers have no external address, give --tunnel_through_iap, or "
                "--internal_ip from inside their network."
            )
        super().__init__(message)


@dataclasses.dataclass(frozen=True)
class Destination:
    """What one gcloud command reaches: all workers of a Cloud TPU, or one Compute Engine VM."""

    group: tuple[str, ...]  # gcloud's words before `ssh` or `scp`.
    name: str
    flags: tuple[str, ...]

    def ssh(self, script: str) -> list[str]:
        return ["gcloud", *self.group, "ssh", self.name, *self.flags, f"--command={script}"]

    def scp(self, paths: Sequence[Path]) -> list[str]:
        return ["gcloud", *self.group, "scp", *map(str, paths), f"{self.name}:", *self.flags]


class Workers:
    def __init__(self, destinations: Sequence[Destination], is_dry: bool) -> None:
        self._destinations = destinations
        self._is_dry = is_dry
        # Some ssh configs forward variables, and gcloud has no use for this one.
        self._environment = {k: v for k, v in os.environ.items() if k != "HF_TOKEN"}

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Readies gcloud's key for many connections at once."""
        if self._is_dry:
            yield
            return
        # A first connection makes the key and adds it to the project. Several would race.
        first = [[word for word in self._destinations[0].ssh("true") if word != _ALL_WORKERS]]
        is_new = not ssh_agent.key_file().exists()
        if is_new:
            self._call(first)
        with ssh_agent.holding_key() as variables:
            self._environment.update(variables)
            if len(self._destinations) > 1 and not is_new:
                self._call(first)
            yield

    def copy(self, paths: Sequence[Path]) -> None:
        """Copies files to each worker's home."""
        self._call([destination.scp(paths) for destination in self._destinations])

    def run(self, script: str) -> None:
        self._call([destination.ssh(script) for destination in self._destinations])

    def _call(self, commands: list[list[str]]) -> None:
        """Runs the commands at once, since a run's hosts wait for each other."""
        if self._is_dry:
            print("\n".join(map(shlex.join, commands)))
            return
        sys.stdout.flush()
        stdin = subprocess.DEVNULL if len(commands) > 1 else None
        with contextlib.ExitStack() as scope:
            started = []
            for command in commands:
                process = subprocess.Popen(command, stdin=stdin, env=self._environment)
                started.append(scope.enter_context(process))
                scope.callback(process.terminate)
            codes = [process.wait() for process in started]
        if any(codes):
            raise GcloudError(next(filter(None, codes)))


def find(flags: argparse.Namespace) -> Workers:
    """Returns the workers of the TPU that the flags name. A dry run asks no API."""
    if flags.dry_run and flags.api == "compute":
        print("For a managed instance group, each command is run once for each of its VMs.")
        return Workers([_vm(flags, flags.name.rpartition("@")[2], flags.zone)], True)
    if flags.dry_run and not flags.api:
        print("These are for the Cloud TPU API. --api compute shows those for Compute Engine.")
    is_known = flags.dry_run or flags.api == "tpu"
    return Workers([_cloud_tpu(flags)] if is_known else _look_up(flags), flags.dry_run)


def _look_up(flags: argparse.Namespace) -> list[Destination]:
    name = flags.name.rpartition("@")[2]
    refusals: list[str] = []

    def ask(group: Sequence[str], place: list[str]) -> Any:
        # --quiet declines gcloud's offer to enable an API that the project does not use.
        command = ["gcloud", *group, name, *place, "--format=json", "--quiet"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            reason = " ".join(done.stderr.rpartition("ERROR:")[2].split())[:300]
            refusals.append(reason or f"{shlex.join(command)} ended with {done.returncode}.")
            return None
        try:
            return json.loads(done.stdout)
        except ValueError as error:
            raise MeshrunError(f"`{shlex.join(command)}` printed no JSON. Try it.") from error

    in_zone = _place(flags, zone=flags.zone)
    if not flags.api and ask([*_CLOUD_TPU_API, "describe"], in_zone) is not None:
        return [_cloud_tpu(flags)]
    if (vm := ask(["compute", "instances", "describe"], in_zone)) is not None:
        return _running_vms(flags, [(name, flags.zone, vm.get("status"))])
    members = ask(_LIST_GROUP, in_zone)
    if members is None and flags.zone:
        members = ask(_LIST_GROUP, _place(flags, region=flags.zone.rpartition("-")[0]))
    if members is None:
        raise UsageError(
            f"Found no TPU, VM or managed instance group named {name}. Check the name, --zone, "
            "--project and `gcloud auth list`. gcloud said:\n  " + "\n  ".join(refusals)
        )
    return _running_vms(flags, list(map(_name_zone_and_status, members)))


def _name_zone_and_status(member: dict[str, Any]) -> tuple[str, str | None, str | None]:
    """Parses a VM's URL, which ends in zones/ZONE/instances/NAME. A pending VM may have none."""
    path = member.get("instance", "").split("/")
    if len(path) < 3:
        return member.get("name", "a VM"), None, None
    return path[-1], path[-3], member.get("instanceStatus")


def _running_vms(
    flags: argparse.Namespace, vms: list[tuple[str, str | None, str | None]]
) -> list[Destination]:
    """Returns the running VMs. Starting a run needs all; following or stopping one does not."""
    running = [_vm(flags, name, zone) for name, zone, status in vms if status == "RUNNING"]
    others = [f"{name} is {status or 'absent'}" for name, _, status in vms if status != "RUNNING"]
    if not running or (others and flags.command):
        raise PlacementError(
            f"{flags.name} is not ready: {', '.join(others[:5]) or 'it has no VMs'}. "
            "Wait for it, start it or create it again."
        )
    if others:
        print(f"Leaving out the VMs that do not run: {', '.join(others)}.")
    return running


def _cloud_tpu(flags: argparse.Namespace) -> Destination:
    track = ["alpha"] if flags.tunnel_through_iap else []  # No other has that flag for these TPUs.
    options = (_ALL_WORKERS, *_place(flags, zone=flags.zone), *_route(flags))
    return Destination((*track, *_CLOUD_TPU_API), flags.name, options)


def _vm(flags: argparse.Namespace, name: str, zone: str | None) -> Destination:
    user, at, _ = flags.name.rpartition("@")
    return Destination(("compute",), user + at + name, (*_place(flags, zone=zone), *_route(flags)))


def _place(flags: argparse.Namespace, **location: str | None) -> list[str]:
    return [f"--{k}={v}" for k, v in {**location, "project": flags.project}.items() if v]


def _route(flags: argparse.Namespace) -> list[str]:
    routes = {"--internal-ip": flags.internal_ip, "--tunnel-through-iap": flags.tunnel_through_iap}
    return [flag for flag, is_chosen in routes.items() if is_chosen]


def naming_flags(flags: argparse.Namespace) -> list[str]:
    """Returns the words with which `meshrun tpu` reaches the same workers again."""
    return [flags.name, *_place(flags, api=flags.api, zone=flags.zone), *_route(flags)]
