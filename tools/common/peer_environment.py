"""Runs the scripts in tools/peers from the environment that tools/peers/install creates."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def command(script: str, *arguments: object) -> list[str]:
    python = ROOT / ".venv-peers" / "bin" / "python"
    if not python.exists():
        raise SystemExit("The peers are not installed. Run tools/peers/install first.")
    return [str(python), str(ROOT / "tools" / "peers" / script), *map(str, arguments)]
