"""Plays gcloud for the commands and flags in its reference that `meshrun tpu` may use.

$CLOUD/cloud.json says what the project holds. The workers are the folders $CLOUD/worker-N, and
their scripts run here. Every call is noted in $CLOUD/calls.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
KEY = Path.home() / ".ssh" / "google_compute_engine"
ZONE, REGION = "us-east5-b", "us-east5"
LIST_GROUP = "compute instance-groups managed list-instances"


def fail(message):
    sys.exit(f"ERROR: (gcloud) {message}")


def parse(words):
    line = " ".join(words)
    verb = next(w for w in words if w in ("ssh", "scp", "describe", "list-instances"))
    command = " ".join(words[: words.index(verb) + 1])
    parser = argparse.ArgumentParser("gcloud", allow_abbrev=False)
    add = parser.add_argument
    add("operands", nargs="+" if verb == "scp" else 1)
    add("--project")
    add("--format", choices=["json"])
    add("--quiet", action="store_true")
    place = parser.add_mutually_exclusive_group().add_argument
    place("--zone")
    if command == LIST_GROUP:
        place("--region")
    if verb in ("ssh", "scp"):
        route = parser.add_mutually_exclusive_group().add_argument
        route("--internal-ip", action="store_true")
        if not line.startswith("compute tpus"):  # For those, only the alpha track has it.
            route("--tunnel-through-iap", action="store_true")
        if "tpu-vm" in command:
            add("--worker", default="0")
    if verb == "ssh":
        add("--command", required=True)
    return command.removeprefix("alpha "), parser.parse_args(words[words.index(verb) + 1 :])


def describe(command, flags, project):
    kind = {"compute tpus tpu-vm describe": "tpu", "compute instances describe": "vm"}.get(command)
    kind = kind or ("regional group" if flags.region == REGION else "group")
    is_there = flags.operands == ["my-tpu"] and (flags.zone == ZONE or kind == "regional group")
    if project["kind"] != kind or not is_there:
        fail(f"The resource '{flags.operands[0]}' was not found")
    states = project["states"]
    members = [
        {"instance": f"projects/p/zones/{ZONE}/instances/worker-{n}", "instanceStatus": state}
        for n, state in enumerate(states)
    ]
    status = {"status": states[0]} if kind == "vm" else {"state": "READY"}
    print(json.dumps(members if "group" in kind else status))


def homes_reached(command, flags, project):
    name = flags.operands[-1].partition(":")[0].rpartition("@")[2]
    everyone = [CLOUD / f"worker-{n}" for n in range(len(project["states"]))]
    if flags.zone != ZONE or ("tpu-vm" in command) != (project["kind"] == "tpu"):
        fail(f"The resource '{name}' was not found")
    if project["route"] and not vars(flags).get(project["route"]):
        print("ssh: Connection timed out", file=sys.stderr)
        sys.exit(255)
    if project["kind"] == "tpu":
        return everyone if flags.worker == "all" else [everyone[int(flags.worker)]]
    return [CLOUD / ("worker-0" if project["kind"] == "vm" else name)]


def require_key_in_agent():
    """As gcloud does, it only objects if an agent answers with other keys."""
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", KEY], text=True).split()[1]
    held = subprocess.run(["ssh-add", "-l"], capture_output=True, text=True)
    if held.returncode == 0 and fingerprint not in held.stdout:
        fail("SSH Key is not present in the SSH agent.")


def main(words):
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps({"words": words, "agent": os.getenv("SSH_AUTH_SOCK")}), file=calls)
    project = json.loads((CLOUD / "cloud.json").read_text())
    command, flags = parse(words)
    if not command.endswith(("ssh", "scp")):
        return describe(command, flags, project)
    if not KEY.exists():
        KEY.parent.mkdir()  # Fails for all but one of several first connections.
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY], check=True)
    homes = homes_reached(command, flags, project)
    if command.endswith("scp"):
        if len(homes) > 1:
            require_key_in_agent()
        for home in homes:
            for path in flags.operands[:-1]:
                shutil.copy(path, home / flags.operands[-1].partition(":")[2])
        return 0
    script, path = ["bash", "-c", flags.command], os.environ["PATH"]
    started = [subprocess.Popen(script, cwd=h, env={"HOME": h, "PATH": path}) for h in homes]
    return max([process.wait() for process in started])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
