"""`python -m meshrun.tpu`: the same as `meshrun tpu`, where meshrun is not installed."""

import argparse
import sys

from meshrun.errors import MeshrunError
from meshrun.tpu import flags, launcher

parser = argparse.ArgumentParser("python -m meshrun.tpu", allow_abbrev=False)
flags.add_flags(parser)
own, command = flags.split_command(sys.argv[1:])
try:
    launcher.launch(parser.parse_args(own, argparse.Namespace(command=command)), parser.prog)
except MeshrunError as error:
    parser.exit(error.exit_code, f"meshrun: error: {error}\n")
except KeyboardInterrupt:
    parser.exit(130, "meshrun: interrupted\n")
