"""For benchmarks that time parts of meshrun: sets this process up as the command would."""

import sys
from pathlib import Path
from types import ModuleType

from meshrun.cli import huge_pages
from meshrun.libraries import quiet


def start() -> ModuleType:
    """Returns tests/helpers/support.py, which opens models and steps from command lines."""
    huge_pages.restart_with_them()
    quiet.silence(verbose=False)
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))
    import support

    return support
