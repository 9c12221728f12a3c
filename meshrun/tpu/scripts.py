"""The shell scripts that the workers run.

A run holds `~/.meshrun/lock` for as long as any process of it lives, so a process id that is left
over is never mistaken for it.
"""

from __future__ import annotations

import shlex

# What is copied to each worker's home.
SOURCE_ARCHIVE = "meshrun-source.tar.gz"
FILES_ARCHIVE = "meshrun-files.tar.gz"
TOKEN_FILE = "meshrun-hf-token"

_CLAIM = """set -e
mkdir -p ~/.meshrun && cd ~/.meshrun
exec 9>>lock
flock -w 1 9 || {
  echo "$HOSTNAME is still busy with a run. Use --follow or --stop." >&2
  exit 2
}
rm -f pid"""
# It outlasts the SIGTERM that its whole process group gets, to note how the command ended.
_SUPERVISE = """trap : TERM
echo $$ > ~/.meshrun/pid
"$@"
echo $? > ~/.meshrun/exit_code"""
# Before the claim, so that a busy worker keeps no copy either. The shell's own commands do this,
# which keeps the token out of every command line.
_TAKE_TOKEN = f"""token=$(< ~/{TOKEN_FILE}) || exit
rm ~/{TOKEN_FILE}"""

FOLLOW = """[ -e ~/.meshrun/log ] || { echo "No run was started on $HOSTNAME." >&2; exit 2; }
cd ~/.meshrun
flock lock true >/dev/null 2>&1 &
tail -n +1 -s 0.2 --pid=$! -f log
[ -s exit_code ] || { echo "The run on $HOSTNAME was killed." >&2; exit 1; }
exit "$(cat exit_code)"
"""
STOP = """if [ ! -e ~/.meshrun/lock ] || flock -n ~/.meshrun/lock true; then
  echo "Nothing is running on $HOSTNAME."
  exit 0
fi
cd ~/.meshrun
[ -s pid ] || { echo "$HOSTNAME is still setting up. Try again." >&2; exit 2; }
kill -TERM -- "-$(cat pid)"
flock lock tail -n 3 log"""


def set_up(project: str) -> str:
    """Returns a script that installs `project`, a path in the source archive, with its TPU extra.

    uv supplies Python 3.11, whichever the image has. pip would skip a wheel whose version is
    installed, even with other code in it, so the last install is removed first.
    """
    return f"""{_CLAIM}
rm -rf source && mkdir source && tar -xzf ~/{SOURCE_ARCHIVE} -C source
if [ ! -x venv/bin/python ]; then
  if ! python3 -m pip --version >/dev/null 2>&1; then
    sudo -n apt-get -qq update
    sudo -n apt-get -qq -o DPkg::Lock::Timeout=300 install python3-pip
  fi
  python3 -m pip install --quiet --target uv uv
  uv/bin/uv venv --quiet --seed --python 3.11 venv
fi
venv/bin/python -m pip uninstall --quiet --quiet --yes meshrun
venv/bin/python -m pip install --quiet {shlex.quote(f"./source/{project}[tpu]")}"""


def start(command: list[str], has_files: bool, has_token: bool) -> str:
    """Returns a script that starts the command in its own session, to outlive the connection."""
    supervised = shlex.join(["bash", "-c", _SUPERVISE, "run", *command])
    lines = [
        _TAKE_TOKEN if has_token else "",
        _CLAIM,
        "rm -f exit_code",
        "[ ! -e log ] || mv log log.previous",
        "cd ~",
        f"tar -xzf {FILES_ARCHIVE}\nrm {FILES_ARCHIVE}" if has_files else "",
        'export HF_TOKEN="$token"' if has_token else "",
        'export PATH="$HOME/.meshrun/venv/bin:$PATH" PYTHONUNBUFFERED=1',
        f"setsid {supervised} </dev/null >.meshrun/log 2>&1 &",
        "until [ -s .meshrun/pid ]; do kill -0 $! || [ -s .meshrun/pid ]; sleep 0.1; done",
    ]
    return "\n".join(filter(None, lines))
