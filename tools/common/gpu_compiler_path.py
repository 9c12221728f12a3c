"""Where `tools/setup dev` puts the GPU compiler: aside, so that it slows no other process."""

import os
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".venv" / "gpu-compiler"


def environment(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), str(FOLDER)]))
    return {**inherited, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
