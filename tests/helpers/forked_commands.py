"""Runs meshrun commands, each in a fork of one process that has imported TensorFlow.

Each line of input is a JSON list of arguments, and is answered by [code, stdout, stderr].
"""

import contextlib
import io
import json
import os
import sys

from meshrun.cli.main import main
from meshrun.libraries import quiet


def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        os.write(2, f"the test reached for {arguments[0]}\n".encode())
        os._exit(1)  # An exception would be reported as a failed look-up.


if __name__ == "__main__":
    sys.addaudithook(loopback_only)
    quiet.silence(verbose=False)
    with quiet.importing():
        import meshrun.commands.estimator.engine  # noqa: F401
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit(f"This crashed: {line}")
            continue
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(json.loads(line))
        print(json.dumps([code, out.getvalue(), err.getvalue()]), flush=True)
        os._exit(0)
