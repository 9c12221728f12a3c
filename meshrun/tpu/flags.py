"""The flags of `meshrun tpu`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [flags] -- COMMAND ..."
    add = parser.add_argument
    add("name", type=_name, metavar="NAME", help="of the TPU, its VM or its managed instance group")
    add("--zone", help="default: gcloud's")
    add("--project", help="default: gcloud's")
    text = "the Cloud TPU API or the Compute Engine API (default: the one that knows the name)"
    add("--api", choices=("tpu", "compute"), help=text)
    add("--copy", action="append", default=[], metavar="PATH", help="one more file or folder")
    add("--skip_setup", action="store_true", help="use what was installed before")
    add("--dry_run", action="store_true", help="print the gcloud commands only")
    route = parser.add_mutually_exclusive_group().add_argument
    text = "connect from inside the TPU's network"
    route("--internal_ip", "--internal-ip", action="store_true", help=text)
    text = "connect through Identity-Aware Proxy"
    route("--tunnel_through_iap", "--tunnel-through-iap", action="store_true", help=text)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--detach", action="store_true", help="return as soon as the run has started")
    mode("--follow", action="store_true", help="show the last run's output, until it ends")
    mode("--stop", action="store_true", help="have the run save and stop, and wait for that")


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words before the first `--`, and those after it, which no parser may touch."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:split]), list(arguments[split + 1 :])


def _name(text: str) -> str:
    """Checks a TPU's name. scp would read one with a colon or a slash as a path."""
    if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w-]*", text):
        raise argparse.ArgumentTypeError(f"must be like my-tpu or user@my-tpu, not {text!r}")
    return text
