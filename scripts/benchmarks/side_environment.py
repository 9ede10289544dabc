"""Virtual environments in .tools, for programs whose dependencies clash with Isaac Lab's."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phys2real.core.errors import Phys2RealError

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
GYM_PUSHT = ("gym-pusht==0.1.8", "pymunk==6.11.1")

type Ask = Callable[[object], dict[str, Any]]


def install(name: str, *requirements: str) -> Path:
    """The environment's Python."""
    uv, python = shutil.which("uv") or str(TOOLS / "bin/uv"), TOOLS / name / "bin/python"
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *requirements], check=True)
    return python


@contextmanager
def serving(python: Path, script: Path, variables: Mapping[str, str] | None = None) -> Iterator[Ask]:
    """Start a script that answers each line of JSON with another, and yield a function that asks it.

    Args:
        python: The Python of the script's environment.
        script: The server.
        variables: More environment variables for it.
    """
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # -P keeps the modules beside the script from hiding the environment's packages.
    with subprocess.Popen([python, "-P", script], env={**os.environ, **(variables or {})}, **pipes) as server:

        def ask(request: object) -> dict[str, Any]:
            assert server.stdin is not None and server.stdout is not None
            print(json.dumps(request), file=server.stdin, flush=True)
            if not (reply := server.stdout.readline()):
                raise Phys2RealError(f"{script.name} has ended. Its own message is above.")
            return json.loads(reply)

        yield ask
