import sys
from pathlib import Path

if __name__ == "__main__":
    tools = Path(__file__).resolve().parent.parent
    sys.path[:1] = [str(tools), str(tools.parent)]  # meshrun need not be installed.

    from prove_gpu.command import main

    sys.exit(main())
