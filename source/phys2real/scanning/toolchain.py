"""What gsplat needs to compile its CUDA kernels, which it does at their first use.

`doctor` reads this too, so it imports neither torch nor gsplat.
"""

import os
import shutil
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

REMEDY = "install the CUDA 13 toolkit and g++, and put nvcc on the PATH"


def search_path() -> str:
    """The PATH, and this environment's own programs. Those include ninja, and are on it only if it was activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def missing_programs() -> list[str]:
    """The programs that the compilation would not find. A build of gsplat that holds its kernels needs none."""
    gsplat = find_spec("gsplat")
    if gsplat and (kernels := PathFinder.find_spec("csrc", gsplat.submodule_search_locations)) and kernels.origin:
        return []
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"  # as torch looks
    path = os.pathsep.join([search_path(), str(Path(toolkit, "bin"))])
    return [name for name in ("nvcc", "ninja", os.environ.get("CXX", "c++")) if not shutil.which(name, path=path)]
