"""Installs this checkout on every worker of a TPU VM slice, and runs a command on all of them.

    python tools/launch_tpu.py my-tpu --zone us-central2-b -- meshrun train --model_dir gs://...

Needs only gcloud here. Data and the model directory must be where the workers can reach them.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE = "meshrun-source.tar.gz"
SOURCES = ("meshrun", "gin", "setup.py", "requirements-run.txt", "pyproject.toml", "README.md")
# TPU VM images may have an older Python, so uv supplies 3.11.
SET_UP = f"""set -e
mkdir -p ~/.meshrun && cd ~/.meshrun
rm -rf source && mkdir source && tar -xzf ~/{ARCHIVE} -C source
if [ ! -x venv/bin/python ]; then
  python3 -m pip install --quiet --target uv uv
  uv/bin/uv venv --quiet --seed --python 3.11 venv
fi
venv/bin/python -m pip install --quiet './source[tpu]'"""


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", help="the TPU's name")
    parser.add_argument("--zone")
    parser.add_argument("--project")
    parser.add_argument("--skip_setup", action="store_true", help="use what was installed before")
    parser.add_argument("--dry_run", action="store_true", help="print the gcloud commands only")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags, command = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if not command:
        parser.error("give the command to run after --")
    return flags, command


def gcloud_commands(
    flags: argparse.Namespace, command: list[str], archive: Path
) -> list[list[str]]:
    start = ["gcloud", "compute", "tpus", "tpu-vm"]
    place = [f"--{name}={value}" for name in ("zone", "project") if (value := getattr(flags, name))]

    def ssh(script: str) -> list[str]:
        return [*start, "ssh", flags.name, "--worker=all", *place, f"--command={script}"]

    copy = [*start, "scp", str(archive), f"{flags.name}:{ARCHIVE}", "--worker=all", *place]
    run = ssh(f'export PATH="$HOME/.meshrun/venv/bin:$PATH" && exec {shlex.join(command)}')
    return [run] if flags.skip_setup else [copy, ssh(SET_UP), run]


def main(arguments: list[str]) -> int:
    flags, command = parse(arguments)
    if not (flags.dry_run or shutil.which("gcloud")):
        print("gcloud is not on the PATH. Install the Google Cloud CLI.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, ARCHIVE)
        with tarfile.open(archive, "w:gz") as tar:
            for name in SOURCES:
                tar.add(ROOT / name, name, filter=lambda i: None if "__pycache__" in i.name else i)
        for step in gcloud_commands(flags, command, archive):
            print(shlex.join(step), flush=True)
            if not flags.dry_run and (code := subprocess.run(step).returncode):
                print(
                    f"gcloud failed with exit code {code}; see its message above.", file=sys.stderr
                )
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
