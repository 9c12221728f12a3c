import sys
from pathlib import Path

if __name__ == "__main__":
    tools = Path(__file__).resolve().parent.parent
    # meshrun need not be installed.
    sys.path[:1] = [str(tools), str(tools / "common"), str(tools.parent)]

    from prove_gpu.command import main

    sys.exit(main())
