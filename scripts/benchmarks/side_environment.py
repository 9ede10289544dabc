"""Virtual environments in .tools, for programs whose dependencies clash with Isaac Lab's."""

import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
GYM_PUSHT = ("gym-pusht==0.1.8", "pymunk==6.11.1")


def install(name: str, *requirements: str) -> Path:
    """The environment's Python."""
    uv, python = shutil.which("uv") or str(TOOLS / "bin/uv"), TOOLS / name / "bin/python"
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *requirements], check=True)
    return python
